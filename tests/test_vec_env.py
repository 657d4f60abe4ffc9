import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from sb3_contrib import TQC
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pendulum import ENV_ID, Rig, as_vec_env


def make_swingup_env(env_count=2, **settings):
    return as_vec_env(gym.make_vec(ENV_ID, env_count, **settings))


@pytest.mark.parametrize(
    ("vectorization_mode", "mode"), [*(("sync", mode) for mode in AutoresetMode), ("async", AutoresetMode.NEXT_STEP)]
)
def test_adapter_matches_dummy_vec_env(vectorization_mode, mode):
    adapter = as_vec_env(
        gym.make_vec("CartPole-v1", 3, vectorization_mode, {"autoreset_mode": mode}, max_episode_steps=15)
    )
    dummy_vec_env = make_vec_env(lambda: gym.make("CartPole-v1", max_episode_steps=15), 3)
    adapter.seed(4)
    dummy_vec_env.seed(4)
    assert np.array_equal(adapter.reset(), dummy_vec_env.reset())
    assert not adapter.has_attr("no_such_thing")
    assert adapter.get_attr("gravity", [1]) == [9.8]
    truncation_flags = set()
    for actions in np.random.default_rng(0).integers(2, size=(100, 3)):
        *arrays, infos = adapter.step(actions)
        *expected, expected_infos = dummy_vec_env.step(actions)
        assert all(map(np.array_equal, arrays, expected, strict=True))
        for index in np.flatnonzero(arrays[2]):
            info = infos[index]
            expected_info = expected_infos[index]
            assert np.array_equal(info["terminal_observation"], expected_info["terminal_observation"])
            assert info["TimeLimit.truncated"] == expected_info["TimeLimit.truncated"]
            assert all(info["episode"][key] == expected_info["episode"][key] for key in "rl")
            truncation_flags.add(info["TimeLimit.truncated"])
    assert truncation_flags == {True, False}
    adapter.close()


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_adapter_returns_transition_in_every_step(mode):
    env = make_swingup_env(max_episode_steps=3, autoreset_mode=mode)
    env.reset()
    steps = [env.step(np.ones((2, 1))) for _ in range(6)]
    assert [step[2][0] for step in steps] == [False, False, True] * 2
    observations, _, _, infos = steps[2]
    assert observations[0, -1] == 1
    assert infos[0]["terminal_observation"][-1] < 1
    assert infos[0]["TimeLimit.truncated"]
    assert infos[0]["episode"]["r"] == pytest.approx(sum(step[1][0] for step in steps[:3]))
    assert not any(np.shares_memory(steps[0][index], steps[1][index]) for index in range(3))


def test_as_vec_env_rejects_unsupported_envs():
    with pytest.raises(ValueError, match='vectorization_mode="sync"'):
        as_vec_env(gym.make_vec("CartPole-v1", 2))
    with pytest.raises(ValueError, match="VecNormalize"):
        as_vec_env(gym.wrappers.vector.NormalizeObservation(gym.make_vec(ENV_ID, 2)))
    with pytest.raises(TypeError, match="make_vec"):
        as_vec_env(gym.make(ENV_ID))


def test_adapter_forwards_seeds_options_and_attributes():
    env = make_swingup_env(render_mode="rgb_array")
    env.seed(3)
    first_observations = env.reset()
    assert not np.array_equal(first_observations, env.reset())
    env.seed(3)
    assert np.array_equal(first_observations, env.reset())
    env.set_options([{"state": [1.2, 0, 0, 0]}, {"state": [-1.2, 0, 0, 0]}])
    assert env.reset()[:, 0].tolist() == [0.5, -0.5]
    assert abs(env.reset()[0, 0]) < 0.1
    assert [rig.links for rig in env.get_attr("rig")] == [1, 1]
    assert env.metadata["render_fps"] == 100
    with pytest.raises(AttributeError):
        env.get_attr("no_such_thing")


