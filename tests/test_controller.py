"""The controller, on the independent derivation."""

from pathlib import Path

import numpy as np
import pytest
from helpers import open_onnx_session
from lagrange import Bench, get_standard_amounts, trial

from sb3_pendulum import Controller, Rig, load_pretrained
from sb3_pendulum.control.estimator import Estimate, Estimator
from sb3_pendulum.control.fault_detection import Fault
from sb3_pendulum.control.pipeline import ControlPipeline
from sb3_pendulum.control.policy import NeuralPolicy
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.export.onnx import export_onnx
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import to_world_coordinates, wrap_angles
from sb3_pendulum.tasks.policy_spec import PolicySpec

RIGS_DIRECTORY = Path(__file__).parent.parent / "examples" / "rigs"
STEPPER_RUN_DIRECTORY = Path(__file__).parent / "stored" / "format_2"


@pytest.mark.usefixtures("skip_controller_trial", "skip_media", "small_trial")
def test_trained_controller_passes_independent_trial(cli):
    rig_path = RIGS_DIRECTORY / "stepper_single.toml"
    status, output, _ = cli("train", "--rig", rig_path, "--seed", 102)
    assert status == 0
    assert "swung up 5 of 5" in output
    assert cli("export", "runs/links_1/seed_102")[0] == 0
    session = open_onnx_session("runs/links_1/seed_102/controller.onnx")
    rig = Rig.of(rig_path)
    assert trial(session, rig, 0, 5, 5, (15, 25), get_standard_amounts(rig)) == (5, 5, 0)


@pytest.mark.parametrize("links", [3, 5])
def test_pretrained_controller_passes_independent_trial(links, tmp_path):
    export_onnx(create_pipeline(load_pretrained(links)), tmp_path / "controller.onnx")
    session = open_onnx_session(tmp_path / "controller.onnx")
    swingup_count, recovery_count, off_rail_count = trial(session, Rig(links), 0, 5, 10, (18, 25))
    assert swingup_count == 5
    assert recovery_count >= 9
    assert off_rail_count == 0


def test_estimator_predicts_state_after_action_delay():
    rig = Rig.of(RIGS_DIRECTORY / "graichen_double.toml").updated(action_delay=0.031, drive_lag=0.01, max_speed=None)
    estimator = Estimator(PendulumDynamics(rig))
    bench = Bench(rig, [[0, 2, 2.5, 0, 1, 0]])
    estimate = Estimate(to_world_coordinates(bench.readings().T), *np.zeros((3, 3, 1)), np.zeros((1, 1)))
    action_history = np.zeros((estimator.history_length, 1))
    predictions = []
    states = []
    for step in range(500):
        estimate, _ = estimator.update_estimate(estimate, to_world_coordinates(bench.readings().T), action_history)
        predictions.append(estimator.predict_delayed_state(estimate, action_history).to_state().to_vectors()[:, 0])
        states.append(bench.states[0])
        action_history = np.r_[[[0.5 * np.sign(np.sin(step / 20))]], action_history[:-1]]
        bench.step(20 * action_history[0])
    states = np.array(states)
    # The delay is 15.5 periods. The first 100 steps let the estimate converge.
    expected = (states[115:-1] + states[116:]) / 2
    errors = np.abs(wrap_angles(np.array(predictions)[100:-16] - expected)).max(axis=0)
    assert errors[:3].max() < 0.004
    assert errors[3:].max() < 0.1
    velocity_changes = np.abs(states[116:] - states[100:-16])[:, 3:]
    assert velocity_changes.max() > 1


def compute_saturated_actions(observations):
    """Return full actions for 8 rigs: constant for odd indices, and along the cart's velocity for even ones."""
    return np.where(np.arange(8) % 2, 1.0, np.sign(observations[1:2] + 0.01 - observations[:1] ** 3 / 9))


def measure_saturated_motion(rig, simulated_rig, duration):
    """Return the cart's peak |x| and |v| when the pipeline for `rig` filters `compute_saturated_actions`."""
    pipeline = ControlPipeline(NeuralPolicy(PolicySpec("swingup", rig), compute_saturated_actions, is_global=True))
    state_bounds = [rig.half_rail / 2, *[3] * rig.links, 0, *[3] * rig.links]
    bench = Bench(simulated_rig, np.random.default_rng(0).uniform(-1, 1, (8, len(state_bounds))) * state_bounds)
    memory = np.zeros((pipeline.inputs["memory"], 8))
    peaks = np.zeros(2)
    for _ in range(round(duration * rig.control_rate)):
        commands, faults, memory = pipeline(bench.readings().T, memory)
        bench.step(commands[0])
        assert not faults.any()
        assert np.abs(commands).max() <= rig.max_command
        peaks = np.maximum(peaks, np.abs(bench.states[:, [0, rig.links + 1]]).max(axis=0))
    return peaks


