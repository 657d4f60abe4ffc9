"""The state estimator: from measured positions to the state, at present and after the delay."""

from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.actuator import LagFilter, compute_delay_weights, count_steps
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import compute_reading_stds, wrap_angles
from sb3_pendulum.model.modal_analysis import ModalAnalysis
from sb3_pendulum.model.state import Array, State

#: Estimated velocities are clipped to this, in SI units, so that they cannot grow without bound.
_MAX_VELOCITY = 300.0
#: At a reading error of this many rad or mean link lengths, the bandwidth is the fastest unstable mode's growth rate.
_REFERENCE_ERROR = 0.05
_MIN_ERROR = 1e-9
#: The bandwidth is at least this many times that growth rate, and at most this many times the control rate.
_MIN_BANDWIDTH_FACTOR = 2.5
_MAX_BANDWIDTH_FACTOR = 1.6
#: The largest products of the integration step with that growth rate, and with the highest damping rate.
_MAX_GROWTH_PER_STEP = 0.08
_MAX_DAMPING_PER_STEP = 0.7


class Estimate(NamedTuple):
    """Each field has one column per rig, and all but the last have one row per coordinate.

    Attributes:
        positions: `[x, θ…]`.
        velocities: `[v, ω…]`.
        accelerations: Of the latest integration step.
        disturbances: The part of the accelerations that the model does not explain.
        filtered_action: The output of the drive's lag.
    """

    positions: Array
    velocities: Array
    accelerations: Array
    disturbances: Array
    filtered_action: Array

    def to_state(self) -> State:
        return State(self.positions, self.velocities)


class _Interval(NamedTuple):
    """A time interval, divided into equal integration steps. `delay_weights` has one row vector per step."""

    step: float
    delay_weights: list[np.ndarray]
    lag: LagFilter


class Estimator:
    """An observer that predicts with the rig's dynamics, and corrects each coordinate with fixed gains.

    With the innovation e between reading and prediction, position, velocity and disturbance gain α e, β e / T and
    γ e / T². The gains put all three poles of the error at exp(-bandwidth × T). As in a Kalman filter, the bandwidth
    grows with the cube root of the sensors' precision.

    Attributes:
        history_length: The number of past actions that its methods take, newest first.
        bandwidth: Of each coordinate, in 1/s.
    """

    def __init__(self, dynamics: PendulumDynamics) -> None:
        rig = self._rig = dynamics.rig
        self._dynamics = dynamics
        self.history_length = 1 + count_steps(rig.action_delay, rig.period)
        errors = np.maximum(compute_reading_stds(rig), _MIN_ERROR) / np.r_[dynamics.base.length_scale, [1] * rig.links]
        growth_rate = ModalAnalysis(rig).growth_rates[0]
        bandwidth = growth_rate * np.maximum((_REFERENCE_ERROR / errors) ** (1 / 3), _MIN_BANDWIDTH_FACTOR)
        self.bandwidth = np.minimum(bandwidth, _MAX_BANDWIDTH_FACTOR / rig.period)
        pole = np.exp(-self.bandwidth * rig.period)[:, None]
        self._position_gain = 1 - pole**3
        self._velocity_gain = 1.5 * (1 - pole) ** 2 * (1 + pole) / rig.period
        self._disturbance_gain = (1 - pole) ** 3 / rig.period**2
        self._is_angle = dynamics.base.get_periodic_mask()
        max_step = min(_MAX_GROWTH_PER_STEP / growth_rate, _MAX_DAMPING_PER_STEP / max(dynamics.max_damping_rate, 1))
        self._previous_period = self._divide_interval(0, rig.period, max_step)
        self._delay = self._divide_interval(rig.period, rig.action_delay, max_step)

    def update_estimate(
        self, previous: Estimate, positions: Array, action_history: Array, period_factor: Array = 1.0
    ) -> tuple[Estimate, Array]:
        """The estimate `period_factor` periods after `previous`, given the measured `positions`, and the innovation."""
        prior = self._integrate_interval(previous, action_history, self._previous_period, period_factor)
        innovation = wrap_angles(positions - prior.positions, self._is_angle)
        estimate = Estimate(
            wrap_angles(prior.positions + self._position_gain * innovation, self._is_angle),
            np.clip(prior.velocities + self._velocity_gain * innovation, -_MAX_VELOCITY, _MAX_VELOCITY),
            prior.accelerations,
            prior.disturbances + self._disturbance_gain * innovation,
            prior.filtered_action,
        )
        return estimate, innovation

    def predict_delayed_state(self, estimate: Estimate, action_history: Array) -> Estimate:
        """The estimate for the time at which the next action takes effect."""
        return self._integrate_interval(estimate, action_history, self._delay)

    def get_applied_action(self, estimate: Estimate, action_history: Array) -> Array:
        """The action that the drive applied at the end of the period that led to `estimate`."""
        if self._rig.drive_lag:
            return estimate.filtered_action
        return self._previous_period.delay_weights[-1] @ action_history

    def compute_error_stds(self) -> np.ndarray:
        """The approximate standard deviations of the estimated positions and velocities, shaped `(2, 1 + links)`."""
        rig = self._rig
        stds = compute_reading_stds(rig) * np.sqrt(np.minimum(2 * self.bandwidth * rig.period, 1))
        return np.array([stds, stds * np.minimum(self.bandwidth, 1 / rig.period)])

    def _divide_interval(self, start: float, duration: float, max_step: float) -> _Interval:
        """`start` is measured from the time at which the newest action was issued."""
        rig = self._rig
        step_count = count_steps(duration, max_step)
        step = duration / step_count if step_count else max_step
        step_starts = start / step + np.arange(step_count)
        delay_periods = np.array([rig.action_delay / rig.period])
        weights = compute_delay_weights(delay_periods, self.history_length, rig.period / step, step_starts)
        return _Interval(step, list(weights.mT), LagFilter.from_time_constant(rig.drive_lag, step))

    def _integrate_interval(
        self, estimate: Estimate, action_history: Array, interval: _Interval, time_factor: Array = 1.0
    ) -> Estimate:
        """The midpoint rule. The first half step reuses the previous accelerations, to save an evaluation."""
        positions, velocities, accelerations, disturbances, filtered_action = estimate
        step = interval.step * time_factor
        half_step = step * 0.5
        for weights in interval.delay_weights:
            action = weights @ action_history
            if self._rig.drive_lag:
                filtered_action, action = interval.lag.filter_action(filtered_action, action)
            mid_positions = positions + half_step * velocities
            mid_velocities = velocities + half_step * accelerations
            accelerations = self._dynamics.compute_accelerations(mid_positions, mid_velocities, action) + disturbances
            velocities = velocities + step * accelerations
            positions = mid_positions + half_step * velocities
        return Estimate(positions, velocities, accelerations, disturbances, filtered_action)
