"""From a log file to a table. It reads the common CSV dialects, and what serial monitors save."""

import io
import itertools
import re
from functools import partial
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import pandas as pd
import webencodings

MAX_BYTES = 250_000_000
#: The header has to be among this many first lines. As many lines determine the usual number of values in a row.
_MAX_HEADER_LINES = 200
#: Longer titles are truncated, since the time to match `_TITLE_PATTERN` is quadratic.
_MAX_TITLE_LENGTH = 200
_WHITESPACE = r"\s+"
#: In order of precedence.
_SEPARATORS = (";", "\t", ",", _WHITESPACE)
#: Replaces each undecodable byte and control character, so that a value that contains one is not a number.
_NOISE = "\ufffd"
_CONTROL_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
#: `12:01:02.345 -> ` of the Arduino IDE, `12:01:02.345 > ` of PlatformIO, or a date and time in brackets.
_TIMESTAMP_PATTERN = re.compile(r"^(?:\d\d?:\d\d:\d\d(?:[.:]\d+)? -?>|\[ *\d[-\d:/. T]*\]) ?", re.MULTILINE)
_KEY_PATTERN = re.compile(r"(?<![\w\])])([^\W\d]\w*+(?: ?[\[(][^\])]{0,40}[\])])?) *[:=]")
#: A `#` directly after a value is noise, and not the start of a comment.
_COMMENT_PATTERN = re.compile(r'^([^"#\n]*+)(?<!\S)#.*', re.MULTILINE)
#: The header that pandas writes for columns without titles.
_INDEX_HEADER_PATTERN = re.compile(r"\W*0[,;\t]1(?:[,;\t]2(?:[,;\t]\d+)*)?")
_TITLE_PATTERN = re.compile(r"(.*?)\s*(?:[\[(]\s*(.*?)\s*[\])])?")
_QUOTED_COMMA_PATTERN = re.compile(r'"(\s*[-+]?\d+),(\d+(?:[eE][-+]?\d+)?\s*)"')
_GROUPED_INTEGER_PATTERN = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"


class ParsedTable(NamedTuple):
    """The rows of a log, and the lines that are not rows.

    Attributes:
        table: The lines with the right number of values. The values may still be text.
        malformed_lines: The lines of data with another number of values, or with an unbalanced quote.
        text_line_count: The status lines, which start with a letter and do not have the shape of a row.
    """

    table: pd.DataFrame
    malformed_lines: list[str]
    text_line_count: int = 0


def parse_title(title: object) -> tuple[str, str]:
    """A column's name, in lower case without spaces or quotes, and its unit."""
    name, unit = _TITLE_PATTERN.fullmatch(" ".join(str(title)[:_MAX_TITLE_LENGTH].split()).strip("\"'#% ")).groups("")  # type: ignore[union-attr]
    return re.sub(r"[\s_-]", "", name.lower()), unit


