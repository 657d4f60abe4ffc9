"""The correction of readings and commands, by the rig's calibration keys and by errors that are estimated online."""

from typing import NamedTuple

import numpy as np

from sb3_pendulum.control.estimator import Estimate
from sb3_pendulum.model.calibration import Calibration, apply_dead_band, compute_eccentric_fraction
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import to_joint_coordinates
from sb3_pendulum.model.state import Array

#: The chain counts as half at rest at these rates and accelerations, in units of its fundamental frequency.
_REST_RATE = 0.5
_REST_ACCELERATION = 0.3
#: The zeros are known after this many time constants of their adaptation, which is one over that frequency.
_SETTLING_TIME_CONSTANTS = 2.5
#: The largest angle error that one step responds to, and the largest estimate of an eccentricity, in rad.
_MAX_ANGLE_ERROR = 0.1
_MAX_ECCENTRICITY = 0.1
#: The adaptation rates in 1/s, and the largest estimates as fractions of the full command.
_BIAS_RATE = 0.3
_DEAD_BAND_RATE = 1.0
_MAX_BIAS = 0.1
_MAX_DEAD_BAND = 0.2
#: The actions over which the compensation of the dead band, and its regressor, change sign.
_COMPENSATION_WIDTH = 0.02
_REGRESSOR_WIDTH = 0.1


class CalibrationState(NamedTuple):
    """The errors that are estimated in addition to the rig's keys. A field that a controller does not need is None.

    Attributes:
        zeros: Of each angle, in rad. That of link 1 includes the slope of the base.
        eccentricities: Of each angle, in rad.
        rest_time: The time at rest since the policy last acted, in time constants of the adaptation.
        bias: The action that is equivalent to a constant effort on the base, such as that of a slope.
        dead_band: As a fraction of the full command.
        hinge_position: For a rig with backlash, x at the first hinge.
    """

    zeros: Array | None
    eccentricities: Array | None
    rest_time: Array
    bias: Array | None
    dead_band: Array | None
    hinge_position: Array | None


