"""The firmware's portable core on a Cortex-M4F under QEMU, against the same core on the host.

The host runs a closed loop on the tests' own derivation of the physics, and QEMU replays its inputs. `--runs` is as for
`sketch.py`. It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import ctypes
import tempfile
from pathlib import Path

import numpy as np
from common import parse_options, print_table
from independent import lagrange
from sketch import compute_shake_command, load_controller, load_rig, write_controller

# isort: split
import boards  # `independent` adds the tests' directory to the path.

from sb3_pendulum.hardware import protocol
from sb3_pendulum.hardware.core_sources import compute_count_sizes, create_core_sources

EPISODE_SECONDS = 10
#: The board's clock wraps in the middle of the episode.
START_MICROSECONDS = protocol.CLOCK_MODULUS - EPISODE_SECONDS * 500_000
OUTPUT_TYPE = np.dtype(
    [("action", "f4"), ("counts_per_second", "f4"), ("ticks", "u4"), ("length", "u4"), ("bytes", "u1", 128)]
)
PASSES_SOURCE = Path(__file__).with_name("core_passes.c")


def record_closed_loop(library, rig, has_controller):
    """Return each pass's input and output, and the last sample. Without a controller, a PC shakes the cart."""
    input_type = np.dtype([("now", "u4"), ("counts", "i4", 1 + rig.links), ("length", "u4"), ("bytes", "u1", 32)])
    inputs = np.zeros(round(EPISODE_SECONDS * rig.control_rate), input_type)
    outputs = np.zeros(len(inputs), OUTPUT_TYPE)
    bench = lagrange.Bench(rig, [[0, *[np.pi] * rig.links, *[0] * (rig.links + 1)]])
    count_sizes = compute_count_sizes(rig)
    parser = protocol.FrameParser()
    answer = b""
    running_count = 0
    for index in range(len(inputs)):
        now = (START_MICROSECONDS + round(1e6 * rig.period * index)) % protocol.CLOCK_MODULUS
        counts = np.round(bench.readings()[0] / count_sizes)
        inputs[index] = (now, counts, len(answer), list(answer.ljust(32, b"\0")))
        library.run_pass(*(ctypes.c_void_p(array[index:].ctypes.data) for array in (inputs, outputs)))
        output = outputs[index]
        sample = parser.parse_bytes(output["bytes"][: output["length"]].tobytes())[0]
        bench.step([output["action"] * rig.max_command])
        running_count += sample.state == protocol.BoardState.RUNNING
        if not has_controller:
            request = protocol.Request.RUN if index else protocol.Request.STOP
            command = compute_shake_command(rig, (running_count - 0.5) * rig.period)
            frame = protocol.Command(sample.sequence, sample.time, request, command, rig.position_resolution)
            answer = protocol.encode_frame(frame)
    return inputs, outputs, sample


def compare_cores(directory, rig, pipeline):
    for name, text in create_core_sources(rig, pipeline is not None).items():
        (directory / name).write_text(text)
    if pipeline is not None:
        write_controller(pipeline, directory)
    board = boards.CORTEX_M4F
    (directory / "platform.h").write_text(board.platform_source)
    arguments = ["-std=c99", "-I.", PASSES_SOURCE, *directory.glob("*.c"), "-lm"]
    boards.HOST.run_compiler(directory, "-shared", "-fPIC", *arguments, "-o", "core.so")
    inputs, expected, last_sample = record_closed_loop(ctypes.CDLL(directory / "core.so"), rig, pipeline is not None)
    inputs.tofile(directory / "inputs.bin")
    board.run_compiler(directory, *board.linker_options, *arguments, "-o", "core.elf")
    boards.run_command(directory, *board.emulator, "core.elf")
    outputs = np.fromfile(directory / "outputs.bin", OUTPUT_TYPE)
    instruction_counts = outputs["ticks"] * board.counts_per_tick
    outputs["ticks"] = 0
    return [
        protocol.BoardState(last_sample.state).name,
        f"{(outputs == expected).sum():,} of {len(expected):,}",
        f"{np.abs(outputs['action'] - expected['action']).max():.0e}",
        f"{instruction_counts.max():,}",
    ]


if __name__ == "__main__":
    options = parse_options(__doc__, runs="")
    rows = []
    for rig_name, rig_changes, is_alone in [
        ("quanser_ip02", {}, False),
        ("graichen_double", {}, False),
        ("stepper_single", {"control_rate": 100}, True),
    ]:
        with tempfile.TemporaryDirectory() as directory_name:
            rig = load_rig(rig_name, **rig_changes)
            pipeline = load_controller(Path(options.runs or directory_name), rig_name, rig) if is_alone else None
            cells = compare_cores(Path(directory_name), rig, pipeline)
        rows.append([f"`{rig_name}`", "the board" if is_alone else "a PC", *cells])
    columns = ["last state", "samples with identical outputs", "largest difference, of full command"]
    print_table(["Cortex-M4F", "controller on", *columns, "most instructions per sample"], rows)