def parse_log_file(path: Path, names: list[str]) -> ParsedTable:
    """Read the file's table. `names` are the expected titles, that of time first. A number is a column's position."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than the maximum of {MAX_BYTES // 10**6} MB: shorten it")
    text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="replace")
    text = _CONTROL_PATTERN.sub(_NOISE, text.replace("\r\n", "\n").replace("\r", "\n"))
    text = _convert_key_value_lines(_TIMESTAMP_PATTERN.sub("", text), names)
    lines = _get_first_lines(text)
    if names[0].isdecimal() and not _INDEX_HEADER_PATTERN.fullmatch(lines[0]):
        # A capture may start in the middle of a value, so the first line is skipped in place of a header.
        header_index = 0
        separator, cells = _detect_untitled_columns(lines[1:])
    else:
        header_index, separator, cells = _find_header(lines, names)
    body = _COMMENT_PATTERN.sub(r"\1", text[sum(len(line) + 1 for line in lines[: header_index + 1]) :])
    body, _, last_line = body.rpartition("\n")
    body, other_lines = _separate_rows(f"{body}\n", separator, len(cells))
    # A last line without a line terminator may be truncated, so it is dropped.
    other_lines += last_line.strip().splitlines()
    malformed_lines = [line for line in other_lines if not line[0].isalpha()]
    table = _parse_rows(body, separator, cells, names)
    return ParsedTable(table, malformed_lines, len(other_lines) - len(malformed_lines))


def _get_first_lines(text: str) -> list[str]:
    return text.split("\n", _MAX_HEADER_LINES)[:_MAX_HEADER_LINES]


def _convert_key_value_lines(text: str, names: list[str]) -> str:
    """If the rows of `text` are like `time=1, x=2` or `time:1 x:2`, the same as CSV with a header, and else `text`."""
    first_lines = _get_first_lines(text)
    key_rows = [tuple(_KEY_PATTERN.findall(line)) for line in first_lines if not line.startswith("#")]
    key_rows = [keys for keys in key_rows if len(keys) > 1 and names[0] in (parse_title(key)[0] for key in keys)]
    # A single such line is a title or a status line.
    if len(key_rows) < 2:
        return text
    keys = mode(key_rows)
    pairs = (rf"{re.escape(key)} *[:=] *([^\s,;:=]++)" for key in keys)
    row_pattern = re.compile(rf"^ *{r'[ \t,;]++'.join(pairs)}[ \t,;]*$", re.MULTILINE)
    if len(row_pattern.findall("\n".join(first_lines))) < len(first_lines) / 4:
        return text

    def convert_line(line: str) -> str:
        if match := row_pattern.fullmatch(line):
            return "\t".join(match.groups())
        # Any other line with one of the keys is a damaged row, and not a status line.
        is_damaged = not set(keys).isdisjoint(_KEY_PATTERN.findall(line))
        return (_NOISE + line if is_damaged else line).replace("\t", " ")

    return "\n".join(["\t".join(keys), *map(convert_line, text.split("\n"))])


def _detect_untitled_columns(lines: list[str]) -> tuple[str, list[str]]:
    """The separator of `lines`, which have no header, and their column numbers from 1."""
    rows = [line for line in lines if line.strip() and not line.strip()[0].isalpha()] or lines
    for separator in _SEPARATORS:
        if (column_count := _count_usual_values(rows, separator)) > 1:
            return separator, [str(number) for number in range(1, column_count + 1)]
    raise ValueError("its lines do not have several values, separated by commas, semicolons, tabs or spaces")


def _count_usual_values(lines: list[str], separator: str) -> int:
    """The most frequent number of values in `lines`, without empty ones at the end. It is 0 without any line."""
    unquoted = (re.sub(r'"[^"]*"', "0", line).rstrip(" \t;,").lstrip(" ") for line in lines)
    return mode([len(re.split(separator, line)) for line in unquoted if line] or [0])


def _separate_rows(body: str, separator: str, title_count: int) -> tuple[str, list[str]]:
    """The lines of `body` that have the shape of a row, and the others that are not blank."""
    # Status lines have one value, and may outnumber the rows.
    sample = [line for line in _get_first_lines(body) if re.search(separator, line.strip()) and re.search(r"\d", line)]
    usual_count = _count_usual_values([line for line in sample if not line[0].isalpha()] or sample, separator)
    if usual_count > title_count:
        raise ValueError("its lines have more values than its header has titles: for decimal commas, separate with ;")
    delimiter, value = (r"[ \t]++", r"\S++") if separator == _WHITESPACE else (separator, rf"[^{separator}\n]*+")
    field = rf' *+(?:(?:"[^"\n]*")++ *|(?!"){value})'
    # A row may omit columns that most rows omit, and may end with a separator.
    row = rf"{field}(?:{delimiter}{field}){{{max(usual_count - 1, 1)},{title_count - 1}}}(?:{delimiter})? *$"
    other_line_pattern = re.compile(rf"^(?!{row}).*\n", re.MULTILINE)
    other_lines = [line.strip() for line in other_line_pattern.findall(body)]
    rows = other_line_pattern.sub("", body) if other_lines else body
    return rows, [line for line in other_lines if line.strip(" \t;,")]


def _parse_rows(body: str, separator: str, cells: list[str], names: list[str]) -> pd.DataFrame:
    # A comma that is not the separator, or that is within quotes, is a decimal comma.
    normalized = _QUOTED_COMMA_PATTERN.sub(r"\1.\2", body) if separator == "," else body.replace(",", ".")
    # The extra column accepts a trailing separator.
    parse_csv = partial(
        pd.read_csv, sep=separator, names=range(len(cells) + 1), skipinitialspace=True, low_memory=False
    )
    if normalized != body and "." in body:
        texts = parse_csv(io.StringIO(body), dtype=str)
        _reject_thousands_separators({cell: texts[i] for i, cell in enumerate(cells) if parse_title(cell)[0] in names})
    return parse_csv(io.StringIO(normalized)).drop(columns=len(cells)).set_axis(cells, axis=1).dropna(how="all")


def _reject_thousands_separators(columns: dict[str, pd.Series]) -> None:
    """Where numbers have both commas and points, reject a column in which the mark may separate thousands."""
    marked = {title: texts[texts.str.contains(r"\d[.,]\d", na=False)].str.strip() for title, texts in columns.items()}
    if not all(any(texts.str.contains(mark, regex=False).any() for texts in marked.values()) for mark in ".,"):
        return
    for title, texts in marked.items():
        if len(texts) and texts.str.fullmatch(_GROUPED_INTEGER_PATTERN).all():
            example = texts.iloc[-1]
            raise ValueError(
                f"{example!r} in {title} is ambiguous: it can mean {re.sub('[.,]', '', example)} or "
                f"{example.replace(',', '.')}. Save the file with one decimal mark and no thousands separators"
            )


def _find_header(lines: list[str], names: list[str]) -> tuple[int, str, list[str]]:
    """The header's line index, separator and cells.

    A comment may also name the columns, so a line is preferred if it has as many cells as the lines after it.
    """
    candidates = []
    for (index, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        # Noise may precede the header. The spaces before a unit are not a separator.
        cells = re.split(separator, re.sub(r"(?<! ) ++(?=[\[(])", "", line.lstrip(_NOISE).strip("#% ")))
        cell_names = {parse_title(cell)[0] for cell in cells}
        if names[0] in cell_names and not cell_names.isdisjoint(names[1:]):
            cell_counts = [len(re.split(separator, row.strip(" "))) for row in lines[index + 1 : index + 20]]
            penalties = (cell_counts.count(len(cells)) < len(cell_counts) / 2, separator == _WHITESPACE)
            candidates.append((penalties, (index, separator, cells)))
    if not candidates:
        raise ValueError(
            "it has no header line such as time,angle1. For other titles, map them, as with --column time=t "
            "--column angle1=theta. Without titles, give column numbers: --column time=1 --column angle1=2. "
            f"It starts with {lines[0][:80]!r}"
        )
    return min(candidates)[1]
