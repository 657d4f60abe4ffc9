"""The limits on the controller's commands, and its other keys and inputs, on the independent derivation."""

from pathlib import Path

import numpy as np
import pytest
from lagrange import Bench

from sb3_pendulum import Controller, Rig, load_pretrained
from sb3_pendulum.control.fault_detection import FAULT_DESCRIPTIONS, Fault
from sb3_pendulum.control.predictor import PolicyPredictor
from sb3_pendulum.control.safety_filter import SafetyFilter, SafetyTuning
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.state import State
from sb3_pendulum.tasks.policy_spec import PolicySpec

RUN_DIRECTORY = Path(__file__).parent / "stored" / "format_2"
EPISODE_COUNT = 12
STEPPER_RIG = Rig(drive="acceleration", max_acceleration=8, max_speed=0.8, rail_length=0.6, action_delay=0.005)
VOLTAGE_RIG = Rig(drive="voltage", max_voltage=6, max_speed=2.5, rail_length=0.8, motor_resistance=2)


class SquareWavePolicy:
    """Full actions, with another frequency in each episode. The lowest drives the cart towards one end throughout."""

    memory_size = 0
    is_global = True
    swingup_seconds = 0.0

    def __init__(self, rig):
        self.spec = PolicySpec("swingup", rig)
        self._time = 0

    def compute_action(self, state, goal, memory):
        self._time += self.spec.rig.period
        return np.sign(np.sin(self._time * np.linspace(0.5, 8, EPISODE_COUNT)))[None], None


def run_episodes(rig, fault_steps=-1):
    """Return the controller, and the commands, positions and speeds of 250 steps with one column per episode."""
    controller = Controller(PolicyPredictor(SquareWavePolicy(rig)))
    states = np.random.default_rng(0).uniform(-1, 1, (EPISODE_COUNT, 4)) * [rig.half_rail / 2, np.pi, 0, 3]
    bench = Bench(rig, states)
    rows = []
    for step in range(250):
        readings = bench.readings()
        readings[:, 1] = np.where(step == fault_steps, np.nan, readings[:, 1])
        commands = controller.step(readings)
        rows.append([commands, bench.states[:, 0], bench.states[:, 2]])
        bench.step(commands)
    return controller, *np.transpose(rows, (1, 0, 2))


def get_max_slew_rate(commands, rig):
    return np.abs(np.diff(commands, axis=0, prepend=0)).max() * rig.control_rate


@pytest.mark.parametrize(
    "rig",
    [
        Rig(rail_length=1, max_slew_rate=20),
        Rig(rail_length=1, max_slew_rate=100, drive_lag=0.02),
        STEPPER_RIG.updated(max_slew_rate=30),
        VOLTAGE_RIG.updated(max_slew_rate=40, dead_band=0.6, motor_sign=-1),
    ],
    ids=["slow force", "force with lag", "acceleration", "voltage with dead band"],
)
def test_slew_rate_holds_and_cart_stays_on_rail(rig):
    controller, commands, positions, _ = run_episodes(rig)
    assert not controller.fault.any()
    assert get_max_slew_rate(commands, rig) == pytest.approx(rig.max_slew_rate)
    assert 0.7 < np.abs(positions).max() / rig.half_rail < 1


@pytest.mark.parametrize("max_slew_rate", [None, 60])
def test_current_limit_holds_and_cart_stays_on_rail(max_slew_rate):
    rig = VOLTAGE_RIG.updated(max_current=1, max_slew_rate=max_slew_rate)
    controller, commands, positions, speeds = run_episodes(rig)
    assert not controller.fault.any()
    currents = (commands - rig.max_voltage * speeds / rig.max_speed) / rig.motor_resistance
    # The estimate of the speed converges in the first steps.
    assert np.abs(currents[10:]).max() == pytest.approx(1, abs=0.02)
    assert np.abs(commands).max() > 1.5 * rig.max_current * rig.motor_resistance
    assert 0.7 < np.abs(positions).max() / rig.half_rail < 1


