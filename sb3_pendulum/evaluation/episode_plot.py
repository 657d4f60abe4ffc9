"""The plot of one episode against time."""

from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING

import numpy as np

from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.plots import check_plot_path, create_figure
from sb3_pendulum.evaluation.video_recording import simulate_video
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import RigLike
from sb3_pendulum.model.state import State
from sb3_pendulum.render.side_view import BASE_COLOR, LINK_COLORS
from sb3_pendulum.tasks.equilibria import format_goal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Angles are wrapped to one turn from this many degrees, so that neither upright nor hanging is at the discontinuity.
_MIN_ANGLE = -90
_ANGLE_LABELS = {-90: "−90", 0: "upright: 0", 90: "90", 180: "hanging: 180", 270: "270"}
_MAX_TITLE_CHARACTERS = 90


def plot_episode(
    model: Predictor,
    path: str | Path,
    links: int | None = None,
    *,
    rig: RigLike = None,
    seconds: float | None = None,
    seed: int = 0,
    env: object = None,
) -> Path:
    """Plot the links' angles, the base's position and the command at each control step of one episode.

    It is the episode that `record_video` shows for the same arguments.

    Args:
        model: Anything with SB3's `predict`.
        path: Of the plot. Its suffix, `.png`, `.svg` or `.pdf`, selects the format.
        links: As in `evaluate_swingup`.
        rig: As in `evaluate_swingup`.
        seconds: As in `record_video`.
        seed: Determines the initial state.
        env: As in `evaluate_swingup`.
    """
    path = Path(path)
    check_plot_path(path)
    episode = simulate_video(model, links, rig, seconds, seed, env, samples_each_step=True)
    vectors, goals = zip(*episode.scenes, strict=True)
    state = State.from_vectors(np.array(vectors).T)
    times = np.arange(len(vectors)) / episode.fps
    base = create_base_joint(episode.rig)
    title = shorten(episode.rig.describe_changes(), _MAX_TITLE_CHARACTERS, placeholder=" …")
    with create_figure(path, title, 3, 1, (9, 7)) as (angle_axis, position_axis, command_axis):
        _plot_angles(angle_axis, times, np.degrees(state.angles))
        if goals[0] is not None:
            _mark_goals(angle_axis, times, np.array(goals))
        position_axis.plot(times, state.base_position[0], color=BASE_COLOR)
        position_axis.set_ylabel(f"{base.position_title.replace('_', ' ')} ({base.position_unit})")
        command_axis.plot(times, episode.commands, color=BASE_COLOR, linewidth=1, drawstyle="steps-post")
        command_axis.set(ylabel=f"command ({episode.rig.command_unit})", xlabel="time (s)")
        for axis, limit in ((position_axis, base.end_stop), (command_axis, episode.rig.max_command)):
            axis.sharex(angle_axis)
            if np.isfinite(limit):
                axis.hlines([-limit, limit], 0, len(times) / episode.fps, color="grey", linestyle=":", linewidth=1)
        angle_axis.set_xlim(0, len(times) / episode.fps)
    return path


def _plot_angles(axis: Axes, times: np.ndarray, degrees: np.ndarray) -> None:
    for index, angles in enumerate((degrees - _MIN_ANGLE) % 360 + _MIN_ANGLE):
        # NaN interrupts the line where the angle wraps.
        wraps = np.flatnonzero(np.abs(np.diff(angles)) > 180) + 1
        axis.plot(
            np.insert(times, wraps, np.nan),
            np.insert(angles, wraps, np.nan),
            "-" if index < len(LINK_COLORS) else "--",
            color=LINK_COLORS[index % len(LINK_COLORS)],
            label=f"link {index + 1}",
        )
    axis.set_yticks(list(_ANGLE_LABELS), _ANGLE_LABELS.values())
    axis.set(ylabel="angle (°)", ylim=(_MIN_ANGLE, _MIN_ANGLE + 360))
    axis.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="x-small", frameon=False)


def _mark_goals(axis: Axes, times: np.ndarray, goals: np.ndarray) -> None:
    """Name each goal above `axis`, at the time from which it applies. `goals` has one row per time."""
    starts = [0, *np.flatnonzero(np.diff(goals, axis=0).any(axis=1)) + 1]
    labels = [format_goal(goal) for goal in goals[starts]]
    axis.secondary_xaxis("top").set_xticks(times[starts], labels, rotation=90, fontsize="x-small")
