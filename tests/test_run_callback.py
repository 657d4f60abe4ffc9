"""`RunCallback` with stock algorithms."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_error_line
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_pendulum import (
    QLearning,
    RunCallback,
    SeparateClipPPO,
    as_vec_env,
    compare_runs,
    evaluate_swingup,
    train_swingup,
)
from sb3_pendulum.recipes.training_loop import TrainingLoop
from sb3_pendulum.runs import run_callback
from sb3_pendulum.runs.progress_table import read_rows

STORED = Path(__file__).parent / "stored"
RUN_DIRECTORY = Path("run")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_record():
    return json.loads((RUN_DIRECTORY / "run.json").read_text())


def create_table_model(env="CartPole-v1"):
    return QLearning("TabularPolicy", env, seed=0)


def create_callback(eval_env=None, **options):
    return RunCallback(RUN_DIRECTORY, eval_env, n_eval_episodes=2, **options)


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: DQN("MlpPolicy", "CartPole-v1", learning_starts=50, train_freq=16, seed=0),
        lambda: PPO("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), n_steps=128, n_epochs=1, seed=0),
        lambda: SeparateClipPPO("MlpPolicy", gym.make("CartPoleSwingup-v0", links=1), n_steps=512, n_epochs=1, seed=0),
    ],
    ids=["off_policy", "vec_normalize", "auto_vectorization"],
)
def test_callback_does_not_change_weights(create_model):
    expected = create_model().learn(128).learn(128).policy.state_dict()
    callback = create_callback()
    model = create_model().learn(128, callback).learn(128, callback)
    torch.testing.assert_close(model.policy.state_dict(), expected, rtol=0, atol=0)
    assert compare_runs(RUN_DIRECTORY).groups[0].steps.value == 2 * model.num_timesteps


def test_rows_match_monitor_over_chunks_and_a_reload():
    env = Monitor(gym.make("CartPole-v1"))
    callback = create_callback(name="table")
    model = create_table_model(env).learn(400, callback)
    model.learn(200, callback, reset_num_timesteps=False).save("model")
    QLearning.load("model", env, force_reset=False).learn(100, callback, reset_num_timesteps=False)
    rows = read_rows(RUN_DIRECTORY)
    assert len(rows) > 50
    for column in ("steps", "seconds"):
        assert np.all(np.diff([row[column] for row in rows]) >= 0)
    end_steps = np.cumsum(env.episode_lengths)
    for row in rows:
        expected = np.mean(np.array(env.episode_returns)[end_steps <= row["steps"]])
        assert row["training_return"] == pytest.approx(expected, rel=1e-4)
    assert [row["steps"] for row in rows if "mean_return" in row] == [400, 600, 700]
    assert read_record()["algorithm"] == "table"


def test_score_has_normalized_observations_and_raw_rewards(monkeypatch):
    normalizer = VecNormalize(make_vec_env("CartPole-v1"))
    normalizer.obs_rms.mean[:] = 100
    normalizer.training = False
    model = A2C("MlpPolicy", normalizer, seed=0)
    observations = []
    monkeypatch.setattr(model, "predict", lambda batch, **_: (observations.append(batch) or np.array([0]), None))
    model.learn(0, create_callback())
    assert np.all(np.array(observations) == -normalizer.clip_obs)
    assert read_record()["result"]["mean_return"] == len(observations) / 2


def test_swingup_run_has_score_and_steps_of_task():
    env = as_vec_env(gym.make_vec("CartPoleSwingup-v0", 4, links=1, period=0.04, max_episode_steps=5))
    model = A2C("MlpPolicy", env, seed=0).learn(80, create_callback())
    group, stored_group = compare_runs([RUN_DIRECTORY, STORED / "format_1"]).groups
    assert group.task == stored_group.task
    assert group.mean_return.value == evaluate_swingup(model).mean_return
    assert group.steps.value == 4 * 80
    assert {"episode_return", "training_return"} & read_rows(RUN_DIRECTORY)[-1].keys() == {"episode_return"}


def test_interrupt_leaves_unfinished_run_that_continues(monkeypatch):
    def interrupt_training(variables, _):
        if variables["self"].num_timesteps == 300:
            raise KeyboardInterrupt
        return True

    callback = create_callback()
    model = create_table_model().learn(200, callback)
    monkeypatch.setattr(run_callback, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        model.learn(200, [callback, ConvertCallback(interrupt_training)], reset_num_timesteps=False)
    assert compare_runs(RUN_DIRECTORY).groups[0].unfinished_count == 1
    assert read_rows(RUN_DIRECTORY)[-1]["steps"] > 290
    model.learn(10, callback, reset_num_timesteps=False)
    assert read_record()["result"]["steps"] == 310


def test_existing_run_is_replaced_only_with_overwrite(cli):
    first, second = create_callback(), create_callback()
    create_table_model().learn(50, first)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        create_callback()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        create_table_model().learn(60, second)
    with pytest.raises(ValueError, match="logs another model"):
        create_table_model().learn(60, first)
    assert read_record()["result"]["steps"] == 50
    create_table_model().learn(70, create_callback(overwrite=True))
    assert read_record()["result"]["steps"] == 70
    assert_error_line(cli("evaluate", RUN_DIRECTORY), "is a run of QLearning")
    with pytest.raises(FileExistsError, match="a run of sb3-pendulum train"):
        RunCallback(shutil.copytree(STORED / "format_1", "stored"), overwrite=True)


def test_interrupt_between_updates_leaves_run_unfinished(monkeypatch):
    monkeypatch.setattr(TrainingLoop, "_log_row", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train_swingup(1, callback=create_callback())
    assert read_record()["result"] is None


def make_stacked_env():
    return VecFrameStack(make_vec_env("CartPole-v1"), 2)


@pytest.mark.parametrize(
    ("make_env", "expected"),
    [
        (make_stacked_env, "VecFrameStack cannot be copied"),
        (lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), "NormalizeObservation cannot be copied"),
        (lambda: gym.make("CliffWalking-v1"), "no max_episode_steps"),
    ],
)
def test_env_that_cannot_be_copied_fails_before_training(make_env, expected):
    model = A2C("MlpPolicy", make_env())
    with pytest.raises(ValueError, match=expected):
        model.learn(10, create_callback())
    assert model.num_timesteps == 0
    assert not RUN_DIRECTORY.exists()


def test_eval_env_names_task_and_differs_from_training_env():
    model = A2C("MlpPolicy", make_stacked_env())
    with pytest.raises(ValueError, match="is the training env"):
        model.learn(10, create_callback(model.get_env()))
    model.learn(10, create_callback(VecFrameStack(make_vec_env("CartPole-v1", env_kwargs={"max_episode_steps": 3}), 2)))
    assert read_record()["env"] == "CartPole-v1 (max_episode_steps=3)"
    assert read_record()["result"]["mean_return"] == 3
