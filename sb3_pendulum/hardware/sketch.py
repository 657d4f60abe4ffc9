"""The files of an Arduino sketch for one rig: the portable core, the Arduino layer, and a default wiring."""

import math
import re
from pathlib import Path
from string import Template

from sb3_pendulum.hardware import protocol
from sb3_pendulum.hardware.core_sources import FIRMWARE_DIRECTORY, compute_base_resolution, create_core_sources
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig

WIRING_NAME = "wiring.h"
#: The files that are the user's to edit.
EDITABLE_NAMES = (WIRING_NAME, "platformio.ini", "Makefile")
_TEMPLATE_SUFFIX = ".template"
#: The rule of Arduino's sketch specification.
_NAME_PATTERN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)\Z)\w[\w.-]{0,62}(?<!\.)", re.ASCII | re.IGNORECASE)
_BAUD_PATTERN = re.compile(rb"^[ \t]*#[ \t]*define[ \t]+BAUD_RATE[ \t]+([1-9]\d{0,8})[uUlL]*\b", re.MULTILINE)

#: With the start bit and the stop bit.
_BITS_PER_BYTE = 10
_DESCRIPTIONS_PER_SECOND = 10
#: The largest share of the time in which the board may be sending.
_MAX_LINE_LOAD = 0.8
_AVR_CLOCK_HZ = 16_000_000
#: The datasheet's recommended limit for a receiver at double speed.
_MAX_BAUD_ERROR = 0.015

#: A Mega's interrupt pins. The last pair is also its I2C bus.
_MEGA_ENCODER_PINS = ((2, 3), (18, 19), (20, 21))
_FIRST_SPARE_PIN = 22
_END_SWITCH_PIN = 4
#: What a Mega manages in `benchmarks/sketch.py`.
_MEGA_MAX_STEP_RATE = 50_000  # steps/s
_MEGA_MAX_COUNT_RATE = 120_000  # counts/s
_MEGA_MAX_PWM_CONTROL_RATE = 500  # Hz
_MEGA_MAX_STEPPER_CONTROL_RATE = 250  # Hz
_MEGA_MAX_STANDALONE_RATE = 70  # Hz


def get_sketch_name(directory: Path) -> str:
    """The name of the `.ino` file in `directory`. It raises `ValueError` if Arduino's tools would reject that."""
    name = directory.resolve().name if directory.name in ("", "..") else directory.name
    if not _NAME_PATTERN.fullmatch(name):
        raise ValueError(
            f"Arduino's tools reject the directory name {name!r}: use up to 63 ASCII letters, digits, _, - and ., with "
            "no - or . first, no . last, and no device name such as aux"
        )
    return f"{name}.ino"


def read_wiring_baud(path: Path) -> int | None:
    """The `BAUD_RATE` of a `wiring.h`, or None if that file is absent or does not define it as a number."""
    match = _BAUD_PATTERN.search(path.read_bytes()) if path.is_file() else None
    return int(match[1]) if match else None


def compute_min_baud(rig: Rig) -> int:
    """The lowest baud rate that carries the board's frames. The PC sends fewer bytes than the board."""
    bytes_per_second = rig.control_rate * protocol.count_frame_bytes(protocol.Sample, 1 + rig.links)
    bytes_per_second += _DESCRIPTIONS_PER_SECOND * protocol.count_frame_bytes(protocol.Description)
    return math.ceil(_BITS_PER_BYTE * bytes_per_second / _MAX_LINE_LOAD)


def create_sketch_sources(rig: Rig, sketch_name: str, baud: int, has_controller: bool = False) -> dict[str, str]:
    """The text of each file by name. With `has_controller`, they also need `controller.c` and `controller.h`."""
    sources = create_core_sources(rig, has_controller)
    min_baud = compute_min_baud(rig)
    if baud < min_baud:
        raise ValueError(
            f"{baud} baud cannot carry this rig's frames at {rig.control_rate:g} Hz: they need at least {min_baud}"
        )
    settings = _create_default_wiring(rig) | {"baud": baud, "min_baud": min_baud}
    for path in (FIRMWARE_DIRECTORY / "arduino").iterdir():
        text = path.read_text()
        is_template = path.name.endswith(_TEMPLATE_SUFFIX)
        name = path.name.removesuffix(_TEMPLATE_SUFFIX)
        sources[sketch_name if name.endswith(".ino") else name] = (
            Template(text).substitute(settings) if is_template else text
        )
    return sources


