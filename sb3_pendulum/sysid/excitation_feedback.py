"""The feedback that keeps the base on an excitation's reference, and the check that stops it if that fails."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.base_joint import BaseJoint, create_base_joint
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.rig import Rig

_MAX_NATURAL_FREQUENCY = 7.0  # rad/s
_DAMPING_RATIO = 0.7
#: The largest product of the natural frequency and the loop's delay.
_MAX_DELAY_PHASE = 0.25  # rad
#: The delay and lag that a rig may have beyond those in its file.
_UNMODELED_DELAY_SECONDS = 0.02
#: The gains assume at most this multiple of the inertia that the base has at high frequency, where the links lag.
_MAX_INERTIA_RATIO = 1.5
#: The error limit at the start and its maximum, as fractions of the base's position limit.
_INITIAL_ERROR_FRACTION = 0.05
_MAX_ERROR_FRACTION = 0.35
#: In between, the limit grows by this multiple of the reference's largest excursion so far.
_ERROR_GROWTH_FACTOR = 1.5


class TrackingError(RuntimeError):
    """The base is further from its reference than the error limit allows. The drive must be stopped."""

    def __init__(self, step: int, error: float, limit: float) -> None:
        super().__init__(step, error, limit)
        self.step = step
        self.error = error
        self.limit = limit

    def __str__(self) -> str:
        return (
            f"at step {self.step}, x is {self.error:.3g} from x_reference, and error_limit is {self.limit:.3g}: stop "
            "the drive. Check motor_sign, position_scale and position_zero, and that the drive is enabled"
        )


class FeedbackGains(NamedTuple):
    """The command per unit of position error, and per unit of speed error."""

    position: float
    speed: float


@dataclass(frozen=True, eq=False)
class Excitation:
    """Commands with the motion that they should cause. All are raw signals, and each array has one value per period.

    Attributes:
        rig: The rig that it is for.
        commands: The feedforward commands, in the drive's unit.
        position_references: The expected reading of x before each command is sent.
        speed_references: The expected difference between that reading and the previous one, per second.
        error_limits: The largest distance of x from its reference at which the excitation may continue.
        gains: They are negative if either the motor or the base's encoder is reversed.
    """

    rig: Rig
    commands: np.ndarray
    position_references: np.ndarray
    speed_references: np.ndarray
    error_limits: np.ndarray
    gains: FeedbackGains

    @classmethod
    def from_motion(cls, dynamics: PendulumDynamics, commands: np.ndarray, positions: np.ndarray) -> Excitation:
        """The excitation for raw `commands` that move a base without delay through `positions`, which are not raw."""
        rig = dynamics.rig
        times = rig.period * np.arange(len(positions))
        # Holding a command for a period delays it by half of that.
        positions = np.interp(times - rig.action_delay - rig.drive_lag - rig.period / 2, times, positions)
        gains = compute_feedback_gains(dynamics)
        gain_factor = rig.motor_sign * rig.position_scale
        return cls(
            rig,
            commands,
            position_references=rig.position_zero + positions / rig.position_scale,
            speed_references=np.diff(positions, prepend=0) / rig.period / rig.position_scale,
            error_limits=_compute_error_limits(positions, dynamics.base.position_limit) / abs(rig.position_scale),
            gains=FeedbackGains(gain_factor * gains.position, gain_factor * gains.speed),
        )

    def __len__(self) -> int:
        return len(self.commands)

    def compute_command(self, step: int, position: float, speed: float, previous_command: float | None = None) -> float:
        """The raw command to send at `step`, within the drive's range, `max_current` and `max_slew_rate`.

        Args:
            step: The number of control periods since the start.
            position: The raw reading of x. That of an arm that turns freely may be wrapped.
            speed: Its difference from the previous reading, per second.
            previous_command: What was sent at the previous step, or 0. Only a rig with `max_slew_rate` needs it.

        Raises:
            TrackingError: If `position` is beyond the error limit, or is NaN.
        """
        rig = self.rig
        error = self._wrap_difference(float(self.position_references[step] - position))
        if not abs(error) <= self.error_limits[step]:
            raise TrackingError(step, abs(error), float(self.error_limits[step]))
        if not np.isfinite(speed):
            raise ValueError(f"speed must be a finite number, got {speed}")
        if self._base.is_periodic:
            speed = self._wrap_difference(speed * rig.period) / rig.period
        speed_error = self.speed_references[step] - speed
        command = self.commands[step] + self.gains.position * error + self.gains.speed * speed_error
        if rig.max_current_action and rig.max_speed:
            back_emf = rig.motor_sign * rig.position_scale * speed / rig.max_speed * rig.max_command
            command = _clip_around(command, back_emf, rig.max_current_action * rig.max_command)
        if rig.max_slew_rate:
            if previous_command is None:
                raise ValueError("a rig with max_slew_rate needs previous_command, which is 0 at step 0")
            command = _clip_around(command, previous_command, rig.max_slew_rate * rig.period)
        return float(_clip_around(command, 0, rig.max_command))

    @cached_property
    def _base(self) -> BaseJoint:
        return create_base_joint(self.rig)

    def _wrap_difference(self, difference: float) -> float:
        """The difference of two raw readings of x, less any whole turns of an arm that turns freely."""
        if not (self._base.is_periodic and np.isfinite(difference)):
            return difference
        return math.remainder(difference, 2 * math.pi / self.rig.position_scale)

    def to_columns(self) -> dict[str, np.ndarray]:
        """The columns of the file that `excite` writes, by title."""
        return {
            "time": self.rig.period * np.arange(len(self)),
            "command": self.commands,
            "x_reference": self.position_references,
            "speed_reference": self.speed_references,
            "position_gain": np.full(len(self), self.gains.position),
            "speed_gain": np.full(len(self), self.gains.speed),
            "error_limit": self.error_limits,
        }


def compute_feedback_gains(dynamics: PendulumDynamics) -> FeedbackGains:
    """The gains of a PD loop on the base that stays stable with an unmodeled delay and twice the expected gain."""
    rig = dynamics.rig
    # Holding the command and differencing the readings each add half a period.
    delay = rig.action_delay + rig.drive_lag + rig.period + _UNMODELED_DELAY_SECONDS
    frequency = min(_MAX_NATURAL_FREQUENCY, _MAX_DELAY_PHASE / delay)
    inertia = min(dynamics.total_inertia, _MAX_INERTIA_RATIO / np.linalg.inv(dynamics.inertia)[0, 0])
    # Viscous friction and back EMF damp the loop without delay, so they allow a stiffer one.
    stiffness = inertia * frequency**2 + dynamics.base_damping * frequency / 2
    damping = 2 * _DAMPING_RATIO * frequency * inertia
    command_per_effort = rig.max_command / dynamics.max_effort
    return FeedbackGains(float(command_per_effort * stiffness), float(command_per_effort * damping))


def _compute_error_limits(positions: np.ndarray, position_limit: float) -> np.ndarray:
    """A wrong sign makes the loop diverge at once. The limit starts low, so that it stops a base that is still slow."""
    excursions = np.maximum.accumulate(np.abs(positions))
    limits = _INITIAL_ERROR_FRACTION * position_limit + _ERROR_GROWTH_FACTOR * excursions
    return np.minimum(limits, _MAX_ERROR_FRACTION * position_limit)


def _clip_around(value: float, center: float, max_difference: float) -> float:
    return min(max(value, center - max_difference), center + max_difference)
