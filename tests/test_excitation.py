"""The excitation, in open loop and with its feedback, on the independent derivation."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lagrange import Bench

from sb3_pendulum import Rig
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.sysid.excitation import design_excitation
from sb3_pendulum.sysid.excitation_feedback import TrackingError

RIGS_DIRECTORY = Path(__file__).parent.parent / "examples" / "rigs"
HANGING_STATE = [0, np.pi, 0, 0]
SENSOR_KEYS = {"rail_length": 0.8, "encoder_counts": 2400, "position_resolution": 5e-5}
FORCE_RIG = Rig(**SENSOR_KEYS)
VOLTAGE_RIG = Rig(**SENSOR_KEYS, drive="voltage", max_voltage=12, max_speed=2)
STEPPER_RIG = Rig(**SENSOR_KEYS, drive="acceleration", max_acceleration=8)
RAW_KEYS = {"motor_sign": -1, "position_scale": 2, "position_zero": 0.3}
#: The largest standard imperfections of one link.
WORST_ERRORS = {"slope": np.radians(1), "period": 0.02, "jitter": 0.2, "backlash": 1e-3, "dead_band": 0.15}


def simulate_log(rig, commands):
    bench = Bench(rig, [HANGING_STATE])
    rows = []
    for index, command in enumerate(commands):
        rows.append([index * rig.period, *bench.readings()[0], command])
        bench.step(np.array([command]))
    return pd.DataFrame(rows, columns=["time", "x", "angle1", "command"])


@cache
def get_excitation(rig):
    return design_excitation(rig, 6)


def play_with_feedback(excitation, bench):
    """Return the commands that were sent, and the true state before each."""
    previous_position = bench.readings()[0, 0]
    command = 0.0
    rows = []
    for step in range(len(excitation)):
        position = bench.readings()[0, 0]
        speed = (position - previous_position) / excitation.rig.period
        command = excitation.compute_command(step, position, speed, command)
        previous_position = position
        rows.append([command, *bench.states[0]])
        bench.step([command])
    return pd.DataFrame(rows, columns=["command", "x", "angle", "speed", "rate"])


@pytest.mark.parametrize(
    ("rig", "unmodeled_keys"),
    [
        (STEPPER_RIG, {}),
        (FORCE_RIG.updated(**RAW_KEYS), {"cart_mass": 0.65, "cart_dry_friction": 0.8}),
        (VOLTAGE_RIG.updated(position_scale=-1), {"cart_dry_friction": 0.8, "cart_friction": 1}),
    ],
    ids=["acceleration", "force", "voltage"],
)
def test_feedback_keeps_imperfect_rig_near_reference(rig, unmodeled_keys):
    true_rig = rig.updated(action_delay=0.014, drive_lag=0.012, **unmodeled_keys)
    excitation = get_excitation(rig)
    run = play_with_feedback(excitation, Bench(true_rig, [HANGING_STATE], exact_errors=WORST_ERRORS))
    references = rig.position_scale * (excitation.position_references - rig.position_zero)
    assert run.x.abs().max() < 0.6 * rig.half_rail
    assert np.corrcoef(run.x, references)[0, 1] > 0.6
    assert np.ptp(run.angle) > 0.2


def test_feedback_cancels_drift_that_reaches_end_stop_in_open_loop():
    true_rig = FORCE_RIG.updated(force_bias=0.2)
    excitation = get_excitation(FORCE_RIG)
    assert simulate_log(true_rig, excitation.commands).x.max() > true_rig.half_rail
    assert play_with_feedback(excitation, Bench(true_rig, [HANGING_STATE])).x.abs().max() < 0.5 * true_rig.half_rail


@pytest.mark.parametrize("key", ["motor_sign", "position_scale"])
@pytest.mark.parametrize("rig", [STEPPER_RIG, FORCE_RIG], ids=["acceleration", "force"])
def test_wrong_sign_raises_while_cart_is_near_middle(rig, key):
    bench = Bench(rig.updated(**{key: -1}), [HANGING_STATE])
    with pytest.raises(TrackingError, match="Check motor_sign"):
        play_with_feedback(get_excitation(rig), bench)
    position, _, speed, _ = np.abs(bench.states[0])
    assert position < 0.1 * rig.half_rail
    assert speed < 0.6


@pytest.mark.parametrize("position", [0.1, np.nan])
def test_first_step_rejects_position_away_from_middle(position):
    with pytest.raises(TrackingError, match="at step 0"):
        get_excitation(FORCE_RIG).compute_command(0, position, 0)


def test_feedback_respects_slew_rate_and_current():
    rig = VOLTAGE_RIG.updated(**RAW_KEYS, max_slew_rate=30, max_current=1, motor_resistance=2)
    true_rig = rig.updated(cart_mass=0.8, cart_dry_friction=0.5)
    excitation = get_excitation(rig)
    run = play_with_feedback(excitation, Bench(true_rig, [HANGING_STATE]))
    assert run.command.diff().abs().max() <= 0.3 + 1e-9
    assert (-run.command - 6 * run.speed).abs().max() / 2 < 1.05
    # A raw speed of 0.5 has a back EMF of -6 V, so a current of 1 A allows no command above -4 V.
    assert excitation.compute_command(0, 0.3, 0.5, previous_command=-4) == pytest.approx(-4)
    assert excitation.compute_command(0, 0.3, 0.5, previous_command=0) == pytest.approx(-0.3)
    with pytest.raises(ValueError, match="needs previous_command"):
        excitation.compute_command(0, 0.3, 0)


def test_documented_line_on_written_file_equals_compute_command(cli):
    Path("rig.toml").write_text("rail_length = 0.8\nmotor_sign = -1\nposition_scale = 2\nposition_zero = 0.3")
    status, output, _ = cli("excite", "--rig", "rig.toml", "--seconds", 6)
    assert status == 0
    assert "error_limit" in output
    excitation = design_excitation(Rig.of("rig.toml"), 6)
    table = pd.read_csv("excitation.csv")
    assert list(table)[:2] == ["time", "command"]
    x = table.x_reference + 0.9 * table.error_limit
    feedback = table.position_gain * (table.x_reference - x) + table.speed_gain * (table.speed_reference - 0.1)
    expected = [excitation.compute_command(step, position, 0.1) for step, position in enumerate(x)]
    np.testing.assert_allclose((table.command + feedback).clip(-10, 10), expected, atol=1e-5)


def test_excitation_is_raw_and_within_drive_limits():
    rig = Rig(drive="voltage", max_voltage=12, max_speed=2, rail_length=1, cart_friction=2)
    plain_commands = design_excitation(rig, 5).commands
    raw_commands = design_excitation(rig.updated(motor_sign=-1, dead_band=0.5, force_bias=0.25), 5).commands
    # The bias equals a command of 0.3 V.
    np.testing.assert_allclose(raw_commands, -(plain_commands - 0.3 + 0.5 * np.sign(plain_commands - 0.3)), atol=1e-9)

    slow_commands = design_excitation(rig.updated(max_slew_rate=30, dead_band=0.5), 5).commands
    assert np.abs(np.diff(plain_commands)).max() > 0.5
    assert np.abs(np.diff(slow_commands)).max() == pytest.approx(0.3)
    log = simulate_log(rig, design_excitation(rig.updated(max_current=1, motor_resistance=2), 5).commands)
    currents = (log.command - 6 * np.gradient(log.x, log.time)) / 2
    assert 0.5 < currents.abs().max() < 1


@pytest.mark.parametrize("name", ["stepper_single", "quanser_ip02"])
def test_excite_command_moves_chain_within_limits(name, cli):
    path = RIGS_DIRECTORY / f"{name}.toml"
    rig = Rig.of(path)
    assert cli("excite", "--rig", path, "--seconds", 10)[0] == 0
    peaks = simulate_log(rig, pd.read_csv("excitation.csv").command).abs().max()
    assert peaks.time == pytest.approx(10, abs=0.01)
    assert peaks.command < 0.71 * rig.max_command
    assert peaks.x < 0.7 * create_base_joint(rig).position_limit
    assert peaks.angle1 > 0.15
