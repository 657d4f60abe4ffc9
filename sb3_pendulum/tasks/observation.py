"""The layout of an observation: `x, v, cos θ…, sin θ…, ω…`, and then one task-specific value per link."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import STANDARD_GRAVITY, Rig
from sb3_pendulum.model.state import Array, State

# No valid simulation reaches this. Gymnasium's checker rejects infinite bounds.
_UNBOUNDED = 1e6


class ObservationFields(NamedTuple):
    """The fields of observations, each with values along the first axis and the batch along the second."""

    x: Array
    v: Array
    cos: Array
    sin: Array
    rates: Array
    #: The remaining rotation budget, or the goal.
    extra: Array


class _ObservedState(State):
    """A state whose angles are given by their cosines and sines."""

    def __init__(self, fields: ObservationFields) -> None:
        self.base_position, self.base_velocity, self.cos, self.sin, self.angular_velocities, _ = fields

    @cached_property
    def angles(self) -> Array:
        return np.arctan2(self.sin, self.cos)


def compute_observation_size(link_count: int) -> int:
    return 2 + 4 * link_count


def count_links(observation_size: int) -> int:
    return (observation_size - 2) // 4


def split_fields(observations: Array) -> ObservationFields:
    """Views of the fields of `observations`, which hold one observation per column."""
    n = count_links(observations.shape[0])
    cos, sin, rates = observations[2 : 2 + n], observations[2 + n : 2 + 2 * n], observations[2 + 2 * n : 2 + 3 * n]
    return ObservationFields(observations[:1], observations[1:2], cos, sin, rates, observations[2 + 3 * n :])


def compute_units(rig: Rig) -> ObservationFields:
    """The SI value that each field is divided by. The task fixes g at 9.81 m/s² here, whatever the rig's gravity."""
    base = create_base_joint(rig)
    speed = (STANDARD_GRAVITY * rig.mean_length) ** 0.5 / base.lever_arm
    return ObservationFields(base.position_limit, speed, 1.0, 1.0, (STANDARD_GRAVITY / rig.mean_length) ** 0.5, 1.0)


def compute_scale(rig: Rig) -> np.ndarray:
    """The column by which `encode_state` multiplies."""
    return 1 / _expand_fields(compute_units(rig), rig.links)[:, None]


def encode_state(state: State, extra: Array, scale: np.ndarray) -> Array:
    """One observation per column."""
    fields = [state.base_position, state.base_velocity, state.cos, state.sin, state.angular_velocities, extra]
    return np.concatenate(fields) * scale


def decode_state(observations: Array, scale: np.ndarray) -> tuple[State, Array]:
    """The inverse of `encode_state`: the state and the task-specific field."""
    fields = split_fields(observations * (1 / scale))
    return _ObservedState(fields), fields.extra


def create_observation_space(link_count: int, lowest_extra: float) -> spaces.Box:
    high = _expand_fields(ObservationFields(_UNBOUNDED, _UNBOUNDED, 1, 1, _UNBOUNDED, 1), link_count).astype(np.float32)
    low = -high
    low[-link_count:] = lowest_extra
    return spaces.Box(low, high)


def create_action_space() -> spaces.Box:
    return spaces.Box(-1, 1, (1,), np.float32)


def _expand_fields(values: ObservationFields, link_count: int) -> np.ndarray:
    return np.repeat(values, [1, 1] + [link_count] * 4)
