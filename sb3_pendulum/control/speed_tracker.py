"""The base's speed by dead reckoning, for a stepper's speed output and for the stop after a fault."""

import numpy as np

from sb3_pendulum.control.fault_detection import Fault
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import compute_reading_stds
from sb3_pendulum.model.state import Array

#: The rates at which the speed follows a measurement, in 1/s. The command of an acceleration drive determines its
#: speed almost exactly, so a slow rate suffices until a fault.
_ACCELERATION_DRIVE_RATE = 3
_MEASUREMENT_RATE = 20
#: A measurement that differs by this much has half the weight, in m/s. So a faulty sensor has little effect.
_ACCELERATION_DRIVE_TOLERANCE = 0.05
_MEASUREMENT_TOLERANCE = 0.3
#: The stop's time constant is at least this, and at least this many times the drive's latency.
_STOP_SECONDS = 0.05
_STOP_LATENCY_FACTOR = 3
#: Without the sign of x, a stop has failed if the measured speed is this many times the tracked one, plus noise.
_REMAINDER_FACTOR = 10
_NOISE_STDS = 5
#: The next attempt removes this fraction of it. With the wrong sign and then the right one, 64% remains.
_RETRY_FRACTION = 0.6


class SpeedTracker:
    """Integrates the actions, and corrects the result by those measurements of the speed that are plausible."""

    def __init__(self, dynamics: PendulumDynamics) -> None:
        rig = self._rig = dynamics.rig
        self._lever_arm = dynamics.base.lever_arm
        self._max_acceleration = dynamics.max_acceleration
        self._action_per_speed = dynamics.action_per_speed
        self._speed_limit = min(dynamics.speed_limit, 1e6)
        # The step that is exact for a constant action under viscous friction.
        damping_rate = max(dynamics.base_damping / dynamics.total_inertia, 1e-9)
        self._step = -np.expm1(-damping_rate * rig.period) / damping_rate
        self._speed_noise = _NOISE_STDS * compute_reading_stds(rig)[0] / rig.period
        latency = rig.action_delay + rig.drive_lag + rig.period / 2
        self._stop_time = max(_STOP_SECONDS, _STOP_LATENCY_FACTOR * latency)

    def update_speed(
        self, speed: Array, action: Array, estimated_speed: Array, has_moved: Array, period_factor: Array
    ) -> Array:
        """The speed after `action`, in normal operation. A reading of x that has not changed may be frozen."""
        speed = self._integrate_action(speed, action * period_factor)
        rate, tolerance = _MEASUREMENT_RATE, _MEASUREMENT_TOLERANCE
        if self._rig.drive == "acceleration":
            rate, tolerance = _ACCELERATION_DRIVE_RATE, _ACCELERATION_DRIVE_TOLERANCE
        return speed + self._compute_correction(estimated_speed - speed, rate, tolerance) * has_moved

    def compute_stop(
        self, speed: Array, measured_speed: Array, is_verified: Array, fault: Array
    ) -> tuple[Array, Array]:
        """The action that stops the base after `fault`, and the next speed.

        A `measured_speed` of 0 is ignored, since x may be frozen or stalled. Its sign is used only if `is_verified`,
        or after a fault in a link's wiring, which is found only where x responds normally.
        """
        is_stuck = _is_in_range(fault, Fault.DIRECTION_STUCK, Fault.DIRECTION_STUCK)
        has_sign = (is_verified & ~is_stuck) | _is_in_range(fault, Fault.ANGLE_REVERSED, Fault.ANGLE_ZERO_UPRIGHT)
        correction = self._compute_correction(measured_speed - speed, 0.5 / self._stop_time, _MEASUREMENT_TOLERANCE)
        remainder = abs(measured_speed)
        speed = speed + correction * ((remainder > 0) & has_sign)
        if self._rig.drive == "acceleration":
            # A direction that is stuck from the start looks like a reversed motor.
            is_reversed = _is_in_range(fault, Fault.MOTOR_REVERSED, Fault.POSITION_REVERSED)
            # x then shows only the magnitude of the drive's speed. If some remains after the stop, try the other sign.
            has_remainder = (is_stuck | is_reversed) & (remainder > _REMAINDER_FACTOR * abs(speed) + self._speed_noise)
            speed = np.where(has_remainder, np.where(speed > 0, -_RETRY_FRACTION, _RETRY_FRACTION) * remainder, speed)
        action = self.compute_braking_action(speed)
        return action, self._integrate_action(speed, action)

    def compute_braking_action(self, speed: Array) -> Array:
        """The action that brings `speed` to 0."""
        action = np.clip(speed * (-1 / (self._stop_time * self._max_acceleration)), -1.0, 1.0)
        if self._action_per_speed:
            # Viscous friction and back EMF also brake, so the drive supplies only the remainder.
            action = action + self._action_per_speed * speed
            action = np.where(action * speed < 0, action, 0.0)
        return action

    def _integrate_action(self, speed: Array, action: Array) -> Array:
        speed = speed + self._step * self._max_acceleration * (action - self._action_per_speed * speed)
        return np.clip(speed, -self._speed_limit, self._speed_limit)

    def _compute_correction(self, error: Array, rate: float, tolerance: float) -> Array:
        return min(rate * self._rig.period, 0.5) * error / (1 + (error * (self._lever_arm / tolerance)) ** 2)


def _is_in_range(fault: Array, first: Fault, last: Fault) -> Array:
    return abs(fault - (first + last) / 2) < (last - first + 1) / 2