class Calibrator:
    """Converts between the rig's raw signals and those of its model.

    Near an equilibrium, an error ε in a link's angle appears to the estimator as a constant torque -g h cos θ ε, for
    the link's moment h. So while the chain is nearly at rest, hanging or balanced, that torque is integrated into the
    angle's zero, or into its eccentricity if the joint is at half a turn. The unexplained effort on the base gives the
    bias and the dead band in the same way.

    Args:
        dynamics: Of the rig.
        is_adaptive: Whether to estimate errors. Otherwise it applies only the keys.

    Attributes:
        row_counts: The size of each field of the state.
    """

    def __init__(self, dynamics: PendulumDynamics, is_adaptive: bool) -> None:
        rig = self._rig = dynamics.rig
        self._dynamics = dynamics
        self._keys = Calibration(rig)
        self._eccentricities = np.array(rig.angle_eccentricity)[:, None]
        self._bias = (rig.force_bias or 0) / dynamics.max_effort
        self._half_backlash = rig.backlash / dynamics.base.lever_arm / 2
        self._to_joint_errors = to_joint_coordinates(np.eye(rig.links + 1))[1:, 1:] / (-rig.gravity * dynamics.moments)
        self._to_world_changes = np.tri(rig.links + 1, rig.links, -1)
        link_rows = rig.links if is_adaptive else 0
        self.row_counts = CalibrationState(
            zeros=link_rows,
            eccentricities=link_rows,
            rest_time=int(is_adaptive),
            bias=int(is_adaptive and rig.drive != "acceleration"),
            dead_band=int(is_adaptive and rig.drive == "voltage"),
            hinge_position=int(rig.backlash > 0),
        )

    def scale_readings(self, raw_readings: Array) -> Array:
        """The readings with the zeros and scales of the rig's keys applied."""
        return self._keys.apply_scales(raw_readings)

    def remove_slips(self, state: CalibrationState, slips: Array) -> CalibrationState:
        """`state` with zeros that follow the `slips` of the angles."""
        return state._replace(zeros=state.zeros + slips)

    def correct_readings(
        self, readings: Array, state: CalibrationState, is_first_step: Array
    ) -> tuple[Array, CalibrationState]:
        """The result of `scale_readings` without its other errors, and the next state."""
        position, angles = readings[:1], readings[1:]
        if state.hinge_position is not None:
            followed = np.clip(state.hinge_position, position - self._half_backlash, position + self._half_backlash)
            position = np.where(is_first_step, position, followed)
            state = state._replace(hinge_position=position)
        if state.zeros is not None:
            angles = angles - state.zeros
            angles = angles - (self._eccentricities + state.eccentricities) * compute_eccentric_fraction(angles)
        elif self._eccentricities.any():
            angles = angles - self._eccentricities * compute_eccentric_fraction(angles)
        return np.concatenate([position, angles]), state

    def is_settled(self, state: CalibrationState) -> Array:
        """Whether the zeros are known well enough for a swing."""
        return state.rest_time > _SETTLING_TIME_CONSTANTS

    def update_errors(
        self, state: CalibrationState, estimate: Estimate, readings: Array, action: Array, is_policy_active: Array
    ) -> tuple[CalibrationState, Estimate]:
        """The next state, and `estimate` shifted by the change of the correction, which is not a motion.

        `readings` are the result of `scale_readings`, and `action` is the one that last took effect.
        """
        if state.zeros is None:
            return state, estimate
        dynamics, period = self._dynamics, self._rig.period
        efforts = dynamics.compute_efforts(estimate.positions, estimate.disturbances)
        frequency = dynamics.fundamental_frequency
        rates = estimate.velocities[1:] * (1 / (_REST_RATE * frequency))
        accelerations = estimate.accelerations[1:] * (1 / (_REST_ACCELERATION * frequency**2))
        motion = (rates**2 + accelerations**2).sum(0)[None] * (1 / self._rig.links)
        gain = frequency * period / (1 + motion) ** 2
        errors = self._to_joint_errors @ (efforts[1:] * np.cos(estimate.positions[1:]))
        errors = gain * np.clip(errors, -_MAX_ANGLE_ERROR, _MAX_ANGLE_ERROR)
        fractions = compute_eccentric_fraction(readings[1:] - state.zeros)
        zero_changes = errors * (1 - fractions)
        eccentricities = np.clip(state.eccentricities + errors * fractions, -_MAX_ECCENTRICITY, _MAX_ECCENTRICITY)
        changes = zero_changes + (eccentricities - state.eccentricities) * fractions
        state = state._replace(
            zeros=state.zeros + zero_changes,
            eccentricities=eccentricities,
            rest_time=np.where(is_policy_active, 0.0, state.rest_time + gain),
        )
        if state.bias is not None:
            impulse = period * np.clip(efforts[:1] * (1 / dynamics.max_effort), -_MAX_DEAD_BAND, _MAX_DEAD_BAND)
            state = state._replace(bias=np.clip(state.bias + _BIAS_RATE * impulse, -_MAX_BIAS, _MAX_BIAS))
            if state.dead_band is not None:
                change = _DEAD_BAND_RATE * impulse * np.clip(action * (1 / _REGRESSOR_WIDTH), -1.0, 1.0)
                state = state._replace(
                    dead_band=np.clip(state.dead_band - change, -self._keys.dead_band, _MAX_DEAD_BAND)
                )
        return state, estimate._replace(positions=estimate.positions - self._to_world_changes @ changes)

    def compute_command(self, action: Array, state: CalibrationState) -> Array:
        """The command that is nearest to achieving `action`, as a fraction of the full one."""
        if (errors := self._get_drive_errors(state)) is None:
            return action
        bias, dead_band = errors
        command = action - bias
        return np.clip(command + dead_band * np.clip(command * (1 / _COMPENSATION_WIDTH), -1.0, 1.0), -1.0, 1.0)

    def compute_action(self, command: Array, state: CalibrationState) -> Array:
        """The action that `command` achieves."""
        if (errors := self._get_drive_errors(state)) is None:
            return command
        bias, dead_band = errors
        return apply_dead_band(command, dead_band) + bias

    def _get_drive_errors(self, state: CalibrationState) -> tuple[Array, Array] | None:
        """The bias and the dead band, from the keys and the estimates, or None if there are neither."""
        if state.bias is None and not (self._bias or self._keys.dead_band):
            return None
        return (
            self._bias if state.bias is None else self._bias + state.bias,
            self._keys.dead_band if state.dead_band is None else self._keys.dead_band + state.dead_band,
        )
