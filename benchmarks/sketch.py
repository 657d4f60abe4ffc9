"""The sketch's image for a Mega under simavr, with the tests' own derivation of the physics on its pins.

`--parts` selects the tables. `--runs` is a directory that keeps the trained controllers for the next call. It needs
Debian's arduino-mk, arduino-core-avr, gcc-avr and libsimavr-dev.
"""

import math
import tempfile
from pathlib import Path

import numpy as np
from common import EXAMPLE_RIGS, parse_options, print_table
from independent import lagrange

# isort: split
import arduino_builds  # `independent` adds the tests' directory to the path.
import mega

from sb3_pendulum import Rig, train_swingup
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.export.c_source import export_c
from sb3_pendulum.export.onnx import export_onnx
from sb3_pendulum.hardware.protocol import DEFAULT_BAUD, BoardFault, BoardState, Request
from sb3_pendulum.hardware.sketch import create_sketch_sources
from sb3_pendulum.runs.run_directory import StoredRun

#: The cart starts off the middle by this fraction of the rail, and each switch is at this fraction from the middle.
START_FRACTION = 0.2
SWITCH_FRACTION = 0.47
SILENCE_TRY_COUNT = 20
#: The rate of a link's encoder, beside which the base's highest rate is measured.
LINK_COUNT_RATE = 10_000  # counts/s
ACCELERATION_SECONDS = 0.25
STANDALONE_SECONDS = 20


class MegaOnRig(mega.Mega):
    """A Mega whose pins are wired to a rig without imperfections, which starts from hanging rest."""

    def __init__(self, harness, image_path, rig):
        super().__init__(harness, image_path, rig)
        self._is_stepper = rig.drive == "acceleration"
        # A stepper follows its pulses, whatever their rate.
        self._chain = lagrange.Chain(**vars(rig) | ({"max_speed": None} if self._is_stepper else {}))
        self._start = np.r_[START_FRACTION * rig.rail_length, [np.pi] * rig.links]
        self._count_sizes = np.r_[rig.position_resolution, 2 * np.pi / np.array(rig.encoder_counts)]
        self.state = np.r_[self._start, np.zeros(1 + rig.links)]
        self.max_distance = 0.0
        self.last_fall_time = 0.0

    def run_slice(self):
        positions, velocities = np.split(self.state, 2)
        travel = self._chain.to_joints @ (positions + velocities * mega.SLICE_SECONDS - self._start)
        base_count, *link_counts = travel / self._count_sizes
        self.counts = [*link_counts, *([] if self._is_stepper else [base_count]), 0, 0][: mega.ENCODER_COUNT]
        self.set_switch(abs(positions[0]) > SWITCH_FRACTION * self.rig.rail_length)
        previous_step_count = self.signals.step_count
        super().run_slice()
        if self._is_stepper:
            distance = (self.signals.step_count - previous_step_count) * self.rig.position_resolution
            command = (distance / mega.SLICE_SECONDS - velocities[0]) / mega.SLICE_SECONDS
        else:
            command = self.is_drive_enabled * self.duty_cycle * self.rig.max_command
        self.state = self._chain.advance(self.state, command, mega.SLICE_SECONDS, mega.SLICE_SECONDS)
        self.max_distance = max(self.max_distance, abs(self.state[0]))
        if (np.cos(positions[1:]) < lagrange.GOAL_COS).any():
            self.last_fall_time = self.time


class LoadMeter:
    """The timing of a board from now on."""

    def __init__(self, board):
        self._board = board
        board.signals.min_pass_cycles = mega.CLOCK_HZ
        self._start = mega.Signals.from_buffer_copy(board.signals)
        self._first_index = len(board.samples)

    def get_periods(self):
        return np.diff([sample.time for sample in self._board.samples[self._first_index :]])

    def format_jitter(self):
        return f"{np.abs(self.get_periods() - 1e6 * self._board.rig.period).max():,.0f}"

    def format_load(self):
        """All time counts as load but that of the shortest pass of the main loop, once for each idle pass."""
        signals = self._board.signals
        # A pass with a sample is counted twice, and is not idle.
        idle_count = signals.pass_count - self._start.pass_count - 2 * len(self.get_periods())
        return f"{1 - max(idle_count, 0) * signals.min_pass_cycles / (signals.cycle - self._start.cycle):.0%}"


