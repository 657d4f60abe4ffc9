"""A test of a log against the links' equations of motion that needs no parameters but their lengths.

Each link's equation is linear in a few nonnegative coefficients, whatever the masses are. So a hypothesis about the
readings is tested in under a millisecond: apply it, and compute the residual of a robust regression.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import nnls

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.resampling import MARGIN_POINTS, Segment, differentiate_signals

#: This many samples are drawn in proportion to the links' acceleration, and as many in proportion to the base's.
_SAMPLE_COUNT = 128
_DERIVATIVE_POINTS = 41
_CANDIDATE_STRIDE = 3
#: Motion within this range is linear, so any low-pass filter preserves its equations. A Gaussian one of this standard
#: deviation brings out the slow part, which tells balancing from hanging.
_MAX_LINEAR_RANGE = 0.4  # rad
_LINEAR_FILTER_POINTS = 14
_ROBUST_ITERATIONS = 3
#: A sample has half of its weight at this multiple of the median residual.
_OUTLIER_RATIO = 3


class RegressionResult(NamedTuple):
    """The best chain for one hypothesis.

    Attributes:
        residual: The RMS residual, relative to the known terms of the equations.
        position_gain: The factor on x that explains the first link best.
        position_significance: The RMS of the term of x in that link's equation, relative to its residual.
    """

    residual: float
    position_gain: float = 1.0
    position_significance: float = 0.0


class LinkRegression:
    """Samples of the motion in `segments`, which belong to one log.

    `filter_points` is the standard deviation of a Gaussian filter on them. By default only linear motion is filtered.

    Attributes:
        signals: The raw `[x, q1…qn, command]` and their first two derivatives, shaped `(3, 2 + links, samples)`.
        first_signals: Their values at the start of the log.
    """

    def __init__(self, segments: list[Segment], rig: Rig, filter_points: int | None = None) -> None:
        self._rig = rig
        self._base = create_base_joint(rig)
        angle_ranges = np.ptp(np.hstack([segment.readings[1:] for segment in segments]), axis=1)
        if filter_points is None:
            is_linear = (angle_ranges * np.abs(rig.angle_scale)).max() < _MAX_LINEAR_RANGE
            filter_points = _LINEAR_FILTER_POINTS if is_linear else 0
        candidates = np.concatenate([_differentiate_segment(segment, filter_points) for segment in segments], axis=2)
        activities = np.abs(candidates[2, 1:-1]).sum(axis=0), np.abs(candidates[2, 0])
        quantiles = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
        has_motion = True, np.ptp(candidates[0, 0]) > 1e-9
        sums = [activity.cumsum() for activity, is_used in zip(activities, has_motion, strict=True) if is_used]
        self.signals = candidates[..., np.concatenate([np.searchsorted(row, quantiles * row[-1]) for row in sums])]
        self.first_signals = np.r_[segments[0].readings[:, 0], 0]
        if len(sums) == 1:
            self.signals[1:, 0] = 0

    def fit_coefficients(self, transform: np.ndarray, zeros: np.ndarray) -> RegressionResult:
        """Fit to the signals `transform @ signals`, less `zeros` on the angles. The sign and scale of x are free."""
        rig = self._rig
        values, derivatives, second_derivatives = transform @ self.signals
        joint_angles, joint_rates = values[1:-1] - zeros[:, None], derivatives[1:-1]
        if not np.ptp(joint_angles, axis=1).all():
            return RegressionResult(np.inf)
        angles = np.pi + joint_angles.cumsum(axis=0)
        squared_rates = joint_rates.cumsum(axis=0) ** 2
        accelerations = second_derivatives[1:-1].cumsum(axis=0)
        cos, sin = np.cos(angles), np.sin(angles)
        # The acceleration of each link's far end relative to its hinge, per unit of length.
        horizontal = cos * accelerations - sin * squared_rates
        downward = sin * accelerations + cos * squared_rates
        squared_residual = squared_norm = 0.0
        for i in reversed(range(rig.links)):
            couplings = cos[i] * horizontal + sin[i] * downward
            gravity_term = rig.gravity * sin[i]
            base_term = self._base.lever_arm * second_derivatives[0] * cos[i]
            target = gravity_term - np.array(rig.link_length[:i]) @ couplings[:i]
            friction_terms = [joint_rates[i], *(-joint_rates[1 + i : 2 + i])]
            # These have their own coefficients, because they grow with the square of the unknown scale of x.
            centrifugal_terms = -(derivatives[0] ** 2) * cos[i] * sin if self._base.is_rotating else ()
            regressors = np.array([base_term, -base_term, *couplings[i:], *friction_terms, *centrifugal_terms])
            coefficients, residuals, weights = _fit_robustly(regressors, target)
            link_residual = weights @ residuals**2
            squared_residual += link_residual
            squared_norm += min(
                weights @ target**2, weights @ (gravity_term**2 + (rig.link_length[i] * accelerations[i]) ** 2)
            )
        gain = coefficients[0] - coefficients[1]
        significance = abs(gain) * np.sqrt(weights @ base_term**2 / max(link_residual, 1e-24))
        return RegressionResult(float(np.sqrt(squared_residual / max(squared_norm, 1e-24))), gain, float(significance))

    def correlate_commands(self) -> float:
        """The sum of the raw command's correlations with the velocity and the acceleration of the raw x."""
        signals = np.array([self.signals[0, -1], self.signals[1, 0], self.signals[2, 0]])
        return float(np.corrcoef(signals)[0, 1:].sum()) if np.ptp(signals, axis=1).all() else 0.0


def _differentiate_segment(segment: Segment, filter_points: int) -> np.ndarray:
    """Candidates for `LinkRegression.signals`."""
    commands = np.interp(segment.step * np.arange(len(segment)), segment.command_times, segment.commands)
    signals = np.vstack([segment.readings, commands])
    # Subtracting the first values keeps a constant signal exactly constant.
    changes = signals - signals[:, :1]
    if filter_points:
        changes = gaussian_filter1d(changes, filter_points, mode="nearest")
    derivatives = np.array([differentiate_signals(changes, i, segment.step, _DERIVATIVE_POINTS) for i in range(3)])
    derivatives[0] += signals[:, :1]
    return derivatives[..., MARGIN_POINTS:-MARGIN_POINTS:_CANDIDATE_STRIDE]


def _fit_robustly(regressors: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nonnegative least squares with Cauchy weights. Return the coefficients, the residuals and the weights."""
    weights = np.ones(len(target))
    for _ in range(_ROBUST_ITERATIONS):
        factors = np.sqrt(weights)
        coefficients, _ = nnls((regressors * factors).T, target * factors, maxiter=200)
        residuals = target - coefficients @ regressors
        squared = residuals**2
        median = np.partition(squared, len(squared) // 2)[len(squared) // 2]
        weights = 1 / (1 + squared / max(_OUTLIER_RATIO**2 * median, 1e-24))
    return coefficients, residuals, weights
