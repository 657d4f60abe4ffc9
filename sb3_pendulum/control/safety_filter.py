"""The safety filter, which keeps the base within its position and speed limits."""

from dataclasses import dataclass

import numpy as np

from sb3_pendulum.control.drive_limiter import DriveLimiter
from sb3_pendulum.model.actuator import compute_effort_bounds, limit_effort
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.state import Array, State


@dataclass(frozen=True)
class SafetyTuning:
    """Every constant of `filter_action`. A planned policy stores the values that it was made with.

    Attributes:
        position_fraction: The fraction of the position limit that the base may use.
        min_position_fraction: The fraction that remains however large the margin for the links is.
        braking_fraction: The fraction of the drive's acceleration that the braking distance assumes.
        reaction_periods: The time constant with which the filter corrects the speed, in control periods.
        min_reaction_seconds: A lower bound on that time.
    """

    position_fraction: float = 0.95
    min_position_fraction: float = 0.4
    braking_fraction: float = 0.8
    reaction_periods: float = 2.0
    min_reaction_seconds: float = 0.01


class SafetyFilter:
    """Limits the action so that the base can always stop before its position limit.

    The links disturb a light base, but not the centroidal motion, which for a cart is that of the centre of mass. That
    is never further from the base than `Σ moment / mass`. So the filter brakes the centroidal motion: at a distance d
    from `position_limit`, its speed may be at most sqrt(2 b d), for the available deceleration b.

    `max_current` reduces b. Under `max_slew_rate` the deceleration takes time to build up, so the filter also predicts
    where the base would stop after that ramp, and starts the ramp when that is beyond `position_limit`.

    Attributes:
        position_limit: Of the centroidal motion. It is infinite for a base without end stops.
    """

    def __init__(self, dynamics: PendulumDynamics, tuning: SafetyTuning) -> None:
        self._dynamics = dynamics
        self._rig = dynamics.rig
        self._has_end_stops = dynamics.base.has_end_stops
        self._max_acceleration = dynamics.max_acceleration
        self._drive = DriveLimiter(dynamics)
        self._deceleration = tuning.braking_fraction * self._drive.braking_action * self._max_acceleration
        self._action_per_speed = dynamics.action_per_speed
        self._reaction_time = max(tuning.reaction_periods * self._rig.period, tuning.min_reaction_seconds)
        margin = (dynamics.inertia[:1, 1:] / dynamics.total_inertia).sum() + self._deceleration * self._reaction_time**2
        base_limit = dynamics.base.end_stop
        self.position_limit = max(
            tuning.position_fraction * base_limit - margin, tuning.min_position_fraction * base_limit
        )

    def needs_braking(self, state: State) -> np.ndarray:
        """For each rig, whether its speed is outside the safe range."""
        position, speed = self._compute_centroidal_motion(state)
        min_speed, max_speed = self._compute_speed_range(position)
        return ((speed > max_speed) | (speed < min_speed))[0]

    def filter_action(
        self,
        action: Array,
        state: State,
        filtered_action: Array,
        previous_action: Array | None = None,
        commanded_speed: Array | None = None,
    ) -> Array:
        """`action` within the limits, given the state and the lag's output at the time when it takes effect.

        With `previous_action`, it allows for the slew rate, to which `DriveLimiter` will then limit the command.
        With `commanded_speed`, the integral of an acceleration drive's actions, it brakes for whichever of that and the
        estimated speed is greater. A few short periods in a row can make the estimate a fifth too low.
        """
        dynamics = self._dynamics
        base_speed = state.base_velocity
        position, speed = self._compute_centroidal_motion(state)
        if self._rig.drive_lag:
            pending_speed = self._rig.drive_lag * self._max_acceleration * filtered_action
            base_speed = base_speed + pending_speed
            speed = speed + pending_speed
        if commanded_speed is not None:
            speed = np.where(abs(commanded_speed) > abs(speed), commanded_speed, speed)
        if np.isfinite(dynamics.speed_limit):
            gain = dynamics.base_inertia / (dynamics.max_effort * self._rig.period)
            action = limit_effort(action, *compute_effort_bounds(gain, dynamics.speed_limit, base_speed))
        if self._has_end_stops:
            safe_speeds = self._compute_speed_range(position)
            min_action, max_action = (self._compute_speed_correction(each - speed, base_speed) for each in safe_speeds)
            action = np.clip(action, min_action, max_action)
        action = np.clip(action, -self._drive.max_action, self._drive.max_action)
        if self._rig.max_action_rate and previous_action is not None:
            action = self._anticipate_ramp(action, previous_action, position, speed, base_speed)
        return self._drive.limit_current(action, state.base_velocity)

    def predict_speed(self, action: Array, state: State, filtered_action: Array) -> Array:
        """The centroidal speed after `action` has had its full effect."""
        pending_action = self._rig.period * action + self._rig.drive_lag * filtered_action
        return self._compute_centroidal_motion(state)[1] + self._max_acceleration * pending_action

    def _anticipate_ramp(
        self, action: Array, previous_action: Array, position: Array, speed: Array, base_speed: Array
    ) -> Array:
        """`action`, or full braking where it would leave too little distance or speed for the ramp."""
        assert self._rig.max_action_rate is not None
        max_change = self._rig.max_action_rate * self._rig.period
        next_action = np.clip(action, previous_action - max_change, previous_action + max_change)
        for sign in (1.0, -1.0) if self._has_end_stops else ():
            distance = self._compute_stopping_distance(sign * speed, sign * next_action)
            is_too_late = distance > np.maximum(self.position_limit - sign * position, 0.0)
            action = np.where(is_too_late, -sign * self._drive.max_action, action)
        if np.isfinite(speed_limit := self._dynamics.speed_limit):
            min_action = -self._drive.compute_ramp_action(np.maximum(speed_limit + base_speed, 0.0))
            max_action = self._drive.compute_ramp_action(np.maximum(speed_limit - base_speed, 0.0))
            action = np.clip(action, min_action, max_action)
        return action

    def _compute_stopping_distance(self, speed: Array, action: Array) -> Array:
        """An upper bound on the travel towards +x, if `action` is held for a period and then ramps to full braking."""
        assert self._rig.max_action_rate is not None
        jerk = self._rig.max_action_rate * self._max_acceleration
        acceleration = self._max_acceleration * action
        # The action does not change while the command crosses the dead band.
        hold_time = self._rig.period + 2 * self._drive.max_dead_band / self._rig.max_action_rate
        ramp_speed = speed + hold_time * acceleration
        discriminant = acceleration**2 + 2 * jerk * ramp_speed
        # The ramp ends at full braking, or earlier if the base stops.
        change = np.minimum(np.sqrt(np.maximum(discriminant, 0.0)), self._deceleration) + acceleration
        ramp_time = np.maximum(change * (1 / jerk), 0.0)
        final_speed = np.maximum(ramp_speed + ramp_time * (acceleration - jerk / 2 * ramp_time), 0.0)
        distance = (
            hold_time / 2 * (speed + ramp_speed)
            + ramp_time * (ramp_speed + ramp_time * (acceleration * 0.5 - jerk / 6 * ramp_time))
            + final_speed**2 * (0.5 / self._deceleration)
        )
        if not self._action_per_speed:
            return distance
        # Viscous friction and back EMF stop the base within a distance that is proportional to its momentum.
        push = np.maximum(acceleration, 0.0)
        undamped_speed = speed + push * (hold_time + push * (0.5 / jerk))
        coasting_distance = undamped_speed * (1 / (self._action_per_speed * self._max_acceleration))
        if self._rig.max_current:
            coasting_distance = coasting_distance + np.maximum(speed, 0.0) ** 2 * (0.5 / self._deceleration)
        return np.minimum(distance, coasting_distance)

    def _compute_centroidal_motion(self, state: State) -> tuple[Array, Array]:
        """The position includes the distance that is covered during the drive's lag."""
        if self._rig.drive == "acceleration":
            position, speed = state.base_position, state.base_velocity
        else:
            position, speed = self._dynamics.base.compute_centroidal_motion(state, self._dynamics.inertia)
        if self._rig.drive_lag:
            position = position + self._rig.drive_lag * speed
        return position, speed

    def _compute_speed_range(self, position: Array) -> tuple[Array, Array]:
        limit = self.position_limit
        return -self._compute_max_speed(limit + position), self._compute_max_speed(limit - position)

    def _compute_max_speed(self, distance: Array) -> Array:
        reaction_speed = self._deceleration * self._reaction_time
        return np.sqrt(np.maximum(reaction_speed**2 + 2 * self._deceleration * distance, 0.0)) - reaction_speed

    def _compute_speed_correction(self, speed_change: Array, base_speed: Array) -> Array:
        """The action that gives `speed_change` within the reaction time."""
        action = speed_change * (1 / (self._reaction_time * self._max_acceleration))
        return action + self._action_per_speed * base_speed if self._action_per_speed else action
