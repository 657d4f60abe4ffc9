"""A linear policy and a tabular policy, as SB3 policies whose parameters are torch buffers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

MAX_TABLE_SIZE = 10_000_000


def _reject_nan(observations: np.ndarray) -> None:
    flat = observations.ravel()
    if math.isnan(flat.dot(flat)):
        raise ValueError("the observation contains NaN: check the env and its wrappers")


def _is_flat_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1


class LinearPolicy(BasePolicy):
    """Acts on `w · observation + b`, with one row `[w…, b]` of `weights` for each output.

    With two actions, it selects the second if the single output is positive. With more, it selects the largest output.
    For Box actions each output is clipped to [-1, 1] and rescaled to the action's range.
    """

    weights: th.Tensor

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, **kwargs: Any) -> None:
        if not _is_flat_box(observation_space):
            raise ValueError(f"a linear policy needs a flat Box observation, got {observation_space}")
        if isinstance(action_space, spaces.Discrete):
            output_count = 1 if action_space.n == 2 else int(action_space.n)
        elif isinstance(action_space, spaces.Box):
            output_count = math.prod(action_space.shape)
        else:
            raise ValueError(f"a linear policy needs Discrete or Box actions, got {action_space}")
        super().__init__(observation_space, action_space, **kwargs)
        self.register_buffer("weights", th.zeros(output_count, spaces.flatdim(observation_space) + 1, dtype=th.float64))

    def compute_actions(self, observations: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the actions for a batch of observations. `weights` is one matrix, or one matrix per observation."""
        _reject_nan(observations)
        outputs = np.vecdot(weights[..., :-1], observations[:, None]) + weights[..., -1]
        space = cast("spaces.Box | spaces.Discrete", self.action_space)
        if isinstance(space, spaces.Box):
            normalized_actions = np.clip(outputs, -1, 1).reshape(-1, *space.shape)
            return self.unscale_action(normalized_actions).astype(space.dtype)
        return space.start + (outputs[:, 0] > 0 if space.n == 2 else outputs.argmax(axis=1))

    def _predict(self, observation: th.Tensor, deterministic: bool = False) -> th.Tensor:  # type: ignore[override]
        return th.from_numpy(self.compute_actions(observation.numpy(), self.weights.numpy()))


class TabularPolicy(BasePolicy):
    """Selects the action with the largest value in a table. Ties go to the lowest index.

    `q` is the table that is updated. `kept` is the snapshot with the longest trial, of `kept_episodes` episodes.
    `predict` uses `kept` if `kept_episodes` > 0, and otherwise `q`. `visits` counts the returns of each entry, for
    Monte Carlo.

    Args:
        thresholds: For a Box observation, one ascending list of bin edges per dimension. A value equal to an edge
            belongs to the upper bin, and an empty list ignores the dimension.
    """

    q: th.Tensor
    visits: th.Tensor
    kept: th.Tensor
    kept_episodes: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        thresholds: Sequence[Sequence[float]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(action_space, spaces.Discrete):
            raise ValueError(f"a table needs Discrete actions, got {action_space}")
        super().__init__(observation_space, action_space, **kwargs)
        self.first_action = int(action_space.start)
        if isinstance(observation_space, spaces.Discrete):
            if thresholds is not None:
                raise ValueError("thresholds are for Box observations: omit them for a Discrete observation space")
            self.thresholds = None
            self._first_state = int(observation_space.start)
            state_count = int(observation_space.n)
        elif _is_flat_box(observation_space):
            self.thresholds = _validate_thresholds(thresholds, spaces.flatdim(observation_space))
            bin_counts = [len(edges) + 1 for edges in self.thresholds]
            state_count = math.prod(bin_counts)
            # State indices are row-major: each edge that a value reaches adds the stride of its dimension.
            self._edges = np.concatenate(self.thresholds)
            self._edge_dimensions = np.repeat(np.arange(len(bin_counts)), np.array(bin_counts) - 1)
            self._edge_strides = np.array([math.prod(bin_counts[axis + 1 :]) for axis in self._edge_dimensions])
        else:
            raise ValueError(f"a table needs a Discrete or a flat Box observation, got {observation_space}")
        shape = (state_count, int(action_space.n))
        if math.prod(shape) > MAX_TABLE_SIZE:
            raise ValueError(
                f"a table of {state_count:,} states and {shape[1]} actions exceeds the limit of {MAX_TABLE_SIZE:,} "
                "entries: use fewer thresholds or a smaller space"
            )
        for name in ("q", "visits", "kept"):
            self.register_buffer(name, th.zeros(shape, dtype=th.float64))
        self.register_buffer("kept_episodes", th.tensor(0))

    def get_greedy_table(self) -> np.ndarray:
        """Return the table that `predict` uses."""
        return (self.kept if self.kept_episodes else self.q).numpy()

    def compute_state_indices(self, observations: np.ndarray) -> np.ndarray:
        """Return the row index in the table for each observation of a batch."""
        _reject_nan(observations)
        if self.thresholds is None:
            return observations.ravel().astype(np.int64) - self._first_state
        return (observations.take(self._edge_dimensions, axis=1) >= self._edges).dot(self._edge_strides)

    def _predict(self, observation: th.Tensor, deterministic: bool = False) -> th.Tensor:  # type: ignore[override]
        table = self.get_greedy_table()
        states = self.compute_state_indices(observation.numpy())
        if states.min() < 0 or states.max() >= len(table):
            raise ValueError(f"the observation is outside {self.observation_space}")
        return th.from_numpy(table[states].argmax(axis=1) + self.first_action)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "thresholds": self.thresholds}


def _validate_thresholds(thresholds: Any, dimension_count: int) -> list[list[float]]:
    """Return `thresholds` as lists of floats, if it has one finite, ascending list of bin edges per dimension."""
    expected = (
        f"one list of bin edges for each of the observation's {dimension_count} values, "
        f"such as {[[-1, 0, 1]] * min(dimension_count, 2)}"
    )
    try:
        edge_lists = [[float(edge) for edge in edges] for edges in thresholds]
    except TypeError, ValueError:
        raise ValueError(f"a Box observation needs thresholds: {expected}; got {thresholds!r}") from None
    if len(edge_lists) != dimension_count or not any(edge_lists):
        raise ValueError(
            f"thresholds must be {expected}; got {len(edge_lists)} lists with {sum(map(len, edge_lists))} edges"
        )
    for index, edges in enumerate(edge_lists):
        if not all(low < high for low, high in pairwise([-math.inf, *edges, math.inf])):
            raise ValueError(f"thresholds must be finite and sorted in ascending order, but list {index} is {edges}")
    return edge_lists
