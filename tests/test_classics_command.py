"""The plain rules of the classics, and the options of the classics command."""

import sys
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_error_line, read_video
from matplotlib.figure import Figure
from stable_baselines3.common.monitor import Monitor

from sb3_pendulum import HillClimbing, MonteCarlo, QLearning, RandomSearch, Sarsa, compare_runs
from sb3_pendulum.runs import classic_picture, classic_runs, comparison


@pytest.fixture
def picture_axes(monkeypatch):
    """Return a list that receives the axes of each picture, which is then not rendered."""
    axes = []

    @contextmanager
    def create_figure(path, title, rows, columns, size):
        axes[:] = Figure().subplots(rows, columns, squeeze=False).flat
        yield axes

    monkeypatch.setattr(classic_picture, "create_figure", create_figure)
    return axes


@pytest.mark.parametrize("algorithm", [QLearning, Sarsa, MonteCarlo])
def test_plain_table_follows_textbook_rule(algorithm):
    steps = []

    def record_step(variables, _):
        info = variables["infos"][0]
        steps.append((variables["actions"][0], variables["new_obs"][0], "terminal_observation" in info))
        return True

    model = algorithm("TabularPolicy", "CartPole-v1", plain=True, epsilon=0.5, seed=0).learn(600, record_step)
    actions, observations, dones = zip(*steps, strict=True)
    first_observation = gym.make("CartPole-v1").reset(seed=0)[0]
    states = model.policy.compute_state_indices(np.array([first_observation, *observations]))
    expected = np.zeros_like(model.q)
    visit_counts = np.zeros_like(model.q)
    episode_start = 0
    for index, done in enumerate(dones):
        entry = states[index], actions[index]
        if algorithm is not MonteCarlo:
            next_values = expected[states[index + 1]]
            next_value = next_values.max() if algorithm is QLearning else next_values[[*actions, 0][index + 1]]
            expected[entry] += 0.15 * (1 + 0.99 * next_value * (not done) - expected[entry])
        elif done:
            for visit in range(episode_start, index + 1):
                entry = states[visit], actions[visit]
                visit_counts[entry] += 1
                expected[entry] += ((1 - 0.99 ** (index + 1 - visit)) / 0.01 - expected[entry]) / visit_counts[entry]
            episode_start = index + 1
    # SARSA's last update used an action that was not taken.
    expected[states[-2]] = model.q[states[-2]]
    np.testing.assert_allclose(model.q, expected)


@pytest.mark.parametrize("algorithm", [RandomSearch, HillClimbing])
def test_plain_search_tries_each_candidate_once_and_keeps_best(algorithm, monkeypatch):
    candidates = []
    original = algorithm._record_result
    monkeypatch.setattr(algorithm, "_record_result", lambda *call: (candidates.append(call[1]), original(*call)))
    env = Monitor(gym.make("CartPole-v0"))
    model = algorithm("LinearPolicy", env, plain=True, seed=100).learn(5000)
    weights = np.array([candidate.weights for candidate in candidates])
    assert max(env.episode_returns[:-1]) == 200
    assert len(np.unique(weights, axis=0)) == len(weights)
    np.testing.assert_array_equal(model.policy.weights, weights[np.argmax(env.episode_returns)])
    incumbents = [weights[np.argmax(env.episode_returns[:index])] for index in range(1, len(weights))]
    samples, expected_std = (weights[1:] - incumbents, 0.3) if algorithm is HillClimbing else (weights, 1)
    assert samples.std() == pytest.approx(expected_std, rel=0.25)


def test_command_writes_runs_that_compare(cli, monkeypatch):
    monkeypatch.setattr(classic_runs, "WINDOW_EPISODE_COUNT", 2)
    monkeypatch.setattr(comparison, "plot_comparison", lambda _, path: path.write_text("plot"))
    command = ("classics", "--env", "CliffWalking-v1", "--jobs", 1, "--seed", 100)
    assert cli(*command, "--methods", "q-learning", "--steps", "10k", "--video", "--picture")[0] == 0
    directory = Path("runs/classics/CliffWalking-v1/QLearning/seed_100")
    assert (directory / "learned.png").read_bytes().startswith(b"\x89PNG")
    # The shortest path has 13 steps.
    assert len(list(read_video(directory / "video.mp4")[1])) == 14
    assert QLearning.load(directory / "model.zip").predict(np.array(36))[0] == 0
    status, output, errors = cli(*command[:-2], "--seeds", "0-1", "--steps", 300, "--plain")
    assert status == 0
    assert "RandomSearch, HillClimbing cannot learn CliffWalking-v1" in errors
    assert "Sarsa_plain" in output
    groups = {Path(group.name).name: group for group in compare_runs("runs").groups}
    assert groups["QLearning"].mean_return.value == -13
    assert [group.run_count for group in groups.values()] == [2, 1, 2, 2]
    (directory / "learned.png").write_text("user data")
    assert_error_line(cli(*command, "--methods", "QLearning", "--steps", 300), "--overwrite")
    assert cli(*command, "--methods", "QLearning", "--steps", 300, "--overwrite")[0] == 0
    assert not (directory / "video.mp4").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--env", "FrozenLake-v1", "--methods", "HillClimbing", "Sarsa"], "needs a flat Box observation"),
        (["--env", "Pendulum-v1", "--methods", "Sarsa"], "needs Discrete actions"),
        (["--env", "Blackjack-v1"], "cannot learn Blackjack-v1"),
        (["--bins", 4, "--methods", "Sarsa"], "unbounded"),
        (["--env", "CartPol-v1"], "CartPole"),
        (["--methods", "PPO"], "invalid choice"),
        (["--video"], '"classics" extra'),
    ],
)
def test_command_fails_before_training(cli, monkeypatch, arguments, expected):
    monkeypatch.setitem(sys.modules, "pygame", None)
    assert_error_line(cli("classics", *arguments), expected)
    assert not Path("runs").exists()


def test_picture_shows_state_at_its_bins(picture_axes):
    env = classic_runs.make_classic_env("MountainCar-v0")
    model = classic_runs.ClassicJob(Sarsa, "MountainCar-v0", 0, 1, Path(), bin_count=3).create_model(env)
    # The highest of three bins for the position, and the lowest for the velocity.
    model.q[model.policy.compute_state_indices(np.array([[0.01, -0.03]]))] = [-3, -2, -1]
    classic_picture.plot_learned_policy(model, env, "", Path())
    value_axis, action_axis = picture_axes
    assert [(text.get_text(), text.get_position()) for text in value_axis.texts] == [("-1", (0, 2))]
    assert [text.get_text() for text in action_axis.texts] == ["→"]
    assert (value_axis.get_xlabel(), value_axis.get_ylabel()) == ("velocity", "position")
    assert [label.get_text() for label in value_axis.get_yticklabels()] == ["-0.6", "0"]


def test_picture_shows_weights_by_name(picture_axes):
    env = classic_runs.make_classic_env("CartPole-v1")
    model = HillClimbing("LinearPolicy", env)
    model.policy.weights.numpy()[:] = [1, 2, 3, 4, 5]
    classic_picture.plot_learned_policy(model, env, "", Path())
    (axis,) = picture_axes
    bars = {label.get_text(): bar.get_height() for label, bar in zip(axis.get_xticklabels(), axis.patches, strict=True)}
    assert bars == {"x": 1, "v": 2, "θ": 3, "ω": 4, "bias": 5}
