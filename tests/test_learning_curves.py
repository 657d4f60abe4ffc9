"""What the recipes log during training."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from sb3_pendulum import FastRecipe, Rig, as_vec_env, load_pretrained
from sb3_pendulum.recipes import training_env, training_loop
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.recipes.training_metrics import SwingStatistics
from sb3_pendulum.runs.progress_table import read_rows


def test_fast_run_logs_every_curve(trained):
    rows = read_rows(trained)
    for column in ("training_return", "caught", "approx_kl", "policy_grad_norm", "value_grad_norm"):
        assert len({row[column] for row in rows if column in row}) >= 5
    assert len(rows) >= 15
    assert rows[-1]["training_return"] > 10 * rows[0]["training_return"] > 0


def test_logging_does_not_change_weights(monkeypatch):
    def train_policy():
        return FastRecipe.for_rig(Rig(1), steps=20_000).train(100, Progress()).policy.state_dict()

    logged = train_policy()
    monkeypatch.setattr(training_env, "SwingStatistics", lambda env, _: env)
    monkeypatch.setattr(training_loop.TrainingLoop, "_log_row", lambda *_: None)
    torch.testing.assert_close(train_policy(), logged, rtol=0, atol=0)


def test_row_count_grows_with_logarithm_of_steps():
    progress = Progress()
    for progress.steps in range(1000, 20_000_001, 1000):
        if progress.is_row_due:
            progress.append_row(None)
    assert 300 < len(progress.rows) < 400
    assert progress.rows[-1]["steps"] > 0.98 * progress.steps


def run_first_episodes(env, policy):
    """Return the last info of the first episode of each env."""
    env.seed(0)
    observations = env.reset()
    last_infos = {}
    while len(last_infos) < env.num_envs:
        observations, _, dones, infos = env.step(policy(observations))
        last_infos = {index: infos[index] for index in np.flatnonzero(dones)} | last_infos
    return list(last_infos.values())


def test_short_episodes_estimate_return_of_task():
    network = load_pretrained(1)

    def compute_actions(observations):
        return network.predict(observations, deterministic=True)[0]

    def record_swings(**options):
        env = SwingStatistics(gym.make_vec("CartPoleSwingup-v0", 4, links=1, upright_starts=0.0, **options), 0.01)
        returns = [info["episode"]["r"] for info in run_first_episodes(as_vec_env(env), compute_actions)]
        assert list(env.swing_successes) == [True] * 4
        return list(env.swing_returns), returns

    logged_returns, task_returns = record_swings()
    assert logged_returns == pytest.approx(task_returns)
    assert record_swings(period=0.02, max_episode_steps=400)[0] == pytest.approx(task_returns, rel=0.04)


@pytest.mark.parametrize(("upright_starts", "expected"), [(0.0, [False] * 8), (1.0, [])])
def test_upright_starts_and_hanging_ends_are_no_successes(upright_starts, expected):
    env = gym.make_vec("CartPoleSwingup-v0", 8, links=1, max_episode_steps=3, upright_starts=upright_starts)
    env = SwingStatistics(env, 0.01)
    run_first_episodes(as_vec_env(env), lambda _: np.zeros((8, 1)))
    assert list(env.swing_successes) == expected
