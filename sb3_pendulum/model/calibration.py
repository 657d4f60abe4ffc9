"""The conversion between a rig's raw signals and the readings and actions of its model."""

import numpy as np

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import Array


def compute_eccentric_fraction(angles: Array) -> Array:
    """The fraction of an encoder's eccentricity that a reading includes: 0 at an angle of 0, and 1 at half a turn."""
    return 0.5 - 0.5 * np.cos(angles)


def apply_dead_band(command: Array, dead_band: Array) -> Array:
    """The part of `command` that is beyond ±`dead_band`, which is the part that has an effect."""
    return command - np.clip(command, -dead_band, dead_band)


class Calibration:
    """The calibration keys of `rig`. Readings are `[x, q1…qn]`, with one rig per column.

    A raw angle is `angle_zero + (q + angle_eccentricity × (1 - cos q) / 2) / angle_scale`, and a raw x is
    `position_zero + x / position_scale`.

    Attributes:
        dead_band: As a fraction of the full command. Only a voltage drive has one.
    """

    def __init__(self, rig: Rig) -> None:
        self._scales = np.r_[rig.position_scale, rig.angle_scale][:, None]
        self._zeros = np.r_[rig.position_zero, rig.angle_zero][:, None]
        self._eccentricities = np.r_[0, rig.angle_eccentricity][:, None]
        self.dead_band = rig.dead_band / rig.max_command

    def to_raw_readings(self, readings: np.ndarray, angle_errors: np.ndarray | float = 0.0) -> np.ndarray:
        """The raw signals for true `readings`. `angle_errors` are added to the angles before their scales apply."""
        measured = readings + self._eccentricities * compute_eccentric_fraction(readings)
        measured[1:] += angle_errors
        return self._zeros + measured / self._scales

    def apply_scales(self, raw_readings: Array) -> Array:
        """The readings with their zeros and scales applied. They still include the eccentricity."""
        readings = raw_readings - self._zeros if self._zeros.any() else raw_readings
        return readings * self._scales if (self._scales != 1).any() else readings
