"""Detection of invalid inputs and implausible readings."""

from enum import IntEnum

import numpy as np

from sb3_pendulum.model.base_joint import BaseJoint
from sb3_pendulum.model.state import Array

#: Beyond this many radians, a float32 reading is coarser than 0.06°.
MAX_ANGLE = 16_000.0
_MAX_POSITION_FRACTION = 1.1
_GOAL_TOLERANCE = 0.01
#: An innovation is a jump if it exceeds both of two bounds. One is these offsets plus a multiple of the noise.
_JUMP_POSITION_FRACTION = 0.15
JUMP_ANGLE = 0.8  # rad
_JUMP_NOISE_STDS = 10
#: The other is the distance that these errors in velocity cover in one period.
_JUMP_VELOCITY = 5  # m/s
_JUMP_ANGULAR_VELOCITY = 30  # rad/s


class Fault(IntEnum):
    """The controller's `fault` output. A fault is latched until the memory is set to zeros."""

    NONE = 0
    INVALID_INPUT = 1
    READING_JUMP = 2
    POSITION_FROZEN = 3
    ANGLE_FROZEN = 4
    MOTOR_REVERSED = 5
    POSITION_REVERSED = 6
    ANGLE_REVERSED = 7
    ANGLE_ZERO_UPRIGHT = 8
    DRIVE_UNRESPONSIVE = 9
    DIRECTION_STUCK = 10
    NO_SWINGUP = 11


FAULT_DESCRIPTIONS = {
    Fault.INVALID_INPUT: "an input is not finite, or out of range",
    Fault.READING_JUMP: "a reading jumped further than the rig can move",
    Fault.POSITION_FROZEN: "the base moves, but the reading of its encoder does not change",
    Fault.ANGLE_FROZEN: "the reading of a link's encoder does not change, or the base has stalled under a step count",
    Fault.MOTOR_REVERSED: "the motor is reversed: change motor_sign, unless it turns in only one direction",
    Fault.POSITION_REVERSED: "the base's encoder is reversed: change the sign of position_scale",
    Fault.ANGLE_REVERSED: "a link's encoder is reversed: change its sign in angle_scale",
    Fault.ANGLE_ZERO_UPRIGHT: "a link's encoder is half a turn off (set angle_zero), or reversed if it was upright",
    Fault.DRIVE_UNRESPONSIVE: "the drive does not move the base: it is off, stalled or losing steps",
    Fault.DIRECTION_STUCK: "the motor has stopped reversing: check its direction signal",
    Fault.NO_SWINGUP: "the chain has not reached its goal in many attempts: check the rig file against the rig",
}


class FaultDetector:
    """Checks the inputs and the estimator's innovation. Arrays hold one rig per column."""

    def __init__(self, base: BaseJoint) -> None:
        rig = base.rig
        counts = [1, rig.links]
        max_position = min(_MAX_POSITION_FRACTION * base.end_stop, MAX_ANGLE)
        self._max_readings = np.repeat([max_position, MAX_ANGLE], counts)[:, None]
        offsets = np.array([_JUMP_POSITION_FRACTION * base.position_limit, JUMP_ANGLE])
        noise_bounds = offsets + _JUMP_NOISE_STDS * np.array([rig.position_noise, rig.angle_noise])
        velocity_bounds = rig.period * np.array([_JUMP_VELOCITY / base.lever_arm, _JUMP_ANGULAR_VELOCITY])
        self._max_innovation = np.repeat(np.maximum(noise_bounds, velocity_bounds), counts)[:, None]

    def sanitize_inputs(self, readings: Array, goal: Array | None) -> tuple[Array, Array | None, Array]:
        """`readings` and `goal` with finite values in place of invalid ones, and whether all were valid."""
        is_in_range = abs(readings) <= self._max_readings
        is_valid = is_in_range.min(0)[None] > 0.5
        if goal is not None:
            is_valid = is_valid & ((abs(abs(goal) - 1) < _GOAL_TOLERANCE).min(0)[None] > 0.5)
            goal = np.where(goal > 0, 1.0, -1.0)
        return np.where(is_in_range, readings, 0.0), goal, is_valid

    def detect_fault(self, is_valid: Array, innovation: Array) -> Array:
        has_jumped = (abs(innovation) - self._max_innovation).max(0)[None] > 0
        return np.where(is_valid, float(Fault.READING_JUMP) * has_jumped, float(Fault.INVALID_INPUT))
