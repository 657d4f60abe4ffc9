"""From what `check` has measured to the mistakes in the wiring or the rig file, and the keys that correct them."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from sb3_pendulum.hardware.compatibility import RANGE_TOLERANCE
from sb3_pendulum.hardware.scale_estimation import estimate_acceleration_gain, estimate_angle_factors
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.joint_coordinates import wrap_angles
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.fitted_rig import scale_base_resolution
from sb3_pendulum.sysid.log_reader import Columns, list_angle_names

#: Small moves determine a scale to a few percent. `identify` corrects an error below this fraction.
_SCALE_TOLERANCE = 0.1
#: A factor within this fraction of a power of two is exactly that, as when pulses are taken for counts.
_POWER_OF_TWO_TOLERANCE = 0.06
_MAX_RESIDUAL = 0.3
_MAX_SWAP_RESIDUAL_RATIO = 0.7
#: A link has moved if its reading spans this many counts.
_MIN_COUNT_RANGE = 4
_MIN_ZERO_ERROR = np.radians(2)
#: The range is shortened to the travel between the end switches if that is less than this fraction of it.
_MIN_RANGE_FRACTION = 0.99


class Finding(NamedTuple):
    """A mistake, and the changes to the rig's keys that correct it. Without changes, the user has to correct it."""

    message: str
    changes: dict[str, Any] | None = None

    def __str__(self) -> str:
        return "; ".join([self.message, *(f"{key} = {value}" for key, value in (self.changes or {}).items())])


class WiringMeasurements(NamedTuple):
    """What homing and the small moves have shown, in the rig file's own resolutions.

    Attributes:
        polarity: 1 if a positive raw command increases the base's count, and otherwise -1.
        measured_range: Between the end switches, or None without them.
        rest_angles: The raw angles of the hanging chain.
        time: Of each step of the moves.
        displacements: Each reading's distance from the middle or from hanging, with the sign of its count.
        commands: Raw.
    """

    polarity: int
    measured_range: float | None
    rest_angles: np.ndarray
    time: np.ndarray
    displacements: np.ndarray
    commands: np.ndarray


def compute_range_factor(rig: Rig, measured_range: float | None) -> float:
    """The factor on x that makes the travel between the end switches the rig's range, or 1 if they nearly agree."""
    if measured_range is None:
        return 1.0
    return _round_factor(2 * create_base_joint(rig).position_limit / measured_range, RANGE_TOLERANCE)


def diagnose_wiring(rig: Rig, measurements: WiringMeasurements) -> list[Finding]:
    """The mistakes in the signs, scales and zeros of `rig`."""
    names = list_angle_names(rig.links)
    count_ranges = np.ptp(measurements.displacements[1:], axis=1) * np.array(rig.encoder_counts) / (2 * np.pi)
    if frozen_links := np.flatnonzero(count_ranges < _MIN_COUNT_RANGE).tolist():
        return [
            Finding(f"the reading of link {index + 1} does not change: check its encoder's wires and its hinge")
            for index in frozen_links
        ]
    columns: Columns = {
        "time": measurements.time,
        "command": measurements.commands,
        **dict(zip(["x", *names], measurements.displacements, strict=True)),
    }
    position_factor = compute_range_factor(rig, measurements.measured_range)
    scaled_columns = columns | {"x": position_factor * columns["x"]}
    factors, residual = estimate_angle_factors(scaled_columns, rig)
    if finding := _diagnose_residual(rig, scaled_columns, factors, residual):
        return [finding]
    # The first link agrees with either the range or the given resolution of x. The other one is wrong.
    if position_factor != 1:
        first_factor = abs(factors[0])
        if abs(np.log(first_factor / position_factor)) < abs(np.log(first_factor)):
            position_factor = 1.0
            factors, _ = estimate_angle_factors(columns, rig)
        if _round_factor(abs(factors[0])) != 1:
            base = create_base_joint(rig)
            keys = f"{base.range_key}, {base.resolution_key} and encoder_counts"
            return [Finding(f"no two of {keys} agree with each other, so at least two are wrong: measure them again")]
    return [
        *_diagnose_signs(rig, measurements.polarity, np.sign(factors)),
        *_diagnose_base(rig, measurements.measured_range, position_factor),
        *_diagnose_links(rig, measurements, np.abs(factors)),
        *_diagnose_drive(rig, columns),
    ]


