"""The given values that a fit keeps, checked against the data. Each contradiction is named by its key."""

from collections.abc import Sequence

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.least_squares import Estimate, LeastSquaresProblem
from sb3_pendulum.sysid.log_reader import Log
from sb3_pendulum.sysid.model_selection import SIGNIFICANT_STD_COUNT, WEAK_PRIOR_WEIGHT
from sb3_pendulum.sysid.parameters import compute_max_bias

#: `max_speed` is contradicted if the data need this factor on it.
_MIN_SPEED_FACTOR = 1.05
_MAX_INERTIA_FACTOR = 1.8
#: A change of a scale by more than this fraction has to be attributable to one sensor.
_MIN_AMBIGUOUS_CHANGE = 0.1
#: A position or a command may reach this multiple of its limit.
_RANGE_TOLERANCE = 1.03
#: A motion whose middle is this close to an end, as a fraction of the position limit, was measured from that end.
_END_TOLERANCE = 0.3


def _estimate_effort_gain(problem: LeastSquaresProblem, estimate: Estimate, is_free: np.ndarray) -> float:
    """The drive's true effort relative to the given one, or 1 if the difference is not significant."""
    rig = problem.rig
    model = problem.create_model(estimate)
    index = problem.get_index("effort_gain")
    std = problem.scales[index] * np.sqrt(estimate.compute_covariance(is_free)[index, index])
    if abs(model.effort_gain) <= SIGNIFICANT_STD_COUNT * std:
        return 1.0
    gain = float(np.exp(model.effort_gain))
    if rig.links == 1 and rig.drive != "acceleration":
        # One link shows only the ratio of the effort to its moment.
        gain *= PendulumDynamics(rig).moments.item() / PendulumDynamics(model.rig).moments.item()
    return gain if abs(np.log(gain)) > (problem.parameters[index].min_change or 0) else 1.0


def check_drive(problem: LeastSquaresProblem, estimate: Estimate, is_free: np.ndarray) -> tuple[Rig, list[str]]:
    """Return the problem's rig with the drive's limits that `estimate` implies, and a note on each contradiction.

    Raises:
        ValueError: If an acceleration drive does not deliver its commands, which no key corrects.
    """
    rig = problem.rig
    base = create_base_joint(rig)
    model = problem.create_model(estimate)
    gain = _estimate_effort_gain(problem, estimate, is_free)
    if rig.drive == "acceleration":
        if gain != 1:
            raise ValueError(
                f"the base accelerates {gain:.2f} times as much as commanded, so max_acceleration is not delivered: "
                f"correct the drive's steps per {base.position_unit} in the firmware, or the unit of command"
            )
        return rig, []
    effort = getattr(rig, base.effort_key)
    unit = rig.get_unit(base.effort_key)
    notes = []
    if gain != 1:
        notes.append(
            f"{base.effort_key} contradicts the data: the links' reaction on the base implies about "
            f"{gain * effort:.3g} {unit} at full command, not {effort:g} {unit}. Otherwise link_mass or link_com is "
            "wrong by that factor. "
            + (
                "The fitted rig has the implied value."
                if rig.drive == "voltage"
                else f"The fitted rig describes the motion in the logs' own unit of command, not in true {unit}."
            )
        )
    if rig.drive != "voltage" or rig.max_speed is None or model.rig.max_speed is None:
        return rig, notes
    max_speed = rig.max_speed
    if model.rig.max_speed > _MIN_SPEED_FACTOR * max_speed:
        # Limits that were measured at full command are lower than the motor's by the dead band's share.
        dead_band_factor = 1 / (1 - model.rig.dead_band / rig.max_command)
        max_speed = max(model.rig.max_speed, dead_band_factor * max_speed)
        gain = dead_band_factor if gain == 1 else gain
        notes.append(
            f"max_speed contradicts the data: the base is less damped than its back EMF alone implies. The fitted rig "
            f"has max_speed = {max_speed:.3g} {rig.get_unit('max_speed')} and {base.effort_key} = "
            f"{gain * effort:.3g} {unit}, as without a dead band."
        )
    fitted_inertia = getattr(model.rig, base.inertia_key)
    changes = {base.effort_key: gain * effort, base.inertia_key: gain * fitted_inertia, "max_speed": max_speed}
    return rig.updated(**changes) if notes else rig, notes