def test_stop_after_fault_keeps_slew_rate_and_ends_at_rest():
    rig = STEPPER_RIG.updated(max_slew_rate=30)
    controller, commands, positions, speeds = run_episodes(rig, np.linspace(30, 100, EPISODE_COUNT).round())
    assert controller.fault_message == [FAULT_DESCRIPTIONS[Fault.INVALID_INPUT]] * EPISODE_COUNT
    assert get_max_slew_rate(commands, rig) == pytest.approx(30)
    assert np.abs(positions).max() < rig.half_rail
    assert np.abs(speeds[-1]).max() < 0.005
    np.testing.assert_allclose(controller.speed, 0, atol=0.005)


def test_stop_after_fault_keeps_current_limit():
    rig = VOLTAGE_RIG.updated(max_current=1, link_mass=0.01)
    _, commands, positions, speeds = run_episodes(rig, np.linspace(20, 60, EPISODE_COUNT).round())
    currents = (commands - rig.max_voltage * speeds / rig.max_speed) / rig.motor_resistance
    assert np.abs(currents).max() == pytest.approx(1, abs=0.1)
    assert np.abs(positions).max() < rig.half_rail


def test_measured_period_scales_largest_change_of_command():
    rig = Rig(max_slew_rate=100)
    controller = Controller(PolicyPredictor(SquareWavePolicy(rig)))
    periods = np.resize([0, 0.005, 0.02, 3], EPISODE_COUNT)
    commands = controller.step(np.zeros((EPISODE_COUNT, 2)), period=periods)
    assert commands[:4] == pytest.approx([1, 0.5, 2, 4])
    assert controller.fault_message == [""] * EPISODE_COUNT


@pytest.mark.parametrize("period", [-0.01, np.nan, np.inf, "0.01", True, [0.01, 0.01]])
def test_step_rejects_invalid_period(period):
    with pytest.raises(ValueError, match=r"^period "):
        Controller(PolicyPredictor(SquareWavePolicy(Rig()))).step([0, 0], period=period)


def test_load_replaces_calibration_keys_of_stored_run():
    original = Controller.load(RUN_DIRECTORY)
    keys = {"position_zero": 0.25, "angle_scale": -1, "angle_zero": 2.0, "motor_sign": -1}
    calibrated = Controller.load(RUN_DIRECTORY, rig=original.rig.updated(**keys))
    bench = Bench(original.rig, [[0, 0.05, 0, 0]])
    commands = []
    for _ in range(30):
        x, angle = bench.readings()[0]
        commands.append(original.step([x, angle]))
        assert calibrated.step([x + 0.25, 2 - angle]) == pytest.approx(-commands[-1], abs=1e-4)
        assert calibrated.speed == pytest.approx(-original.speed, abs=1e-6)
        bench.step(np.array(commands[-1:]))
    assert np.ptp(commands) > 1


def test_load_takes_rig_file_and_leaves_model_unchanged(tmp_path):
    path = tmp_path / "rig.toml"
    path.write_text('link_length = "400 mm"\nmax_slew_rate = 200')
    assert Controller.load(load_pretrained(1), rig=path).rig == Rig(max_slew_rate=200)
    model = PolicyPredictor(SquareWavePolicy(Rig()))
    assert Controller.load(model, rig={"motor_sign": -1}).rig.motor_sign == -1
    assert Controller.load(model).rig == Rig()


def test_load_rejects_rig_that_needs_training():
    with pytest.raises(ValueError, match=r"gravity is 9\.8, not 9\.81\. Train for it"):
        Controller.load(RUN_DIRECTORY, rig={"gravity": 9.8, "motor_sign": -1})
    with pytest.raises(ValueError, match="links"):
        Controller.load(RUN_DIRECTORY, 2)


@pytest.mark.parametrize("sign", [1, -1])
def test_safety_filter_brakes_for_commanded_speed_if_estimate_is_lower(sign):
    rig = Rig(1, drive="acceleration", max_acceleration=17, max_speed=3, rail_length=0.6)
    safety_filter = SafetyFilter(PendulumDynamics(rig), SafetyTuning())

    def filter_full_action(estimated_speed, commanded_speed):
        state = State.from_vectors(sign * np.array([[0.2], [0.0], [estimated_speed], [0.0]]))
        return sign * safety_filter.filter_action(sign, state, 0.0, None, sign * np.array([[commanded_speed]])).item()

    expected = filter_full_action(1.4, 1.4)
    assert expected < 0 < filter_full_action(1.1, 1.1)
    assert filter_full_action(1.1, 1.4) == filter_full_action(1.4, 1.1) == expected
