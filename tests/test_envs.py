import copy
import pickle
import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.env_checker import check_env as sb3_check_env

import sb3_pendulum
from sb3_pendulum import ENV_ID, ENV_IDS
from sb3_pendulum.render import viewer

HANGING_STATE = [0, np.pi, 0, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings", [{}, {"links": 3, "angle_noise": 0.01, "spread": {"cart_mass": 0.1}}, {"links": 10}]
)
@pytest.mark.parametrize("env_id", ENV_IDS.values())
def test_env_passes_checkers_without_warnings(settings, env_id, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    check_env(gym.make(env_id, **settings).unwrapped)
    sb3_check_env(gym.make(env_id, render_mode="rgb_array", **settings), skip_render_check=False)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_vector_env_matches_single_env_exactly(mode, threads):
    rng = np.random.default_rng(0)
    env_count = 70
    states = rng.uniform(-1, 1, (env_count, 8))
    actions = rng.uniform(-1.5, 1.5, (25, env_count, 1))
    vector = gym.make_vec(ENV_ID, env_count, links=3, threads=threads, autoreset_mode=mode)
    assert vector.metadata["autoreset_mode"] is mode
    vector.reset(options={"state": states})
    steps = [vector.step(action) for action in actions]
    for index in (0, 35, 69):
        single = gym.make(ENV_ID, links=3)
        single.reset(options={"state": states[index]})
        for action, step in zip(actions, steps, strict=True):
            observation, reward, terminated, *_ = single.step(action[index])
            assert np.array_equal(observation, step[0][index])
            assert terminated == step[2][index]
            assert reward == pytest.approx(step[1][index], rel=1e-12)


def test_vector_env_is_deterministic_for_seed():
    def collect_observations(seed, threads):
        env = gym.make_vec(ENV_ID, 8, links=2, max_episode_steps=9, angle_noise=0.01, threads=threads)
        return np.array([env.reset(seed=seed)[0]] + [env.step(np.ones((8, 1)))[0] for _ in range(30)])

    assert np.array_equal(collect_observations(1, 1), collect_observations(1, 2))
    assert not np.array_equal(collect_observations(1, 1), collect_observations(2, 1))


def test_next_step_autoreset_resets_in_following_step():
    env = gym.make_vec(ENV_ID, 2)
    env.reset(seed=0, options={"state": [[2.299, np.pi, 1, 0], HANGING_STATE]})
    observations, rewards, terminated, *_ = env.step(np.zeros((2, 1)))
    assert terminated.tolist() == [True, False]
    assert observations[0, 0] > 0.95
    assert rewards[0] == pytest.approx(-1, abs=1e-3)
    observations, rewards, terminated, *_ = env.step(np.zeros((2, 1)))
    assert not terminated.any()
    assert abs(observations[0, 0]) < 0.03
    assert rewards[0] == 0
    assert observations[0, -1] == 1


def test_same_step_autoreset_reports_final_observation():
    env = gym.make_vec(ENV_ID, 2, autoreset_mode=AutoresetMode.SAME_STEP)
    env.reset(seed=0, options={"state": [[2.299, np.pi, 1, 0], HANGING_STATE]})
    observations, *_, infos = env.step(np.zeros((2, 1)))
    assert infos["_final_obs"].tolist() == [True, False]
    assert infos["final_obs"][1] is None
    assert infos["final_obs"][0][0] > 0.95
    assert abs(observations[0, 0]) < 0.03


@pytest.mark.parametrize(
    ("limit", "expected"), [({}, [1500]), ({"max_episode_steps": 1000}, [1000]), ({"max_episode_steps": -1}, [])]
)
def test_vector_env_truncates_at_max_episode_steps(limit, expected):
    env = gym.make_vec(ENV_ID, 1, **limit)
    env.reset(options={"state": HANGING_STATE})
    assert [step for step in range(1, 1501) if env.step(np.zeros((1, 1)))[3][0]] == expected


def test_rotation_limit_terminates_without_penalty():
    env = gym.make(ENV_ID)
    env.reset(options={"state": [0, 0, 0, 20]})
    while not (step := env.step(np.zeros(1)))[2]:
        assert step[0][-1] == pytest.approx(1 - env.unwrapped.state[1] / (4 * np.pi), abs=1e-6)
    assert 4 * np.pi <= env.unwrapped.state[1] < 4 * np.pi + 0.3
    assert step[0][-1] == 0
    assert step[1] > 0


def test_reset_samples_initial_state_distribution():
    env = gym.make_vec(ENV_ID, 8000, links=2)
    env.reset(seed=0)
    x, angles, v, angular_velocities = np.split(env.state, [1, 3, 4], axis=1)
    degrees = np.degrees(angles)
    is_upright = angles[:, 0] < 1
    assert is_upright.mean() == pytest.approx(0.25, abs=0.02)
    assert [x.std(), v.std(), angular_velocities[~is_upright].std()] == pytest.approx([0.01] * 3, rel=0.05)
    assert 1.99 < np.abs(degrees[is_upright]).max() <= 2
    assert 0.199 < np.abs(angular_velocities[is_upright]).max() <= 0.2
    assert 5.8 < np.abs(degrees[~is_upright] - 180).max() <= 6
    assert 1.9 < np.abs(np.diff(degrees[~is_upright])).max() <= 2


def test_observation_and_reward_scale_with_nominal_rig():
    env = gym.make(ENV_ID, link_length=[0.1, 0.3], rail_length=1.2, actual={"links": 2, "link_length": 0.5})
    observation, _ = env.reset(options={"state": [0.3, 0, 0, 1, 2, 2]})
    assert observation[[0, 1, 6]] == pytest.approx([0.5, 1 / np.sqrt(9.81 * 0.2), 2 / np.sqrt(9.81 / 0.2)])
    for x, expected_terminated in ((0.574, False), (0.576, True)):
        env.reset(options={"state": [x, 0, 0, 0, 0, 0]})
        _, reward, terminated, *_ = env.step(np.zeros(1))
        assert terminated == expected_terminated
        assert reward == pytest.approx(0.05 + 0.95 / (1 + (x / 0.375) ** 2) - expected_terminated)


def test_sensor_noise_affects_only_observation():
    noisy = gym.make_vec(ENV_ID, 4000, angle_noise=0.02)
    clean = gym.make_vec(ENV_ID, 4000)
    for env in (noisy, clean):
        env.reset(seed=0, options={"state": [0, 0, 0, 0]})
    noisy_observations, noisy_rewards, *_ = noisy.step(np.zeros((4000, 1)))
    observations, rewards, *_ = clean.step(np.zeros((4000, 1)))
    assert (noisy_observations - observations).std(axis=0) == pytest.approx([0, 0, 0, 0.02, 0, 0], abs=1e-3)
    assert np.array_equal(noisy_rewards, rewards)
    assert np.array_equal(noisy.state, clean.state)


def test_render_draws_each_env_state():
    env = gym.make_vec(ENV_ID, 2, render_mode="rgb_array")
    env.reset(options={"state": [[-1, 0, 0, 0], [1, np.pi, 0, 0]]})
    for frame, side in zip(env.render(), (-1, 1), strict=True):
        rows, columns = np.nonzero((frame[..., 0] > 200) & (frame[..., 2] < 80))
        assert frame.dtype == np.uint8
        assert len(rows) > 100
        assert np.sign([rows.mean() - frame.shape[0] / 2, columns.mean() - frame.shape[1] / 2]).tolist() == [side, side]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"links": links}, "links must be an integer from 1 to 10") for links in (0, 2.5, 1000, True, "3")),
        ({"physics_steps": 0}, "physics_steps"),
        ({"threads": 0}, "threads"),
        ({"upright_starts": 2}, "from 0 to 1"),
        ({"cart_mas": 1}, "did you mean 'cart_mass'"),
        ({"spread": {"cart_mass": 10}}, "spread of cart_mass"),
        ({"link_mass": 0.001, "link_length": 0.05, "hinge_damping": 1}, r"damping rate .* reduce hinge_damping"),
    ],
)
def test_make_rejects_invalid_arguments(settings, message):
    for make in (gym.make, gym.make_vec):
        with pytest.raises(ValueError, match=message):
            make(ENV_ID, **settings)


