"""The planner, and the policies that track its trajectories."""

import subprocess
import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from lagrange import Chain

from sb3_pendulum import ENV_ID, Rig, SeparateClipPPO, evaluate_swingup, plan_swingup, record_video, train_swingup
from sb3_pendulum.control.predictor import PolicyPredictor
from sb3_pendulum.control.tracker import TrajectoryTracker
from sb3_pendulum.evaluation.control_policies import create_pipeline, extract_policy
from sb3_pendulum.evaluation.metrics import EpisodeMetrics
from sb3_pendulum.evaluation.scenarios import run_scenario
from sb3_pendulum.evaluation.score import create_swingup_scenario
from sb3_pendulum.planning.search import generate_trajectories
from sb3_pendulum.recipes.planned import PlannedRecipe
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.runs.run_directory import StoredRun


def test_generate_trajectories_satisfies_lagrangian_and_limits():
    rig = Rig(
        2, link_com=0.25, tip_mass=0.05, rail_length=1.2, drive="acceleration", max_acceleration=12, max_speed=1.5
    )
    candidates = generate_trajectories(rig, np.array([1, -1]), np.array([-1, 1]), 0.01, np.random.default_rng(100))
    trajectory = next(filter(None, candidates))
    states = trajectory.states
    np.testing.assert_allclose(np.cos(states[[0, -1], 1:3]), [[1, -1], [-1, 1]], atol=1e-9)
    expected_states = Chain.of(rig).advance(states[:-2], rig.max_acceleration * trajectory.actions[:-2], 0.01)
    np.testing.assert_allclose(states[1:-1], expected_states, atol=1e-5)
    assert np.abs(states[:, 0]).max() < rig.half_rail
    assert np.abs(states[:, 3]).max() < rig.max_speed
    assert np.abs(trajectory.actions).max() < 1


def test_plan_swingup_supports_score_video_and_predict(tmp_path):
    plan = plan_swingup(links=4, seed=100)
    assert evaluate_swingup(plan).held == 50
    assert record_video(plan, tmp_path / "plan.mp4", seconds=1).stat().st_size > 1000
    observation, _ = gym.make(ENV_ID, links=4).reset(seed=0)
    first_action, (clock,) = plan.predict(observation)
    assert first_action.shape == (1,)
    assert plan.predict(observation, (clock + 300,))[0] != first_action
    assert plan.predict(observation, (clock + 300,), episode_start=np.array([True]))[0] == first_action


def test_controller_completes_plan_that_outlasts_default_timeout(monkeypatch):
    monkeypatch.setattr("sb3_pendulum.control.supervisor._SWINGUP_TIMEOUT_SECONDS", 1.0)
    plan = plan_swingup(links=2, seed=100)
    assert plan.trajectory.seconds > 2
    scenario = replace(create_swingup_scenario(Rig(2), 4, seed=0), duration=plan.trajectory.seconds + 2)
    metrics = EpisodeMetrics(scenario)
    run_scenario(create_pipeline(plan), scenario, [metrics.record_step])
    assert metrics.is_successful(2).all()


def test_plan_swingup_solves_rig_with_friction_and_delay():
    rig = {"links": 2, "action_delay": 0.01, "cart_dry_friction": 0.5, "cart_friction": 1, "rail_length": 2}
    assert evaluate_swingup(plan_swingup(rig=rig, seed=100)).solved


def test_plan_swingup_raises_if_drive_is_too_weak():
    with pytest.raises(RuntimeError, match="none of 2 tries found a swing"):
        plan_swingup(rig={"motor_force": 1}, tries=2)


def test_plan_swingup_and_its_pipeline_import_no_torch():
    code = """
import sys
import numpy as np
from sb3_pendulum import plan_swingup
from sb3_pendulum.evaluation.control_policies import create_pipeline

pipeline = create_pipeline(plan_swingup(1, seed=100))
command, fault, memory = pipeline(np.zeros((2, 1)), np.zeros((pipeline.inputs["memory"], 1)))
assert np.isfinite(command).all()
assert not fault.any()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_train_swingup_returns_stateless_sb3_model_for_six_links(tmp_path):
    path = tmp_path / "model.zip"
    train_swingup(6, seed=100).save(path)
    model = SeparateClipPPO.load(path, gym.make(ENV_ID, links=6))
    assert model.predict(model.env.reset(), deterministic=True)[1] is None
    assert evaluate_swingup(model, starts=15).held == 15
    assert evaluate_swingup(StoredRun.open(path).load_policy(), starts=5).held == 5
    assert evaluate_swingup(model.learn(20_000), starts=10).solved


def test_extracted_planned_policy_follows_predict_before_and_after_learn():
    model = PlannedRecipe.for_rig(Rig(1)).train(100, Progress())
    observations, _ = gym.make_vec(ENV_ID, 64, upright_starts=0.5).reset(seed=0)

    def compute_policy_actions():
        return PolicyPredictor(extract_policy(model)).predict(observations)[0]

    assert isinstance(extract_policy(model), TrajectoryTracker)
    planned_actions, _ = model.predict(observations, deterministic=True)
    np.testing.assert_allclose(compute_policy_actions(), planned_actions, atol=1e-5)

    model.configure(learning_rate=0.01, n_steps=8, batch_size=64)
    learned_actions, _ = model.learn(1).predict(observations, deterministic=True)
    assert np.abs(learned_actions - planned_actions).max() > 1e-3
    np.testing.assert_allclose(compute_policy_actions(), learned_actions, atol=1e-5)
