"""From a log file or a table to the standard columns, as raw signals in SI units."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sb3_pendulum.model.base_joint import BASE_JOINTS, create_base_joint
from sb3_pendulum.model.joint_coordinates import compute_encoder_steps
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.units import COUNT_SPELLINGS, get_conversion_factor
from sb3_pendulum.sysid.log_parser import ParsedTable, parse_log_file, parse_title
from sb3_pendulum.validation import validate_choices

MAX_SAMPLES = 4_000_000
MIN_SAMPLES = 50
#: Damaged rows are dropped, up to this fraction of all rows or this count, whichever is more.
_MAX_DAMAGED_FRACTION = 0.05
_MAX_DAMAGED_COUNT = 5
_TIME_UNIT_PATTERN = re.compile(r"[\[( ]*(?:[mnuµμ]|milli|micro|nano)?s(?:ec(?:ond)?s?)?[\]) ]*", re.IGNORECASE)
#: A unit at the end of a title, as in `t_ms` and `theta_deg`.
_UNIT_SUFFIX_PATTERN = re.compile(r"[_ ](ms|us|cm|mm|deg|counts|ticks)$", re.IGNORECASE)

type Columns = dict[str, np.ndarray]
type LogSource = str | os.PathLike[str] | pd.DataFrame | Mapping[str, ArrayLike]


class Log(NamedTuple):
    """The samples of one recording, in the order of the file.

    Attributes:
        name: Identifies the recording in messages.
        columns: `time`, `angle1`… and, if they were recorded, `x` and `command`.
        dropped_row_count: The damaged rows that were dropped.
        text_line_count: The status lines between the rows, which were skipped.
        count_columns: The columns that the recording has in encoder counts.
    """

    name: str
    columns: Columns
    dropped_row_count: int = 0
    text_line_count: int = 0
    count_columns: tuple[str, ...] = ()

    def describe_dropped_lines(self) -> str | None:
        """A sentence for the report, or None if every line was used."""
        if not (self.dropped_row_count or self.text_line_count):
            return None
        return (
            f"{self.name}: rows read: {len(self.columns['time']):,}; damaged rows dropped: {self.dropped_row_count:,}; "
            f"status lines skipped: {self.text_line_count:,}."
        )


def list_angle_names(link_count: int) -> list[str]:
    return [f"angle{i + 1}" for i in range(link_count)]


def read_log(source: LogSource, rig: Rig, custom_titles: Mapping[str, str] | None = None, number: int = 1) -> Log:
    """Read a CSV file, a pandas table or a dict of columns.

    Args:
        source: The recording.
        rig: Determines the number of angles, the units and the encoder resolutions.
        custom_titles: Maps a column's standard name to its title in `source`, where they differ.
        number: Identifies a recording that is not a file in messages.
    """
    position_title = create_base_joint(rig).position_title
    custom_titles = _resolve_column_names(custom_titles or {}, rig)
    if not isinstance(source, str | os.PathLike | Mapping | pd.DataFrame):
        raise TypeError(f"a recording is a CSV file, a pandas table or a dict of columns, got {type(source).__name__}")
    log_name = str(source) if isinstance(source, str | os.PathLike) else f"recording {number}"
    titles = {column: parse_title(custom_titles.get(column, column)) for column in _get_column_units(rig)}
    try:
        if isinstance(source, str | os.PathLike):
            parsed = parse_log_file(Path(source), [*dict(titles.values()), parse_title(position_title)[0]])
        else:
            parsed = ParsedTable(pd.DataFrame(source), [])
        table = parsed.table
        if len(table) > MAX_SAMPLES:
            raise ValueError(f"it has {len(table):,} samples, and the maximum is {MAX_SAMPLES:,}: shorten it")
        raw_columns, units = _select_columns(table, titles, custom_titles, rig)
        factors = {column: _get_unit_factor(column, unit, rig) for column, unit in units.items()}
        columns = _convert_valid_rows(raw_columns, factors, parsed.malformed_lines)
        if "x" not in columns and np.any(columns.get("command", 0)):
            raise ValueError(
                f"it has commands but no column {position_title}: map one with --column {position_title}=TITLE, "
                "or remove command if the base was fixed"
            )
    except ValueError as error:
        raise ValueError(f"{log_name}: {error}") from None
    dropped_count = len(raw_columns["time"]) - len(columns["time"]) + len(parsed.malformed_lines)
    count_columns = tuple(column for column, unit in units.items() if unit.lower() in COUNT_SPELLINGS)
    return Log(log_name, columns, dropped_count, parsed.text_line_count, count_columns)


def _resolve_column_names(custom_titles: Mapping[str, str], rig: Rig) -> dict[str, str]:
    """`custom_titles` with the base's `position_title` replaced by `x`."""
    position_title = create_base_joint(rig).position_title
    validate_choices("column", custom_titles, dict.fromkeys([*_get_column_units(rig), position_title]))
    resolved = {"x" if column == position_title else column: title for column, title in custom_titles.items()}
    if len(resolved) < len(custom_titles):
        raise ValueError(f"x and {position_title} are the same column: map only one of them")
    return resolved


def _get_column_units(rig: Rig) -> dict[str, str]:
    return {
        "time": "s",
        "x": create_base_joint(rig).position_unit,
        **dict.fromkeys(list_angle_names(rig.links), "rad"),
        "command": rig.command_unit,
    }


