"""The limits of the drive itself: the rig's `max_slew_rate` and `max_current`."""

import numpy as np

from sb3_pendulum.model.calibration import Calibration
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.model.state import Array

#: `braking_action` assumes that the dead band and the bias leave at least this fraction of a limited current.
_MIN_CURRENT_FRACTION = 0.25


class DriveLimiter:
    """Keeps commands within the drive's limits. Commands and actions are fractions of the full command.

    Attributes:
        has_limits: Whether the rig has `max_slew_rate` or `max_current`.
        max_dead_band: The rig's dead band plus that of its standard imperfections.
        max_action: The bound on the action. It is 1 unless the slew rate is very low.
        braking_action: The effective action that is available at any speed.
    """

    def __init__(self, dynamics: PendulumDynamics) -> None:
        self._dynamics = dynamics
        rig = self._rig = dynamics.rig
        self.has_limits = bool(rig.max_slew_rate or rig.max_current)
        self.max_dead_band = Calibration(rig).dead_band + get_standard_imperfections(rig).dead_band
        self.max_action = self._compute_max_action()
        self.braking_action = min(self.max_action, self._compute_action_at_current_limit())

    def limit_command(
        self, command: Array, speed: Array, previous_command: Array | None, period_factor: Array
    ) -> Array:
        """`command` within `max_current` and `max_slew_rate`. Where they conflict, the slew rate has priority.

        Args:
            command: With any compensation of the dead band and the bias.
            speed: Of the base, which gives the back EMF.
            previous_command: The one that last left the controller, or None without `max_slew_rate`.
            period_factor: The control periods since then.
        """
        command = self.limit_current(command, speed)
        if self._rig.max_action_rate is None or previous_command is None:
            return command
        max_change = self._rig.max_action_rate * self._rig.period * period_factor
        return np.clip(command, previous_command - max_change, previous_command + max_change)

    def limit_stop(
        self, action: Array, next_speed: Array, speed: Array, previous_command: Array | None, period_factor: Array
    ) -> tuple[Array, Array]:
        """`limit_command` for the stop after a fault. `action` would change `speed` to `next_speed`.

        Returns:
            The command, and the speed after it.
        """
        command = action
        if self._rig.max_action_rate:
            # The ramp back to 0 has to end when the speed is 0, or the base would reverse.
            max_action = np.minimum(self.compute_ramp_action(abs(speed)), self.max_action)
            command = np.clip(command, -max_action, max_action)
        command = self.limit_command(command, speed, previous_command, period_factor)
        return command, next_speed + self._rig.period * self._dynamics.max_acceleration * (command - action)

    def limit_current(self, action: Array, speed: Array) -> Array:
        """`action` within `max_current`, at this `speed` of the base."""
        if (max_difference := self._rig.max_current_action) is None:
            return action
        assert self._rig.max_speed is not None
        back_emf = speed * (1 / self._rig.max_speed)
        return np.clip(np.clip(action, back_emf - max_difference, back_emf + max_difference), -1.0, 1.0)

    def compute_ramp_action(self, speed_change: Array) -> Array:
        """The action that changes the speed by `speed_change`, if it is held for a period and then ramps to 0."""
        assert self._rig.max_action_rate is not None
        rate = self._rig.max_action_rate
        max_change = rate * self._rig.period
        return np.sqrt(max_change**2 + (2 * rate / self._dynamics.max_acceleration) * speed_change) - max_change

    def _compute_max_action(self) -> float:
        """From rest, a ramp from u to -u at the rate r covers 2 a u³ / (3 r²).

        The bound keeps that within a third of the range, so that braking for one end never carries the base to the
        other.
        """
        if (rate := self._rig.max_action_rate) is None:
            return 1.0
        return min(1.0, (self._dynamics.base.position_limit * rate**2 / self._dynamics.max_acceleration) ** (1 / 3))

    def _compute_action_at_current_limit(self) -> float:
        """The effective action that `max_current` allows at any speed, or 1 without that key."""
        if (action := self._rig.max_current_action) is None:
            return 1.0
        losses = self.max_dead_band + abs(self._rig.force_bias) / self._dynamics.max_effort
        return max(action - losses, _MIN_CURRENT_FRACTION * action)
