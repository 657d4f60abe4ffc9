"""The plots. They use matplotlib's figure objects, which need no display and keep no global state."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_pendulum.atomic_io import write_atomically
from sb3_pendulum.evaluation.curves import select_curve
from sb3_pendulum.evaluation.moves import Moves
from sb3_pendulum.evaluation.robustness import SweepRow
from sb3_pendulum.evaluation.score import SCORE_EPISODE_COUNT, SOLVED_SUCCESS_RATE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_LEGEND_ENTRIES = 10
_SWEEP_COLUMN_COUNT = 4
_UPDATE_PANELS = {
    "approx_kl": "KL divergence of an update",
    "policy_grad_norm": "policy gradient norm",
    "value_grad_norm": "value gradient norm",
    "std": "standard deviation of actions",
}


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"a plot's name must end in {' or '.join(_PLOT_SUFFIXES)}, got {path.name!r}")


@contextmanager
def create_figure(path: Path, title: str, rows: int, columns: int, size: tuple[float, float]) -> Iterator[list[Axes]]:
    """Yield the axes of a new figure, and save it to `path` afterwards."""
    from matplotlib.figure import Figure

    figure = Figure(size, layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axis in axes:
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    yield axes
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def _draw_threshold(axis: Axes, value: float) -> None:
    axis.axhline(value, color="grey", linestyle=":", linewidth=1)


def plot_progress(runs: Mapping[str, Sequence[Mapping[str, float]]], title: str, path: Path) -> None:
    """The rows of each run against its steps: lines for training, and dots for evaluations."""
    from matplotlib.ticker import EngFormatter

    logged_columns = {column for rows in runs.values() for row in rows for column in row}
    update_panels = {column: label for column, label in _UPDATE_PANELS.items() if column in logged_columns}
    row_count = 2 if update_panels else 1
    opacity = 1.0 if len(runs) <= _MAX_LEGEND_ENTRIES else 0.4
    title += ". Lines: training episodes, with exploration noise. Dots: evaluations" if update_panels else ""
    with create_figure(path, title, row_count, 1 + row_count, (12, 3.5 * row_count)) as axes:
        return_axis, success_axis, *update_axes = axes
        for index, (name, rows) in enumerate(runs.items()):
            line_style: dict[str, Any] = {"color": f"C{index}", "linewidth": 1.2, "alpha": opacity}
            return_axis.plot(*select_curve(rows, "training_return"), label=name, **line_style)
            success_axis.plot(*select_curve(rows, "success_rate"), **line_style)
            for axis, column in zip(update_axes, update_panels, strict=False):
                axis.plot(*select_curve(rows, column), **line_style)
            for axis, column in ((return_axis, "mean_return"), (success_axis, "held_rate")):
                axis.plot(*select_curve(rows, column), "o", markersize=5, markeredgecolor="white", **line_style)
        _draw_threshold(success_axis, SOLVED_SUCCESS_RATE)
        format_success_axis(success_axis)
        return_axis.set(ylabel="return in 15 s")
        return_axis.set_ylim(bottom=min(0, return_axis.get_ylim()[0]))
        for axis, label in zip(update_axes, update_panels.values(), strict=False):
            axis.set(ylabel=label, ylim=(0, None))
        last_step = max((row["steps"] for rows in runs.values() for row in rows), default=1)
        for axis in axes:
            axis.set(xlabel="steps of 10 ms", xlim=(0, 1.03 * last_step))
            axis.xaxis.set_major_formatter(EngFormatter(sep=""))
            axis.locator_params("x", nbins=6)
        for axis in update_axes[len(update_panels) :]:
            axis.remove()
        if len(runs) <= _MAX_LEGEND_ENTRIES:
            return_axis.legend(fontsize="small")


def format_success_axis(axis: Axes) -> None:
    axis.set(ylabel="success rate", ylim=(-0.03, 1.03))
    axis.yaxis.set_major_formatter("{x:.0%}")


def plot_robustness(rows: Sequence[SweepRow], path: Path) -> None:
    """The successful episodes against the amount of each disturbance and imperfection."""
    units = {row.name: row.unit for row in rows}
    row_count = math.ceil(len(units) / _SWEEP_COLUMN_COUNT)
    title = f"Starts held of {SCORE_EPISODE_COUNT}, one disturbance at a time"
    with create_figure(path, title, row_count, _SWEEP_COLUMN_COUNT, (12, 2.75 * row_count)) as axes:
        for axis, (name, unit) in zip(axes, units.items(), strict=False):
            series = [row for row in rows if row.name == name]
            axis.plot([row.amount for row in series], [row.success_count for row in series], "o-")
            _draw_threshold(axis, SOLVED_SUCCESS_RATE * SCORE_EPISODE_COUNT)
            axis.set(xlabel=f"{name.replace('_', ' ')} ({unit})", ylim=(-2, SCORE_EPISODE_COUNT + 2))
        for axis in axes[len(units) :]:
            axis.remove()


def plot_moves(moves: Moves, path: Path) -> None:
    """The tables of `moves`: the successful episodes, and the settling times."""
    goal_count = len(moves.goals)
    side_length = 2.5 + 0.4 * goal_count
    tables = [
        (f"starts held of {moves.starts}", moves.held, "RdYlGn", moves.starts, ".0f"),
        ("median seconds to settle", moves.seconds, "Blues", 20, ".1f"),
    ]
    with create_figure(path, moves.summary(), 1, 2, (max(2 * side_length, 8.5), side_length + 0.5)) as axes:
        for axis, (title, table, colormap, maximum, number_format) in zip(axes, tables, strict=True):
            values = np.where(np.eye(goal_count), np.nan, table)
            axis.imshow(values, cmap=colormap, vmin=0, vmax=maximum, alpha=0.7)
            for row, column in np.argwhere(np.isfinite(values)).tolist():
                axis.text(column, row, format(values[row, column], number_format), ha="center", va="center")
            axis.set(title=title, xlabel="goal (U: up, D: down, from the base outwards)", ylabel="from")
            axis.set_xticks(range(goal_count), moves.goals, rotation=90 if goal_count > 8 else 0)
            axis.set_yticks(range(goal_count), moves.goals)
            axis.grid(False)
