"""The plot of a fit: held-out stretches against the model, and the logs with the parts that were left out."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sb3_pendulum.evaluation.plots import create_figure
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.joint_coordinates import to_readings, wrap_angles
from sb3_pendulum.sysid.exclusions import Cause
from sb3_pendulum.sysid.report import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from sb3_pendulum.sysid.result import Identification

_MAX_PLOTTED_STRETCHES = 4
_MAX_PLOTTED_LOGS = 8
_CAUSE_COLORS = dict(zip(Cause, ["C4", "C3", "C6", "C5", "C2", "C1"], strict=True))


def plot_fit(result: Identification, path: Path) -> None:
    validation = result.validation
    rollouts = sorted(
        zip(validation.stretches, validation.simulated, strict=True),
        key=lambda rollout: np.abs(rollout[0].positions - rollout[1])[1:].mean(),
    )
    column_count = min(_MAX_PLOTTED_STRETCHES, len(rollouts))
    coordinates = range(0 if validation.x_error else 1, 1 + result.rig.links)
    base = create_base_joint(result.rig)
    labels = [f"{base.position_title} ({base.report_unit})"]
    labels += [f"angle{i + 1} (°)" for i in range(result.rig.links)]
    scales = [base.report_factor, *[180 / np.pi] * result.rig.links]
    log_indices = list(dict.fromkeys(exclusion.log_index for exclusion in result.exclusions))[:_MAX_PLOTTED_LOGS]
    row_count = len(coordinates) + len(log_indices)
    title = "Held-out segments, from the smallest error to the largest"
    if log_indices:
        title += ". Below: the parts that were left out"
    with create_figure(path, title, row_count, column_count, (max(3.2 * column_count, 9), 0.8 + 2 * row_count)) as axes:
        for column_index, index in enumerate(np.linspace(0, len(rollouts) - 1, column_count).astype(int)):
            stretch, simulated = rollouts[index]
            recorded, predicted = to_readings(stretch.positions), to_readings(simulated)
            whole_turns = np.r_[0, recorded[1:, 0] - wrap_angles(recorded[1:, 0])][:, None]
            recorded, predicted = recorded - whole_turns, predicted - whole_turns
            column = axes[column_index::column_count][: len(coordinates)]
            for axis, i in zip(column, coordinates, strict=True):
                axis.plot(stretch.times, recorded[i] * scales[i], "C0-", label="recording")
                if i or stretch.is_driven:
                    axis.plot(stretch.times, predicted[i] * scales[i], "C1--", label="model")
                else:
                    axis.set_ylim(scales[0] * recorded[0].min() - 1, scales[0] * recorded[0].max() + 1)
                axis.ticklabel_format(useOffset=False)
                axis.set_ylabel(labels[i] if column_index == 0 else "")
            _set_log_title(column[0], result.log_names[stretch.log_index])
            column[-1].set_xlabel("seconds")
        axes[(len(coordinates) - 1) * column_count].legend(fontsize="small")
        for row, log_index in enumerate(log_indices, start=len(coordinates)):
            _draw_exclusions(_merge_axes(axes[row * column_count : (row + 1) * column_count]), result, log_index)


def _merge_axes(axes: Sequence[Axes]) -> Axes:
    """Widen the first of `axes` to its whole row."""
    for axis in axes[1:]:
        axis.remove()
    specification = axes[0].get_subplotspec()
    assert specification is not None
    axes[0].set_subplotspec(specification.get_gridspec()[specification.rowspan.start, :])
    return axes[0]


def _draw_exclusions(axis: Axes, result: Identification, log_index: int) -> None:
    assert result.windows is not None
    is_in_log = result.windows.log_indices == log_index
    # This range has neither hanging nor upright at its edge.
    angles = wrap_angles(to_readings(result.windows.readings)[1, is_in_log] - np.pi / 2) + np.pi / 2
    angles[1:][np.abs(np.diff(angles)) > np.pi] = np.nan
    axis.plot(result.windows.times[is_in_log], np.degrees(angles), "C0-", linewidth=0.8)
    patches = {
        cause: axis.axvspan(start_time, stop_time, color=_CAUSE_COLORS[cause], alpha=0.3)
        for index, start_time, stop_time, cause in result.exclusions
        if index == log_index
    }
    axis.legend(
        patches.values(), patches.keys(), fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.15), ncols=3
    )
    axis.set_ylabel("angle1 (°)")
    _set_log_title(axis, result.log_names[log_index])


def _set_log_title(axis: Axes, log_name: str) -> None:
    axis.set_title(escape_unprintable(Path(log_name).name), size="small", parse_math=False)
