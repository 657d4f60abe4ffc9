"""The files that a run writes during training: `checkpoint.zip` and `progress.csv`."""

import io
import json
import time
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

from sb3_pendulum.atomic_io import record_output, write_bytes
from sb3_pendulum.migrations import migrate_progress
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.runs.policy_files import CORRUPT_FILE_ERRORS
from sb3_pendulum.runs.progress_table import TABLE_NAMES, format_rows, write_rows
from sb3_pendulum.runs.run_record import CHECKPOINT_NAME

CHECKPOINT_INTERVAL_SECONDS = 3


class Checkpoints:
    """The checkpoint of the run in `directory`. Model and progress share one file, so they are consistent."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / CHECKPOINT_NAME
        self._save_time = float("-inf")

    def load(self, link_count: int) -> tuple[SeparateClipPPO | None, Progress]:
        """Return the saved model and progress. The model is None for the planner, and if there is no checkpoint."""
        if not self._path.exists():
            return None, Progress()
        try:
            with ZipFile(self._path) as archive:
                data = json.loads(archive.read("progress.json"))
                has_model = "data" in archive.namelist()
            model = SeparateClipPPO.load(self._path, device="cpu") if has_model else None
            progress = Progress.from_json(migrate_progress(data, link_count, model.num_timesteps if model else 0))
        except CORRUPT_FILE_ERRORS as error:
            raise ValueError(f"{self._path} is damaged ({error}): delete it to start this run again") from None
        # The directory may have no manifest. A table with exactly the checkpoint's rows is unedited in any case.
        table = self._path.with_name(TABLE_NAMES[0])
        if table.is_file() and table.read_text(encoding="utf-8", errors="replace") == format_rows(progress.rows):
            record_output(table, "train", table)
        return model, progress

    def save_if_due(self, model: SeparateClipPPO | None, progress: Progress) -> None:
        if time.monotonic() - self._save_time < CHECKPOINT_INTERVAL_SECONDS:
            return
        buffer = io.BytesIO() if model is None else serialize_model(model)
        with ZipFile(buffer, "a") as archive:
            archive.writestr("progress.json", json.dumps(progress.to_json()))
        # On Windows, a file that another program has open cannot be replaced. The next checkpoint retries.
        with suppress(PermissionError):
            write_bytes(self._path, buffer.getvalue())
        with suppress(PermissionError, FileExistsError):
            write_rows(self._path.parent, progress.rows)
        self._save_time = time.monotonic()


def serialize_model(model: SeparateClipPPO) -> io.BytesIO:
    """Return the model's zip in memory. When torch writes a file, it reports a full disk as an internal assertion."""
    buffer = io.BytesIO()
    model.save(buffer)
    return buffer
