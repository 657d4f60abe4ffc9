"""The serial protocol. The firmware's `protocol.h` is generated from these definitions."""

import struct
from binascii import crc_hqx
from enum import IntEnum, IntFlag
from functools import cache
from typing import Annotated, Any, NamedTuple, get_type_hints

from cobs import cobs

VERSION = 1
#: Exact on a 16 MHz AVR, and supported by the common USB bridges.
DEFAULT_BAUD = 500_000
#: Longer input without a delimiter is discarded. The sample of ten links takes 74 bytes.
MAX_FRAME_BYTES = 96
CLOCK_MODULUS = 2**32
SEQUENCE_MODULUS = 2**16
_CRC_INITIAL_VALUE = 0xFFFF
_CRC_BYTES = 2
#: The COBS code and the delimiter.
_FRAMING_BYTES = 2

Int8 = Annotated[int, "b", "int8_t"]
UInt8 = Annotated[int, "B", "uint8_t"]
UInt16 = Annotated[int, "H", "uint16_t"]
UInt32 = Annotated[int, "I", "uint32_t"]
Float32 = Annotated[float, "f", "float"]
#: One int32 for the base and one for each link. It is the last field of its frame.
Counts = Annotated[tuple[int, ...], "", "int32_t"]


class FrameKind(IntEnum):
    DESCRIPTION = 1
    SAMPLE = 2
    COMMAND = 3


class Base(IntEnum):
    CART = 0
    ROTARY = 1


class Drive(IntEnum):
    FORCE = 0
    ACCELERATION = 1
    VOLTAGE = 2


class BoardState(IntEnum):
    OFF = 0
    HOMING = 1
    RUNNING = 2
    STOPPING = 3


class BoardFault(IntEnum):
    """Why the board stopped the drive. It stays until a `Request.STOP` arrives while the drive is off."""

    NONE = 0
    RESET = 1
    TIMEOUT = 2
    TRAVEL_LIMIT = 3
    END_SWITCH = 4
    NO_MOTION = 5
    HOMING_OVERSPEED = 6
    HOMING_TIMEOUT = 7
    SENSOR = 8
    OVERRUN = 9
    CONTROLLER = 10


BOARD_FAULT_DESCRIPTIONS = {
    BoardFault.RESET: "the board was reset: check its power supply, which a motor can pull down",
    BoardFault.TIMEOUT: "no valid command reached the board in time: check the cable, and close busy programs",
    BoardFault.TRAVEL_LIMIT: "the base could only just stop before the end of its range",
    BoardFault.END_SWITCH: "an end switch is open: move the base off it, and check that both are normally closed",
    BoardFault.NO_MOTION: "x does not follow the drive: check the drive's power and enable pin, and the base's encoder",
    BoardFault.HOMING_OVERSPEED: "the base moved too fast while homing: steady the chain, and check the encoder",
    BoardFault.HOMING_TIMEOUT: "homing did not finish: check the end switches, the resolution of x and any microsteps",
    BoardFault.SENSOR: "an AS5600 does not answer: check its wires",
    BoardFault.OVERRUN: "the board cannot keep the control rate: lower control_rate, or use a faster board",
    BoardFault.CONTROLLER: "the board's own controller reported a fault",
}


class Request(IntEnum):
    STOP = 0
    RUN = 1


class Feature(IntFlag):
    END_SWITCHES = 1
    CONTROLLER = 2


class InputFlag(IntFlag):
    """The digital inputs that a board gives the firmware's core with each sample. They are not sent."""

    #: The base is at an end switch, or a wire of the switches is broken.
    SWITCH_OPEN = 1
    #: An encoder could not be read.
    SENSOR_FAILED = 2
    #: Each press starts or stops the board's own controller.
    BUTTON_PRESSED = 4


class Description(NamedTuple):
    """What the firmware was built for, and what homing has measured. The board sends it ten times a second.

    Attributes:
        base: A `Base`.
        drive: A `Drive`.
        features: The `Feature` flags.
        polarity: 1 if a positive command increases the base's count, -1 if it decreases it, and 0 before homing.
        absolute_mask: Bit i is set if link i + 1 has an absolute encoder.
        max_speed: 0 if the rig has none.
        position_range: From one end to the other, in units of position. It is 0 for an arm that turns freely.
        travel_counts: The counts between the end switches, or 0 if they were not measured.
    """

    sequence: UInt16
    time: UInt32
    base: UInt8
    drive: UInt8
    link_count: UInt8
    features: UInt8
    polarity: Int8
    absolute_mask: UInt16
    control_rate: Float32
    max_command: Float32
    max_speed: Float32
    position_range: Float32
    travel_counts: UInt32


class Sample(NamedTuple):
    """The readings of one control period.

    Attributes:
        sequence: It counts the samples, and wraps.
        time: The board's clock at the readings, in µs. It wraps.
        state: A `BoardState`.
        fault: A `BoardFault`.
        controller_fault: The `Fault` of the board's own controller.
        command_sequence: That of the latest accepted command.
        round_trip: The µs from that command's sample to its arrival.
        command: The one that the drive had before these readings, after the board's limits.
        counts: The base's count is relative to the middle of its range, once the board has homed.
    """

    sequence: UInt16
    time: UInt32
    state: UInt8
    fault: UInt8
    controller_fault: UInt8
    command_sequence: UInt16
    round_trip: UInt32
    command: Float32
    counts: Counts


