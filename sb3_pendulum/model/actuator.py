"""The actuator model: a delay, a first-order lag and a speed limit. The simulator and the controller both use it."""

import math
from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.state import Array

_MIN_LAG_STEPS = 1e-12


def count_steps(duration: float, step: float) -> int:
    """The number of steps that cover `duration`, with a tolerance for rounding."""
    return math.ceil(duration / step - 1e-9)


def compute_delay_weights(
    delay_periods: np.ndarray, history_length: int, steps_per_period: float, step_starts: np.ndarray
) -> np.ndarray:
    """The fraction of each integrator step during which each past action is applied.

    Args:
        delay_periods: The delay of each rig, in control periods.
        history_length: The number of actions, newest first. The newest is issued at time 0.
        steps_per_period: The control period, in integrator steps.
        step_starts: The start time of each step, in integrator steps.

    Returns:
        Weights shaped `(steps, history_length, rigs)`.
    """
    onsets = (delay_periods - np.arange(history_length)[:, None]) * steps_per_period - step_starts[:, None, None]
    return np.maximum(np.minimum(onsets + steps_per_period, 1) - np.maximum(onsets, 0), 0)


class LagFilter(NamedTuple):
    """A first-order lag, discretized exactly for an input that is constant during each step.

    Attributes:
        decay: The fraction of the difference between output and input that remains at the end of a step.
        mean_decay: The mean of that fraction over the step.
    """

    decay: np.ndarray
    mean_decay: np.ndarray

    @classmethod
    def from_time_constant(cls, time_constant: np.ndarray | float, step: float) -> LagFilter:
        lag_steps = np.maximum(time_constant / step, _MIN_LAG_STEPS)
        return cls(np.exp(-1 / lag_steps), -lag_steps * np.expm1(-1 / lag_steps))

    def filter_action(self, filtered_action: Array, action: Array) -> tuple[Array, Array]:
        """The output at the end of a step that starts at `filtered_action`, and its mean over that step."""
        difference = filtered_action - action
        return action + self.decay * difference, action + self.mean_decay * difference


def compute_effort_bounds(effort_per_speed: Array, speed_limit: Array, speed: Array) -> tuple[Array, Array]:
    """The efforts that change `speed` to `-speed_limit` and to `speed_limit` in one step."""
    return -effort_per_speed * (speed_limit + speed), effort_per_speed * (speed_limit - speed)


def limit_effort(effort: Array, lower_bound: Array, upper_bound: Array) -> Array:
    """Clip `effort` to those bounds. Beyond its speed limit a drive stops pushing, but does not brake."""
    return np.minimum(np.maximum(effort, np.minimum(lower_bound, 0.0)), np.maximum(upper_bound, 0.0))
