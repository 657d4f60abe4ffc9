"""The wrappers and features extractors that the recipes train with."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from sb3_pendulum import ENV_ID, FastRecipe, Rig, load_pretrained
from sb3_pendulum.control.safety_filter import SafetyFilter, SafetyTuning
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.modal_analysis import ModalAnalysis
from sb3_pendulum.recipes.aids import Practice, ShapedReward


def make_five_link_env(env_count):
    return gym.make_vec(ENV_ID, env_count, links=5, upright_starts=0, autoreset_mode="Disabled")


def test_practice_terminates_where_safety_filter_brakes():
    env = Practice(make_five_link_env(3), 100, 1, SafetyFilter(PendulumDynamics(Rig(5)), SafetyTuning()))
    states = np.zeros((3, 12))
    states[:, 1:6] = np.pi
    states[:, [0, 6]] = [[1.5, 3], [1.5, -3], [0, 3]]
    env.reset(options={"state": states})
    assert env.step(np.zeros((3, 1)))[2].tolist() == [True, False, False]


def test_shaped_reward_prefers_capturable_state():
    # Both states have the same height and are at rest. The drive can stabilize only the straight chain.
    states = np.zeros((2, 12))
    states[:, 1:6] = 0.05 * np.array([[1, 1, 1, 1, 1], [1, -1, 1, -1, 1]])

    def compute_rewards(capture_share):
        env = ShapedReward(make_five_link_env(2), ModalAnalysis(Rig(5)), 0, capture_share, horizon=1, penalty=0)
        env.reset(options={"state": states})
        return env.step(np.zeros((2, 1)))[1]

    straight_reward, zigzag_reward = compute_rewards(capture_share=0)
    assert straight_reward == pytest.approx(zigzag_reward, rel=0.02)
    straight_reward, zigzag_reward = compute_rewards(capture_share=1)
    assert straight_reward > 4 * zigzag_reward


@pytest.mark.parametrize("links", [2, 5, 7])
def test_features_match_in_numpy_and_torch_for_random_observations(links):
    extractor = load_pretrained(links).features_extractor
    observations = torch.rand(50, 2 + 4 * links, generator=torch.Generator().manual_seed(0)) * 2 - 1
    features = extractor(observations)
    assert features.shape == (50, extractor.features_dim)
    expected = torch.tensor(extractor.compute_numpy_features(observations.numpy().T).T).float()
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)


def test_tracking_network_matches_in_numpy_and_torch_along_swingup():
    policy = load_pretrained(7)
    env = gym.make(ENV_ID, links=7, upright_starts=0, physics_steps=5)
    episode = [env.reset(seed=0)[0]]
    for _ in range(1000):
        episode.append(env.step(policy.predict(episode[-1], deterministic=True)[0])[0])
    # Only the trajectory nodes bring the chain upright, so these observations are near nodes.
    assert np.cos(env.unwrapped.state[1:8]).min() > 0.99
    observations = np.array(episode[::5])
    extractor = policy.features_extractor
    actions = extractor(torch.tensor(observations)).numpy()
    np.testing.assert_allclose(actions, extractor.compute_numpy_features(observations.T).T, atol=1e-3)


def test_training_env_limits_actions_to_range_beyond_dead_band():
    rig = Rig.of(Path(__file__).parent.parent / "examples" / "rigs" / "quanser_ip02.toml")
    env = FastRecipe.for_rig(rig.updated(dead_band=rig.max_command / 4), trial=True).make_env()
    env.reset()
    env.step(np.resize(np.float32([1, -1, 0.5]), (env.num_envs, 1)))
    applied_actions = env.get_attr("simulator", 0)[0].plant.actions.ravel()
    assert applied_actions[:3] == pytest.approx([0.75, -0.75, 0.5])
