"""The sources of the firmware's portable core for one rig: the fixed C files, and the generated headers."""

import math
from importlib.resources import files

import numpy as np

from sb3_pendulum.control.drive_limiter import DriveLimiter
from sb3_pendulum.control.safety_filter import SafetyTuning
from sb3_pendulum.hardware import protocol
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import compute_encoder_steps
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sysid.excitation_feedback import compute_feedback_gains

FIRMWARE_DIRECTORY = files(__package__) / "firmware"
#: The board stops the drive after this long without a valid command, or after this many periods if that is longer.
_TIMEOUT_SECONDS = 0.035
_TIMEOUT_PERIODS = 2.5
#: After its fault, a controller brakes for this long. Unlike the board, it can do so with a frozen encoder.
CONTROLLER_BRAKING_SECONDS = 0.5
#: The speed of the first hinge while homing.
_HOMING_SPEED = 0.15  # m/s
#: The largest excursion of the pulses that find the drive's polarity: a fraction of the range, and its bound in m.
_PROBE_RANGE_FRACTION = 0.06
_MAX_PROBE_DISTANCE = 0.08
#: The stop's time constant, in multiples of the latency from the base's speed to the drive's effort.
_STOP_LATENCY_FACTOR = 2
#: The time constant of the board's speed estimate.
_SPEED_FILTER_SECONDS = 0.004
#: The latency that a drive may have beyond that in its rig file.
_UNMODELED_LATENCY_SECONDS = 0.005


def compute_count_sizes(rig: Rig) -> np.ndarray:
    """The change of each raw reading per count. It raises `ValueError` if `rig` lacks an encoder's resolution."""
    steps = compute_encoder_steps(RigBatch.from_rigs([rig]))[:, 0]
    if np.isnan(steps).any():
        key = create_base_joint(rig).resolution_key if np.isnan(steps[0]) else "encoder_counts"
        raise ValueError(f"a board reads encoders, so the rig needs {key}")
    # The resolution is the true size of a count, so the raw reading is that before the scale applies.
    return steps / np.abs([rig.position_scale, *rig.angle_scale])


def compute_base_resolution(rig: Rig) -> float:
    """The true change of the base's position per count."""
    return float(compute_count_sizes(rig)[0] * abs(rig.position_scale))


def get_travel_range(rig: Rig) -> float:
    """The base's range from end to end, or 0 for an arm that turns freely."""
    return getattr(rig, create_base_joint(rig).range_key) or 0.0


def create_core_sources(rig: Rig, has_controller: bool = False) -> dict[str, str]:
    """The text of each file by name. With `has_controller`, they also need `controller.c` and `controller.h`."""
    sources = {path.name: path.read_text() for path in (FIRMWARE_DIRECTORY / "core").iterdir()}
    return sources | {"protocol.h": protocol.format_c_header(), "rig_config.h": _format_config(rig, has_controller)}


def _compute_constants(rig: Rig) -> dict[str, float | int | list[float]]:
    dynamics = PendulumDynamics(rig)
    base = dynamics.base
    gains = compute_feedback_gains(dynamics)
    position_range = 2 * base.position_limit
    latency = rig.action_delay + rig.drive_lag + rig.period
    # An acceleration drive is stopped from the board's own record of its speed, which has no latency.
    stop_seconds = 1.5 * rig.period
    if rig.drive != "acceleration":
        stop_seconds = _STOP_LATENCY_FACTOR * (latency + _SPEED_FILTER_SECONDS + _UNMODELED_LATENCY_SECONDS)
    probe_distance = min(_PROBE_RANGE_FRACTION * position_range, _MAX_PROBE_DISTANCE / base.lever_arm)
    pulse_seconds = math.sqrt(probe_distance / dynamics.max_acceleration)
    if rig.max_action_rate:
        # A pulse that is all ramp has to be longer to cover that distance.
        pulse_seconds = max(pulse_seconds, math.cbrt(3 * pulse_seconds**2 / rig.max_action_rate))
    braking_fraction = SafetyTuning.braking_fraction * DriveLimiter(dynamics).braking_action
    return {
        "LINK_COUNT": rig.links,
        "BASE": protocol.Base[rig.base.upper()].value,
        "DRIVE": protocol.Drive[rig.drive.upper()].value,
        "CONTROL_RATE": rig.control_rate,
        "PERIOD_MICROSECONDS": round(1e6 * rig.period),
        "TIMEOUT_MICROSECONDS": round(1e6 * max(_TIMEOUT_SECONDS, _TIMEOUT_PERIODS * rig.period)),
        "HAS_ENDS": int(base.has_end_stops),
        "POSITION_RANGE": position_range,
        "POSITION_RESOLUTION": compute_base_resolution(rig),
        "POSITION_ZERO": rig.position_zero,
        "COUNT_SIZES": compute_count_sizes(rig).tolist(),
        "MAX_COMMAND": rig.max_command,
        "MAX_SPEED": rig.max_speed or 0.0,
        "MAX_SLEW_RATE": rig.max_slew_rate or 0.0,
        "MAX_CURRENT_COMMAND": (rig.max_current_action or 0.0) * rig.max_command,
        "MAX_ACCELERATION": dynamics.max_acceleration,
        "DECELERATION": braking_fraction * dynamics.max_acceleration,
        "LATENCY_SECONDS": latency,
        "STOP_SECONDS": stop_seconds,
        "CONTROLLER_BRAKING_SECONDS": CONTROLLER_BRAKING_SECONDS,
        "SPEED_FILTER_SECONDS": _SPEED_FILTER_SECONDS,
        "HOMING_SPEED": min(_HOMING_SPEED / base.lever_arm, (rig.max_speed or math.inf) / 3),
        "POSITION_GAIN": gains.position,
        "SPEED_GAIN": gains.speed,
        "PROBE_DISTANCE": probe_distance,
        "PROBE_PULSE_PERIODS": max(1, round(pulse_seconds / rig.period)),
    }


def _format_c_value(value: float | int | list[float]) -> str:
    if isinstance(value, list):
        return f"{{{', '.join(map(_format_c_value, value))}}}"
    return str(value) if isinstance(value, int) else f"({value:#.9g}f)"


def _format_config(rig: Rig, has_controller: bool) -> str:
    constants = _compute_constants(rig) | {"HAS_CONTROLLER": int(has_controller)}
    lines = [
        "/* The rig's constants, generated by sb3_pendulum. Change the rig file, and not this one.",
        " * Units are SI, commands are in the drive's unit, and a limit of 0 is absent. */",
        "#ifndef RIG_CONFIG_H\n#define RIG_CONFIG_H\n",
        *(f"#define RIG_{name} {_format_c_value(value)}" for name, value in constants.items()),
        "\n#endif\n",
    ]
    return "\n".join(lines)
