"""All five classic methods as SB3 algorithms."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_pendulum import HillClimbing, QLearning, RandomSearch
from sb3_pendulum.runs.classic_runs import CLASSICS

ENV_ID = "CartPole-v0"
OBSERVATIONS = np.random.default_rng(0).normal(0, 0.2, (200, 4)).astype(np.float32)


@pytest.fixture(params=CLASSICS, ids=lambda algorithm: algorithm.__name__)
def create_model(request):
    def create_instance(env=ENV_ID, seed=100, **arguments):
        return request.param(next(iter(request.param.policy_aliases)), env, seed=seed, **arguments)

    return create_instance


def has_equal_parameters(first, second):
    return all(map(th.equal, first.policy.state_dict().values(), second.policy.state_dict().values(), strict=True))


@pytest.mark.parametrize(
    "env",
    [lambda: gym.make(ENV_ID), lambda: make_vec_env(ENV_ID, 3), lambda: gym.make_vec(ENV_ID, 3, "sync")],
    ids=["env", "vec", "vector"],
)
def test_learn_is_deterministic_on_every_env_type(create_model, env):
    first, second, other = (create_model(env(), seed).learn(600) for seed in (1, 1, 2))
    assert first.num_timesteps == 600
    assert first.episodes == len(first.ep_info_buffer)
    assert first.episodes > 1
    assert has_equal_parameters(first, second)
    assert not has_equal_parameters(first, other)


def test_predict_handles_batches_and_rejects_nan(create_model):
    model = create_model().learn(3000)
    batch = model.predict(OBSERVATIONS)[0]
    assert set(batch) == {0, 1}
    assert batch.tolist() == [model.predict(observation, deterministic=True)[0] for observation in OBSERVATIONS]
    assert model.predict(OBSERVATIONS[0])[0].shape == ()
    with pytest.raises(ValueError, match="NaN"):
        model.predict(np.float32([0, np.nan, 0, 0]))


def test_learn_resumes_after_save_and_load(create_model, tmp_path):
    model = create_model().learn(3000)
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", gym.make(ENV_ID))
    assert has_equal_parameters(model, loaded)
    assert loaded.episodes == model.episodes
    model.set_env(gym.make(ENV_ID))
    model.env.seed(100)
    for each in (model, loaded):
        each.learn(2000, reset_num_timesteps=False)
    assert loaded.num_timesteps == 5000
    assert loaded.episodes == model.episodes
    assert has_equal_parameters(model, loaded)


def test_load_works_in_new_process(tmp_path):
    np.save(tmp_path / "observations.npy", OBSERVATIONS)
    expected = ""
    for algorithm in CLASSICS:
        model = algorithm(next(iter(algorithm.policy_aliases)), ENV_ID, seed=0).learn(2000)
        model.save(tmp_path / algorithm.__name__)
        expected += f"{model.predict(OBSERVATIONS)[0].tolist()}\n"
    code = f"""
import numpy, sb3_pendulum
for name in {[algorithm.__name__ for algorithm in CLASSICS]}:
    print(getattr(sb3_pendulum, name).load(name).predict(numpy.load("observations.npy"))[0].tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == expected


def test_set_parameters_copies_policy(create_model):
    source = create_model().learn(3000)
    target = create_model(seed=5)
    assert not np.array_equal(source.predict(OBSERVATIONS)[0], target.predict(OBSERVATIONS)[0])
    target.set_parameters(source.get_parameters())
    assert np.array_equal(source.predict(OBSERVATIONS)[0], target.predict(OBSERVATIONS)[0])


def test_learn_supports_callbacks_logger_and_progress_bar(create_model, tmp_path):
    class StopAfter700Steps(BaseCallback):
        def _on_step(self):
            assert len(self.locals["infos"]) == 1
            return self.num_timesteps < 700

    eval_callback = EvalCallback(
        make_vec_env(ENV_ID), eval_freq=300, n_eval_episodes=2, best_model_save_path=str(tmp_path), verbose=0
    )
    model = create_model(tensorboard_log=str(tmp_path)).learn(
        5000, [StopAfter700Steps(), eval_callback], log_interval=1, progress_bar=True
    )
    assert model.num_timesteps == 700
    assert eval_callback.last_mean_reward > 5
    assert (tmp_path / "best_model.zip").exists()
    assert b"rollout/ep_rew_mean" in next(tmp_path.glob(f"{type(model).__name__}_1/events*")).read_bytes()


def test_learn_rejects_nan_observation(create_model):
    env = gym.wrappers.TransformObservation(gym.make(ENV_ID), lambda observation: observation * np.nan, None)
    with pytest.raises(ValueError, match="NaN"):
        create_model(env).learn(10)


def test_constructor_rejects_unsupported_space(create_model):
    with pytest.raises(ValueError, match=r"needs a .*flat Box observation, got Tuple"):
        create_model("Blackjack-v1")


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (ENV_ID, {"thresholds": [[1, 0, 1], [0], [0], [0]]}, "sorted"),
        (ENV_ID, {"thresholds": [[0], [0]]}, "4 values"),
        (ENV_ID, {"thresholds": [-1, 0, 1, 2]}, "one list of bin edges"),
        (ENV_ID, {"thresholds": [range(100)] * 4}, "limit of 10,000,000"),
        (ENV_ID, {"epsilon": 2}, "epsilon"),
        ("MountainCar-v0", {}, "needs thresholds"),
        ("FrozenLake-v1", {"thresholds": [[0]]}, "omit them"),
        ("Pendulum-v1", {}, "Discrete actions"),
    ],
)
def test_q_learning_rejects_invalid_arguments(env, arguments, message):
    with pytest.raises(ValueError, match=message):
        QLearning("TabularPolicy", env, **arguments)


@pytest.mark.parametrize(
    ("task", "rewards"), [(ENV_ID, (200, 150)), ("CartPole-v1", (500, 375)), ("Acrobot-v1", (-100, -125))]
)
def test_hill_climbing_derives_reward_thresholds_from_spec(task, rewards):
    model = HillClimbing("LinearPolicy", task, seed=0).learn(10)
    assert (model.win_reward, model.promising_reward) == rewards


@pytest.mark.parametrize("algorithm", [RandomSearch, HillClimbing])
def test_linear_search_keeps_best_candidate_without_reward_threshold(algorithm):
    model = algorithm("LinearPolicy", "Pendulum-v1", seed=0).learn(4000)
    assert model.best.score == pytest.approx(max(episode["r"] for episode in model.ep_info_buffer), abs=0.01)
    assert model.action_space.contains(model.predict(np.float32([1, 0, 8]))[0])


def test_classics_command_solves_cartpole_with_all_algorithms(cli):
    status, output, _ = cli("classics", "--seed", 100, "--steps", "100k")
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line.strip()}
    assert status == 0
    assert Path("runs/classics.png").exists()
    assert all(float(rows[algorithm.__name__][1]) >= 195 for algorithm in CLASSICS)
