"""The finite differences of the readings, and the detection of an encoder's slip from them."""

from typing import NamedTuple

import numpy as np

from sb3_pendulum.control.fault_detection import JUMP_ANGLE
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.joint_coordinates import compute_reading_stds, wrap_angles
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import Array

#: A slip exceeds the sum of an angle, the angle that a knock adds in one period, and a multiple of the noise.
_MIN_SLIP_ANGLE = 0.04  # rad
_KNOCK_RATE = 8  # rad/s
_SLIP_READING_STDS = 20
#: It also exceeds the travel of all joints in this many periods: a call may be late, and a fast link whips another.
_LATE_PERIODS = 3


class Differences(NamedTuple):
    """The detector's memory, in the joint coordinates `[x, q1…qn]`.

    Attributes:
        readings: Of the latest step.
        rates: Their finite differences, without slips.
        step_count: The steps so far, up to the two that a second difference needs.
    """

    readings: Array
    rates: Array
    step_count: Array

    @property
    def has_rates(self) -> Array:
        return self.step_count > 1.5


class SlipDetector:
    """Finds a step in an angle that no link can make in one period, but that is too small to be a `READING_JUMP`.

    A single bad reading is two such steps, which cancel.

    Attributes:
        row_counts: The size of each field of the state.
    """

    def __init__(self, rig: Rig) -> None:
        self.row_counts = Differences(1 + rig.links, 1 + rig.links, 1)
        self._is_periodic = create_base_joint(rig).get_periodic_mask()
        noise = _SLIP_READING_STDS * compute_reading_stds(rig)[1:, None]
        self._min_slips = _MIN_SLIP_ANGLE + _KNOCK_RATE * rig.period + noise

    def update_differences(self, previous: Differences, readings: Array, period: Array) -> tuple[Differences, Array]:
        """The next state, and each angle's slip in the `period` since the last readings."""
        changes = wrap_angles(readings - previous.readings, self._is_periodic)
        expected_changes = period * previous.rates[1:]
        errors = changes[1:] - expected_changes
        min_slips = self._min_slips + _LATE_PERIODS * abs(expected_changes).sum(0)[None]
        has_slipped = previous.has_rates & (abs(errors) > min_slips) & (abs(errors) < JUMP_ANGLE)
        rates = np.concatenate([changes[:1], np.where(has_slipped, expected_changes, changes[1:])]) * (1 / period)
        step_count = np.where(previous.step_count > 0.5, 2.0, 1.0)
        return Differences(readings, rates, step_count), errors * has_slipped
