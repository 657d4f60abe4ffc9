"""`run` over a pseudo-terminal, against the firmware's core and the independent derivation, on a flawed cable."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from bench_board import DEFAULT_RIG, RIGS, BenchBoard, create_default_rig_pipeline, serve_on_pseudo_terminal
from helpers import assert_error_line
from lagrange import Bench

from sb3_pendulum import Rig
from sb3_pendulum.evaluation.closed_loop import run_closed_loop
from sb3_pendulum.hardware import compiled_controller, connection
from sb3_pendulum.hardware.compiled_controller import CompiledController
from sb3_pendulum.hardware.protocol import BoardFault, BoardState, FrameParser, Request
from sb3_pendulum.hardware.serial_plant import BoardFaultError, open_plant
from sb3_pendulum.runs.run_directory import PRETRAINED_DIRECTORY
from sb3_pendulum.sysid.log_reader import read_log


@cache
def compile_controller():
    return CompiledController(create_default_rig_pipeline())


@pytest.fixture
def run_directory(tmp_path):
    """The shipped policy of one link, as a run for a rig with encoders."""
    directory = Path(shutil.copytree(PRETRAINED_DIRECTORY / "links_1", tmp_path / "desk"))
    record = json.loads((directory / "run.json").read_text())
    record["rig"] |= {name: getattr(DEFAULT_RIG, name) for name in ("encoder_counts", "position_resolution")}
    (directory / "run.json").write_text(json.dumps(record))
    return directory


@pytest.fixture
def run_on_board(cli, run_directory, monkeypatch):
    """Return a function that runs the controller over a pseudo-terminal, with the board's time as the PC's."""

    monkeypatch.setattr(compiled_controller, "CompiledController", lambda _: compile_controller())

    def run_command(board, seconds=10):
        monkeypatch.setattr(connection.SerialPort, "get_time", staticmethod(board.get_time))
        with serve_on_pseudo_terminal(board) as (port, board.unplug):
            return cli("run", run_directory, "--port", port, "--seconds", seconds)

    return run_command


def create_board(rig=DEFAULT_RIG, **options):
    return BenchBoard(rig, has_switches=False, **options)


def call_in_mid_swing(board, function):
    """Call `function` once, when the controller has first raised the link above the horizontal."""
    step_rig = board.step_rig

    def step_and_call():
        step_rig()
        if np.cos(board.bench.states[0, 1]) > 0:
            board.step_rig = step_rig
            function()

    board.step_rig = step_and_call


def assert_log_is_whole(min_row_count=100):
    (path,) = Path("logs").glob("run_*.csv")
    log = read_log(path, DEFAULT_RIG)
    assert path.read_text().count("\n") == len(log.columns["time"]) + 1 > min_row_count
    assert np.ptp(log.columns["angle1"]) > 1.4
    return log


def create_noisy_channel(interval):
    """Return a function that drops, repeats or corrupts bytes, or repeats all, in one of `interval` calls."""
    rng = np.random.default_rng(0)
    call_counts = itertools.count(1)

    def transmit(data):
        if next(call_counts) % interval:
            return data
        index = rng.integers(len(data))
        # A receiver whose baud rate is a few percent off misreads the last bit of a byte.
        edits = [b"", data[index : index + 1] * 2, bytes([data[index] ^ 0x80]), rng.bytes(5)]
        return data * 2 if rng.random() < 0.2 else data[:index] + edits[rng.integers(4)] + data[index + 1 :]

    return transmit


def test_run_balances_through_boot_noise_batches_and_clock_wrap(run_on_board):
    board = create_board(
        errors={"jitter": 0.1, "period": 0.02}, clock=2**32 / 1e6 - 7, boot_seconds=1, batch_seconds=0.0041
    )
    board.to_board = board.to_host = create_noisy_channel(41)
    status, output, errors = run_on_board(board, 8)
    assert (status, errors) == (0, "")
    assert board.final_hold_seconds > 3
    assert board.sample[2:4] == (BoardState.OFF, BoardFault.NONE)
    assert "swing-up" in output
    assert "held its goal for the last" in output
    intervals = np.diff(assert_log_is_whole(750).columns["time"])
    assert 0.008 < intervals.min() < 0.018 < intervals.max() < 0.04


def test_pc_is_silent_during_bootloader_wait_even_after_stale_frames():
    board = create_board(boot_seconds=1)
    stale_bytes = board.run_alone(1.2)
    board.reset_board()
    chunks = iter([stale_bytes])
    read_bytes = board.read_bytes
    board.read_bytes = lambda: next(chunks, None) or read_bytes()
    with open_plant(board, DEFAULT_RIG) as plant:
        assert 2.2 < board.time < 2.4
        plant.home_base()


@pytest.mark.parametrize(
    ("options", "delay_periods", "expected"), [({}, 0, 0), ({}, 2, 0.02), ({"batch_seconds": 0.05}, 0, 0.025)]
)
def test_timing_measures_rate_jitter_and_delay(options, delay_periods, expected):
    board = create_board(RIGS["force"].updated(control_rate=200), errors={"period": 0.02, "jitter": 0.1}, **options)
    board.delay_periods = 2 * delay_periods
    with open_plant(board, board.rig) as plant:
        timing = plant.wait_until_rest()
    assert timing.clock_factor == pytest.approx(1.02, abs=0.006)
    assert timing.rate == pytest.approx(196, abs=2)
    assert timing.jitter == pytest.approx(0.1, abs=0.02)
    assert timing.delay == pytest.approx(expected, abs=0.003)


def test_zeros_are_those_of_hanging_chain_although_it_swung_at_reset():
    board = create_board(RIGS["force"].updated(hinge_damping=0.004), start_angle=0.6)
    with open_plant(board, board.rig.updated(angle_zero=1.5)) as plant:
        plant.wait_until_rest()
        assert plant.read_sensors()[1, 0] - 1.5 == pytest.approx(board.bench.readings()[0, 1], abs=0.02)


@pytest.mark.parametrize(("boot_seconds", "expected_text"), [(0, "the board was reset"), (np.inf, "sent no sample")])
def test_reset_in_mid_swing_ends_run_with_drive_off(run_on_board, boot_seconds, expected_text):
    board = create_board()

    def reset_board():
        # A silent board's time runs freely, so any finite boot could end before the PC reads the clock.
        board.boot_seconds = boot_seconds
        board.reset_board()

    call_in_mid_swing(board, reset_board)
    assert_error_line(run_on_board(board), expected_text)
    board.boot_time = board.time
    board.run_alone(2.5)
    assert not board.output.is_enabled
    assert_log_is_whole()


def test_pulled_cable_ends_run_and_board_stops_by_itself(run_on_board):
    board = create_board()
    call_in_mid_swing(board, lambda: board.unplug())
    assert_error_line(run_on_board(board), "check the cable")
    board.run_alone(2)
    assert board.sample[2:4] == (BoardState.OFF, BoardFault.TIMEOUT)
    assert_log_is_whole()


def test_ctrl_c_stops_drive_and_keeps_log(run_on_board, request):
    # A process that was started in the background ignores this signal.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    board = create_board()
    call_in_mid_swing(board, lambda: signal.raise_signal(signal.SIGINT))
    status, output, _ = run_on_board(board)
    assert status == 130
    assert "log: " in output
    assert board.sample[2:4] == (BoardState.OFF, BoardFault.NONE)
    assert_log_is_whole()


def test_killed_process_leaves_whole_log(tmp_path):
    script = """
