"""The decision which parameters the data determine, and which optional effects they show."""

from typing import NamedTuple

import numpy as np

from sb3_pendulum.sysid.least_squares import Estimate, LeastSquaresProblem

#: A parameter is undetermined if its standard deviation is at least this fraction of its scale.
_MAX_NORMALIZED_STD = 0.5
#: A difference from a default is significant from this many standard deviations.
SIGNIFICANT_STD_COUNT = 3
#: The factor by which the residuals may grow when the undetermined parameters are reset to their defaults.
_MAX_RESIDUAL_GROWTH = 1.15
#: With this weight on the priors, a covariance is that of the data alone.
WEAK_PRIOR_WEIGHT = 1e-3
#: The linear equations have only the ratio of these. Each alone rests on small terms, which other errors can imitate.
_GEOMETRY_KEYS = ("position_scale", "angle_scale", "arm_length")
_MAX_ROUND_COUNT = 3
_MAX_STEP_COUNT = 10


class Selection(NamedTuple):
    """The final fit.

    Attributes:
        estimate: The parameters that were not fitted have their defaults.
        is_fitted: A mask of the parameters.
        is_undetermined: Those that the data do not determine. One that is also fitted is known only with others.
    """

    estimate: Estimate
    is_fitted: np.ndarray
    is_undetermined: np.ndarray


def select_parameters(
    problem: LeastSquaresProblem, start: Estimate, is_free: np.ndarray, is_used: np.ndarray
) -> Selection:
    """Fit the parameters of the mask `is_free`, then reset those that the data do not support, and fit the others."""
    defaults = np.array([parameter.default for parameter in problem.parameters])
    is_optional = np.array([parameter.min_change is not None for parameter in problem.parameters])

    def fit_subset(estimate: Estimate, mask: np.ndarray) -> Estimate:
        estimate = estimate._replace(values=np.where(mask, estimate.values, defaults))
        return problem.fit_parameters(estimate, mask, is_used, _MAX_STEP_COUNT)

    full_estimate = estimate = fit_subset(start, is_free)
    is_kept = is_free
    for _ in range(_MAX_ROUND_COUNT):
        # A parameter that only the prior determines, such as the scale of one link, would hide the effects.
        is_fixed = _find_undetermined(problem, estimate, is_kept & ~is_optional)
        is_insignificant = _find_insignificant(problem, estimate, is_kept & ~is_fixed)
        if not is_insignificant.any():
            break
        is_kept = is_kept & ~is_insignificant
        estimate = fit_subset(estimate, is_kept)

    is_undetermined = _find_undetermined(problem, estimate, is_kept)
    is_fitted = is_kept & ~is_undetermined
    if is_undetermined.any():
        reduced = fit_subset(estimate, is_fitted)
        if (reduced.residual_stds <= _MAX_RESIDUAL_GROWTH * estimate.residual_stds).all():
            estimate = reduced
        else:
            # The defaults are too inaccurate for the other parameters to compensate.
            is_fitted = is_kept
    for index in np.flatnonzero(is_free & ~is_kept):
        is_included = is_fitted | (np.arange(len(is_free)) == index)
        variance = full_estimate.compute_covariance(is_included)[index, index]
        is_undetermined[index] = variance > _MAX_NORMALIZED_STD**2 / (1 + _MAX_NORMALIZED_STD**2)
    return Selection(estimate, is_fitted, is_undetermined | ~is_free)


def _find_undetermined(problem: LeastSquaresProblem, estimate: Estimate, is_free: np.ndarray) -> np.ndarray:
    """Some parameters are determined only in combination, so the least certain is fixed until all others are."""
    changes = np.abs(estimate.values - [parameter.default for parameter in problem.parameters]) / problem.scales
    is_remaining = is_free.copy()
    while True:
        stds = np.sqrt(np.abs(np.diag(estimate.compute_covariance(is_remaining, WEAK_PRIOR_WEIGHT))))
        stds[changes > SIGNIFICANT_STD_COUNT * stds] = 0
        stds *= np.sqrt(estimate.prior_precisions)
        if stds.max() < _MAX_NORMALIZED_STD:
            return is_free & ~is_remaining
        is_remaining[stds.argmax()] = False


def _find_insignificant(problem: LeastSquaresProblem, estimate: Estimate, is_free: np.ndarray) -> np.ndarray:
    """Backward elimination of the optional parameters, on the normal approximation of the posterior."""
    parameters = problem.parameters
    changes = (estimate.values - [parameter.default for parameter in parameters]) / problem.scales
    min_changes = np.array([parameter.min_change or 0 for parameter in parameters]) / problem.scales
    is_optional = np.array([parameter.min_change is not None for parameter in parameters])
    is_geometry = np.array([parameter.key in _GEOMETRY_KEYS for parameter in parameters])
    is_length = np.array([parameter.key == "arm_length" for parameter in parameters])
    systematic_estimate = estimate.add_systematic_error()
    is_remaining = is_free.copy()
    while len(candidates := np.flatnonzero(is_remaining & is_optional)):
        covariance = estimate.compute_covariance(is_remaining)
        systematic_covariance = systematic_estimate.compute_covariance(is_remaining)
        variances = np.where(is_geometry, np.diag(systematic_covariance), np.diag(covariance))
        ratios = (np.abs(changes) * (np.abs(changes) > min_changes))[candidates] / np.sqrt(variances[candidates])
        if ratios.min() > SIGNIFICANT_STD_COUNT:
            break
        # A measured length is slightly wrong more often than an encoder's resolution, so it is eliminated last.
        index = candidates[np.lexsort([ratios, is_length[candidates], ratios > SIGNIFICANT_STD_COUNT])[0]]
        changes = changes - covariance[index] / covariance[index, index] * changes[index]
        is_remaining[index] = False
    return is_free & ~is_remaining
