"""Logs as serial monitors save them."""

import numpy as np
import pytest

from sb3_pendulum import Rig
from sb3_pendulum.sysid.log_reader import read_log

NAMES = ("time", "x", "angle1", "command")
HEADER = ",".join(NAMES)
ROW_COUNT = 300
VALUES = np.round(np.c_[0.01 * np.arange(ROW_COUNT), np.random.default_rng(0).uniform(-2, 2, (ROW_COUNT, 3))], 4)
ROWS = [",".join(f"{value:.4f}" for value in row) for row in VALUES]
COLUMN_NUMBERS = {name: str(number) for number, name in enumerate(NAMES, start=1)}


def format_pairs(assignment, separator):
    return [separator.join(map(assignment.join, zip(NAMES, row.split(","), strict=True))) for row in ROWS]


def insert_status_lines(rows, status):
    return [line for row in rows for line in (row, status)]


def read_lines(directory, lines, titles=None, encoding="utf-8"):
    path = directory / "log.txt"
    path.write_bytes("".join(f"{line}\r\n" for line in lines).encode(encoding))
    return read_log(path, Rig(), titles)


def stack_columns(log):
    return np.column_stack([log.columns[name] for name in NAMES])


@pytest.mark.parametrize("prefix", ["", "12:01:02.345 -> ", "9:01:02.345 > ", "[2027-01-05 12:01:02.345] "])
@pytest.mark.parametrize(
    "lines",
    [[HEADER, *ROWS], format_pairs("=", ","), format_pairs(": ", " "), format_pairs(" = ", ";\t")],
    ids=["csv", "equals", "colon", "spaced"],
)
def test_read_log_parses_timestamps_and_pairs(prefix, lines, tmp_path):
    log = read_lines(tmp_path, [prefix + line for line in lines])
    np.testing.assert_array_equal(stack_columns(log), VALUES)
    assert log.describe_dropped_lines() is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_log_decodes_byte_order_mark(encoding, tmp_path):
    log = read_lines(tmp_path, ["time,x,angle1 [°],command", *ROWS], encoding=encoding)
    np.testing.assert_allclose(log.columns["angle1"], np.radians(VALUES[:, 2]))


def test_read_log_takes_units_from_keys(tmp_path):
    log = read_lines(tmp_path, [line.replace("time", "t[ms]") for line in format_pairs("=", " ")], {"time": "t"})
    np.testing.assert_allclose(log.columns["time"], VALUES[:, 0] / 1000)


@pytest.mark.parametrize("status", ["OK", "Driver at 41.5 C, fan on"])
@pytest.mark.parametrize(("header", "rows"), [([HEADER], ROWS), ([], format_pairs("=", " "))], ids=["csv", "pairs"])
def test_read_log_skips_and_counts_status_lines(header, rows, status, tmp_path):
    log = read_lines(tmp_path, [*header, *insert_status_lines(rows, status)])
    np.testing.assert_array_equal(stack_columns(log), VALUES)
    assert (log.dropped_row_count, log.text_line_count) == (0, ROW_COUNT)


@pytest.mark.parametrize("separator", [",", ";", "\t", "  "])
def test_read_log_numbers_columns_and_skips_torn_first_line(separator, tmp_path):
    lines = [row.replace(",", separator) for row in ["345,1,1,1", *ROWS]]
    np.testing.assert_array_equal(stack_columns(read_lines(tmp_path, lines, COLUMN_NUMBERS)), VALUES)
    with pytest.raises(ValueError, match="--column time=1"):
        read_lines(tmp_path, lines)


def test_read_log_matches_numeric_titles_of_pandas_header(tmp_path):
    log = read_lines(tmp_path, ["0,1,2,3", *ROWS], {name: str(index) for index, name in enumerate(NAMES)})
    np.testing.assert_array_equal(stack_columns(log), VALUES)


def test_read_log_keeps_rows_between_stray_quotes(tmp_path):
    log = read_lines(tmp_path, [HEADER, *ROWS[:10], '"x', *ROWS[10:250], '"y', *ROWS[250:]])
    np.testing.assert_array_equal(stack_columns(log), VALUES)
    assert log.dropped_row_count == 2


def test_read_log_counts_unterminated_last_line(tmp_path):
    path = tmp_path / "log.txt"
    path.write_text("\n".join([HEADER, *ROWS]))
    log = read_log(path, Rig())
    np.testing.assert_array_equal(stack_columns(log), VALUES[:-1])
    assert log.dropped_row_count == 1


def test_read_log_drops_row_that_is_truncated_before_unused_column(tmp_path):
    rows = [f"{row},7" for row in ROWS]
    rows[20] = ROWS[20][:-2]
    log = read_lines(tmp_path, [f"{HEADER},mode", *rows])
    np.testing.assert_array_equal(stack_columns(log), np.delete(VALUES, 20, axis=0))


@pytest.mark.parametrize(("header", "rows"), [([HEADER], ROWS), ([], format_pairs("=", ","))], ids=["csv", "pairs"])
def test_read_log_rejects_too_many_damaged_rows(header, rows, tmp_path):
    damaged_rows = [f"{row},{row}" if index % 10 == 9 else row for index, row in enumerate(rows)]
    with pytest.raises(ValueError, match="30 of its 300 rows are damaged"):
        read_lines(tmp_path, [*header, *damaged_rows])


def corrupt_row(row, rng):
    """Damage a row as a serial link does, in a way that does not leave other valid numbers."""
    index = rng.integers(1, row.rindex(b","))
    noise = bytes([rng.choice([0, 1, 27, 0x80, 0xF8, 0xFF, *b'"#'])])
    variants = [row[:index], row + row, row[:index] + noise + row[index:], b"\xf8" + row[1:], row[:-1] + noise]
    return variants[rng.integers(len(variants))]


@pytest.mark.parametrize("seed", range(20))
def test_read_log_returns_exactly_the_undamaged_rows(seed, tmp_path):
    rng = np.random.default_rng(seed)
    header, rows = ([HEADER], ROWS) if seed % 2 else ([], format_pairs("=", ","))
    damaged_indices = rng.choice(ROW_COUNT, 12, replace=False)
    lines = [corrupt_row(row.encode(), rng) if i in damaged_indices else row.encode() for i, row in enumerate(rows)]
    path = tmp_path / "log.txt"
    path.write_bytes(b"\n".join([*(b"\x00\xf8" + line.encode() for line in header), *lines, b""]))
    log = read_log(path, Rig())
    np.testing.assert_array_equal(stack_columns(log), np.delete(VALUES, damaged_indices, axis=0))
    assert log.dropped_row_count + log.text_line_count == len(damaged_indices)
