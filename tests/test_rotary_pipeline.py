"""Learning, planning, the controller, its export and the pictures, on a rotary base."""

from pathlib import Path

import gymnasium as gym
import lagrange
import mujoco
import numpy as np
import pytest
from helpers import assert_error_line, open_onnx_session, read_video
from PIL.ImageColor import getrgb
from rig_faults import FaultKind, measure_faults
from stable_baselines3 import PPO

from sb3_pendulum import (
    Controller,
    FastRecipe,
    Rig,
    evaluate_swingup,
    load_pretrained,
    plan_swingup,
    train_equilibria,
    train_swingup,
)
from sb3_pendulum.control.damper import Damper, DamperTuning
from sb3_pendulum.control.policy import PolicyFunction
from sb3_pendulum.control.safety_filter import SafetyFilter, SafetyTuning
from sb3_pendulum.evaluation.acceptance import AcceptanceResult
from sb3_pendulum.evaluation.control_policies import create_pipeline, extract_policy
from sb3_pendulum.export.onnx import export_onnx
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.feasibility import find_feasibility_violations
from sb3_pendulum.model.state import State
from sb3_pendulum.render.side_view import LINK_COLORS
from sb3_pendulum.render.viewer import build_scene
from sb3_pendulum.render.views import create_view
from sb3_pendulum.runs.run_directory import StoredRun

RIGS_DIRECTORY = Path(__file__).parent.parent / "examples" / "rigs"
STEPPER = Rig.of(RIGS_DIRECTORY / "stepper_rotary.toml")


def test_learned_controller_swings_up_and_names_faults(tmp_path, monkeypatch):
    # The acceptance check takes most of the training's time, and the independent trial below repeats it.
    monkeypatch.setattr("sb3_pendulum.evaluation.acceptance.check_closed_loop", lambda *_: AcceptanceResult(1, 1, 0))
    export_onnx(create_pipeline(train_swingup(rig=STEPPER, seed=100)), tmp_path / "controller.onnx")
    session = open_onnx_session(tmp_path / "controller.onnx")
    amounts = lagrange.get_standard_amounts(STEPPER)
    swingup_count, recovery_count, *failures = lagrange.count_trial_outcomes(
        session, STEPPER, 100, 8, 8, (8.5, 9.5), amounts
    )
    assert swingup_count + recovery_count >= 15
    assert failures == [0, 0]
    kinds = [FaultKind.MOTOR_REVERSED, FaultKind.POSITION_REVERSED, FaultKind.ANGLE_REVERSED]
    assert measure_faults(session, STEPPER, kinds, repeats=3, seconds=1.5).has_expected_code.all()


def test_free_arm_takes_wrapped_readings_after_many_turns():
    policy = load_pretrained(1, base="rotary")
    controller, chain = Controller(policy), lagrange.Chain.of(Rig(base="rotary"))
    state = np.array([20 * np.pi + 3, np.pi, 3, 0])
    for _ in range(900):
        command = controller.step([(state[0] + np.pi) % (2 * np.pi) - np.pi, state[1] - np.pi])
        state = chain.advance(state, command, 0.01, dt=0.01)
    assert not controller.fault
    assert state[0] == pytest.approx(22 * np.pi, abs=1)
    assert np.cos(state[1]) > 0.999
    commands = PolicyFunction(extract_policy(policy))(np.array([[0.1, 0, 0, 0], [0.1 - 4 * np.pi, 0, 0, 0]]).T)[0]
    assert commands[0, 0] == pytest.approx(commands[0, 1])


def test_training_episode_ends_when_free_arm_spins():
    env = FastRecipe.for_rig(Rig(base="rotary"), num_envs=2).make_env()
    env.reset()
    env.set_options([{"state": [position, np.pi, 4, 0]} for position in (0, 3)])
    env.reset()
    assert env.step(np.zeros((2, 1)))[2].tolist() == [False, True]


def test_warm_start_and_stock_model_keep_base(tmp_path):
    model = train_swingup(start_from=load_pretrained(1, base="rotary"), callback=lambda *_: False)
    assert Controller(model).rig == Rig(base="rotary")
    PPO("MlpPolicy", gym.make("FurutaSwingup-v0")).save(tmp_path / "stock.zip")
    assert StoredRun.open(tmp_path / "stock.zip", links=1).rig == Rig(base="rotary")