def load_rig(name, **changes):
    return Rig.of(EXAMPLE_RIGS / f"{name}.toml").updated(**changes)


def load_controller(runs_directory, name, rig):
    path = runs_directory / f"{name}_{rig.control_rate:g}.zip"
    if not path.exists():
        train_swingup(rig=rig).save(path)
    return create_pipeline(StoredRun.open(path).load_policy())


def write_controller(pipeline, directory):
    export_onnx(pipeline, directory / "controller.onnx")
    export_c(pipeline, directory / "controller.onnx", "controller")


def build_image(directory, rig, pipeline=None, board=arduino_builds.MEGA, **wiring):
    sketch_directory = Path(tempfile.mkdtemp(dir=directory))
    for name, text in create_sketch_sources(rig, "sketch.ino", DEFAULT_BAUD, pipeline is not None).items():
        (sketch_directory / name).write_text(text)
    if pipeline is not None:
        write_controller(pipeline, sketch_directory)
    arduino_builds.edit_wiring(sketch_directory, **wiring)
    return arduino_builds.build_sketch(sketch_directory, board)[0]


def compute_shake_command(rig, time):
    """A command that moves the cart to and fro, fast but well within the rail."""
    frequency, fraction = (2, 0.9) if rig.drive == "acceleration" else (1, 0.6)
    return fraction * rig.max_command * math.cos(2 * math.pi * frequency * time)


def shake_cart(board, seconds):
    for index in range(round(seconds / mega.SLICE_SECONDS)):
        board.command = compute_shake_command(board.rig, index * mega.SLICE_SECONDS)
        board.run_slice()


def measure_silence(board):
    """Return the seconds from the PC's last answer until it receives a sample of a stopping board."""
    board.request = None
    board.run_until(lambda: board.samples[-1].fault == BoardFault.TIMEOUT, 1)
    seconds = board.time - board.answer_time
    board.run_until(lambda: not board.is_drive_enabled, 2)
    return seconds


def print_control_table(harness, directory):
    rows = []
    for name, changes in [
        *[(name, {"control_rate": rate}) for name in ("stepper_single", "quanser_ip02") for rate in (100, 200, 500)],
        *[("graichen_double", {"control_rate": rate, "position_resolution": 5e-5}) for rate in (250, 500)],
    ]:
        rig = load_rig(name, **changes)
        board = MegaOnRig(harness, build_image(directory, rig), rig)
        board.run_for(0.5)
        if board.is_drive_enabled or board.signals.step_count or board.duty_cycle:
            raise RuntimeError("the drive is on before the first command")
        homing_seconds = board.start_drive()
        center_error = board.state[0] - board.samples[-1].counts[0] * rig.position_resolution
        meter = LoadMeter(board)
        shake_cart(board, 1)
        timing = [meter.format_jitter(), meter.format_load()]
        silence_seconds = measure_silence(board)
        rows.append(
            [
                f"`{name}`",
                f"{rig.control_rate:g}",
                f"{homing_seconds:.1f}",
                f"{1000 * abs(center_error):.1f}",
                *timing,
                f"{1000 * silence_seconds:.0f}",
                board.damaged_count,
            ]
        )
    columns = ["homing (s)", "error of the middle (mm)", "largest jitter (µs)", "load", "silence to stop (ms)"]
    print_table(["rig", "Hz", *columns, "damaged frames"], rows)


def spin_encoders(board, rates, seconds):
    """Turn the encoders at `rates` in counts/s, which they reach in a tenth of `seconds`."""
    slice_count = round(seconds / mega.SLICE_SECONDS)
    for index in range(slice_count):
        duration = min(1, 10 * index / slice_count) * mega.SLICE_SECONDS
        board.counts = [count + rate * duration for count, rate in zip(board.counts, rates, strict=True)]
        board.run_slice()


