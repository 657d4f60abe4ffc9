"""The plot of a comparison: for each task, return and success rate against steps and against seconds."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sb3_pendulum.evaluation.curves import Band, Estimate
from sb3_pendulum.evaluation.plots import create_figure, format_success_axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS = (("return", "steps"), ("return", "seconds"), ("success rate", "steps"), ("success rate", "seconds"))
#: If the longest group is this many times as long as the shortest, the x axis is logarithmic.
_LOG_SCALE_RATIO = 10
#: A logarithmic axis starts at the length of the shortest group, divided by this.
_LOG_MARGIN_RATIO = 30
_MAX_TITLE_CHARACTERS = 90
_MAX_LABEL_CHARACTERS = 32
_CAPTION = "Solid: training episodes. Dashed: evaluations. Dot: final score. Shaded: 95% bootstrap interval over runs"


class Series(NamedTuple):
    """One group's curve and final score in one panel. `is_training` is False for a curve of evaluations."""

    quantity: str
    x_column: str
    band: Band | None
    is_training: bool
    final_x: Estimate | None
    final_y: Estimate | None


def plot_comparison(tasks: Mapping[str, Sequence[tuple[str, Sequence[Series]]]], path: Path) -> None:
    """Plot four panels for each task, which has the name and the series of each of its groups."""
    from matplotlib.lines import Line2D

    with create_figure(path, _CAPTION, 2 * len(tasks), 2, (13, 7 * len(tasks))) as axes:
        for (task, groups), task_axes in zip(tasks.items(), batched(axes, len(_PANELS), strict=True), strict=True):
            colors = _select_colors(len(groups))
            for panel, axis in zip(_PANELS, task_axes, strict=True):
                series = [next(each for each in group_series if each[:2] == panel) for _, group_series in groups]
                _draw_panel(axis, series, colors)
            title = textwrap.fill(task, _MAX_TITLE_CHARACTERS)
            task_axes[0].set_title(title, loc="left", fontweight="bold", fontsize="medium", parse_math=False)
            handles = [Line2D([], [], color=color, linewidth=3) for color in colors]
            labels = [textwrap.fill(name, _MAX_LABEL_CHARACTERS) for name, _ in groups]
            legend = task_axes[1].legend(
                handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=1 + len(groups) // 13
            )
            for text in legend.get_texts():
                text.set_parse_math(False)


def _select_colors(count: int) -> list[tuple[float, float, float, float]]:
    from matplotlib import colormaps

    colormap = colormaps["tab10"] if count <= colormaps["tab10"].N else colormaps["turbo"].resampled(count)
    return [colormap(index) for index in range(count)]


def _draw_panel(axis: Axes, series: Sequence[Series], colors: Sequence[tuple[float, float, float, float]]) -> None:
    from matplotlib.ticker import EngFormatter, NullFormatter

    lengths = []
    for (_, _, band, is_training, final_x, final_y), color in zip(series, colors, strict=True):
        if band is not None:
            axis.plot(band.x, band.value, "-" if is_training else ".--", color=color, markersize=3)
            axis.fill_between(band.x, band.low, band.high, color=color, alpha=0.2, linewidth=0)
            lengths.append(band.x[-1])
        if final_x is not None and final_y is not None:
            axis.plot(final_x.value, final_y.value, "o", color=color, markeredgecolor="white", zorder=3)
            if not math.isnan(final_y.low):
                axis.vlines(final_x.value, final_y.low, final_y.high, color=color)
            lengths.append(final_x.value)
    quantity, x_column = series[0][:2]
    axis.set(xlabel=x_column, ylabel="return (interquartile mean)")
    if quantity == "success rate":
        format_success_axis(axis)
    if not lengths:
        axis.text(0.5, 0.5, f"these runs have no {quantity}", transform=axis.transAxes, ha="center", color="grey")
        axis.set(xticks=[], yticks=[])
    elif 0 < _LOG_SCALE_RATIO * min(lengths) < max(lengths):
        axis.set(xscale="log", xlabel=f"{x_column} (logarithmic)")
        axis.set_xlim(min(lengths) / _LOG_MARGIN_RATIO, 1.3 * max(lengths))
        axis.xaxis.set_minor_formatter(NullFormatter())
    else:
        axis.set_xlim(left=0)
    axis.xaxis.set_major_formatter(EngFormatter(sep="") if x_column == "steps" else "{x:g}")