def test_damper_leaves_no_centrifugal_limit_cycle():
    rig = Rig.of(RIGS_DIRECTORY / "edukit.toml").updated(control_rate=100)
    dynamics, chain = PendulumDynamics(rig), lagrange.Chain.of(rig)
    damper, safety_filter = Damper(dynamics, DamperTuning()), SafetyFilter(dynamics, SafetyTuning())
    states = lagrange.sample_trial_states(rig, 0, 16, np.random.default_rng(0))
    for _ in range(600):
        state = State.from_vectors(states.T)
        action = safety_filter.filter_action(damper.compute_action(state), state, 0.0)[0]
        states = chain.advance(states, rig.max_command * action, rig.period, dt=rig.period)
    assert np.abs(states[:, 2:]).max() < 0.5


def test_plan_is_tracked_against_spring():
    rig = Rig(base="rotary", arm_spring=1, arm_range=6)
    assert evaluate_swingup(plan_swingup(rig=rig, seed=100)).solved


def test_equilibria_controller_reaches_each_goal():
    rig = Rig(base="rotary")
    controller = create_pipeline(train_equilibria(rig=rig, seed=100))
    bench = lagrange.Bench(rig, [[0.3, np.pi, 0, 0], [-0.3, 0, 0, 0]])
    bench.substeps = 1
    *_, progress = lagrange.run_closed_loop(controller, bench, np.array([[1], [-1]]), 6)
    assert progress.settling_times.max() < 5


@pytest.mark.usefixtures("skip_controller_trial")
def test_command_line_selects_shipped_rotary_policy(cli):
    selection = ["--pretrained", "--base", "rotary", "--links", 2]
    status, output, _ = cli("evaluate", *selection)
    assert status == 0
    assert "base=rotary" in output
    first_frame, *_, last_frame = read_video("pretrained_rotary_links_2_video.mp4")[1]
    assert locate_first_link(last_frame, tolerance=30)[0] < locate_first_link(first_frame, tolerance=30)[0] - 20
    assert cli("export", *selection, "--out", "policy.onnx", "--c")[0] == 0
    header = Path("controller.h").read_text(encoding="ascii")
    assert "The arm's angle in rad, wrapped or not." in header
    assert "/* N m */" in header
    assert_error_line(cli("evaluate", *selection, "--task", "equilibria"), "no policy is shipped")


def locate_first_link(frame, tolerance=0):
    """Return the mean row and the mean column of the pixels that have the first link's colour."""
    return np.argwhere((np.abs(frame - np.array(getrgb(LINK_COLORS[0]))) <= tolerance).all(axis=2)).mean(axis=0)


def test_frame_shows_depth_and_hides_chain_behind_column():
    view = create_view(STEPPER)
    front, back = (view.draw_frame(np.array([np.radians(angle), np.pi, 0, 0])) for angle in (-35, 145))
    front_count, back_count = ((frame == getrgb(LINK_COLORS[0])).all(axis=2).sum() for frame in (front, back))
    assert back_count < front_count / 3
    assert locate_first_link(back)[0] < locate_first_link(front)[0]
    env = gym.make("FurutaSwingup-v0", rig=STEPPER, render_mode="rgb_array")
    env.reset(options={"state": [np.radians(-35), np.pi, 0, 0]})
    np.testing.assert_array_equal(env.render(), front)


def test_viewer_scene_has_joints_where_frames_draw_them():
    rig = Rig.of(RIGS_DIRECTORY / "quanser_rotary_double.toml")
    model = build_scene(rig)
    data = mujoco.MjData(model)
    data.qpos[:] = 0.7, 1.1, 0.4
    mujoco.mj_forward(model, data)
    joints = create_base_joint(rig).locate_joints(State.from_vectors(np.array([[0.7, 1.1, 1.5, 0, 0, 0]]).T))
    np.testing.assert_allclose(data.xanchor, [np.zeros(3), *joints[:2]], atol=1e-12)


def test_infeasible_arm_gets_advice_in_its_own_keys():
    assert (
        "raise max_speed from 0.5 to at least 0.93 rad/s"
        in find_feasibility_violations(STEPPER.updated(max_speed=0.5))[0]
    )
    assert "raise arm_encoder_counts" in find_feasibility_violations(STEPPER.updated(arm_encoder_counts=16))[0]