import os, pathlib, types, numpy
from sb3_pendulum.hardware.step_log import create_log
with create_log(pathlib.Path("logs"), "run", 1) as log:
    for step in range(3):
        log.record_step(0, types.SimpleNamespace(last_step=(step, numpy.array([1, 2]), 0.5)))
    os.kill(os.getpid(), 9)
"""
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "run_1.csv").write_text("earlier")
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == -9
    assert (tmp_path / "logs" / "run_1.csv").read_text() == "earlier"
    assert (tmp_path / "logs" / "run_2.csv").read_text().endswith("\n2.000000,1,2,0.5\n")


def test_controller_fault_is_named_and_stops_drive(run_on_board):
    board = BenchBoard(DEFAULT_RIG, DEFAULT_RIG.updated(angle_scale=-1), has_switches=False)
    assert_error_line(run_on_board(board), "fault 7: a link's encoder is reversed")
    assert board.sample.state == BoardState.OFF


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"base": "rotary", "arm_encoder_counts": 4096, "position_resolution": None}, "base is rotary on the board"),
        ({"links": 2}, "links is 2 on the board, and 1 in the rig"),
        ({"drive": "acceleration", "max_acceleration": 10}, "drive is acceleration on the board, and force in the rig"),
        ({"motor_force": 12}, "motor_force is 12 on the board, and 10 in the rig"),
        ({"max_speed": 2}, "max_speed is 2 on the board, and omitted in the rig"),
        ({"rail_length": 3}, "rail_length is 3 on the board, and 4.8 in the rig"),
        ({"control_rate": 200}, "control_rate is 200 on the board, and 100 in the rig"),
    ],
)
def test_board_for_another_rig_is_refused_with_drive_off(changes, expected_text):
    board = create_board(Rig(**{"encoder_counts": 4096, "position_resolution": 1e-4, **changes}))
    with pytest.raises(ValueError, match=expected_text), open_plant(board, DEFAULT_RIG):
        pass
    assert board.is_held
    assert board.sample.fault == BoardFault.NONE


def test_run_refuses_delay_that_controller_does_not_tolerate(run_on_board):
    board = create_board()
    board.delay_periods = 10
    assert_error_line(run_on_board(board), "the connection has a delay of 100")
    assert board.is_held
    assert not list(Path("logs").glob("*.csv"))


def test_travel_shorter_than_rail_is_refused():
    rig = RIGS["force"]
    with open_plant(BenchBoard(rig, rig.updated(rail_length=0.46)), rig) as plant:
        plant.home_base()
        with pytest.raises(ValueError, match=r"the end switches are 0\.46\d? m apart, but rail_length is 0\.5"):
            plant.require_range()


def test_board_fault_is_typed():
    class PushingAgent:
        def compute_action(self, _):
            return np.ones(1)

    with open_plant(create_board(RIGS["force"]), RIGS["force"]) as plant:
        plant.home_base()
        with pytest.raises(BoardFaultError) as raised:
            run_closed_loop(PushingAgent(), plant, [], 5)
    assert raised.value.fault == BoardFault.TRAVEL_LIMIT


@pytest.mark.parametrize(
    ("to_host", "to_board", "expected_text"),
    [
        (lambda _: b"", bytes, "sent nothing"),
        (lambda data: bytes(byte >> 1 for byte in data), bytes, "--baud must be"),
        (bytes, lambda _: b"", "accepts no command"),
    ],
)
def test_dead_or_garbled_connection_is_named(to_host, to_board, expected_text, monkeypatch):
    monkeypatch.setattr("sb3_pendulum.hardware.handshake.BOOT_TIMEOUT_SECONDS", 0.5)
    board = create_board()
    board.to_host, board.to_board = to_host, to_board
    with pytest.raises(ConnectionError, match=expected_text), open_plant(board, DEFAULT_RIG):
        pass


def test_homing_that_never_starts_is_not_blamed_on_button(monkeypatch):
    monkeypatch.setattr("sb3_pendulum.hardware.serial_plant.BOOT_TIMEOUT_SECONDS", 0.2)
    board = create_board()
    with open_plant(board, DEFAULT_RIG) as plant:
        board.to_board = lambda data: data if FrameParser().parse_bytes(data)[0].request == Request.STOP else b""
        with pytest.raises(ConnectionError, match="did not start homing"):
            plant.home_base()


@contextmanager
def open_pseudo_terminal():
    descriptors = os.openpty()
    yield os.ttyname(descriptors[1])
    for descriptor in descriptors:
        os.close(descriptor)


def test_missing_or_busy_port_is_named(tmp_path):
    with pytest.raises(ConnectionError, match=r"cannot open the port .*missing"):
        connection.SerialPort(str(tmp_path / "missing"))
    with open_pseudo_terminal() as name:
        port = connection.SerialPort(name)
        with pytest.raises(ConnectionError, match="Close any serial monitor"):
            connection.SerialPort(name)
        port.close()


def test_compiled_controller_matches_python_pipeline():
    controller = compile_controller()
    pipeline = controller.pipeline
    bench = Bench(DEFAULT_RIG, [[0, 3, 0, 0], [0.5, 0.1, 0, 0]])
    memory = np.zeros((pipeline.inputs["memory"], 2))
    for _ in range(60):
        readings = bench.readings().T
        outputs = controller(readings, memory)
        expected_outputs = (commands,), _, memory = pipeline(readings, memory)
        for output, expected in zip(outputs, expected_outputs, strict=True):
            assert output == pytest.approx(expected, abs=0.02)
        bench.step(commands)


def test_run_on_simulated_board_says_so_and_balances(cli, run_directory):
    status, output, _ = cli("run", run_directory, "--port", "sim", "--seconds", 8)
    assert status == 0
    assert output.startswith("SIMULATION: no hardware")
    assert "held its goal for the last" in output
