"""The sentences of a fit's report."""

from collections.abc import Sequence

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import LIMITS, Rig
from sb3_pendulum.sysid.exclusions import Cause, Exclusion
from sb3_pendulum.sysid.log_cleaning import CleanLog
from sb3_pendulum.sysid.log_reader import list_angle_names
from sb3_pendulum.sysid.model_selection import Selection
from sb3_pendulum.sysid.parameters import FitModel, Parameter

_MIN_REPORTED_ZERO_OFFSET = np.radians(0.3)
#: The most time ranges that are listed for one cause in one log.
_MAX_LISTED_RANGES = 8
_DRIVEN_RECORDING = "a minute of sb3-pendulum excite, with {position} and command in the log"
_LARGE_SWING = "a free swing that is released near upright"
_LONG_SWING = "a free swing from the horizontal until rest"
#: The recording that determines each key. All others need `_DRIVEN_RECORDING`.
_RECORDINGS = {
    **dict.fromkeys(["angle_scale", "angle_eccentricity"], _LARGE_SWING),
    **dict.fromkeys(["hinge_damping", "hinge_dry_friction", "link_drag"], _LONG_SWING),
}


def format_position(position: float, rig: Rig) -> str:
    """A small position of the base, in mm or in degrees."""
    base = create_base_joint(rig)
    return f"{base.report_factor * position:.2g} {base.report_unit}".replace(" °", "°")


def list_undetermined(parameters: Sequence[Parameter], selection: Selection) -> list[tuple[str, str]]:
    """The name and the key of each undetermined rig value."""
    return [
        (
            f"{parameter.name} (changed, but known only together with others)" if is_fitted else parameter.name,
            parameter.key,
        )
        for parameter, is_fitted, is_undetermined in zip(parameters, *selection[1:], strict=True)
        if is_undetermined and parameter.key in LIMITS
    ]


def describe_missing_recordings(
    undetermined: Sequence[tuple[str, str]], has_position_sign: bool, has_drive: bool, rig: Rig
) -> list[str]:
    """Which recording would determine the `undetermined` values, and the signs that are not yet checked."""
    title = create_base_joint(rig).position_title
    driven_recording = _DRIVEN_RECORDING.format(position=title)
    subjects: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for _, key in undetermined):
        recording = _RECORDINGS.get(key, driven_recording)
        if has_drive and key in ("link_com", "link_inertia"):
            recording = "link_com in the rig file, from balancing the link on an edge"
        subjects.setdefault(recording, []).append(key)
    if not has_drive:
        signs = f"motor_sign and whether {title} or the angles are reversed" if has_position_sign else "all signs"
        subjects.setdefault(driven_recording, []).append(signs)
    return [f"To determine {', '.join(keys)}, add {recording}." for recording, keys in subjects.items()]


def describe_corrections(given: Rig, fitted: Rig, model: FitModel) -> list[str]:
    """The errors of the sensors and the drive that the fit found."""
    sentences = []
    title = create_base_joint(given).position_title
    names = list_angle_names(given.links)
    factors = np.divide([fitted.position_scale, *fitted.angle_scale], [given.position_scale, *given.angle_scale])
    for name, key, factor in zip(
        [title, *names], ["position_scale", *["angle_scale"] * given.links], factors, strict=True
    ):
        if factor < 0:
            sentences.append(f"The sign of {name} is wrong, and {key} corrects it.")
        if abs(factor) != 1:
            sentences.append(f"The scale of {name} is wrong: {key} multiplies it by {abs(factor):.4g}.")
    if fitted.motor_sign != given.motor_sign:
        sentences.append("The motor has the wrong sign, and motor_sign corrects it.")
    for link, name in enumerate(names):
        if (zero := fitted.angle_zero[link]) != given.angle_zero[link]:
            sentences.append(f"The raw {name} is {np.degrees(zero):.1f}° when the chain hangs: that is its angle_zero.")
        if (eccentricity := fitted.angle_eccentricity[link]) != given.angle_eccentricity[link]:
            sentences.append(
                f"The error of {name} is {np.degrees(eccentricity):.2g}° at half a turn, and angle_eccentricity "
                "corrects it."
            )
    if fitted.control_rate != given.control_rate:
        sentences.append(
            f"The loop runs at {fitted.control_rate:g} Hz, not {given.control_rate:g} Hz. control_rate has the true "
            "rate, so leave the loop as it is."
        )
    if model.belt_give:
        give = format_position(model.belt_give, given)
        sentences.append(
            f"Under load, {title} leads the base by up to {give}, as with a slack belt. The fit allows for that, "
            "and the controller does not."
        )
    return sentences


def describe_wrapped_counters(log_names: Sequence[str], logs: Sequence[CleanLog], rig: Rig) -> list[str]:
    titles = {"x": create_base_joint(rig).position_title}
    return [
        f"{name}: the counter of {' and '.join(titles.get(column, column) for column in log.wrapped_columns)} wraps "
        "around, and was unwrapped. The controller needs a reading that does not: accumulate the counter's signed "
        "differences in the firmware."
        for name, log in zip(log_names, logs, strict=True)
        if log.wrapped_columns
    ]


def describe_exclusions(log_names: Sequence[str], exclusions: Sequence[Exclusion]) -> list[str]:
    """One sentence for each log that has any."""
    ranges: dict[int, dict[Cause, list[str]]] = {}
    for log_index, start_time, stop_time, cause in exclusions:
        text = "0 s" if cause is Cause.STALE_SAMPLE else f"{start_time:.1f}–{stop_time:.1f} s"
        ranges.setdefault(log_index, {}).setdefault(cause, []).append(text)
    return [
        f"{log_names[index]}: left out {'; '.join(_format_ranges(texts, cause) for cause, texts in causes.items())}."
        for index, causes in ranges.items()
    ]


def _format_ranges(texts: list[str], cause: Cause) -> str:
    remaining_count = len(texts) - _MAX_LISTED_RANGES
    remainder = f" and {remaining_count} more" if remaining_count > 0 else ""
    return f"{', '.join(texts[:_MAX_LISTED_RANGES])}{remainder} ({cause})"


def describe_zero_offsets(log_names: Sequence[str], log_zeros: dict[int, np.ndarray]) -> list[str]:
    return [
        f"{log_names[index]}: the zero offset of "
        + " and of ".join(f"angle{link + 1} is {np.degrees(offset):.1f}°" for link, offset in enumerate(offsets))
        + "."
        for index, offsets in log_zeros.items()
        if np.abs(offsets).max() > _MIN_REPORTED_ZERO_OFFSET
    ]


def escape_unprintable(text: str) -> str:
    """A file name may have control characters and undecodable bytes, which TOML comments and fonts do not allow."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
