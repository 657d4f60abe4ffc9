"""`check` and `record`, on the firmware's core and the independent derivation."""

from pathlib import Path

import numpy as np
import pytest
import tomlkit
from bench_board import EXAMPLE_RIGS, OVERTRAVEL, RIGS, SMALL_RIG_KEYS, BenchBoard
from helpers import assert_error_line

from sb3_pendulum import Rig
from sb3_pendulum.evaluation.closed_loop import run_closed_loop
from sb3_pendulum.hardware.motions import SwingPump
from sb3_pendulum.hardware.rig_check import diagnose_rig, measure_rig, merge_changes
from sb3_pendulum.hardware.serial_plant import open_plant

EXAMPLE_PATH = EXAMPLE_RIGS / "stepper_single.toml"
DOUBLE_RIG = Rig(2, **SMALL_RIG_KEYS, drive="acceleration", max_acceleration=15, control_rate=200)
ERRORS = {"jitter": 0.2, "period": -0.02, "slope": 0.01, "backlash": 5e-4, "eccentricity": 0.03}


def check_board(board, rig):
    """Return the findings for `rig`."""
    with open_plant(board, rig) as plant:
        findings = diagnose_rig(rig, measure_rig(plant, lambda _: None))
    assert board.max_overtravel < OVERTRAVEL
    return findings


@pytest.mark.parametrize(
    ("rig", "changes"),
    [
        (Rig.of(EXAMPLE_RIGS / "qube_servo2.toml"), {"motor_sign": -1, "arm_encoder_counts": 4096}),
        (DOUBLE_RIG.updated(drive="voltage", max_voltage=24, max_speed=3.5, motor_force=16, cart_dry_friction=1.6), {}),
        (RIGS["force"], {"motor_sign": -1, "position_resolution": 2e-5}),
        (RIGS["voltage"], {"position_scale": -1, "encoder_counts": [1024]}),
        (RIGS["acceleration"], {"angle_scale": [-1], "position_resolution": 8e-5}),
        (DOUBLE_RIG, {"angle_scale": [1, -1], "encoder_counts": [4096, 8192]}),
    ],
)
def test_check_finds_exactly_the_hidden_changes(rig, changes):
    findings = check_board(BenchBoard(rig, rig.updated(**changes), ERRORS), rig)
    assert merge_changes(findings) == changes
    assert len(findings) == len(changes)


def test_check_tells_wrong_rail_from_wrong_scale_and_finds_absolute_zero():
    rig = RIGS["force"]
    board = BenchBoard(rig, rig.updated(rail_length=0.7, angle_zero=2.5), is_absolute=True)
    changes = merge_changes(check_board(board, rig))
    assert changes == {"rail_length": pytest.approx(0.7, abs=0.004), "angle_zero": [pytest.approx(2.5, abs=0.003)]}


def test_check_names_mistakes_that_no_key_corrects():
    rig = RIGS["acceleration"]
    board = BenchBoard(rig, rig.updated(encoder_counts=2048), start_position=0, has_switches=False)
    board.steps_per_count = 0.5
    scale, gain = check_board(board, rig)
    assert "link 1 reads 0.5 times its angle. Without end switches either scale may be wrong" in scale.message
    assert "the drive accelerates 0.5 times as much as commanded" in gain.message
    assert scale.changes is gain.changes is None


def test_check_names_swapped_encoders():
    board = BenchBoard(DOUBLE_RIG, start_position=0, has_switches=False)
    read_counts = board.read_counts
    board.read_counts = lambda: read_counts()[[0, 2, 1]]
    (finding,) = check_board(board, DOUBLE_RIG)
    assert finding.message.startswith("the encoders of angle1 and angle2 are swapped")


def test_check_corrects_nothing_if_range_and_scale_are_both_wrong():
    rig = RIGS["acceleration"]
    (finding,) = check_board(BenchBoard(rig, rig.updated(rail_length=0.38, encoder_counts=16384)), rig)
    assert "at least two are wrong" in finding.message
    assert finding.changes is None


