"""The signs and scales of the links' encoders, and an acceleration drive's gain, from small moves of the base."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.link_regression import LinkRegression, RegressionResult
from sb3_pendulum.sysid.log_reader import Columns
from sb3_pendulum.sysid.resampling import resample_part

#: The factors that are tried on each further link, relative to the first: coarse ones, and then fine ones.
_COARSE_FACTORS = np.outer([1, -1], 2.0 ** (np.arange(-10, 11) / 2)).ravel()
_FINE_FACTORS = 2.0 ** (np.arange(-8, 9) / 24)
_SWEEP_COUNT = 2
#: The search starts with the first link's motion scaled to this RMS angle, at which it is linear.
_INITIAL_RMS_ANGLE = 0.1  # rad
_GAIN_ITERATIONS = 4
#: Backlash distorts the fastest motion, and would bias the factors. This is the deviation of a Gaussian filter.
_FILTER_POINTS = 10
#: The standard deviation of the filter on the acceleration and on its command, which hides the drive's delay.
_GAIN_FILTER_SECONDS = 0.04


class AngleFactors(NamedTuple):
    """The factor on each link's reading that explains the motion best, given x, and the relative residual with them."""

    factors: np.ndarray
    residual: float


def estimate_angle_factors(columns: Columns, rig: Rig) -> AngleFactors:
    """`columns` have a true x, and angles that are 0 when the chain hangs.

    The first link's equation compares gravity's term with that of ẍ, which gives the common factor of all angles. Each
    further link's compares its motion with that of the links below, whose lengths are known.
    """
    regression = LinkRegression(resample_part(columns, 0, False, rig), rig, _FILTER_POINTS)

    def fit_factors(factors: np.ndarray) -> RegressionResult:
        return regression.fit_coefficients(np.diag([1, *factors, 1]), np.zeros(rig.links))

    def normalize_factors(factors: np.ndarray) -> np.ndarray:
        for _ in range(_GAIN_ITERATIONS):
            factors = factors / (fit_factors(factors).position_gain or 1)
        return factors

    factors = np.full(rig.links, _INITIAL_RMS_ANGLE / columns["angle1"].std())
    for multipliers in [_COARSE_FACTORS] * _SWEEP_COUNT + [_FINE_FACTORS] * _SWEEP_COUNT:
        for is_selected in np.eye(rig.links, dtype=bool)[1:]:
            candidates = [np.where(is_selected, multiplier, 1) * factors for multiplier in multipliers]
            factors = min(candidates, key=lambda candidate: fit_factors(candidate).residual)
        factors = normalize_factors(factors)
    return AngleFactors(factors, fit_factors(factors).residual)


def estimate_acceleration_gain(columns: Columns) -> float:
    """The RMS acceleration of x, relative to that of an acceleration drive's commands."""
    period = np.diff(columns["time"]).mean()
    times = np.arange(columns["time"][0], columns["time"][-1], period)
    positions, commands = (np.interp(times, columns["time"], columns[name]) for name in ("x", "command"))
    signals = np.array([np.diff(positions, 2) / period**2, commands[1:-1]])
    accelerations, commands = gaussian_filter1d(signals, _GAIN_FILTER_SECONDS / period)
    return float(accelerations.std() / commands.std())
