"""The plot and the video in a run directory."""

import warnings
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from sb3_pendulum.atomic_io import DISK_FULL_ERRNOS, write_output
from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.plots import plot_progress
from sb3_pendulum.evaluation.video_recording import simulate_video
from sb3_pendulum.render.video import write_video
from sb3_pendulum.runs.progress_table import read_rows
from sb3_pendulum.runs.run_directory import StoredRun

MEDIA_NAMES = ("progress.png", "video.mp4")
#: The video of a policy for equilibria shows only the start of its tour.
_TOUR_VIDEO_SECONDS = 30


def plot_runs(runs: list[StoredRun], path: Path) -> None:
    """Plot the rows of each run against its steps."""
    plot_progress(*_read_plot_data(runs), path)


def _read_plot_data(runs: list[StoredRun]) -> tuple[dict[str, list[dict[str, float]]], str]:
    """Return the rows of each run by its label, and the title of the plot."""
    link_count = runs[0].rig.links
    title = f"{link_count} {'link' if link_count == 1 else 'links'}, {runs[0].record['recipe']['name']} recipe"
    return {f"seed {run.record['seed']}": read_rows(run.path) for run in runs}, title


def start_rendering(run: StoredRun, policy: Predictor, executor: Executor | None = None) -> dict[Path, Future[None]]:
    """Render the missing media files of `run` on `executor`, or else in a thread, and shut the executor down.

    Returns:
        A future for each file. It also holds any error from reading the rows or from simulating the video.
    """
    executor = executor or ThreadPoolExecutor(1)

    def submit_file(path: Path) -> Future[None]:
        try:
            if path.suffix == ".png":
                return executor.submit(write_output, "train", path, plot_progress, *_read_plot_data([run]))
            sequence = simulate_video(policy, seconds=_TOUR_VIDEO_SECONDS if run.spec.has_goal else None)
            return executor.submit(write_output, "train", path, write_video, sequence)
        except Exception as error:
            future = Future[None]()
            future.set_exception(error)
            return future

    futures = {run.path / name: submit_file(run.path / name) for name in MEDIA_NAMES if not (run.path / name).exists()}
    executor.shutdown(wait=False)
    return futures


def wait_for_rendering(futures: dict[Path, Future[None]]) -> None:
    """Wait for all `futures`. The policy is already saved, so any error but a full disk is only a warning."""
    errors = {path: error for path, future in futures.items() if (error := future.exception()) is not None}
    for error in errors.values():
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            raise error
    for path, error in errors.items():
        warnings.warn(f"the policy is saved, but {path} could not be written: {error}", stacklevel=1)