def test_invalid_step_or_reset_preserves_state():
    env = gym.make_vec(ENV_ID, 2)
    with pytest.raises(ResetNeeded):
        env.step(np.zeros((2, 1)))
    env.reset(seed=0)
    initial_state = env.state
    for action, message in [([[0], [np.nan]], "NaN"), ([[np.inf], [0]], "infinity"), (np.zeros((3, 1)), r"\(2, 1\)")]:
        with pytest.raises(ValueError, match=message):
            env.step(action)
    for options, message in [
        ({"state": [0, 1]}, "4 numbers"),
        ({"state": [np.nan] * 4}, "NaN"),
        ({"stat": 1}, "'state'"),
    ]:
        with pytest.raises(ValueError, match=message):
            env.reset(options=options)
    assert np.array_equal(env.state, initial_state)


def test_human_render_mode_requires_mjpython_on_macos(monkeypatch):
    monkeypatch.setattr(viewer.sys, "platform", "darwin")
    assert gym.make(ENV_ID).metadata["render_modes"] == ["rgb_array"]
    with pytest.raises(RuntimeError, match="mjpython"):
        gym.make(ENV_ID, render_mode="human").reset()


@pytest.mark.parametrize("copy_env", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("make", [gym.make, lambda *args, **kwargs: gym.make_vec(*args, 70, threads=2, **kwargs)])
@pytest.mark.parametrize("env_id", ENV_IDS.values())
def test_copied_env_matches_original(copy_env, make, env_id):
    rig = {
        "action_delay": 0.025,
        "drive_lag": 0.01,
        "encoder_counts": 600,
        "position_noise": 0.01,
        "cart_dry_friction": 1,
    }
    env = make(env_id, links=2, spread={"link_mass": 0.3}, render_mode="rgb_array", max_episode_steps=7, **rig)
    env.reset(seed=0)
    action = np.ones(env.action_space.shape)
    env.step(action)
    duplicate = copy_env(env)
    for _ in range(10):
        assert np.array_equal(duplicate.step(action)[0], env.step(action)[0])
    assert np.array_equal(duplicate.reset()[0], env.reset()[0])
    assert np.array_equal(env.render(), duplicate.render())


def test_prefixed_env_id_works_in_spawned_workers_without_torch():
    code = f"""
import sys, gymnasium as gym
env = gym.make_vec("sb3_pendulum:{ENV_ID}", 2, "async", vector_kwargs={{"context": "spawn"}}, links=2)
assert env.reset()[0].shape == (2, 10)
assert "torch" not in sys.modules
env.close()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("env_id", ENV_IDS.values())
def test_seed_list_matches_single_env_initial_states(env_id):
    settings = {"spread": {"cart_mass": 0.3}, "angle_noise": 0.01}
    native, sync = (gym.make_vec(env_id, 3, mode, **settings) for mode in ("vector_entry_point", "sync"))
    assert np.array_equal(native.reset(seed=[5, 9, 5])[0], sync.reset(seed=[5, 9, 5])[0])
    options = {"reset_mask": np.array([False, True, False])}
    native_observations = native.reset(seed=[1, 2, 3], options=options)[0]
    assert np.array_equal(native_observations, sync.reset(seed=[1, 2, 3], options=options)[0])


def test_seed_list_determines_later_episodes():
    def run_episodes(seeds):
        env = gym.make_vec(ENV_ID, 2, max_episode_steps=2)
        env.reset(seed=seeds)
        return [env.step(np.ones((2, 1)))[0] for _ in range(4)][-1]

    assert np.array_equal(run_episodes([3, None]), run_episodes((3, None)))
    assert np.array_equal(run_episodes([3, 4]), run_episodes(np.array([3, 4])))
    assert not np.array_equal(run_episodes([3, 4]), run_episodes([3, 5]))
    for seeds, message in [([1], "num_envs=2 entries, got 1"), ([1, -1], "seed must be an integer")]:
        with pytest.raises(ValueError, match=message):
            run_episodes(seeds)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("g", ": did you mean 'gravity'?"),
        ("L", ": did you mean 'link_length'?"),
        ("dt", ": did you mean 'control_rate' or 'period'?"),
        ("mass", ": did you mean 'cart_mass' or 'link_mass' or 'tip_mass'?"),
        ("damping", ": did you mean 'hinge_damping' or 'arm_damping'?"),
        ("grav", ": did you mean 'gravity'?"),
        ("xyz", ". Choose from"),
    ],
)
def test_make_suggests_name_for_unknown_argument(name, hint):
    with pytest.raises(ValueError, match=re.escape(f"{name!r}{hint}")):
        gym.make(ENV_IDS["equilibria"], **{name: 3})


def test_package_resolves_every_public_name():
    assert {"Rig", "train_swingup", "ENV_ID", "ENV_IDS", "__version__"} <= set(dir(sb3_pendulum))
    for name in sb3_pendulum.__all__:
        assert getattr(sb3_pendulum, name).__name__ == name
