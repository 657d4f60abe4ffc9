"""Showing a training's progress."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from sb3_pendulum.recipes.base import Recipe
from sb3_pendulum.recipes.progress import Progress

LINE_INTERVAL_SECONDS = 10
_BAR_INTERVAL_SECONDS = 0.2


@contextmanager
def open_progress_bar(recipe: Recipe) -> Iterator[Callable[[Progress], None]]:
    """Yield a function that shows progress on stderr: as a bar on a terminal, and otherwise as a line at intervals."""
    line_time = time.monotonic()
    with tqdm(
        total=recipe.expected_steps,
        disable=None,
        unit=" steps",
        unit_scale=True,
        delay=_BAR_INTERVAL_SECONDS,
        mininterval=_BAR_INTERVAL_SECONDS,
    ) as bar:

        def show_progress(progress: Progress) -> None:
            nonlocal line_time
            if not bar.disable:
                if progress.steps > bar.total:
                    bar.total = min(progress.steps + recipe.expected_steps, max(recipe.steps, progress.steps))
                bar.set_postfix_str(progress.format_status(), refresh=False)
                bar.update(progress.steps - bar.n)
            elif time.monotonic() - line_time >= LINE_INTERVAL_SECONDS:
                line_time = time.monotonic()
                print(
                    f"{progress.seconds:.0f} s, {progress.steps:,} steps: {progress.format_status()}", file=sys.stderr
                )

        yield show_progress
        bar.total = bar.n
