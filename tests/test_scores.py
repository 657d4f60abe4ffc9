"""The swing-up score, and the scores of the pretrained policies."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecNormalize
from stub_policies import ExpiringPolicy

from sb3_pendulum import ENV_ID, Rig, SeparateClipPPO, as_vec_env, evaluate_swingup, load_pretrained
from sb3_pendulum.evaluation.disturbances import apply_disturbance, list_required_disturbances
from sb3_pendulum.evaluation.robustness import score_disturbance
from sb3_pendulum.evaluation.score import SCORE_HOLD_SECONDS, Score, SwingupEvaluation, create_swingup_scenario
from sb3_pendulum.runs.run_directory import PRETRAINED_DIRECTORY, StoredRun

PRETRAINED_LINK_COUNTS = sorted(int(path.name.removeprefix("links_")) for path in PRETRAINED_DIRECTORY.glob("links_*"))


def test_evaluate_swingup_matches_plain_env_loop():
    policy = load_pretrained(2)
    env = gym.make(ENV_ID, links=2, physics_steps=5, upright_starts=0)
    observation, _ = env.reset(seed=7)
    expected_return = 0
    for _ in range(1500):
        observation, reward, *_ = env.step(policy.predict(observation, deterministic=True)[0])
        expected_return += reward
    assert evaluate_swingup(policy, starts=1, seed=7).mean_return == pytest.approx(expected_return)


@pytest.mark.parametrize(("expiry_step", "expected_held"), [(1470, 0), (1499, 3)])
def test_evaluate_swingup_requires_balance_until_last_step(expiry_step, expected_held):
    assert evaluate_swingup(ExpiringPolicy(expiry_step), links=1, starts=3).held == expected_held


def test_score_is_solved_from_90_percent():
    assert not Score(44, 50, 0).solved
    assert Score(45, 50, 0).solved


def test_evaluate_swingup_normalizes_observations_for_vec_normalize():
    env = VecNormalize(as_vec_env(gym.make_vec(ENV_ID, 2)))
    env.obs_rms.mean[:] = 100
    model = SeparateClipPPO("MlpPolicy", env)
    observations = []

    def record_observation(observation, **_):
        observations.append(observation)
        return np.ones(1), None

    model.predict = record_observation
    evaluate_swingup(model, starts=1)
    assert np.unique(observations).tolist() == [-env.clip_obs]


def test_evaluate_swingup_rejects_policy_for_other_env():
    with pytest.raises(ValueError, match="for 2 links, not 3"):
        evaluate_swingup(load_pretrained(2), links=3)
    with pytest.raises(ValueError, match="name the rig"):
        evaluate_swingup(SeparateClipPPO("MlpPolicy", "Pendulum-v1"))


def test_load_pretrained_rejects_unavailable_link_count():
    with pytest.raises(ValueError, match="choose from 1, 2, 3, 4, 5"):
        load_pretrained(11)


@pytest.mark.parametrize("links", PRETRAINED_LINK_COUNTS)
def test_pretrained_policy_solves_swingup(links):
    score = evaluate_swingup(load_pretrained(links), links, seed=1)
    assert score.held >= 49
    assert score.mean_return > (1100 if links <= 3 else 750)
    assert score.force_jump < 0.05
    assert StoredRun.open_pretrained(links).record["command"].startswith(f"sb3-pendulum train --links {links}")


@pytest.mark.parametrize("links", [1, 2, 3, 4, 5])
def test_pretrained_policy_withstands_required_disturbances(links):
    rig = Rig(links)
    levels = list_required_disturbances(rig)
    # The episodes cycle through the rigs, so each rig gets the same 20 initial states.
    scenario = create_swingup_scenario(rig, 20, 0, [apply_disturbance(rig, *level) for level in levels])
    evaluation = SwingupEvaluation(replace(scenario, initial_states=scenario.initial_states.repeat(len(levels), 0)))
    evaluation.compute_score(load_pretrained(links))
    is_held = evaluation.task.is_alive & evaluation.episodes.is_settled(SCORE_HOLD_SECONDS)
    for level, held_count in zip(levels, is_held.reshape(20, -1).sum(axis=0), strict=True):
        assert held_count >= 18, level


@pytest.mark.parametrize(("links", "expected_degrees"), [(1, 0.1), (3, 0.1), (4, 0.025)])
def test_required_angle_noise_decreases_beyond_three_links(links, expected_degrees):
    assert dict(list_required_disturbances(Rig(links)))["angle_noise"] == expected_degrees


@pytest.mark.parametrize(("name", "amount"), [("action_delay", 150), ("push", 20), ("link_mass", 3000)])
def test_score_disturbance_fails_all_episodes_for_extreme_amount(name, amount):
    assert score_disturbance(load_pretrained(2), Rig(2), name, amount, episode_count=4).held == 0