@pytest.mark.parametrize("algorithm", [PPO, A2C, SAC, TQC])
def test_adapter_supports_sb3_algorithms_with_normalization_and_evaluation(algorithm):
    env, eval_env = (VecNormalize(make_swingup_env(max_episode_steps=20)) for _ in range(2))
    eval_callback = EvalCallback(eval_env, eval_freq=30, n_eval_episodes=2, verbose=0)
    model = algorithm("MlpPolicy", env, seed=0, **({"n_steps": 32} if algorithm is PPO else {})).learn(
        128, eval_callback
    )
    assert {episode["l"] for episode in model.ep_info_buffer} == {20}
    assert np.isfinite(eval_callback.last_mean_reward)
    assert evaluate_policy(model, eval_env, 4, return_episode_rewards=True)[1] == [20] * 4


def measure_cart_speeds_after_one_step(env):
    env.set_options({"state": [0, np.pi, 0, 0]})
    env.reset()
    return env.step(np.ones((env.num_envs, 1)))[0][:, 1] * np.sqrt(9.81 * 0.4)


@pytest.mark.parametrize("vectorization_mode", ["vector_entry_point", "sync"])
@pytest.mark.parametrize(("name", "value"), [("cart_mass", 5.0), ("rig", Rig(cart_mass=5)), ("rig", {"cart_mass": 5})])
def test_set_attr_changes_physics_of_selected_envs(vectorization_mode, name, value):
    env = as_vec_env(gym.make_vec(ENV_ID, 3, vectorization_mode))
    env.set_attr(name, value, indices=[0, -1])
    assert env.get_attr("cart_mass") == [5, 0.5, 5]
    assert env.get_attr("rig", 1) == [Rig()]
    assert measure_cart_speeds_after_one_step(env) == pytest.approx([0.0199, 0.189, 0.0199], rel=0.01)
    env.env_method("set_wrapper_attr", name, value, indices=1)
    assert measure_cart_speeds_after_one_step(env) == pytest.approx([0.0199] * 3, rel=0.01)


def test_set_attr_matches_constructor_arguments():
    changes = {"link_length": 0.2, "gravity": 3, "rail_length": 1, "action_delay": 0.02, "cart_dry_friction": 1}
    changed_env = make_swingup_env()
    default_env = gym.make(ENV_ID)
    constructed_env = gym.make(ENV_ID, **changes)
    for name, value in changes.items():
        changed_env.set_attr(name, value, 1)
    changed_env.set_options({"state": [0.1, 2, 0, 0]})
    changed_env.reset()
    for env in (default_env, constructed_env):
        env.reset(options={"state": [0.1, 2, 0, 0]})
    for _ in range(10):
        observations, rewards, *_ = changed_env.step(np.ones((2, 1)))
        for index, env in enumerate((default_env, constructed_env)):
            observation, reward, *_ = env.step(np.ones(1))
            assert (*observation, reward) == pytest.approx((*observations[index], rewards[index]), abs=1e-6)
    assert changed_env.get_attr("state")[1] == pytest.approx(constructed_env.unwrapped.state)


def test_setattr_applies_within_episode_and_ignores_rejected_values():
    env = gym.make(ENV_ID, actual={"link_mass": 0.001}).unwrapped
    env.reset(options={"state": [0, np.pi, 1, 0]})
    for name, value, message in [("cart_mass", -1, "cart_mass"), ("links", 2, "2 links"), ("period", 0, "period")]:
        with pytest.raises(ValueError, match=message):
            setattr(env, name, value)
    env.rig = {"cart_mass": 5}
    env.step(np.ones(1))
    assert env.state[2] == pytest.approx(1.02, abs=1e-5)
    assert env.actual.link_mass == (0.001,)


def test_set_attr_distinguishes_per_env_and_shared_attributes():
    env = make_swingup_env(4)
    env.set_attr("upright_starts", 0)
    env.set_attr("upright_starts", 1, [1, 2])
    env.set_attr("level", 7, 3)
    assert (env.reset()[:, 2] > 0).tolist() == [False, True, True, False]
    assert env.get_attr("level", 3) == [7]
    with pytest.raises(AttributeError):
        env.get_attr("level")
    for name, value in (("period", 0.02), ("control_rate", 50), ("max_episode_steps", 5)):
        with pytest.raises(ValueError, match=name):
            env.set_attr(name, value, 0)
    env.set_attr("control_rate", 50)
    assert measure_cart_speeds_after_one_step(env) == pytest.approx([0.378] * 4, rel=0.01)