def integrate_commands(samples):
    """The change of speed that the commands ask for. Each applies from its arrival, which the next sample reports."""
    sample_times = {sample.sequence: sample.time for sample in samples}
    answered = [sample for sample in samples if sample.command_sequence in sample_times]
    arrival_times = [sample_times[sample.command_sequence] + sample.round_trip for sample in answered]
    return np.diff(arrival_times) @ [sample.command for sample in answered[:-1]] / 1e6


def print_step_table(harness, directory):
    rig = load_rig("stepper_single", rail_length=20, max_speed=2)
    image_path = build_image(directory, rig, END_SWITCH_PIN="NO_PIN")
    rows = []
    for step_rate in (100, -1_000, 10_000, -32_000, 40_000, 50_000, 60_000):
        board = mega.Mega(harness, image_path, rig)
        board.start_drive()
        # Homing leaves a small speed.
        start_count = board.signals.step_count
        board.run_for(1)
        start_rate = board.signals.step_count - start_count
        first_index = len(board.samples)
        board.command = (step_rate - start_rate) * rig.position_resolution / ACCELERATION_SECONDS
        board.run_for(ACCELERATION_SECONDS)
        board.command = 0.0
        board.run_for(0.05)
        expected_rate = start_rate + integrate_commands(board.samples[first_index:]) / rig.position_resolution
        start_count = board.signals.step_count
        meter = LoadMeter(board)
        spin_encoders(board, [LINK_COUNT_RATE, 0, 0], 1)
        cells = [f"{board.signals.step_count - start_count:,}", meter.format_jitter(), meter.format_load()]
        fault = BoardFault(board.samples[-1].fault).name
        board.request = None
        board.run_until(lambda board=board: not board.is_drive_enabled, 2)
        board.run_for(0.05)
        errors = np.subtract(board.samples[-1].counts, [board.signals.step_count, round(board.counts[0])])
        rows.append([f"{expected_rate:,.0f}", *cells, np.abs(errors).sum(), fault])
    print_table(["commanded steps/s", "pulses in 1 s", "largest jitter (µs)", "load", "lost counts", "fault"], rows)


def print_encoder_table(harness, directory):
    rig = load_rig("quanser_ip02")
    image_path = build_image(directory, rig)
    rows = []
    for base_rate, link_rate in [
        *[(rate, LINK_COUNT_RATE) for rate in (30_000, 82_000, 100_000, 120_000, 150_000)],
        *[(rate, -rate + 1000) for rate in (50_000, 60_000, 82_000)],
    ]:
        board = mega.Mega(harness, image_path, rig)
        board.request = Request.STOP
        board.run_for(0.05)
        meter = LoadMeter(board)
        spin_encoders(board, [link_rate, base_rate, 0], 2)
        timing = [meter.format_jitter(), meter.format_load()]
        board.run_for(0.05)
        errors = np.subtract(board.samples[-1].counts, np.round(board.counts[1::-1]).astype(int))
        rows.append([f"{base_rate:,}", f"{abs(link_rate):,}", np.abs(errors).sum(), *timing])
    print_table(["base, counts/s", "link, counts/s", "lost counts in 2 s", "largest jitter (µs)", "load"], rows)


def print_stop_table(harness, directory):
    rows = []
    rng = np.random.default_rng(0)
    for name in ("stepper_single", "quanser_ip02"):
        rig = load_rig(name, rail_length=20)
        board = MegaOnRig(harness, build_image(directory, rig, END_SWITCH_PIN="NO_PIN"), rig)
        silence_seconds = []
        for _ in range(SILENCE_TRY_COUNT):
            board.start_drive()
            shake_cart(board, rng.uniform(0.05, 0.3))
            silence_seconds.append(measure_silence(board))
        board.start_drive()
        shake_cart(board, 0.1)
        board.toggle_hang()
        hang_seconds = board.run_until(lambda board=board: not board.is_drive_enabled, 1)
        rows.append([f"`{name}`", f"{1000 * max(silence_seconds):.0f}", f"{1000 * hang_seconds:.0f}"])
        if rig.drive == "acceleration":
            step_cycles = np.array([board.signals.min_pulse_cycles, board.signals.min_setup_cycles])
    print_table(["rig", f"silence to stop, longest of {SILENCE_TRY_COUNT} (ms)", "hang to drive off (ms)"], rows)
    pulse_time, setup_time = step_cycles * 1e6 / mega.CLOCK_HZ
    print(f"shortest step pulse: {pulse_time:.1f} µs; shortest time from a reversal to a pulse: {setup_time:.0f} µs\n")