def check_scales(problem: LeastSquaresProblem, estimate: Estimate, is_free: np.ndarray, given: Rig) -> None:
    """Small swings show only the ratio of the scales of x and of the angles.

    Raises:
        ValueError: If that ratio is wrong, and `estimate` cannot tell which of the two is, or if a scale is beyond
            the range of the fit.
    """
    for parameter, is_at_bound in zip(problem.parameters, problem.is_at_bound(estimate), strict=True):
        if is_at_bound and parameter.key in ("position_scale", "angle_scale"):
            raise ValueError(
                f"{parameter.name} is wrong by more than the fit can correct: check the column's unit, and the "
                "encoder's resolution"
            )
    indices = [problem.get_index("position_scale"), problem.get_index("angle_scale", 0)]
    if not is_free[indices[0]]:
        return
    factors = np.abs(estimate.values[indices] / [given.position_scale, given.angle_scale[0]])
    # The arm's length is accurate enough to decide. So it counts as known, and its fitted change as one of x's scale.
    factors[0] *= create_base_joint(problem.create_model(estimate).rig).lever_arm / create_base_joint(given).lever_arm
    change = abs(np.log(factors[0] / factors[1]))
    is_free = is_free & [parameter.key != "arm_length" for parameter in problem.parameters]
    # The drive's priors favour one answer, but are too rough to decide.
    covariance = estimate.add_systematic_error().compute_covariance(is_free, WEAK_PRIOR_WEIGHT)[
        np.ix_(indices, indices)
    ]
    relative_scales = problem.scales[indices] / estimate.values[indices]
    covariance *= np.outer(relative_scales, relative_scales)
    ratio_std = np.sqrt(covariance.trace() - 2 * covariance[0, 1])
    is_significant = change > max(_MIN_AMBIGUOUS_CHANGE, SIGNIFICANT_STD_COUNT * ratio_std)
    if is_significant and SIGNIFICANT_STD_COUNT * np.sqrt(covariance.diagonal().min()) > change / 2:
        raise ValueError(
            f"either position_scale has to be multiplied by {factors[0] / factors[1]:.2f}, or angle_scale divided by "
            "that. The swings are too small to tell which: add a free swing that is released above the horizontal"
        )


def check_inertia(rig: Rig, expected_rig: Rig) -> list[str]:
    """A note if the fitted `rig` has a base that is much heavier or lighter than expected."""
    base = create_base_joint(rig)
    key = base.inertia_key
    if not (expected := getattr(expected_rig, key)):
        return []
    if abs(np.log(ratio := getattr(rig, key) / expected)) < np.log(_MAX_INERTIA_FACTOR):
        return []
    return [
        f"{key} contradicts the data: the fit gives {ratio:.2g} times the given value. The motor's rotor adds to it. "
        f"Otherwise {base.effort_key} is wrong by that factor, which the fitted rig compensates for."
    ]


def check_commands(rig: Rig, logs: Sequence[Log]) -> list[str]:
    """A note if the logs have commands beyond the drive's range."""
    magnitudes = np.abs(np.concatenate([log.columns.get("command", np.zeros(1)) for log in logs]))
    if (peak := np.percentile(magnitudes, 99)) < _RANGE_TOLERANCE * rig.max_command:
        return []
    return [
        f"{rig.command_key} is {rig.max_command:g} {rig.command_unit}, but the logs have commands of "
        f"{peak:.3g}. They were clipped: unless the drive does that too, correct this key or the unit of command."
    ]


def check_range(rig: Rig, positions: np.ndarray) -> tuple[Rig, list[str]]:
    """Return `rig` with a `position_zero` that puts the corrected `positions` within its range, and any note."""
    base = create_base_joint(rig)
    limit, unit, title = base.end_stop, base.position_unit, base.position_title
    low, high = positions.min(), positions.max()
    if max(-low, high) < _RANGE_TOLERANCE * limit:
        return rig, []
    observation = f"{title} is between {low:.3g} and {high:.3g} {unit}, and the ends are at ±{limit:g} {unit}"
    middle = (low + high) / 2
    if high - low > 2 * _RANGE_TOLERANCE * limit or abs(middle) < limit / 2:
        return rig, [f"{base.range_key} or position_zero contradicts the data: {observation}. Both stay as given."]
    is_from_end = abs(abs(middle) - limit) < _END_TOLERANCE * limit
    shift = np.copysign(limit, middle) if is_from_end else middle
    zero = float(f"{rig.position_zero + shift / rig.position_scale:.4g}")
    assumption = f"{title} is 0 at an end" if is_from_end else "the recorded motion is centred"
    if base.stiffness:
        # The spring's torque is measured from position_zero, so the bias takes up the difference.
        max_bias = compute_max_bias(PendulumDynamics(rig))
        rig = rig.updated(force_bias=np.clip(rig.force_bias - base.stiffness * shift, -max_bias, max_bias))
    return rig.updated(position_zero=zero), [
        f"The zero of {title} is not in the middle of the {base.track_name}: {observation}. The fitted rig has "
        f"position_zero = {zero:g} {unit}, which assumes that {assumption}. No log can confirm that: put the base in "
        f"the middle, and check that the raw {title} has this value."
    ]
