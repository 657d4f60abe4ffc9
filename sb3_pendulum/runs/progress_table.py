"""Writing and reading a run's `progress.csv`."""

import csv
from collections.abc import Sequence
from pathlib import Path

from sb3_pendulum.atomic_io import Outputs, format_csv, is_unedited, write_text

#: The table, and its fallback for when the table is edited or locked.
TABLE_NAMES = ("progress.csv", "progress.new.csv")
#: The command under which the manifest lists a run's table and record, whichever program trained the run.
RUN_COMMAND = "train"

type Row = dict[str, float]


def write_rows(directory: Path, rows: Sequence[Row], overwrite: bool = False) -> None:
    """Write `progress.csv`, or `progress.new.csv` if that is edited or locked."""
    table, fallback = (directory / name for name in TABLE_NAMES)
    text = format_rows(rows)
    stale_paths = [fallback] if overwrite or is_unedited(fallback, RUN_COMMAND) else []
    try:
        with Outputs(RUN_COMMAND, [table, *stale_paths], overwrite).stage() as staged_paths:
            write_text(staged_paths[table], text)
    except PermissionError, FileExistsError:
        with Outputs(RUN_COMMAND, [fallback], overwrite).stage() as staged_paths:
            write_text(staged_paths[fallback], text)


def read_rows(directory: Path) -> list[Row]:
    """Return the rows of the table that was written last, or no rows if `directory` has no table."""
    paths = [directory / name for name in reversed(TABLE_NAMES) if (directory / name).exists()]
    if not paths:
        return []
    path = next((path for path in paths if is_unedited(path, RUN_COMMAND)), paths[0])
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]
    except ValueError, TypeError, csv.Error:
        raise ValueError(f"{path} has cells that are not numbers: move it, or restore it") from None


def format_rows(rows: Sequence[Row]) -> str:
    columns = dict.fromkeys(["steps", "seconds", "held", "starts", "mean_return"])
    columns.update((name, None) for row in rows for name in row)
    return format_csv([columns, *([row.get(name, "") for name in columns] for row in rows)])
