"""Robust nonlinear least squares over a rig's parameters and each log's zeros, by Gauss-Newton steps."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import lsq_linear

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.equations import RecordedMotion
from sb3_pendulum.sysid.parameters import FitModel, Parameter, create_model

# These three are fractions of a parameter's scale.
_FINITE_DIFFERENCE_STEP = 1e-6
_MAX_STEP = 2.0
_STEP_TOLERANCE = 3e-3
#: A step is also negligible if it is within this fraction of the parameter's standard deviation.
_STD_TOLERANCE = 0.2
_ZERO_SCALE = 0.1  # rad
#: A window has half of its weight at this multiple of the standard deviation of its log's residuals.
_OUTLIER_RATIO = 3
#: That standard deviation is at least this fraction of the acceleration of gravity.
_MIN_RELATIVE_STD = 1e-4
#: The drive's is at least this fraction of its RMS command. No drive fits its model better, however clean the log is.
_MIN_DRIVE_ERROR = 0.03
#: The standard deviation of a normal distribution, relative to its median absolute value.
STD_PER_MEDIAN = 1.48
_MAX_AUTOCORRELATION = 0.9
#: The standard deviation of the fraction of the residuals' norm that imitates the effect of any one parameter.
_SYSTEMATIC_FRACTION = 0.07


class Estimate(NamedTuple):
    """A point of the fit.

    Attributes:
        values: One for each parameter, whether it was free or not.
        raw_zeros: As in `FitModel`.
        information: The Fisher information of the values in units of their scales, with the zeros marginalized and
            without the prior. It is 0 for those that were not free.
        prior_precisions: That of each value's prior. It is 1 at the prior's mean, and falls in a heavy tail.
        residual_stds: The robust standard deviation of each row of the residuals, or 0 for one that was not used.
        residual_norm: The Euclidean norm of the weighted residuals.
    """

    values: np.ndarray
    raw_zeros: np.ndarray
    information: np.ndarray = np.zeros((0, 0))
    prior_precisions: np.ndarray = np.zeros(0)
    residual_stds: np.ndarray = np.zeros(0)
    residual_norm: float = 0.0

    def add_systematic_error(self) -> Estimate:
        """With less information. Errors of the model follow the motion, so longer logs do not average them out."""
        return self._replace(information=self.information / (1 + (_SYSTEMATIC_FRACTION * self.residual_norm) ** 2))

    def compute_covariance(self, is_free: np.ndarray, prior_weight: float = 1.0) -> np.ndarray:
        """Of the values in the mask `is_free`, in units of their scales. The others are fixed, and have 0."""
        block = np.ix_(is_free, is_free)
        covariance = np.zeros_like(self.information)
        covariance[block] = np.linalg.inv((self.information + np.diag(prior_weight * self.prior_precisions))[block])
        return covariance


class LeastSquaresProblem:
    """The fit of `parameters` of `rig` to `motion`."""

    def __init__(self, motion: RecordedMotion, rig: Rig, parameters: list[Parameter]) -> None:
        self.motion = motion
        self.rig = rig
        self.parameters = parameters
        columns = np.array([[item.given, item.scale, item.low, item.high] for item in parameters]).T
        self.given, self.scales, self._low, self._high = columns

    def get_index(self, key: str, link: int | None = None) -> int:
        return next(index for index, item in enumerate(self.parameters) if (item.key, item.link) == (key, link))

    def is_at_bound(self, estimate: Estimate) -> np.ndarray:
        return np.isclose(estimate.values, [self._low, self._high]).any(axis=0)

    def restrict_to_rig_keys(self) -> LeastSquaresProblem:
        """This problem without negative friction, which would stand for another `max_speed`."""
        key = create_base_joint(self.rig).damping_key
        parameters = [item._replace(low=0.0) if item.key == key else item for item in self.parameters]
        return LeastSquaresProblem(self.motion, self.rig, parameters)

    def create_model(self, estimate: Estimate) -> FitModel:
        return create_model(self.rig, self.parameters, estimate.values, estimate.raw_zeros)

    def fit_parameters(self, start: Estimate, is_free: np.ndarray, is_used: np.ndarray, max_steps: int) -> Estimate:
        """Fit the parameters of the mask `is_free`, and the zeros, to the residuals of the mask `is_used`."""
        free = np.flatnonzero(is_free)
        count = len(free)
        estimate = start._replace(values=np.clip(start.values, self._low, self._high))
        previous_step = np.zeros(count + start.raw_zeros.size)
        step_factor = 1.0
        for _ in range(max_steps):
            model = self.create_model(estimate)
            zero_scales = _ZERO_SCALE / np.abs(model.rig.angle_scale)
            residuals, jacobian = self._linearize_residuals(estimate, model, free, zero_scales)
            weights, residual_stds = self._compute_weights(residuals, is_used, model.rig)
            jacobian = sparse.diags_array(weights.ravel()) @ jacobian
            information = (jacobian.T @ jacobian).toarray()
            deviations = np.r_[
                ((estimate.values - self.given) / self.scales)[free],
                ((estimate.raw_zeros - start.raw_zeros) / zero_scales).ravel(),
            ]
            prior_precisions = np.r_[
                self._compute_prior_precisions(estimate.values)[free], np.ones(start.raw_zeros.size)
            ]
            gradient = jacobian.T @ (weights * residuals).ravel() + prior_precisions * deviations
            step, precision = self._solve_step(estimate, free, information + np.diag(prior_precisions), gradient)
            marginal_information = precision - np.diag(prior_precisions[:count])
            # The residuals have kinks, such as those of dry friction, across which full steps can oscillate.
            is_reversed = step @ information @ previous_step < 0
            step_factor = step_factor / 2 if is_reversed else min(1.0, 2 * step_factor)
            step *= min(step_factor, _MAX_STEP / np.abs(step).max(initial=1e-12))
            previous_step = step
            full_information = np.zeros((len(is_free), len(is_free)))
            full_information[np.ix_(free, free)] = marginal_information
            raw_zeros = estimate.raw_zeros + zero_scales * step[count:].reshape(start.raw_zeros.shape)
            values = self._apply_step(estimate.values, free, step[:count])
            residual_norm = float(np.linalg.norm(weights * residuals))
            estimate = Estimate(
                values,
                raw_zeros,
                full_information,
                self._compute_prior_precisions(values),
                residual_stds,
                residual_norm,
            )
            if np.abs(step).max() < _STEP_TOLERANCE or step @ information @ step < _STD_TOLERANCE**2:
                break
        return estimate

    def _compute_prior_precisions(self, values: np.ndarray) -> np.ndarray:
        """Friction and delay may be far from their priors, and must not distort the links then. So those are Cauchy."""
        is_cauchy = [item.key not in ("link_com", "link_inertia") for item in self.parameters]
        return 1 / (1 + is_cauchy * ((values - self.given) / self.scales) ** 2)

    def _linearize_residuals(
        self, estimate: Estimate, model: FitModel, free: np.ndarray, zero_scales: np.ndarray
    ) -> tuple[np.ndarray, sparse.csr_array]:
        """The residuals, and their Jacobian in the free parameters and then the zeros, in units of their scales."""
        motion = self.motion
        kinematics = motion.compute_kinematics(model)
        link_residuals, reactions = motion.compute_link_terms(model, kinematics)
        residuals = np.vstack([motion.compute_drive_residuals(model, kinematics, reactions), link_residuals])
        columns = np.zeros((len(free), *residuals.shape))
        for column, index in zip(columns, free, strict=True):
            next_value = estimate.values[index] + _FINITE_DIFFERENCE_STEP * self.scales[index]
            step = -_FINITE_DIFFERENCE_STEP if next_value > self._high[index] else _FINITE_DIFFERENCE_STEP
            values = self._apply_step(estimate.values, np.array([index]), np.array([step]))
            perturbed = self.create_model(estimate._replace(values=values))
            if self.parameters[index].is_drive:
                column[0] = (motion.compute_drive_residuals(perturbed, kinematics, reactions) - residuals[0]) / step
            else:
                column[:] = (motion.compute_residuals(perturbed) - residuals) / step
        # A residual depends only on the zeros of its own log, so one perturbation serves all logs.
        link_count = len(zero_scales)
        zero_columns = [
            motion.compute_residuals(model._replace(raw_zeros=model.raw_zeros + _FINITE_DIFFERENCE_STEP * offsets))
            - residuals
            for offsets in np.diag(zero_scales)
        ]
        indices = link_count * np.tile(motion.log_indices, len(residuals))[:, None] + np.arange(link_count)
        zero_jacobian = sparse.csr_array(
            (
                np.stack(zero_columns, axis=-1).ravel() / _FINITE_DIFFERENCE_STEP,
                indices.ravel(),
                link_count * np.arange(residuals.size + 1),
            ),
            (residuals.size, model.raw_zeros.size),
        )
        parameter_jacobian = sparse.csr_array(columns.reshape(len(free), residuals.size).T)
        return residuals, sparse.hstack([parameter_jacobian, zero_jacobian], format="csr")

    def _compute_weights(self, residuals: np.ndarray, is_used: np.ndarray, rig: Rig) -> tuple[np.ndarray, np.ndarray]:
        """Cauchy weights, reduced to the effective sample size of residuals that follow an AR(1) process."""
        min_stds = _MIN_RELATIVE_STD * compute_raw_gravity(rig)
        min_stds[0] = max(min_stds[0], _MIN_DRIVE_ERROR * self.motion.measure_commanded_acceleration(rig))
        stds = np.ones_like(residuals)
        log_indices = self.motion.log_indices
        for windows in np.split(np.arange(len(log_indices)), 1 + np.flatnonzero(np.diff(log_indices))):
            for row, min_std in enumerate(min_stds):
                if len(used := windows[is_used[row, windows]]):
                    stds[row, windows] = max(STD_PER_MEDIAN * np.median(np.abs(residuals[row, used])), min_std)
        squared_ratios = (residuals / stds / _OUTLIER_RATIO) ** 2
        # Whatever disturbs one hinge disturbs all.
        squared_ratios[1:] = squared_ratios[1:].mean(axis=0)
        weights = is_used / stds / np.sqrt(1 + squared_ratios)
        weighted = weights * residuals
        variances = np.maximum((weighted**2).sum(axis=1), 1e-12)
        correlations = np.clip((weighted[:, 1:] * weighted[:, :-1]).sum(axis=1) / variances, 0, _MAX_AUTOCORRELATION)
        row_stds = np.exp((is_used * np.log(stds)).sum(axis=1) / np.maximum(is_used.sum(axis=1), 1))
        return weights * np.sqrt((1 - correlations) / (1 + correlations))[:, None], row_stds * is_used.any(axis=1)

    def _solve_step(
        self, estimate: Estimate, free: np.ndarray, precision: np.ndarray, gradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The step within the bounds, and the precision of the free parameters after the zeros are eliminated."""
        count = len(free)
        zero_responses = np.linalg.solve(precision[count:, count:], np.c_[precision[count:, :count], gradient[count:]])
        reductions = precision[:count, count:] @ zero_responses
        marginal_precision = precision[:count, :count] - reductions[:, :-1]
        factor = np.linalg.cholesky(marginal_precision)
        target = -np.linalg.solve(factor, gradient[:count] - reductions[:, -1])
        bounds = ((np.array([self._low, self._high]) - estimate.values) / self.scales)[:, free]
        step = lsq_linear(factor.T, target, tuple(bounds), method="bvls").x if count else np.zeros(0)
        return np.r_[step, -zero_responses @ np.r_[step, 1]], marginal_precision

    def _apply_step(self, values: np.ndarray, free: np.ndarray, step: np.ndarray) -> np.ndarray:
        changes = np.zeros(len(values))
        changes[free] = step * self.scales[free]
        # The dynamics are linear in c and I + m c². So a step follows a straight line in those.
        for link, mass in enumerate(self.rig.link_mass):
            if (index := self.get_index("link_inertia", link)) in free:
                changes[index] -= mass * changes[self.get_index("link_com", link)] ** 2
        return np.clip(values + changes, self._low, self._high)


def compute_raw_gravity(rig: Rig) -> np.ndarray:
    """The acceleration of gravity in the raw units of each row of the residuals."""
    accelerations = np.r_[create_base_joint(rig).gravity, rig.gravity / np.array(rig.link_length)]
    return accelerations / np.abs([rig.position_scale, *rig.angle_scale])
