"""Whether a board's firmware was built for a rig."""

import math

from sb3_pendulum.hardware.core_sources import get_travel_range
from sb3_pendulum.hardware.protocol import Base, Description, Drive
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig

#: `identify` replaces the nominal rate by the measured one, and `check` the range.
RATE_TOLERANCE = 0.05
RANGE_TOLERANCE = 0.12
_LIMIT_TOLERANCE = 1e-4


def list_differences(description: Description, rig: Rig) -> list[str]:
    """One phrase for each key in which the firmware differs from `rig`."""
    base = create_base_joint(rig)
    choices = {
        "base": (_get_name(Base, description.base), rig.base),
        "links": (description.link_count, rig.links),
        "drive": (_get_name(Drive, description.drive), rig.drive),
    }
    differences = [
        f"{key} is {actual} on the board, and {expected} in the rig"
        for key, (actual, expected) in choices.items()
        if actual != expected
    ]
    if differences:
        return differences
    quantities = {
        "control_rate": (description.control_rate, rig.control_rate, RATE_TOLERANCE),
        rig.command_key: (description.max_command, rig.max_command, _LIMIT_TOLERANCE),
        base.range_key: (description.position_range, get_travel_range(rig), RANGE_TOLERANCE),
    }
    # For a voltage drive, this key is no limit but a property of the motor, which `identify` may correct.
    if rig.drive != "voltage":
        quantities["max_speed"] = (description.max_speed, rig.max_speed or 0.0, _LIMIT_TOLERANCE)
    return [
        f"{key} is {_format_limit(actual)} on the board, and {_format_limit(expected)} in the rig"
        for key, (actual, expected, tolerance) in quantities.items()
        if not math.isclose(actual, expected, rel_tol=tolerance)
    ]


def require_compatible(description: Description, rig: Rig) -> None:
    if differences := list_differences(description, rig):
        raise ValueError(
            f"the board's firmware is for another rig: {'; '.join(differences)}. Write the sketch for this rig with "
            "sb3-pendulum firmware, and flash it"
        )


def _get_name(enum_type: type[Base | Drive], code: int) -> str:
    return enum_type(code).name.lower() if code in enum_type else f"of unknown type {code}"


def _format_limit(value: float) -> str:
    return f"{value:.6g}" if value else "omitted"
