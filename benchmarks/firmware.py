"""`controller.c` against `controller.onnx`, on a Cortex-M4F under QEMU and on an AVR under simavr.

`--single`, `--double` and `--avr` are run directories of `stepper_single`, `graichen_double` and `stepper_single` at
100 Hz. Any that is not given is trained. It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi, qemu-system-arm,
gcc-avr, avr-libc and simavr.
"""

import tempfile
from pathlib import Path

import numpy as np
from common import EXAMPLE_RIGS, parse_options, print_table
from independent import create_onnx_session, lagrange

# isort: split
import boards  # `independent` adds the tests' directory to the path.

from sb3_pendulum import Rig, load_pretrained, train_swingup
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.export.c_source import export_c
from sb3_pendulum.export.onnx import export_onnx
from sb3_pendulum.runs.run_directory import StoredRun

AVR_CLOCK_HZ = 16_000_000
AVR_TARGET_HZ = 100
EPISODE_SECONDS = 4
GOAL = [1, -1, 1]
SIZE_COLUMNS = ["flash (kB)", "RAM (kB)", "stack (bytes)", "stated stack"]
DIFFERENCE_COLUMN = "largest difference from ONNX, of full command"


def load_or_train(run_directory, rig_name, **rig_changes):
    if run_directory:
        return StoredRun.open(run_directory).load_policy()
    return train_swingup(rig=Rig.of(EXAMPLE_RIGS / f"{rig_name}.toml").updated(**rig_changes))


def record_closed_loop(model, pipeline):
    """Return the readings and commands of `controller.onnx` in one episode from hanging."""
    session = create_onnx_session(model)
    links = pipeline.rig.links
    bench = lagrange.Bench(pipeline.rig, [[0, *[3.1] * links, *[0] * (links + 1)]])
    inputs = {"memory": np.zeros((1, pipeline.inputs["memory"]), np.float32)}
    if "goal" in pipeline.inputs:
        inputs["goal"] = np.float32([GOAL])
    log = []
    for _ in range(round(EPISODE_SECONDS * pipeline.rig.control_rate)):
        inputs["readings"] = np.float32(bench.readings())
        command, inputs["memory"] = session.run(["command", "next_memory"], inputs)
        log.append([*inputs["readings"][0], command.item()])
        bench.step(np.array([command.item()]))
    return np.array(log)[:, :-1], np.array(log)[:, -1]


def measure_firmware(board, model):
    """Return the cells of `SIZE_COLUMNS`, the highest count of a step, and the cell of `DIFFERENCE_COLUMN`."""
    pipeline = create_pipeline(model)
    readings, expected_commands = record_closed_loop(model, pipeline)
    goals = np.tile(GOAL, (len(readings), 1)) if "goal" in pipeline.inputs else None
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        export_onnx(pipeline, directory / "controller.onnx")
        export_c(pipeline, directory / "controller.onnx", "controller")
        stack_bytes, stated_bytes = boards.compile_controller(board, directory)
        flash_bytes, static_bytes = boards.measure_sizes(board, directory)
        commands, _, counts = boards.emulate_controller(board, directory, readings, goals)
    if stack_bytes > stated_bytes:
        raise RuntimeError(f"the stack frames take {stack_bytes} bytes, but the header states {stated_bytes}")
    ram_bytes = stack_bytes + static_bytes + 4 * pipeline.inputs["memory"]
    sizes = [f"{flash_bytes / 1000:,.1f}", f"{ram_bytes / 1000:.1f}", f"{stack_bytes:,}", f"{stated_bytes:,}"]
    return sizes, int(counts.max()), f"{np.abs(commands - expected_commands).max() / pipeline.rig.max_command:.0e}"


def print_cortex_table(options):
    rows = []
    for name, model, target in [
        ("`stepper_single`", load_or_train(options.single, "stepper_single"), 5_000),
        ("`graichen_double`", load_or_train(options.double, "graichen_double"), 15_000),
        ("shipped equilibria, 3 links", load_pretrained(3, "equilibria"), 50_000),
    ]:
        sizes, instruction_count, difference = measure_firmware(boards.CORTEX_M4F, model)
        rows.append([name, *sizes, f"{instruction_count:,}", f"{target:,}", difference])
    print_table(["Cortex-M4F", *SIZE_COLUMNS, "most instructions per step", "target", DIFFERENCE_COLUMN], rows)


def print_avr_table(options):
    model = load_or_train(options.avr, "stepper_single", control_rate=AVR_TARGET_HZ)
    sizes, cycle_count, difference = measure_firmware(boards.ATMEGA2560, model)
    rows = [["ATmega2560 (Mega)", *sizes, f"{cycle_count:,}", AVR_CLOCK_HZ // cycle_count, AVR_TARGET_HZ, difference]]
    print_table(["AVR", *SIZE_COLUMNS, "most cycles per step", "highest Hz", "target", DIFFERENCE_COLUMN], rows)


if __name__ == "__main__":
    options = parse_options(__doc__, single="", double="", avr="")
    print_cortex_table(options)
    print_avr_table(options)