def test_check_names_frozen_link():
    board = BenchBoard(RIGS["force"], start_position=0, has_switches=False)
    read_counts = board.read_counts
    board.read_counts = lambda: read_counts() * [1, 0]
    (finding,) = check_board(board, RIGS["force"])
    assert finding.message.startswith("the reading of link 1 does not change")


def test_check_adds_connection_to_delay_once():
    rig = RIGS["force"].updated(action_delay=0.006, connection_delay=0.002)
    board = BenchBoard(rig, start_position=0, has_switches=False)
    board.delay_periods = 1
    assert merge_changes(check_board(board, rig)) == {"connection_delay": 0.01, "action_delay": 0.014}


def test_check_and_record_on_simulated_board_lead_to_true_rig(cli):
    text = EXAMPLE_PATH.read_text().replace("control_rate = 200", "control_rate = 100")
    Path("measured.toml").write_text(f'{text}\n[uncertainty]\nlink_mass = "1 g"\n', encoding="utf-8-sig")
    Path("true.toml").write_text(tomlkit.dumps({**tomlkit.parse(text), "motor_sign": -1, "action_delay": 0.012}))
    port = ["--port", "sim:true.toml"]

    status, output, errors = cli("check", *port, "--rig", "measured.toml", "--out", "checked.toml")
    assert (status, errors) == (0, "")
    assert "Found: the motor is reversed; motor_sign = -1" in output
    assert Rig.of("checked.toml") == Rig.of("measured.toml").updated(motor_sign=-1)
    assert "# kg, the rod alone" in Path("checked.toml").read_text()

    assert cli("record", *port, "--rig", "checked.toml", "--seconds", 12)[0] == 0
    swing = np.loadtxt("logs/simulated_swing_1.csv", delimiter=",", skiprows=1)
    assert np.abs(swing[:, 2]).max() > 2400 / 4
    assert_error_line(cli("record", "--port", "missing", "--rig", "checked.toml"), "has logs of a simulated rig")
    assert cli("identify", "logs/*.csv", "--rig", "checked.toml")[0] == 0
    fitted = Rig.of("fitted.toml")
    assert fitted.action_delay + fitted.drive_lag == pytest.approx(0.012, abs=0.001)
    assert (fitted.motor_sign, fitted.position_scale, fitted.angle_scale) == (-1, 1, (1,))


@pytest.mark.parametrize("name", ["qube_servo2", "stepper_rotary"])
def test_pump_raises_link_from_rest_on_light_arm_and_against_dry_friction(name):
    rig = Rig.of(EXAMPLE_RIGS / f"{name}.toml")
    with open_plant(BenchBoard(rig, start_position=0, has_switches=False), rig) as plant:
        plant.home_base()
        board = plant.connection.port
        board.bench.states[:] = [0, np.pi, 0, 0]
        for _ in range(2):
            plant.apply_action(np.zeros(1))
        pump = SwingPump(plant)
        run_closed_loop(pump, plant, [lambda *_: pump.energy > 0.6], 3)
    assert pump.energy > 0.6


def test_check_without_output_fails_if_anything_is_wrong(cli):
    Path("true.toml").write_text(f"{EXAMPLE_PATH.read_text()}angle_scale = -1\n".replace("= 200", "= 100"))
    Path("measured.toml").write_text(EXAMPLE_PATH.read_text().replace("= 200", "= 100"))
    assert_error_line(cli("check", "--port", "sim:true.toml", "--rig", "measured.toml"), "add --out")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["check", "--rig", "bare.toml"], "so the rig needs position_resolution"),
        (["record", "--rig", "bare.toml"], "so the rig needs position_resolution"),
        (["check", "--rig", EXAMPLE_PATH, "--out", "bare.toml"], "--overwrite"),
        (["record", "--rig", EXAMPLE_PATH, "--out", "bare.toml"], "bare.toml"),
    ],
)
def test_bad_input_is_rejected_before_port_is_opened(cli, arguments, expected_text):
    Path("bare.toml").write_text("links = 1")
    assert_error_line(cli(*arguments, "--port", "missing"), expected_text)
    assert Path("bare.toml").read_text() == "links = 1"
    assert not list(Path().glob("logs/*"))
