"""The signs, and the approximate scales and zeros, on which all logs agree. The fit starts from them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.joint_coordinates import wrap_angles
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.link_regression import LinkRegression
from sb3_pendulum.sysid.log_diagnostics import Diagnosis, diagnose_log, find_zeros
from sb3_pendulum.sysid.log_reader import list_angle_names

_MIN_ANGLE_RANGE = 1e-9  # rad
#: The regression determines the sign of x from this `position_significance`.
_MIN_POSITION_SIGNIFICANCE = 1
#: With a larger residual it determines only the sign, since errors in ẍ reduce the size of its coefficient.
_MAX_POSITION_RESIDUAL = 0.3
#: Within this factor of the given scale of x, the fit converges from that.
_MAX_POSITION_FACTOR = 1.3
#: Beyond this factor, x is in another unit.
_UNIT_FACTOR = 20
_COMMON_POSITION_UNITS = {"m": ("mm", "cm"), "rad": ("deg", "counts")}
#: The command is reversed if the mean result of `correlate_commands` is less than this.
_REVERSED_CORRELATION = -0.15


class CoarseCalibration(NamedTuple):
    """The starting point of the fit.

    Attributes:
        rig: The given rig with these signs and scales.
        raw_zeros: Each raw angle when the chain hangs, with one row per log.
        has_position_sign: Whether the motion of the base determines the angles' common sign.
    """

    rig: Rig
    raw_zeros: np.ndarray
    has_position_sign: bool


def find_coarse_calibration(
    logs: dict[int, LinkRegression], sample_whole_log: Callable[[int], LinkRegression], log_names: list[str], rig: Rig
) -> CoarseCalibration:
    """`logs` has the fitted segments of the logs with motion, by their index in `log_names`.

    Those segments may have too little motion to show a fault, so `sample_whole_log(index)` has to confirm it.

    Raises:
        ValueError: If a log has a fault that no calibration key corrects. The message names it.
    """
    diagnoses = _find_common_transform(logs, sample_whole_log, log_names, rig)
    best_index = max(diagnoses, key=lambda index: diagnoses[index].regression.position_significance)
    residual, position_gain, significance = diagnoses[best_index].regression
    has_position_sign = significance > _MIN_POSITION_SIGNIFICANCE
    if not has_position_sign:
        position_gain = 1.0
    elif residual > _MAX_POSITION_RESIDUAL:
        position_gain = np.sign(position_gain)
    if abs(np.log(abs(position_gain))) > np.log(_UNIT_FACTOR):
        base = create_base_joint(rig)
        examples = [f"{base.position_title} [{unit}]" for unit in _COMMON_POSITION_UNITS[base.position_unit]]
        raise ValueError(
            f"{log_names[best_index]}: {base.position_title} is {1 / abs(position_gain):.2g} times what the links' "
            f"motion implies: give its unit, as in {' or '.join(examples)}"
        )
    scales = np.diag(diagnoses[best_index].transform)[1:-1]
    raw_zeros = np.tile(rig.angle_zero, (len(log_names), 1))
    for index, diagnosis in diagnoses.items():
        # Of the zeros that are whole turns apart, that next to the readings depends least on the scale.
        mean_angles = scales * logs[index].signals[0, 1:-1].mean(axis=1)
        raw_zeros[index] = (mean_angles + wrap_angles(diagnosis.zeros - mean_angles)) / scales

    # The mirror image of a rig has the same logs. Of the two, keep the one that changes fewer parts.
    correlations = [correlation for log in logs.values() if (correlation := log.correlate_commands())]
    given_sign = rig.motor_sign * np.sign(rig.position_scale)
    is_command_reversed = bool(correlations) and given_sign * np.mean(correlations) < _REVERSED_CORRELATION
    position_scale, motor_sign = rig.position_scale, rig.motor_sign
    if position_gain < 0 and is_command_reversed:
        position_scale = -position_scale
    elif is_command_reversed:
        motor_sign = -motor_sign
    elif position_gain < 0 or (not has_position_sign and _is_mostly_reversed(scales / rig.angle_scale)):
        scales = -scales
    if abs(np.log(abs(position_gain))) > np.log(_MAX_POSITION_FACTOR):
        position_scale *= abs(position_gain)
    rig = rig.updated(position_scale=position_scale, angle_scale=scales, motor_sign=motor_sign)
    return CoarseCalibration(rig, raw_zeros, has_position_sign)


def _is_mostly_reversed(factors: np.ndarray) -> bool:
    """The first link decides a tie."""
    return bool(np.sign(factors).sum() + np.sign(factors[0]) / 2 < 0)


def _find_common_transform(
    logs: dict[int, LinkRegression], sample_whole_log: Callable[[int], LinkRegression], log_names: list[str], rig: Rig
) -> dict[int, Diagnosis]:
    """Diagnose the logs in turn. A log's correction is kept if the logs as a whole gain from it."""
    transform = np.diag([rig.position_scale, *rig.angle_scale, 1.0])
    diagnoses = {index: find_zeros(log, transform, rig) for index, log in logs.items()}
    for index, log in logs.items():
        ranges = zip(list_angle_names(rig.links), np.ptp(log.signals[0, 1:-1], axis=1), strict=True)
        if constant_names := [name for name, value_range in ranges if value_range < _MIN_ANGLE_RANGE]:
            raise ValueError(f"{log_names[index]}: {' and '.join(constant_names)} never changes: check that encoder")
        diagnosis = diagnose_log(log, transform, rig)
        if diagnosis.messages:
            diagnosis = diagnose_log(sample_whole_log(index), transform, rig)
        if diagnosis.messages:
            raise ValueError(f"{log_names[index]}: {'; and '.join(diagnosis.messages)}")
        if not np.allclose(diagnosis.transform, transform):
            alternatives = {index: find_zeros(log, diagnosis.transform, rig) for index, log in logs.items()}
            if _sum_log_residuals(alternatives) < _sum_log_residuals(diagnoses):
                transform, diagnoses = diagnosis.transform, alternatives
    return diagnoses


def _sum_log_residuals(diagnoses: dict[int, Diagnosis]) -> float:
    return sum(np.log(diagnosis.residual + 1e-12) for diagnosis in diagnoses.values())
