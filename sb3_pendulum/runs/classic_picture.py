"""A picture of what a classic method has learned: its weights, or its table's values and greedy actions."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_pendulum.classics.base import Classic
from sb3_pendulum.classics.tabular import Tabular
from sb3_pendulum.evaluation.plots import create_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Larger tables have no text in their cells.
_MAX_LABELLED_VALUE_COUNT = 256
_MAX_LABELLED_ACTION_COUNT = 625
_MAX_TICK_COUNT = 25
_UNCHANGED_COLOR = "0.92"


class _Labels(NamedTuple):
    """The names of an env's observation values and actions, and the width of its map if it is a grid world."""

    observations: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    column_count: int | None = None


_LABELS = {
    "CartPole": _Labels(("x", "v", "θ", "ω"), ("←", "→")),
    "MountainCar": _Labels(("position", "velocity"), ("←", "·", "→")),
    "MountainCarContinuous": _Labels(("position", "velocity")),
    "Pendulum": _Labels(("cos θ", "sin θ", "ω")),
    "Acrobot": _Labels(("cos θ1", "sin θ1", "cos θ2", "sin θ2", "ω1", "ω2"), ("−", "·", "+")),
    "FrozenLake": _Labels(actions=("←", "↓", "→", "↑")),
    "FrozenLake8x8": _Labels(actions=("←", "↓", "→", "↑")),
    "CliffWalking": _Labels(actions=("↑", "→", "↓", "←"), column_count=12),
    "CliffWalkingSlippery": _Labels(actions=("↑", "→", "↓", "←"), column_count=12),
    "Taxi": _Labels(actions=("↓", "↑", "→", "←", "P", "D"), column_count=20),
}


def plot_learned_policy(model: Classic, env: gym.Env, title: str, path: Path) -> None:
    labels = _LABELS.get(getattr(env.spec, "name", ""), _Labels())
    if not labels.observations and env.observation_space.shape:
        labels = labels._replace(observations=tuple(f"obs[{i}]" for i in range(env.observation_space.shape[0])))
    if not labels.actions and isinstance(space := env.action_space, gym.spaces.Discrete):
        labels = labels._replace(actions=tuple(str(space.start + index) for index in range(space.n)))
    if isinstance(model, Tabular):
        _plot_table(model, labels, title, path)
    else:
        _plot_weights(model.policy.get_buffer("weights").numpy(), labels, title, path)


def _plot_weights(weights: np.ndarray, labels: _Labels, title: str, path: Path) -> None:
    """One bar for each weight. `weights` has one row for each output."""
    output_count, input_count = weights.shape
    names = labels.actions
    if len(names) == 2:
        rule = f"The action is {names[1]} if weights · observation + bias > 0, and otherwise {names[0]}"
    elif names:
        rule = "The action is the one with the largest weights · observation + bias"
    else:
        rule = "Each action is weights · observation + bias, clipped to [−1, 1] and scaled to its range"
    with create_figure(path, f"{title}\n{rule}", 1, 1, (9, 4.5)) as (axis,):
        width = 0.8 / output_count
        for index, row in enumerate(weights):
            positions = np.arange(input_count) + (index - (output_count - 1) / 2) * width
            bars = axis.bar(positions, row, width, label=f"action {names[index] if names else index}")
            if weights.size <= _MAX_TICK_COUNT:
                axis.bar_label(bars, fmt="%.2f", fontsize="small")
        axis.axhline(0, color="black", linewidth=0.8)
        axis.set_xticks(range(input_count), [*labels.observations, "bias"], rotation=90 if input_count > 10 else 0)
        axis.set_ylabel("weight")
        if output_count > 1:
            axis.legend()


def _plot_table(model: Tabular, labels: _Labels, title: str, path: Path) -> None:
    """Two maps of the states: the largest action value, and the action that has it."""
    from matplotlib import colormaps

    table = model.policy.get_greedy_table()
    state_count, action_count = table.shape
    thresholds = model.policy.thresholds
    row_dimension_count = len(thresholds or ()) // 2
    if thresholds is None:
        column_count = labels.column_count or math.ceil(math.sqrt(state_count))
    else:
        column_count = math.prod(len(edges) + 1 for edges in thresholds[row_dimension_count:])
    row_count = math.ceil(state_count / column_count)
    values, actions = np.full((2, row_count * column_count), np.nan)
    changed_states = np.flatnonzero((table != model.initial_value).any(axis=1))
    values[changed_states] = table[changed_states].max(axis=1)
    actions[changed_states] = table[changed_states].argmax(axis=1)
    values, actions = values.reshape(row_count, -1), actions.reshape(row_count, -1)
    height = 1.8 + 5.2 * min(row_count / column_count, 1)
    with create_figure(path, f"{title}. Grey: states with their initial values", 1, 2, (14, height)) as axes:
        value_axis, action_axis = axes
        value_colors = colormaps["viridis"].with_extremes(bad=_UNCHANGED_COLOR)
        value_image = value_axis.imshow(values, value_colors, aspect="auto")
        value_axis.figure.colorbar(value_image)
        value_axis.set_title("value of the greedy action")
        action_colors = colormaps["rainbow"].resampled(action_count).with_extremes(bad=_UNCHANGED_COLOR)
        action_image = action_axis.imshow(actions, action_colors, vmin=-0.5, vmax=action_count - 0.5, aspect="auto")
        action_image.set_alpha(0.55)
        action_axis.figure.colorbar(action_image).set_ticks(range(action_count), labels=labels.actions)
        action_axis.set_title("greedy action")
        for row, column in np.argwhere(np.isfinite(values)).tolist():
            if state_count <= _MAX_LABELLED_VALUE_COUNT:
                color = "black" if values[row, column] > np.dot(value_image.get_clim(), (0.4, 0.6)) else "white"
                text = f"{values[row, column]:.{3 if column_count <= 12 else 2}g}"
                value_axis.text(column, row, text, ha="center", va="center", fontsize=8, color=color, in_layout=False)
            if state_count <= _MAX_LABELLED_ACTION_COUNT:
                text = labels.actions[int(actions[row, column])]
                action_axis.text(column, row, text, ha="center", va="center", in_layout=False)
        for axis in axes:
            axis.grid(False)
            if thresholds is None:
                axis.set(xlabel=f"column (state = {column_count} × row + column)", ylabel="row")
                axis.locator_params(integer=True)
            else:
                _label_bins(axis, thresholds, labels.observations, row_dimension_count)


def _label_bins(axis: Axes, thresholds: list[list[float]], names: tuple[str, ...], row_dimension_count: int) -> None:
    """Mark the bin edges of the first dimension on each axis. Its further dimensions are nested within those bins."""
    axis.invert_yaxis()
    axis.set_yticks([])
    for ticks, part in ((axis.yaxis, slice(row_dimension_count)), (axis.xaxis, slice(row_dimension_count, None))):
        if not thresholds[part]:
            continue
        outer_edges, *inner_edges = thresholds[part]
        stride = math.prod(len(edges) + 1 for edges in inner_edges)
        indices = range(0, len(outer_edges), math.ceil(len(outer_edges) / 10) or 1)
        ticks.set_ticks([(i + 1) * stride - 0.5 for i in indices], [f"{round(outer_edges[i], 6):.2g}" for i in indices])
        if inner_edges:
            ticks.grid(True, color="black", alpha=1)
        outer_name, *inner_names = names[part]
        nesting = f", and within each of its bins, ascending {', then '.join(inner_names)}" if inner_names else ""
        ticks.set_label_text(outer_name + nesting)
