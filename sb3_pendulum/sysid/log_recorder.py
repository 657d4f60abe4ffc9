"""Recording a running rig as a log for `identify`."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from sb3_pendulum.atomic_io import write_atomically
from sb3_pendulum.validation import validate_integer

#: That is 20 minutes at 500 Hz.
DEFAULT_MAX_SAMPLES = 600_000


class LogRecorder:
    """Keeps one rig's samples in a buffer of fixed size, so that a control loop never waits for a file.

    Args:
        link_count: The number of angles in each reading.
        max_samples: The size of the buffer. The first samples are kept, because a run's swing-up is at its start.

    Attributes:
        sample_count: The samples in the buffer.
        dropped_sample_count: The samples that came after it was full.
    """

    def __init__(self, link_count: int, max_samples: int = DEFAULT_MAX_SAMPLES) -> None:
        self._link_count = validate_integer("link_count", link_count, 1)
        self._samples = np.empty((validate_integer("max_samples", max_samples, 1), link_count + 3))
        self.sample_count = 0
        self.dropped_sample_count = 0

    def record_sample(self, time: float, readings: ArrayLike, command: float) -> None:
        """Add the raw `readings` `[x, q1…qn]` that were taken at `time`, and the raw `command` that was then sent."""
        values = np.asarray(readings, dtype=float)
        if values.shape != (1 + self._link_count,):
            raise ValueError(f"readings must be {1 + self._link_count} numbers, [x, q…], got shape {values.shape}")
        if self.sample_count == len(self._samples):
            self.dropped_sample_count += 1
            return
        self._samples[self.sample_count] = (time, *values, command)
        self.sample_count += 1

    def to_columns(self) -> dict[str, np.ndarray]:
        """A copy of the log by column title, which `identify` takes as it is."""
        titles = ["time", "x", *(f"angle{index + 1}" for index in range(self._link_count)), "command"]
        return dict(zip(titles, self._samples[: self.sample_count].T.copy(), strict=True))

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the log as a CSV file, atomically. It warns if samples were dropped.

        Raises:
            FileExistsError: If `path` exists and `overwrite` is not set. The samples stay in the buffer.
        """
        path = Path(path)
        if not self.sample_count:
            raise ValueError(f"cannot write {path}: no sample was recorded")
        if not overwrite and path.exists(follow_symlinks=False):
            raise FileExistsError(f"{path} exists: choose another path, or pass overwrite=True")
        columns = self.to_columns()
        formats = ["%.6f", *["%.9g"] * (len(columns) - 1)]
        with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="ascii", newline="") as file:
            print(*columns, sep=",", file=file)
            np.savetxt(file, np.column_stack(list(columns.values())), formats, delimiter=",")
        if self.dropped_sample_count:
            warnings.warn(
                f"{path} has the first {self.sample_count:,} samples, and lacks the {self.dropped_sample_count:,} "
                "after them: raise max_samples",
                stacklevel=2,
            )