def _select_columns(
    table: pd.DataFrame, titles: dict[str, tuple[str, str]], custom_titles: Mapping[str, str], rig: Rig
) -> tuple[dict[str, pd.Series], dict[str, str]]:
    """The standard columns of `table`, and the unit of each, which is empty if none is given."""
    table, table_titles = _separate_titles(table, titles["time"][0])
    extra_angle = f"angle{rig.links + 1}"
    if extra_angle in dict(table_titles) and extra_angle not in dict(titles.values()):
        raise ValueError(f"it has {extra_angle}, but the rig has links = {rig.links}")
    position_name, _ = parse_title(create_base_joint(rig).position_title)
    raw_columns = {}
    units = {}
    for column, (expected_name, custom_unit) in titles.items():
        is_default_position = column == "x" and column not in custom_titles
        accepted_names = {expected_name, position_name} if is_default_position else {expected_name}
        indices = [i for i, (name, _) in enumerate(table_titles) if name in accepted_names]
        if len(indices) > 1:
            raise ValueError(f"it has {len(indices)} columns for {column}: keep one")
        if indices:
            raw_columns[column] = table.iloc[:, indices[0]]
            suffix = _UNIT_SUFFIX_PATTERN.search(custom_titles.get(column, ""))
            units[column] = custom_unit or table_titles[indices[0]][1] or (suffix[1] if suffix else "")
        elif column in custom_titles or column not in ("x", "command"):
            raise ValueError(
                f"it has no column {custom_titles.get(column, column)}, only "
                f"{', '.join(map(str, table.columns))[:200]}: map one with --column {column}=TITLE"
            )
    unused_names = dict(table_titles).keys() - dict(titles.values()).keys()
    for base_type in BASE_JOINTS.values():
        if "x" not in raw_columns and parse_title(base_type.position_title)[0] in unused_names:
            raise ValueError(f'it has {base_type.position_title}, so the rig needs base = "{base_type.name}"')
    return raw_columns, units


def _convert_valid_rows(
    raw_columns: dict[str, pd.Series], factors: dict[str, float], malformed_lines: list[str]
) -> Columns:
    """Multiply each column by its factor, and drop the rows that have a value that is not a finite number."""
    columns = {
        name: factors[name] * pd.to_numeric(values, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
        for name, values in raw_columns.items()
    }
    is_valid = np.isfinite(list(columns.values())).all(axis=0)
    row_count = len(is_valid) + len(malformed_lines)
    damaged_count = row_count - is_valid.sum()
    if damaged_count > max(_MAX_DAMAGED_FRACTION * row_count, _MAX_DAMAGED_COUNT):
        if 2 * len(malformed_lines) > damaged_count:
            raise ValueError(
                f"{damaged_count:,} of its {row_count:,} rows are damaged, such as {malformed_lines[-1][:80]!r}. "
                f"The maximum is {_MAX_DAMAGED_FRACTION:.0%}: check the baud rate, or send fewer bytes per row"
            )
        name = min(columns, key=lambda name: np.isfinite(columns[name]).sum())
        invalid_values = raw_columns[name][~np.isfinite(columns[name])]
        raise ValueError(
            f"{len(invalid_values):,} values of {name} are not numbers, such as {str(invalid_values.iloc[-1])[:40]!r}"
        )
    if is_valid.sum() < MIN_SAMPLES:
        raise ValueError(f"it has only {is_valid.sum()} samples, and needs at least {MIN_SAMPLES}")
    return {name: values[is_valid] for name, values in columns.items()}


def _separate_titles(table: pd.DataFrame, time_name: str) -> tuple[pd.DataFrame, list[tuple[str, str]]]:
    """The data rows, and each column's name and unit. A first row of units supplies those that the titles lack."""
    titles = [parse_title(title) for title in table.columns]
    first_row = [cell if isinstance(cell, str) else "" for cell in table.head(1).to_numpy().ravel()]
    cells = list(zip(titles, first_row, strict=False))
    if not any(name == time_name and _TIME_UNIT_PATTERN.fullmatch(cell) for (name, _), cell in cells):
        return table, titles
    return table.iloc[1:], [
        (name, unit or re.sub(r"^[\[(](.*)[\])]$", r"\1", cell.strip()).strip("- ")) for (name, unit), cell in cells
    ]


def _get_unit_factor(column: str, unit: str, rig: Rig) -> float:
    """The factor that converts `column` from `unit` to its SI unit. An empty `unit` is the SI unit."""
    if unit.lower() not in COUNT_SPELLINGS or column in ("time", "command"):
        # Only the units of a command are case-sensitive.
        unit = unit if column == "command" else unit.lower()
        return get_conversion_factor(column, unit, _get_column_units(rig)[column]) if unit else 1.0
    index = ["x", *list_angle_names(rig.links)].index(column)
    if np.isnan(encoder_step := compute_encoder_steps(RigBatch.from_rigs([rig]))[index, 0]):
        raise ValueError(
            f"{column} is in counts, so the rig needs "
            f"{create_base_joint(rig).resolution_key if column == 'x' else 'encoder_counts'}"
        )
    # The resolution is the true size of a count, so the raw reading is that before the scale applies.
    return encoder_step / abs([rig.position_scale, *rig.angle_scale][index])
