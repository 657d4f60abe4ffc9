"""The equilibria task: its env, its score and its planned policies."""

import csv
import json
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import open_onnx_session
from lagrange import run_controller
from stub_policies import ZeroPolicy

from sb3_pendulum import ENV_ID, Rig, SeparateClipPPO, evaluate_equilibria, load_pretrained, train_equilibria
from sb3_pendulum.evaluation.video_recording import compute_eulerian_circuit, simulate_video
from sb3_pendulum.recipes.planned import PlannedEquilibriaRecipe
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.tasks.equilibria import format_goal

EQUILIBRIA_ENV_ID = "CartPoleEquilibria-v0"


def test_equilibria_env_applies_swingup_reward_relative_to_goal():
    state = [0.2, 0.1, 3, -0.1, 0.1, 0.2, 0, 0.3]
    env = gym.make(EQUILIBRIA_ENV_ID, links=3)
    env.reset(options={"state": state, "goal": "UUU"})
    swingup_env = gym.make(ENV_ID, links=3)
    swingup_env.reset(options={"state": state})
    observation, reward, *_ = env.step(np.ones(1))
    swingup_observation, swingup_reward, *_ = swingup_env.step(np.ones(1))
    assert np.array_equal(observation, np.r_[swingup_observation[:-3], 1, 1, 1])
    assert reward == swingup_reward

    env.unwrapped.goal = [1, -1, 1]
    observation, reward, *_ = env.step(np.zeros(1))
    x, *angles, v = env.unwrapped.state[:5]
    max_angle_error = np.abs(np.array(angles) - [0, np.pi, 0]).max()
    max_rate = np.abs(env.unwrapped.state[5:]).max()
    error = (np.degrees(max_angle_error) / 10) ** 4 + (max_rate / 0.5) ** 2 + (v / 0.5) ** 2 + (x / 1.5) ** 2
    assert observation[-3:].tolist() == [1, -1, 1]
    assert env.unwrapped.goal == "UDU"
    assert reward == pytest.approx(0.05 * (1 + np.cos(max_angle_error)) / 2 + 0.95 / (1 + error))


def test_equilibria_env_terminates_on_position_but_not_rotation():
    env = gym.make_vec(EQUILIBRIA_ENV_ID, 2)
    env.reset(options={"state": [[0, 0, 0, 20], [2.25, 0, 1, 0]], "goal": ["d", "U"]})
    assert np.any([env.step(np.zeros((2, 1)))[2] for _ in range(100)], axis=0).tolist() == [False, True]


def test_equilibria_reset_samples_every_transition():
    observations, _ = gym.make_vec(EQUILIBRIA_ENV_ID, 400, links=2).reset(seed=0)
    assert len(np.unique(np.rint(observations[:, [2, 3, 8, 9]]), axis=0)) == 16


@pytest.mark.parametrize("goal", ["U", "UX", [1, 0], [[1, 1]] * 3, 5, ["UU", "D"]])
def test_equilibria_reset_rejects_invalid_goal(goal):
    env = gym.make_vec(EQUILIBRIA_ENV_ID, 4, links=2)
    with pytest.raises(ValueError, match="as 'UD' or"):
        env.reset(options={"goal": goal})


def test_evaluate_equilibria_counts_no_transition_for_zero_policy():
    result = evaluate_equilibria(ZeroPolicy(), links=1, starts=4, poses=4)
    assert result.goals == ["D", "U"]
    assert result.held.tolist() == [[4, 0], [0, 0]]
    assert result.moves_solved == 0
    assert result.moves == 2


def test_train_equilibria_solves_all_two_link_transitions(tmp_path):
    train_equilibria(links=2, seed=100).save(tmp_path / "model.zip")
    result = evaluate_equilibria(SeparateClipPPO.load(tmp_path / "model.zip"), starts=5, poses=10)
    assert result.moves_solved == 12
    assert result.from_any_pose.mean() >= 0.99
    assert result.median_seconds < 5


def test_pretrained_policy_solves_all_three_link_transitions():
    result = evaluate_equilibria(load_pretrained(3, "equilibria"), starts=1, poses=1, seed=1)
    assert result.moves_solved == 56
    assert result.median_seconds < 5


def test_direct_recipe_shortens_transitions_and_resumes_from_progress():
    recipe = PlannedEquilibriaRecipe.for_rig(Rig(2), direct=True)
    progress = Progress()
    model = recipe.train(100, progress)
    assert progress.passed
    resumed_model = recipe.train(100, Progress.from_json(json.loads(json.dumps(progress.to_json()))))
    assert torch.equal(resumed_model.policy.features_extractor.actions, model.policy.features_extractor.actions)
    assert resumed_model.num_timesteps == progress.steps
    direct_result = evaluate_equilibria(model, starts=2, poses=2)
    indirect_result = evaluate_equilibria(load_pretrained(2, "equilibria"), starts=2, poses=2)
    assert direct_result.solved
    assert direct_result.median_seconds < indirect_result.median_seconds - 0.4


def test_eulerian_circuit_contains_every_transition_once():
    goals = ["DDD", *map(format_goal, compute_eulerian_circuit(3))]
    assert len(goals) == 57
    assert len({(origin, goal) for origin, goal in pairwise(goals) if origin != goal}) == 56


def test_simulate_video_stops_after_last_transition():
    video = simulate_video(load_pretrained(1, "equilibria"))
    heights = [np.cos(state[1]) for state, _ in video.scenes]
    assert max(heights) > 0.99
    assert heights[-1] < -0.98
    assert len(video.scenes) / video.fps < 12


@pytest.mark.usefixtures("skip_media")
def test_equilibria_commands_produce_controller_with_goal_input(cli):
    run_directory = Path("runs/equilibria/links_1/seed_0")
    assert cli("train", "--task", "equilibria", "--links", 1)[0] == 0
    status, output, _ = cli("evaluate", run_directory)
    assert status == 0
    assert "2 of 2 moves" in output
    with (run_directory / "moves.csv").open() as file:
        assert [row[:3] for row in csv.reader(file)][1:] == [["D", "U", "20"], ["U", "D", "20"]]
    assert (run_directory / "tour.mp4").exists()

    assert cli("export", run_directory)[0] == 0
    session = open_onnx_session(run_directory / "controller.onnx")
    initial_states = [[0, 3.1, 0, 0], [0, 0.01, 0, 0]]
    *_, (_, settling_times, has_left_rail) = run_controller(session, Rig(), initial_states, np.array([[1], [-1]]), 8)
    assert settling_times.min() > 0.5
    assert settling_times.max() < 6
    assert not has_left_rail.any()
