"""Comparing groups of runs: a table of their final scores, and their learning curves."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sb3_pendulum.evaluation.comparison_plot import Series, plot_comparison
from sb3_pendulum.evaluation.curves import (
    Estimate,
    Statistic,
    aggregate_curves,
    compute_interquartile_mean,
    estimate_statistic,
    select_curve,
)
from sb3_pendulum.evaluation.plots import check_plot_path
from sb3_pendulum.runs.run_groups import LoggedRun, RunGroup, Sources, find_groups

#: The columns for training episodes and for evaluations, and the statistic over runs, of each plotted quantity.
_QUANTITIES: dict[str, tuple[str, str, Statistic]] = {
    "return": ("training_return", "mean_return", compute_interquartile_mean),
    "success rate": ("success_rate", "held_rate", np.mean),
}


@dataclass(frozen=True)
class GroupSummary:
    """The final scores of a group's finished runs.

    Each statistic has a `value`, and the `low` and `high` limits of its 95% bootstrap interval, which are NaN for one
    run. It is None if the runs have no such score.

    Attributes:
        name: The group's label.
        task: The env and how it is scored. Only groups with equal values are comparable.
        run_count: The number of finished runs.
        unfinished_count: The number of other runs.
        success_rate: The mean over runs of the fraction of successful episodes.
        mean_return: The interquartile mean over runs of the mean return.
        steps: The interquartile mean of the training's steps.
        seconds: The interquartile mean of the training's wall time.
    """

    name: str
    task: str
    run_count: int
    unfinished_count: int
    success_rate: Estimate | None
    mean_return: Estimate | None
    steps: Estimate | None
    seconds: Estimate | None
    _runs: list[LoggedRun] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_runs`. `print` shows one table for each task.

    Attributes:
        groups: In the order in which they were given.
    """

    groups: list[GroupSummary]

    def plot(self, path: str | Path) -> Path:
        """Plot return and success rate against steps and against seconds, to a `.png`, `.svg` or `.pdf` file."""
        path = Path(path)
        check_plot_path(path)
        series = {
            task: [(group.name, _list_series(group)) for group in groups]
            for task, groups in self._split_by_task().items()
        }
        plot_comparison(series, path)
        return path

    def __str__(self) -> str:
        tables = [f"{task}\n{_format_table(groups)}" for task, groups in self._split_by_task().items()]
        return "\n\n".join([*tables, "IQM: interquartile mean over runs. [low, high]: 95% bootstrap interval."])

    def _split_by_task(self) -> dict[str, list[GroupSummary]]:
        groups_by_task = defaultdict(list)
        for group in self.groups:
            groups_by_task[group.task].append(group)
        return groups_by_task


def compare_runs(groups: Sources | Mapping[str, Sources]) -> Comparison:
    """Compare groups of runs of `sb3-pendulum train`, `sb3-pendulum classics` or `RunCallback`.

    Args:
        groups: A path, a list of paths, or a dict from each group's name to either. A path is a run directory, a
            directory above run directories, or a glob. Runs without a name are grouped by their parent directory,
            method and task.
    """
    comparison = Comparison([summarize_group(group) for group in find_groups(groups)])
    tasks = {group.task for group in comparison.groups}
    if not tasks:
        raise ValueError("groups is empty: pass at least one directory")
    if len(tasks) > 1:
        warnings.warn(
            f"the groups are for {len(tasks)} tasks, whose returns are not comparable: each has its own table and plot",
            stacklevel=2,
        )
    return comparison


def summarize_group(group: RunGroup) -> GroupSummary:
    finished_runs = [run for run in group.runs if run.result is not None]
    results = [run.result for run in group.runs if run.result is not None]

    def estimate_column(column: str, statistic: Statistic = compute_interquartile_mean) -> Estimate | None:
        values = select_curve(results, column).y
        if 0 < len(values) < len(results):
            warnings.warn(f"only {len(values)} of {len(results)} runs of {group.name!r} have a {column}", stacklevel=1)
        return estimate_statistic(values.tolist(), statistic) if len(values) else None

    return GroupSummary(
        group.name,
        group.runs[0].task,
        len(finished_runs),
        len(group.runs) - len(finished_runs),
        estimate_column("held_rate", np.mean),
        estimate_column("mean_return"),
        estimate_column("steps"),
        estimate_column("seconds"),
        finished_runs or group.runs,
    )


def _list_series(group: GroupSummary) -> list[Series]:
    """Return the curves of training episodes if all runs with rows have them, and else those of evaluations."""
    runs = [run for run in group._runs if run.rows]
    final_scores = {"return": group.mean_return, "success rate": group.success_rate}
    series = []
    for x_column, final_x in (("steps", group.steps), ("seconds", group.seconds)):
        for quantity, (training_column, evaluation_column, statistic) in _QUANTITIES.items():
            curves = [select_curve(run.rows, training_column, x_column) for run in runs]
            is_training = all(len(curve.x) for curve in curves)
            if not is_training:
                curves = [select_curve([*run.rows, run.result or {}], evaluation_column, x_column) for run in runs]
                curves = [curve for curve in curves if len(curve.x)]
            band = aggregate_curves(curves, statistic, bool(group.run_count)) if curves else None
            series.append(Series(quantity, x_column, band, is_training, final_x, final_scores[quantity]))
    return series


def _format_table(groups: Sequence[GroupSummary]) -> str:
    rows = [["group", "runs", "success rate", "IQM return", "IQM steps", "IQM seconds"]]
    for group in groups:
        is_small_return = group.mean_return is not None and abs(group.mean_return.value) < 10
        rows.append(
            [
                group.name,
                f"{group.run_count} (+{group.unfinished_count} unfinished)".removesuffix(" (+0 unfinished)"),
                _format_estimate(group.success_rate, ".0%"),
                _format_estimate(group.mean_return, ".2f" if is_small_return else ".1f"),
                _format_estimate(group.steps, ",.0f"),
                _format_estimate(group.seconds, ".1f"),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def _format_estimate(estimate: Estimate | None, number_format: str) -> str:
    if estimate is None:
        return "-"
    value, low, high = (format(number, number_format) for number in estimate)
    return value if math.isnan(estimate.low) or estimate.low == estimate.high else f"{value} [{low}, {high}]"