def _diagnose_residual(rig: Rig, columns: Columns, factors: np.ndarray, residual: float) -> Finding | None:
    """Wrong scales can imitate two swapped encoders. So if a scale seems wrong, each swap is tried as well."""
    if residual > _MAX_RESIDUAL or any(_round_factor(abs(factor)) != 1 for factor in factors):
        for first, second in combinations(list_angle_names(rig.links), 2):
            swapped_columns = columns | {first: columns[second], second: columns[first]}
            if estimate_angle_factors(swapped_columns, rig).residual < _MAX_SWAP_RESIDUAL_RATIO * residual:
                return Finding(f"the encoders of {first} and {second} are swapped: exchange them in wiring.h")
    if residual > _MAX_RESIDUAL:
        return Finding(
            f"no signs and scales explain the links' motion (the residual is {residual:.0%}): check link_length, and "
            "that the chain swings freely"
        )
    return None


def _round_factor(factor: float, tolerance: float = _SCALE_TOLERANCE) -> float:
    if abs(np.log(factor)) < np.log1p(tolerance):
        return 1.0
    power = 2.0 ** np.rint(np.log2(factor))
    return float(power if abs(factor / power - 1) < _POWER_OF_TWO_TOLERANCE else factor)


def _diagnose_signs(rig: Rig, polarity: int, angle_signs: np.ndarray) -> Iterator[Finding]:
    """`angle_signs` are those for a positive scale of x."""
    is_reversed = np.r_[1, polarity, angle_signs] != np.sign([rig.position_scale, rig.motor_sign, *rig.angle_scale])
    # The mirror image of a rig behaves like it. Of the two, take the one that changes fewer parts.
    if is_reversed.mean() > 0.5:
        is_reversed = ~is_reversed
    if is_reversed[0]:
        yield Finding("the base's encoder is reversed", {"position_scale": -rig.position_scale})
    if is_reversed[1]:
        yield Finding("the motor is reversed", {"motor_sign": -int(rig.motor_sign)})
    if is_reversed[2:].any():
        scales = np.where(is_reversed[2:], -1, 1) * rig.angle_scale
        yield Finding(f"the encoder of {_format_links(is_reversed[2:])} is reversed", {"angle_scale": scales.tolist()})


def _diagnose_base(rig: Rig, measured_range: float | None, position_factor: float) -> Iterator[Finding]:
    base = create_base_joint(rig)
    if measured_range is None:
        return
    given_range = 2 * base.position_limit
    travel = f"{measured_range:.3g} {base.position_unit} between the end switches"
    if position_factor != 1:
        yield Finding(
            f"x reads {travel}, and {base.range_key} is {given_range:g}: the scale of x is wrong",
            scale_base_resolution(rig, position_factor),
        )
    elif not _MIN_RANGE_FRACTION <= measured_range / given_range <= 1 + RANGE_TOLERANCE:
        yield Finding(f"there are {travel}, not {given_range:g}", {base.range_key: round(measured_range, 4)})


def _diagnose_links(rig: Rig, measurements: WiringMeasurements, factors: np.ndarray) -> Iterator[Finding]:
    factors = np.array([_round_factor(factor) for factor in factors])
    if factors[0] != 1 and measurements.measured_range is None:
        yield Finding(
            f"relative to x, link 1 reads {1 / factors[0]:.3g} times its angle. Without end switches either scale "
            f"may be wrong: check {create_base_joint(rig).resolution_key} with a ruler, and encoder_counts by turning "
            "the link once"
        )
        return
    if (factors != 1).any():
        ratios = " and ".join(f"{1 / factor:.3g}" for factor in factors[factors != 1])
        yield Finding(
            f"the encoder of {_format_links(factors != 1)} reads {ratios} times its angle",
            {"encoder_counts": np.rint(np.array(rig.encoder_counts) / factors).astype(int).tolist()},
        )
    scales = np.abs(rig.angle_scale)
    zeros = factors * measurements.rest_angles
    # An incremental encoder's zero is found at each start, and is then the given one.
    has_zero_error = np.abs(wrap_angles(scales * (measurements.rest_angles - rig.angle_zero))) > _MIN_ZERO_ERROR
    if has_zero_error.any():
        zeros = np.where(has_zero_error, wrap_angles(scales * zeros) / scales, rig.angle_zero)
        yield Finding(
            f"the zero of {_format_links(has_zero_error)} is not at hanging", {"angle_zero": zeros.round(4).tolist()}
        )


def _diagnose_drive(rig: Rig, columns: Columns) -> Iterator[Finding]:
    if rig.drive == "acceleration" and (gain := _round_factor(estimate_acceleration_gain(columns))) != 1:
        yield Finding(
            f"the drive accelerates {gain:.3g} times as much as commanded: divide STEPS_PER_COUNT in wiring.h by "
            "that, and check that the motor loses no steps"
        )


def _format_links(is_selected: np.ndarray) -> str:
    return " and ".join(f"link {index + 1}" for index in np.flatnonzero(is_selected))
