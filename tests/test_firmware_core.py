"""The firmware's portable core is safe by itself, whatever the PC sends. It runs on the independent derivation."""

import numpy as np
import pytest
from bench_board import EXAMPLE_RIGS, OVERTRAVEL, RIGS, BenchBoard, create_default_rig_pipeline

from sb3_pendulum import Rig
from sb3_pendulum.hardware.compiled_controller import CompiledController
from sb3_pendulum.hardware.core_sources import create_core_sources
from sb3_pendulum.hardware.native_core import NativeCore
from sb3_pendulum.hardware.protocol import (
    BoardFault,
    BoardState,
    Command,
    FrameParser,
    InputFlag,
    Request,
    Sample,
    encode_frame,
)


def encode_answer(board, request, command=0.0, sample=None):
    sample = sample or board.sample
    return encode_frame(Command(sample.sequence, sample.time, request, command, board.firmware_resolution))


def send_commands(board, seconds, request=Request.RUN, command=0.0, until=()):
    """Answer each sample for `seconds`, or until the board's state is in `until`. Return the samples."""
    samples = []
    for _ in range(round(seconds * board.rig.control_rate)):
        board.read_bytes()
        samples.append(board.sample)
        if board.sample.state in until:
            break
        board.write_bytes(encode_answer(board, request, command))
    return samples


def home_board(board):
    send_commands(board, 0.05, Request.STOP)
    send_commands(board, 0.05)
    send_commands(board, 40, until=[BoardState.RUNNING, BoardState.OFF])
    return board


def create_running_board(rig, **options):
    """A board without switches, for which homing is quick."""
    board = home_board(BenchBoard(rig, start_position=0, has_switches=False, **options))
    assert board.sample.state == BoardState.RUNNING
    return board


def test_drive_stays_off_until_stop_request_acknowledges_reset():
    board = BenchBoard(RIGS["force"])
    samples = send_commands(board, 0.5, command=5.0)
    assert {(sample.state, sample.fault) for sample in samples} == {(BoardState.OFF, BoardFault.RESET)}
    assert board.is_held
    send_commands(board, 0.02, Request.STOP)
    assert send_commands(board, 0.05)[-1].state == BoardState.HOMING


@pytest.mark.parametrize(
    ("drive", "changes"),
    [
        ("force", {"motor_sign": -1, "cart_mass": 0.8}),
        ("voltage", {"position_scale": -1, "dead_band": 2.5}),
        ("acceleration", {"motor_sign": -1, "action_delay": 0.02}),
    ],
)
def test_homing_finds_middle_with_any_signs(drive, changes):
    rig = RIGS[drive]
    # The clock wraps around during homing.
    board = BenchBoard(rig, rig.updated(**changes), {"slope": 0.017, "jitter": 0.2}, -0.12, 0.2, clock=2**32 / 1e6 - 3)
    assert home_board(board).sample.state == BoardState.RUNNING
    assert abs(board.position) < 0.01
    counted_position = board.sample.counts[0] * rig.position_resolution * board.rig.position_scale
    assert counted_position == pytest.approx(board.position, abs=0.002)
    assert 0 < board.max_overtravel < OVERTRAVEL / 2


@pytest.mark.parametrize(
    ("drive", "changes", "resolution_factor"),
    [
        ("force", {"rail_length": 0.2}, 1),
        ("force", {"max_slew_rate": 50}, 1),
        ("force", {}, 4),
        ("voltage", {}, 4),
        ("acceleration", {}, 16),
    ],
)
def test_homing_stays_off_end_stops_on_awkward_rigs(drive, changes, resolution_factor):
    rig = RIGS[drive].updated(**changes)
    board = BenchBoard(rig, rig.updated(position_resolution=resolution_factor * rig.position_resolution))
    assert home_board(board).sample.state == BoardState.RUNNING
    assert 0 < board.max_overtravel < OVERTRAVEL


@pytest.mark.parametrize("drive", RIGS)
@pytest.mark.parametrize("fraction", [1e6, -0.3])
def test_board_keeps_travel_speed_and_command_limits(drive, fraction):
    rig = RIGS[drive]
    board = create_running_board(rig)
    speeds, samples = [], []
    while board.sample.state != BoardState.OFF:
        samples += send_commands(board, rig.period, command=fraction * rig.max_command)
        speeds.append(abs(board.speed))
    assert board.sample.fault == BoardFault.TRAVEL_LIMIT
    assert -0.1 < board.max_overtravel < 0
    assert max(abs(sample.command) for sample in samples) <= rig.max_command
    # A force drive only stops pushing, and its speed is measured.
    assert max(speeds) < rig.max_speed * (1.25 if drive == "force" else 1.001)
    assert speeds[-1] < 0.06


def test_free_arm_has_speed_limit_but_no_travel_limit():
    rig = Rig.of(EXAMPLE_RIGS / "edukit.toml").updated(arm_range=None, control_rate=100)
    board = create_running_board(rig)
    assert send_commands(board, 1.5, command=rig.max_command)[-1].state == BoardState.RUNNING
    assert board.position > 20
    assert board.speed == pytest.approx(rig.max_speed, rel=1e-3)


