"""An episode lasts 15 simulated seconds unless `max_episode_steps` is given."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pendulum import ENV_ID, ENV_IDS, as_vec_env
from sb3_pendulum.ppo.auto_vectorization import AutoMonitor, get_make_vec_kwargs

HANGING_OPTIONS = {"state": [0, np.pi, 0, 0]}
MODES = ["single", "vector_entry_point", "sync"]


def make_env(mode, env_id=ENV_ID, **settings):
    env = gym.make(env_id, **settings) if mode == "single" else gym.make_vec(env_id, 1, mode, **settings)
    env.reset(options=HANGING_OPTIONS)
    return env


def set_parameter(env, name, value):
    if isinstance(env, gym.vector.SyncVectorEnv):
        env.set_attr(name, value)
    else:
        setattr(env.unwrapped, name, value)


def count_steps_until_truncation(env, max_steps=8000):
    action = np.zeros(env.action_space.shape)
    return next((step for step in range(1, max_steps + 1) if np.any(env.step(action)[3])), None)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1500),
        ({"control_rate": 500}, 7500),
        ({"period": 0.07}, 215),
        ({"env_id": ENV_IDS["equilibria"], "rig": {"control_rate": 30}}, 450),
        ({"control_rate": 10, "max_episode_steps": 1500}, 1500),
        ({"control_rate": 10, "max_episode_steps": -1}, None),
    ],
)
def test_episode_length_follows_period_and_limit(mode, settings, expected):
    env = make_env(mode, **settings)
    assert count_steps_until_truncation(env, expected or 1600) == expected
    assert (env.envs[0] if mode == "sync" else env).spec.max_episode_steps == expected


def test_episode_length_follows_period_in_async_workers():
    env = make_env("async", control_rate=10, vector_kwargs={"context": "fork"})
    assert count_steps_until_truncation(env) == 150
    env.close()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("name", "value"), [("control_rate", 20), ("period", 0.05), ("rig", {"control_rate": 20})])
@pytest.mark.parametrize(("limit", "expected"), [({}, (200, 300)), ({"max_episode_steps": 70}, (20, 70))])
def test_period_change_rescales_remaining_steps(mode, name, value, limit, expected):
    env = make_env(mode, control_rate=10, **limit)
    assert count_steps_until_truncation(env, 50) is None
    set_parameter(env, name, value)
    remaining_steps = count_steps_until_truncation(env)
    env.reset(options=HANGING_OPTIONS)
    assert (remaining_steps, count_steps_until_truncation(env)) == expected


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("copy_env", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copied_env_follows_its_own_period(mode, copy_env):
    env = make_env(mode)
    duplicate = copy_env(env)
    set_parameter(duplicate, "control_rate", 10)
    assert count_steps_until_truncation(duplicate) == duplicate.spec.max_episode_steps == 150
    assert env.spec.max_episode_steps == 1500


@pytest.mark.parametrize(("limit", "expected"), [(None, 7500), (40, 40), (-1, None)])
def test_spec_recreates_limit(limit, expected):
    spec = EnvSpec.from_json(gym.make(ENV_ID, limit, control_rate=500).spec.to_json())
    assert gym.make(spec).spec.max_episode_steps == expected


def test_vector_spec_round_trips_through_json():
    spec = EnvSpec.from_json(gym.make_vec(ENV_ID, 2, control_rate=500).spec.to_json())
    assert gym.make_vec(spec).max_episode_steps == 7500


def test_assigned_step_limit_applies():
    env = make_env("single")
    env._max_episode_steps = 50
    assert count_steps_until_truncation(env) == env._elapsed_steps == env.spec.max_episode_steps == 50


@pytest.mark.parametrize(("limit", "expected"), [(None, 7500), (1500, 1500), (-1, None)])
def test_auto_vectorization_uses_current_limit(limit, expected):
    monitor = AutoMonitor(gym.make(ENV_ID, limit))
    assert monitor.spec.id == ENV_ID  # The monitor now has a cached spec.
    monitor.unwrapped.control_rate = 500
    arguments = get_make_vec_kwargs(DummyVecEnv([lambda: monitor]), 512, None)
    assert gym.make_vec(**arguments).max_episode_steps == expected


@pytest.mark.parametrize("mode", MODES[1:])
def test_render_fps_follows_period(mode):
    env = as_vec_env(gym.make_vec(ENV_ID, 2, mode))
    env.set_attr("period", 0.03)
    assert env.metadata["render_fps"] == pytest.approx(100 / 3)
    assert gym.make(ENV_ID).metadata["render_fps"] == 100