@pytest.mark.parametrize(
    "rig",
    [
        Rig(3),
        Rig.of(RIGS_DIRECTORY / "quanser_ip02.toml").updated(cart_friction=0, action_delay=0.02),
        Rig.of(RIGS_DIRECTORY / "stepper_single.toml").updated(drive_lag=0.03, max_speed=2),
    ],
)
def test_safety_filter_keeps_saturated_policy_on_rail(rig):
    peak_position, _ = measure_saturated_motion(rig, rig, duration=4)
    assert 0.7 * rig.half_rail < peak_position < rig.half_rail


@pytest.mark.parametrize(("drive_lag", "max_speed"), [(0, 0.5), (0.03, 2)])
def test_safety_filter_keeps_saturated_policy_within_max_speed(drive_lag, max_speed):
    rig = Rig.of(RIGS_DIRECTORY / "stepper_single.toml").updated(
        drive_lag=drive_lag, max_speed=max_speed, rail_length=3
    )
    # The simulated drive has no speed limit, so only the filter can enforce `max_speed`.
    _, peak_speed = measure_saturated_motion(rig, rig.updated(max_speed=None), duration=1)
    assert peak_speed == pytest.approx(max_speed, rel=0.05)


@pytest.mark.parametrize(
    ("reading_error", "expected_fault"),
    [
        ([0, np.nan], Fault.INVALID_INPUT),
        ([np.inf, 0], Fault.INVALID_INPUT),
        ([0.4, 0], Fault.INVALID_INPUT),
        ([0, 1e9], Fault.INVALID_INPUT),
        ([0.2, 0], Fault.READING_JUMP),
        ([0, 2], Fault.READING_JUMP),
    ],
)
def test_controller_latches_fault_and_brakes_until_reset(reading_error, expected_fault):
    controller = Controller.load(STEPPER_RUN_DIRECTORY)
    bench = Bench(controller.rig, [[0, 3.1, 0, 0]])
    while abs(bench.states[0, 2]) < 0.7:
        bench.step(np.array([controller.step(bench.readings()[0])]))
    assert controller.fault == Fault.NONE
    bench.step(np.array([controller.step(bench.readings()[0] + reading_error)]))
    for _ in range(200):
        command = controller.step(bench.readings()[0])
        bench.step(np.array([command]))
    assert controller.fault == expected_fault
    assert abs(command) < 0.01
    assert abs(bench.states[0, 2]) < 0.01
    controller.reset()
    assert controller.step([0, np.nan]) == 0
    assert controller.fault == Fault.INVALID_INPUT


def test_fault_values_match_documented_codes():
    assert [Fault.NONE, Fault.INVALID_INPUT, Fault.READING_JUMP] == [0, 1, 2]


def test_controller_is_invariant_to_full_turns_in_readings():
    controller = Controller(load_pretrained(2))
    bench = Bench(controller.rig, [[0, 3.1, 3.1, 0, 0, 0]])
    for _ in range(400):
        readings = bench.readings()[0]
        wrapped_readings = np.r_[readings[0], readings[1:] % (2 * np.pi)]
        commands = controller.step([readings, wrapped_readings, readings + np.array([0, 200, -6]) * np.pi])
        assert commands == pytest.approx([commands[0]] * 3, abs=1e-3)
        bench.step(commands[:1])
    assert np.cos(bench.states[0, 1:3]).min() > 0.99
    assert not controller.fault.any()


@pytest.mark.parametrize(
    ("arguments", "message"), [([[0, 0]], "3 numbers"), ([[0, 0, 0]], "call reset"), ([[0, 0, 0], "UU"], "takes none")]
)
def test_controller_step_rejects_invalid_arguments(arguments, message):
    controller = Controller(load_pretrained(2))
    controller.step(np.zeros((3, 3)))
    with pytest.raises(ValueError, match=message):
        controller.step(*arguments)
