"""From actions to the effort on the base: clipping, delay, lag and the speed limit, in that order."""

import numpy as np

from sb3_pendulum.model.actuator import (
    LagFilter,
    compute_delay_weights,
    compute_effort_bounds,
    count_steps,
    limit_effort,
)
from sb3_pendulum.model.base_joint import compute_base_parameters
from sb3_pendulum.model.rig_batch import RigBatch


class Actuators:
    """One actuator for each of `rigs`.

    Each integrator step gets the mean effort over its duration. That is exact if the delay is a whole number of
    integrator steps and there is no lag. Otherwise it preserves the impulse.

    Attributes:
        filtered_actions: The output of each actuator's lag.
    """

    def __init__(self, rigs: RigBatch, period: float, substeps: int, max_delay: float) -> None:
        count = len(rigs)
        self._period = period
        self._substeps = substeps
        self._has_lag = rigs["drive_lag"].any()
        self._has_speed_limit = np.isfinite(compute_base_parameters(rigs).speed_limit).any()
        self._max_effort, self._effort_per_speed, self._speed_limit = np.zeros((3, count))
        self._lag = LagFilter(np.zeros(count), np.zeros(count))
        # Newest first.
        self._action_history = np.zeros((1 + count_steps(max_delay, period), count))
        self._delay_weights = np.zeros((substeps, *self._action_history.shape))
        self.filtered_actions = np.zeros(count)
        self.set_rigs(np.arange(count), rigs)

    def set_rigs(self, indices: np.ndarray, rigs: RigBatch) -> None:
        """Give the actuators with these `indices` the parameters of `rigs`."""
        base = compute_base_parameters(rigs)
        step = self._period / self._substeps
        self._max_effort[indices] = base.max_effort[:, 0]
        if self._has_speed_limit:
            self._effort_per_speed[indices] = base.inertia[:, 0] / step
            self._speed_limit[indices] = base.speed_limit[:, 0]
        if self._has_lag:
            lag = LagFilter.from_time_constant(rigs["drive_lag"][:, 0], step)
            self._lag.decay[indices], self._lag.mean_decay[indices] = lag
        if len(self._action_history) > 1:
            self._delay_weights[..., indices] = compute_delay_weights(
                rigs["action_delay"][:, 0] / self._period,
                len(self._action_history),
                self._substeps,
                np.arange(self._substeps),
            )

    def reset_state(self, indices: np.ndarray) -> None:
        """Clear the delayed actions and the lag."""
        self._action_history[:, indices] = self.filtered_actions[indices] = 0

    def copy_state_from(self, other: Actuators) -> None:
        length = min(len(self._action_history), len(other._action_history))
        self._action_history[:length] = other._action_history[:length]
        self.filtered_actions[:] = other.filtered_actions

    def compute_efforts(self, actions: np.ndarray, speeds: np.ndarray, out: np.ndarray) -> None:
        """Advance by one period at these base `speeds`, and write the efforts to `out`, shaped `(substeps, count)`."""
        actions = np.minimum(np.maximum(actions, -1.0), 1.0)
        if len(self._action_history) == 1:
            out[...] = actions
        else:
            self._action_history[1:] = self._action_history[:-1]
            self._action_history[0] = actions
            np.add.reduce(self._delay_weights * self._action_history, axis=1, out=out)
        if self._has_lag:
            for row in out:
                self.filtered_actions, row[:] = self._lag.filter_action(self.filtered_actions, row)
        out *= self._max_effort
        if self._has_speed_limit:
            lower_bound, upper_bound = compute_effort_bounds(self._effort_per_speed, self._speed_limit, speeds)
            for row in out:
                row[:] = limit_effort(row, lower_bound, upper_bound)
                lower_bound -= row
                upper_bound -= row