def print_standalone_table(harness, directory, runs_directory):
    rows = []
    for name, action_delay in [("stepper_single", 0.005), ("quanser_ip02", 0.01)]:
        for control_rate in (100, 70):
            rig = load_rig(name, control_rate=control_rate, action_delay=action_delay)
            image_path = build_image(directory, rig, load_controller(runs_directory, name, rig))
            board = MegaOnRig(harness, image_path, rig)
            board.set_button(is_pressed=True)
            board.run_until(lambda board=board: board.samples and board.samples[-1].state == BoardState.RUNNING, 30)
            start_time = board.time
            meter = LoadMeter(board)
            board.run_for(STANDALONE_SECONDS)
            sample = board.samples[-1]
            result = f"balances from {board.last_fall_time - start_time:.1f} s"
            if sample.fault or sample.controller_fault:
                result = f"{BoardFault(sample.fault).name}, controller fault {sample.controller_fault}"
            elif board.time - board.last_fall_time < lagrange.HOLD_SECONDS:
                result = "does not balance"
            flash_bytes, static_bytes = arduino_builds.measure_image_sizes(image_path)
            ram_bytes = static_bytes + mega.RAM_END - board.signals.min_stack_pointer
            periods = meter.get_periods() / 1000
            sizes = [f"{flash_bytes / 1000:.1f}", f"{ram_bytes / 1000:.1f}"]
            timing = [f"{periods.mean():.1f}", f"{periods.max():.1f}", meter.format_load()]
            rows.append([f"`{name}`", control_rate, *sizes, *timing, result])
    columns = ["flash (kB)", "RAM (kB)", "mean period (ms)", "longest (ms)", "load", f"in {STANDALONE_SECONDS} s"]
    print_table(["alone", "Hz", *columns], rows)


def print_size_table(directory):
    rows = []
    for label, board, name, wiring in [
        ("Mega, stepper", arduino_builds.MEGA, "stepper_single", {}),
        ("Leonardo, stepper, on the portable path", arduino_builds.LEONARDO, "stepper_single", {}),
        ("Uno, stepper", arduino_builds.UNO, "stepper_single", {}),
        (
            "Uno, PWM and AS5600",
            arduino_builds.UNO,
            "quanser_ip02",
            {"LINK_ENCODERS": "AS5600", "BASE_ENCODER": "QUADRATURE(2, 3)", "DRIVE_PIN": 9},
        ),
    ]:
        sizes = arduino_builds.measure_image_sizes(build_image(directory, load_rig(name), board=board, **wiring))
        rows.append([label, *(f"{size / 1000:.1f}" for size in sizes)])
    print_table(["without a controller", "flash (kB)", "static RAM (kB)"], rows)


if __name__ == "__main__":
    options = parse_options(__doc__, parts=["control", "steps", "encoders", "stops", "alone", "sizes"], runs="")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        harness = mega.compile_harness(directory)
        printers = {
            "control": lambda: print_control_table(harness, directory),
            "steps": lambda: print_step_table(harness, directory),
            "encoders": lambda: print_encoder_table(harness, directory),
            "stops": lambda: print_stop_table(harness, directory),
            "alone": lambda: print_standalone_table(harness, directory, Path(options.runs or directory)),
            "sizes": lambda: print_size_table(directory),
        }
        for part in options.parts:
            printers[part]()
