"""The frames, as the package's parser and the firmware's own C read and write them."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cobs import cobs

from sb3_pendulum import Rig
from sb3_pendulum.hardware import protocol
from sb3_pendulum.hardware.core_sources import create_core_sources
from sb3_pendulum.hardware.native_core import NativeCore
from sb3_pendulum.hardware.protocol import Command, Description, FrameParser, Request, Sample, encode_frame

RIG = Rig(2, encoder_counts=4096, position_resolution=1e-4)
FUZZ_SOURCE = """
#include <stdio.h>
#include "firmware.h"
int main(void) {
    static firmware_state firmware;
    static const int32_t counts[3] = {INT32_MIN, INT32_MAX, 0};
    uint8_t bytes[7];
    drive_output output;
    firmware_init(&firmware, 0, true, 0);
    for (uint32_t index = 0, byte; (int)(byte = getchar()) != EOF; index++) {
        firmware_receive_byte(&firmware, 0, (uint8_t)byte);
        if (index % 50 == 0) firmware_process_sample(&firmware, 0, counts, 0);
        firmware_take_bytes(&firmware, bytes, byte % 2 ? 0 : byte % 3);
        firmware_update_output(&firmware, 0, &output);
        if (output.is_enabled) return 3;
    }
    return firmware.fault == FAULT_RESET ? 0 : 4;
}
"""


def compute_crc(data):
    """CRC-16/CCITT-FALSE by long division."""
    crc = 0xFFFF
    for bit in np.unpackbits(np.frombuffer(data, np.uint8)).tolist():
        crc = (crc << 1 & 0xFFFF) ^ 0x1021 * (crc >> 15 ^ bit)
    return crc


def wrap_payload(payload):
    return cobs.encode(payload + compute_crc(payload).to_bytes(2)) + b"\0"


def damage_frames(frame, rng, count):
    """Return `count` copies of the encoded `frame`, each with flipped bits, a lost byte or a repeated byte."""
    copies = []
    for _ in range(count):
        index = rng.integers(len(frame) - 1)
        replacements = [bytes([frame[index] ^ rng.integers(1, 256)]), b"", frame[index : index + 1] * 2]
        copies.append(frame[:index] + replacements[rng.integers(3)] + frame[index + 1 :])
    return copies


def generate_noise(rng, count):
    """Random bytes, with delimiters as frequent as in real frames, and one long run without any."""
    noise = rng.integers(1, 256, count) * (rng.random(count) > 0.05)
    return bytes(noise.tolist()) + b"\xff" * 5000 + b"\0"


def test_command_has_documented_bytes():
    assert compute_crc(b"123456789") == 0x29B1
    expected = wrap_payload(struct.pack("<BBHIBff", 1, 3, 513, 70_000, 1, -2.5, 0.25))
    assert encode_frame(Command(513, 70_000, Request.RUN, -2.5, 0.25)) == expected
    assert len(expected) == protocol.count_frame_bytes(Command)


def test_parser_reads_firmware_frames_in_any_chunks():
    rng = np.random.default_rng(0)
    core = NativeCore(create_core_sources(RIG), absolute_mask=2)
    expected_counts = rng.choice([0, 1, -1, 256, 2**31 - 1, -(2**31)], (40, 3)).tolist()
    parser, frames = FrameParser(), []
    for step, counts in enumerate(expected_counts):
        core.process_sample(0.01 * step, counts)
        while chunk := core.take_bytes(int(rng.integers(1, 30))):
            frames += parser.parse_bytes(chunk)
    samples = [frame for frame in frames if isinstance(frame, Sample)]
    assert [list(sample.counts) for sample in samples] == expected_counts
    assert [(sample.sequence, sample.time) for sample in samples] == [(1 + i, 10_000 * i) for i in range(40)]
    descriptions = [frame[2:] for frame in frames if isinstance(frame, Description)]
    assert descriptions == [(0, 0, 2, 1, 0, 2, 100, 10, 0, pytest.approx(4.8), 0)] * 4


def test_parser_rejects_noise_and_damage_and_then_recovers():
    rng = np.random.default_rng(1)
    sample = Sample(7, 2**32 - 1, 2, 0, 0, 6, 900, 1.5, (-3, 0, 2**20))
    frame = encode_frame(sample)
    parser = FrameParser()
    for damaged in [*damage_frames(frame, rng, 3000), generate_noise(rng, 100_000)]:
        assert parser.parse_bytes(damaged + frame) == [sample]


@pytest.mark.parametrize("payload_length", [0, 14, 19, 23, 26, 27, 28, 31, 63, 200])
def test_parser_survives_intact_frames_of_any_length(payload_length):
    frames = [FrameParser().parse_bytes(wrap_payload(bytes([1, kind]) + bytes(payload_length))) for kind in range(5)]
    # A sample has 19 bytes after its kind, and 4 for each of at least two counts.
    assert bool(frames[2]) == (payload_length in (27, 31, 63))
    assert not frames[0] + frames[4]


def test_parser_names_other_version():
    with pytest.raises(protocol.VersionError, match="version 9 of the protocol"):
        FrameParser().parse_bytes(wrap_payload(bytes([9, 2]) + bytes(30)))


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_firmware_ignores_noise_and_damage_without_memory_errors(tmp_path):
    for name, text in (create_core_sources(RIG) | {"main.c": FUZZ_SOURCE}).items():
        (tmp_path / name).write_text(text)
    options = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsanitize=undefined,bounds-strict"]
    subprocess.run(["gcc", *options, "-fno-sanitize-recover", *tmp_path.glob("*.c")], cwd=tmp_path, check=True)

    def run_firmware(data):
        return subprocess.run([tmp_path / "a.out"], input=data, check=False).returncode

    rng = np.random.default_rng(2)
    stop, start = (encode_frame(Command(1, 0, request, 0, 1e-4)) for request in Request)
    other_version = wrap_payload(struct.pack("<BBHIBff", 2, 3, 1, 0, 0, 0, 1e-4))
    damaged = b"".join(damage_frames(stop, rng, 3000) + damage_frames(start, rng, 3000))
    noise = generate_noise(rng, 300_000) + damaged + other_version
    assert run_firmware(noise) == 0
    assert run_firmware(noise + stop) == 4


def test_protocol_page_lists_every_field_and_code():
    page = (Path(__file__).parent.parent / "docs" / "protocol.md").read_text()
    names = [name for frame_type in (Description, Sample, Command) for name in frame_type._fields]
    assert [name for name in names if f"`{name}`" not in page] == []
    for enum_type in (protocol.BoardState, protocol.BoardFault):
        assert [item.name for item in enum_type if f"| {item.value} | `{item.name}` |" not in page] == []