class Command(NamedTuple):
    """The answer to the sample that has this `sequence` and `time`.

    Attributes:
        request: A `Request`.
        command: Raw, in the drive's unit. The board ignores it until it has homed.
        position_resolution: One count of the base's encoder. So a corrected rig file needs no new firmware.
    """

    sequence: UInt16
    time: UInt32
    request: UInt8
    command: Float32
    position_resolution: Float32


type Frame = Description | Sample | Command

_FRAME_TYPES: dict[int, type[Frame]] = {
    FrameKind.DESCRIPTION: Description,
    FrameKind.SAMPLE: Sample,
    FrameKind.COMMAND: Command,
}
_FRAME_KINDS = {frame_type: kind for kind, frame_type in _FRAME_TYPES.items()}


class VersionError(ConnectionError):
    """An intact frame has another version of the protocol."""

    def __init__(self, version: int) -> None:
        super().__init__(
            f"the board speaks version {version} of the protocol, and this package version {VERSION}: write the "
            "sketch again with sb3-pendulum firmware, and flash it"
        )
        self.version = version


def _list_fields(frame_type: type[Frame]) -> list[tuple[str, str, str]]:
    """The name, the `struct` code and the C type of each field, from the version and the kind onwards."""
    hints: dict[str, Any] = {"version": UInt8, "kind": UInt8} | get_type_hints(frame_type, include_extras=True)
    return [(name, hint.__metadata__[0], hint.__metadata__[1]) for name, hint in hints.items()]


@cache
def _get_layout(kind: int, count_length: int = 0) -> struct.Struct:
    return struct.Struct("<" + "".join(code for _, code, _ in _list_fields(_FRAME_TYPES[kind])) + "i" * count_length)


def count_frame_bytes(frame_type: type[Frame], count_length: int = 0) -> int:
    """The bytes on the wire. `count_length` is the length of a sample's `counts`."""
    return _get_layout(_FRAME_KINDS[frame_type], count_length).size + _CRC_BYTES + _FRAMING_BYTES


def encode_frame(frame: Frame) -> bytes:
    """The bytes on the wire, with the delimiter at their end."""
    counts = frame.counts if isinstance(frame, Sample) else ()
    values = (*frame[:-1], *counts) if isinstance(frame, Sample) else frame
    kind = _FRAME_KINDS[type(frame)]
    payload = _get_layout(kind, len(counts)).pack(VERSION, kind, *values)
    return cobs.encode(payload + crc_hqx(payload, _CRC_INITIAL_VALUE).to_bytes(_CRC_BYTES)) + b"\0"


class FrameParser:
    """Splits a stream of bytes into frames, and drops those that are damaged.

    Attributes:
        damaged_count: The frames that were dropped.
    """

    def __init__(self) -> None:
        self._remainder = b""
        self.damaged_count = 0

    def parse_bytes(self, data: bytes) -> list[Frame]:
        """The frames that `data` completes. It raises `VersionError` for an intact frame of another version."""
        *packets, remainder = (self._remainder + data).split(b"\0")
        self._remainder = remainder[: MAX_FRAME_BYTES + 1]
        frames = [_decode_packet(packet) for packet in packets if packet]
        self.damaged_count += frames.count(None)
        return [frame for frame in frames if frame is not None]


def _decode_packet(packet: bytes) -> Frame | None:
    if len(packet) > MAX_FRAME_BYTES:
        return None
    try:
        data = cobs.decode(packet)
    except cobs.DecodeError:
        return None
    # The CRC of a payload followed by its big-endian CRC is 0.
    if len(data) < _get_layout(FrameKind.COMMAND).size or crc_hqx(data, _CRC_INITIAL_VALUE):
        return None
    version, kind, *_ = payload = data[:-_CRC_BYTES]
    if kind not in _FRAME_TYPES:
        return None
    if version != VERSION:
        raise VersionError(version)
    frame_type = _FRAME_TYPES[kind]
    count_length = max((len(payload) - _get_layout(kind).size) // 4, 2) if frame_type is Sample else 0
    layout = _get_layout(kind, count_length)
    if len(payload) != layout.size:
        return None
    values = layout.unpack(payload)[2:]
    return frame_type._make((*values[:-count_length], values[-count_length:]) if count_length else values)


def format_c_header() -> str:
    """The text of `protocol.h`."""
    lines = [
        "/* The serial protocol, generated by sb3_pendulum. Frames are little-endian. */",
        "#ifndef PROTOCOL_H\n#define PROTOCOL_H\n",
        '#include <stdint.h>\n\n#include "rig_config.h"\n',
        f"#define PROTOCOL_VERSION {VERSION}",
        f"#define PROTOCOL_CRC_INITIAL_VALUE 0x{_CRC_INITIAL_VALUE:X}u",
    ]
    prefixes = {
        FrameKind: "FRAME",
        Drive: "DRIVE",
        BoardState: "STATE",
        BoardFault: "FAULT",
        Request: "REQUEST",
        Feature: "FEATURE",
        InputFlag: "INPUT",
    }
    for enum_type, prefix in prefixes.items():
        lines += ["", *(f"#define {prefix}_{name} {item.value}" for name, item in enum_type.__members__.items())]
    for frame_type in _FRAME_TYPES.values():
        lines.append("\ntypedef struct __attribute__((packed)) {")
        lines += [
            f"    {c_type} {name}{'' if code else '[1 + RIG_LINK_COUNT]'};"
            for name, code, c_type in _list_fields(frame_type)
        ]
        lines.append(f"}} {frame_type.__name__.lower()}_frame;")
    return "\n".join([*lines, "\n#endif\n"])
