"""Logs for `identify` that are written row by row, so that a crash loses none."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TextIO

from sb3_pendulum.hardware.serial_plant import SerialPlant
from sb3_pendulum.sysid.log_reader import list_angle_names


class StepLog:
    """The readings are in counts, so that `identify` corrects the resolutions with which the PC converts them."""

    def __init__(self, file: TextIO, link_count: int) -> None:
        self._file = file
        self._row_format = "%.6f" + ",%d" * (1 + link_count) + ",%.6g\n"
        self.path = Path(file.name)
        self.row_count = 0
        titles = [f"{name} [counts]" for name in ("x", *list_angle_names(link_count))]
        print("time", *titles, "command", sep=",", file=file)

    def record_step(self, _time: float, plant: SerialPlant) -> None:
        """An `Observer`."""
        time, counts, command = plant.last_step
        self._file.write(self._row_format % (time, *counts.tolist(), command))
        self.row_count += 1


@contextmanager
def create_log(directory: Path, stem: str, link_count: int) -> Iterator[StepLog]:
    """Yield a log in a new file `stem_1.csv`, `stem_2.csv`…, which is removed if it gets no row."""
    directory.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            file = (directory / f"{stem}_{number}.csv").open("x", buffering=1, encoding="ascii")
            break
    log = StepLog(file, link_count)
    try:
        with file:
            yield log
    finally:
        if not log.row_count:
            log.path.unlink()