def test_board_keeps_slew_rate_and_current():
    rig = RIGS["voltage"].updated(max_slew_rate=300, max_current=2, motor_resistance=3)
    board = create_running_board(rig)
    send_commands(board, 0.3)
    commands = np.array([sample.command for sample in send_commands(board, 0.06, command=rig.max_command)])
    assert np.diff(commands).max() == pytest.approx(3, rel=1e-4)
    assert 6 <= commands[-1] <= 6 + rig.max_voltage * board.speed / rig.max_speed < rig.max_voltage


@pytest.mark.parametrize("drive", RIGS)
def test_board_starts_to_stop_within_50_ms_of_silence_and_stays_off(drive):
    rig = RIGS[drive]
    board = create_running_board(rig, errors={"jitter": 0.2})
    send_commands(board, 0.06, command=rig.max_command / 2)
    start_time = board.time
    while board.sample.state == BoardState.RUNNING:
        board.read_bytes()
    assert 0.03 < board.time - start_time < 0.05
    assert board.sample.fault == BoardFault.TIMEOUT
    assert board.speed > 0.2
    send_commands(board, 1.5, command=rig.max_command)
    assert not board.output.is_enabled
    assert abs(board.speed) < 0.06


@pytest.mark.parametrize("kind", ["nan", "repeated", "old", "future"])
def test_invalid_commands_neither_act_nor_prevent_timeout(kind):
    board = create_running_board(RIGS["force"])
    answered = send_commands(board, 0.3)
    for _ in range(6):
        board.read_bytes()
        assert board.sample.command < 5
        samples = {
            "nan": board.sample,
            "repeated": answered[-1],
            "old": answered[0],
            "future": board.sample._replace(time=board.sample.time + 10**6),
        }
        board.write_bytes(encode_answer(board, Request.RUN, np.nan if kind == "nan" else 10, samples[kind]))
    assert board.sample.fault == BoardFault.TIMEOUT


def test_board_accepts_commands_after_silence_of_over_half_its_clock():
    board = create_running_board(RIGS["force"])
    board.run_alone(1)
    for _ in range(3):
        board.clock += 1000
        board.read_bytes()
    assert home_board(board).sample.state == BoardState.RUNNING


@pytest.mark.parametrize(
    ("flag", "expected"), [(InputFlag.SWITCH_OPEN, BoardFault.END_SWITCH), (InputFlag.SENSOR_FAILED, BoardFault.SENSOR)]
)
def test_input_fault_stops_drive_and_prevents_homing(flag, expected):
    board = create_running_board(RIGS["force"])
    board.flags = flag
    assert send_commands(board, 1, until=[BoardState.OFF])[-1].fault == expected
    assert home_board(board).sample[2:4] == (BoardState.OFF, expected)


@pytest.mark.parametrize("drive", RIGS)
def test_homing_with_disconnected_encoder_stops_near_start(drive):
    board = BenchBoard(RIGS[drive], start_position=0)
    board.read_counts = lambda: np.zeros(2, int)
    assert home_board(board).sample.fault == BoardFault.NO_MOTION
    assert board.max_overtravel < -0.15


def test_homing_with_switch_that_stays_open_is_fault():
    board = BenchBoard(RIGS["force"], start_position=-0.2)
    send_commands(board, 0.05, Request.STOP)
    while board.max_overtravel < 0:
        send_commands(board, 0.01)
    board.flags = InputFlag.SWITCH_OPEN
    assert send_commands(board, 6, until=[BoardState.OFF])[-1].fault == BoardFault.END_SWITCH


def test_slow_loop_is_overrun():
    board = create_running_board(RIGS["force"])
    board.clock_rate = 2
    assert send_commands(board, 1, until=[BoardState.OFF])[-1].fault == BoardFault.OVERRUN


def test_schedule_keeps_rate_across_wrap_and_skips_missed_samples():
    start_time = 2**32 / 1e6 - 0.1
    core = NativeCore(create_core_sources(RIGS["force"]), start_time)
    times = []
    for tick in [*range(300), *range(355, 400)]:
        if core.is_sample_due(start_time + tick / 1000):
            core.process_sample(start_time + tick / 1000, [0, 0])
            times.append(tick)
    assert times == [*range(0, 300, 10), *range(355, 400, 10)]


def test_full_transmit_buffer_drops_whole_frames():
    core = NativeCore(create_core_sources(RIGS["force"]))
    parser, frames = FrameParser(), []
    for step in range(100):
        core.process_sample(step / 100, [step, 0])
        frames += parser.parse_bytes(core.take_bytes(10))
    assert parser.damaged_count == 0
    assert 20 < sum(isinstance(frame, Sample) for frame in frames) < 40


def test_board_with_controller_balances_without_pc_between_button_presses():
    pipeline = create_default_rig_pipeline()
    sources = create_core_sources(pipeline.rig, has_controller=True) | CompiledController(pipeline).sources
    board = BenchBoard(pipeline.rig, has_switches=False, sources=sources)

    def press_button():
        for flags in [InputFlag.BUTTON_PRESSED, 0] * 3:
            board.flags = flags
            board.read_bytes()

    board.run_alone(0.5)
    assert board.is_held
    press_button()
    board.run_alone(14)
    assert board.final_hold_seconds > 3
    press_button()
    board.run_alone(1)
    assert board.sample[2:4] == (BoardState.OFF, BoardFault.NONE)

    board.bench.states[0] = [0, np.pi, 0, 0]
    press_button()
    board.run_alone(2)
    board.count_zeros[1] += 1000
    board.run_alone(2)
    assert board.sample[2:5] == (BoardState.OFF, BoardFault.CONTROLLER, 2)