def list_mega_problems(rig: Rig, baud: int, has_controller: bool) -> list[str]:
    """The reasons why a Mega with the default wiring cannot run this sketch as it should. Another board may."""
    problems = []
    baud_error = _compute_avr_baud(baud) / baud - 1
    if abs(baud_error) > _MAX_BAUD_ERROR:
        problems.append(
            f"a 16 MHz AVR misses {baud} baud by {abs(baud_error):.1%}, which can corrupt frames: 250000, 500000 and "
            "1000000 are exact"
        )
    is_stepper = _is_stepper(rig)
    encoder_count = rig.links + (not is_stepper)
    if encoder_count > len(_MEGA_ENCODER_PINS):
        problems.append(
            f"this rig has {encoder_count} encoders, and a Mega has interrupt pins for {len(_MEGA_ENCODER_PINS)}: the "
            f"sketch builds only for a larger board, with its pins in {WIRING_NAME}"
        )
    count_rate = (rig.max_speed or 0) / compute_base_resolution(rig)
    max_count_rate = _MEGA_MAX_STEP_RATE if is_stepper else _MEGA_MAX_COUNT_RATE
    if count_rate > max_count_rate:
        problems.append(
            f"at its full speed the base makes {count_rate:,.0f} {'steps' if is_stepper else 'counts'} a second, and a "
            f"Mega manages {max_count_rate:,}: use a coarser resolution, a lower speed limit or a faster board"
        )
    max_control_rate = _MEGA_MAX_STEPPER_CONTROL_RATE if is_stepper else _MEGA_MAX_PWM_CONTROL_RATE
    if has_controller and (rig.links > 1 or rig.control_rate > _MEGA_MAX_STANDALONE_RATE):
        problems.append(
            f"a Mega is too slow for this controller: it keeps the period for one link at {_MEGA_MAX_STANDALONE_RATE} "
            "Hz. Use a board with an FPU, or sb3-pendulum run"
        )
    elif rig.control_rate > max_control_rate:
        problems.append(
            f"with this drive, a Mega keeps an even period at {max_control_rate} Hz, and this rig has "
            f"{rig.control_rate:g} Hz: lower control_rate, or use a faster board"
        )
    return problems


def _is_stepper(rig: Rig) -> bool:
    return rig.drive == "acceleration"


def _compute_avr_baud(baud: int) -> float:
    """The rate that the AVR core's divisor gives for `baud`. The core uses double speed, except at 57,600 baud."""
    max_baud = _AVR_CLOCK_HZ / (16 if baud == 57_600 else 8)
    return max_baud / max(1, round(max_baud / baud))


def _create_default_wiring(rig: Rig) -> dict[str, object]:
    spare_pins = [(pin, pin + 1) for pin in range(_FIRST_SPARE_PIN, _FIRST_SPARE_PIN + 2 * rig.links, 2)]
    encoders = [f"QUADRATURE({pin_a}, {pin_b})" for pin_a, pin_b in (*_MEGA_ENCODER_PINS, *spare_pins)]
    is_stepper = _is_stepper(rig)
    return {
        "link_encoders": ", ".join(encoders[: rig.links]),
        "base_encoder": "STEP_COUNT" if is_stepper else encoders[rig.links],
        "drive_signals": "STEP_DIRECTION" if is_stepper else "PWM_DIRECTION",
        "end_switch_pin": _END_SWITCH_PIN if create_base_joint(rig).has_end_stops else "NO_PIN",
        "enable_level": "LOW" if is_stepper else "HIGH",
    }
