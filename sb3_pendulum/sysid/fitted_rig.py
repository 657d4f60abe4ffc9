"""From the final estimate to the rig that is written: its values, zeros, loop rate and uncertainty."""

import itertools
from collections.abc import Sequence

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.correlation import select_pairs
from sb3_pendulum.model.joint_coordinates import wrap_angles
from sb3_pendulum.model.rig import CALIBRATION_KEYS, LIMITS, PER_LINK, Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sysid.least_squares import LeastSquaresProblem
from sb3_pendulum.sysid.log_cleaning import CleanLog
from sb3_pendulum.sysid.log_reader import Log, list_angle_names
from sb3_pendulum.sysid.model_selection import Selection
from sb3_pendulum.sysid.parameters import FitModel
from sb3_pendulum.sysid.resampling import MIN_DECIMATION

#: The model error adds this fraction of a parameter's scale to its standard deviation, whatever the length of the logs.
_MIN_NORMALIZED_STD = 0.01
_MIN_WRITTEN_CORRELATION = 0.02
#: A smaller zero offset may differ after each start of the rig, and the controller finds it by itself.
_MIN_WRITTEN_ZERO = np.radians(4)
#: A measured rate replaces `control_rate` if their relative difference is in this range.
_RATE_CHANGE_RANGE = (0.002, 0.15)


def apply_selection(given: Rig, problem: LeastSquaresProblem, selection: Selection) -> Rig:
    """The fitted rig with its uncertainty. A link's key that was not fitted stays as in `given`, even if None."""
    fitted = problem.create_model(selection.estimate).rig
    indices = [index for index in np.flatnonzero(selection.is_fitted) if problem.parameters[index].key in LIMITS]
    parameters = [problem.parameters[index] for index in indices]
    covariance = selection.estimate.compute_covariance(selection.is_fitted)[np.ix_(indices, indices)]
    is_simulated = [parameter.key not in CALIBRATION_KEYS for parameter in parameters]
    covariance += np.diag(is_simulated) * _MIN_NORMALIZED_STD**2
    normalized_stds = np.sqrt(np.diag(covariance))
    fitted_keys = {parameter.key for parameter in parameters}
    # A link's inertia is fitted for its present centre of mass, so an earlier error of either no longer applies.
    replaced_keys = fitted_keys | {"link_com", "link_inertia"}
    uncertainty = {key: std for key, std in given.uncertainty.items() if key not in replaced_keys}
    correlation = select_pairs(given.correlation, uncertainty)
    for key in dict.fromkeys(parameter.key for parameter in parameters):
        stds = np.zeros(given.links if key in PER_LINK else 1)
        for parameter, std in zip(parameters, normalized_stds, strict=True):
            if parameter.key == key:
                stds[parameter.link or 0] = std * parameter.scale
        uncertainty[key] = _round_value(stds if key in PER_LINK else stds[0], significant_digits=4)
    names = [item.key if item.link is None else f"{item.key}_{item.link + 1}" for item in parameters]
    for i, j in itertools.combinations(np.flatnonzero(is_simulated), 2):
        coefficient = covariance[i, j] / normalized_stds[i] / normalized_stds[j]
        if abs(coefficient) >= _MIN_WRITTEN_CORRELATION:
            correlation.setdefault(names[i], {})[names[j]] = round(float(coefficient), 5)
    values = {
        key: _round_value(value, significant_digits=6)
        for key in LIMITS
        if (value := getattr(fitted, key)) != getattr(given, key)
        and (key in fitted_keys or key not in ("link_com", "link_inertia"))
    }
    return given.updated(**values, uncertainty=uncertainty, correlation=correlation)


def _round_value(value: float | Sequence[float] | np.ndarray, significant_digits: int) -> float | list[float]:
    rounded = [float(f"{item:.{significant_digits}g}") for item in np.atleast_1d(value)]
    return rounded if np.ndim(value) else rounded[0]


def compute_zero_offsets(model: FitModel, rig: Rig) -> np.ndarray:
    """Each log's angles when the chain hangs, with the scales of `model` and the zeros of `rig`."""
    return wrap_angles(np.array(model.rig.angle_scale) * (model.raw_zeros - rig.angle_zero))


def apply_zeros(rig: Rig, offsets: np.ndarray) -> tuple[Rig, list[str]]:
    """Return `rig` with the large zero offsets on which the logs agree, and a note where they disagree."""
    zeros = list(rig.angle_zero)
    notes = []
    for link, (name, column) in enumerate(zip(list_angle_names(rig.links), offsets.T, strict=True)):
        mean = np.angle(np.exp(1j * column).mean())
        if np.abs(wrap_angles(column - mean)).max() > _MIN_WRITTEN_ZERO:
            notes.append(
                f"The zero of {name} differs by {np.degrees(np.ptp(wrap_angles(column - mean))):.0f}° between the "
                "logs, so angle_zero stays as given. Start the encoder with the chain hanging at rest."
            )
        elif abs(mean) > _MIN_WRITTEN_ZERO:
            zero = zeros[link] + mean / rig.angle_scale[link]
            turn = 2 * np.pi / abs(rig.angle_scale[link])
            zeros[link] = round(zero - turn * np.rint(zero / turn) if abs(zero) > turn else zero, 5)
    if np.abs(zeros).max() > LIMITS["angle_zero"][1]:
        raise ValueError(f"the raw angles are {zeros} rad when the chain hangs, beyond the range of angle_zero")
    return rig.updated(angle_zero=zeros), notes


def apply_loop_rate(rig: Rig, logs: Sequence[CleanLog], clock_scale: float) -> tuple[Rig, list[str]]:
    """Return `rig` with the rate of the loop that sent the logs' commands, and a note if that is far from the given."""
    driven_logs = [log for log in logs if log.is_driven]
    if not driven_logs and clock_scale == 1:
        return rig, []
    interval = clock_scale * float(np.median([log.interval for log in driven_logs or logs]))
    rate = 1 / interval
    change = abs(np.log(rate / rig.control_rate))
    if change < _RATE_CHANGE_RANGE[0]:
        return rig, []
    if change < _RATE_CHANGE_RANGE[1]:
        return rig.updated(control_rate=float(f"{rate:.5g}")), []
    note = (
        f"control_rate is {rig.control_rate:g} Hz, but the commands were logged at {rate:.4g} Hz. It stays as given: "
        "change it if the loop runs at the rate of the logs."
    )
    if interval > MIN_DECIMATION * rig.period:
        note += " Otherwise log every period, since the drive was fitted to interpolated commands."
    return rig, [note]


def scale_base_resolution(rig: Rig, factor: float) -> dict[str, float]:
    """The change to `rig` with which a count of the base's encoder is `factor` times as large."""
    base = create_base_joint(rig)
    step = base.compute_resolution(RigBatch.from_rigs([rig])).item()
    return {base.resolution_key: float(f"{base.convert_resolution(factor * step):.6g}")}


def apply_resolutions(rig: Rig, given: Rig, logs: Sequence[Log]) -> Rig:
    """A column in counts was converted with a given resolution. If its scale changed, that resolution was wrong."""
    count_columns = {column for log in logs for column in log.count_columns}
    changes: dict[str, object] = {}
    if "x" in count_columns and (factor := abs(rig.position_scale / given.position_scale)) != 1:
        changes |= scale_base_resolution(rig, factor)
    if rig.encoder_counts:
        is_counted = [name in count_columns for name in list_angle_names(rig.links)]
        factors = np.where(is_counted, np.abs(np.divide(rig.angle_scale, given.angle_scale)), 1)
        changes["encoder_counts"] = rig.encoder_counts / factors
    return rig.updated(**changes)
