"""The update rules of the classic methods, compared with worked examples and known results."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

from sb3_pendulum import HillClimbing, MonteCarlo, QLearning, RandomSearch, Sarsa


class CorridorEnv(gym.Env):
    """States 0, 1, 2 with rewards 1 and 2 for any action; then the episode terminates or is truncated."""

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, truncates):
        self.truncates = truncates
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state += 1
        self.actions.append(action)
        return self.state, self.state, self.state == 2 and not self.truncates, self.state == 2 and self.truncates, {}


class ScriptedEnv(gym.Env):
    """Episodes of one step, whose returns come from a list. The action shows which weights were used."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, returns):
        self.returns = returns
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return np.float32([0.1]), {}

    def step(self, action):
        self.actions.append(action.item())
        return np.float32([0.1]), self.returns[len(self.actions) - 1], True, False, {}


def create_corridor_model(algorithm, truncates, **arguments):
    env = CorridorEnv(truncates)
    model = algorithm("TabularPolicy", env, gamma=0.5, **arguments)
    model.q[:] = [[4, 0], [2, 6], [10, 20]]
    return model, env


@pytest.mark.parametrize(
    ("algorithm", "truncates", "first", "second"),
    [
        (QLearning, False, 4 + 0.5 * (1 + 0.5 * 6 - 4), 6 + 0.5 * (2 - 6)),
        (QLearning, True, 4, 6 + 0.5 * (2 + 0.5 * 20 - 6)),
        (Sarsa, True, 4, 9),
        (MonteCarlo, False, 1 + 0.5 * 2, 2),
        (MonteCarlo, True, 1 + 0.5 * 12, 2 + 0.5 * 20),
    ],
)
def test_tabular_update_matches_worked_example(algorithm, truncates, first, second):
    model, _ = create_corridor_model(algorithm, truncates, epsilon=0, learning_rate=0.5)
    assert model.learn(2).q.tolist() == [[first, 0], [2, second], [10, 20]]


@pytest.mark.parametrize("algorithm", [QLearning, Sarsa])
def test_td_target_uses_selected_action_only_in_sarsa(algorithm):
    second_actions = set()
    for seed in range(12):
        model, env = create_corridor_model(algorithm, False, epsilon=1, learning_rate=1, seed=seed)
        q = model.learn(2).q
        first, second = env.actions
        assert q[0, first] == 1 + 0.5 * ([2, 6][second] if algorithm is Sarsa else 6)
        second_actions.add(second)
    assert second_actions == {0, 1}


def test_monte_carlo_value_is_mean_return():
    env = ScriptedEnv([3, 8, 1, 4])
    env.action_space = gym.spaces.Discrete(1)
    model = MonteCarlo("TabularPolicy", env, thresholds=[[0.5]], initial_value=99).learn(4)
    assert model.q.tolist() == [[pytest.approx(4)], [99]]


def test_q_learning_applies_epsilon_and_learning_rate_schedules():
    model, _ = create_corridor_model(
        QLearning,
        False,
        epsilon=LinearSchedule(0, 0.4, 1),
        learning_rate=lambda progress_remaining: progress_remaining,
        seed=0,
    )
    model.q[1] = 0
    assert model.learn(2).q[:2].tolist() == [[4 + 0.5 * (1 - 4), 0], [0, 0]]
    assert model.exploration_rate == 0.4


def test_tabular_policy_discretizes_cartpole_into_256_states():
    policy = QLearning("TabularPolicy", "CartPole-v0").policy
    observations = np.array([[-2, -1, -1, -1], [2, 1, 1, 1], [0.5, -0.2, 0.09, 0.08]])
    assert policy.q.shape == (256, 2)
    assert policy.compute_state_indices(observations).tolist() == [0, 255, 2 * 64 + 16 + 3 * 4 + 2]


def test_random_search_replays_winners_until_they_fail():
    env = ScriptedEnv([5, 200, 7, 200, 200, 199, 9])
    model = RandomSearch("LinearPolicy", env, win_reward=200, search_episodes=3, seed=0).learn(7)
    assert [action == env.actions[1] for action in env.actions] == [False, True, False, True, True, True, False]
    assert not model.winners
    assert model.predict(np.float32([0.1]))[0].item() == env.actions[1]


def test_hill_climbing_accepts_only_improvements():
    env = ScriptedEnv([150, 160, 155, 170, 200, 200, 180, 10])
    model = HillClimbing("LinearPolicy", env, win_reward=200, noise_std=1e-3, seed=0)
    incumbent_returns = [model.learn(1, reset_num_timesteps=False).height for _ in env.returns]
    assert incumbent_returns == [-np.inf, 160, 160, 170, 200, 200, 180, 180]
    assert abs(env.actions[1] - env.actions[0]) > 1e-2
    assert np.ptp(env.actions[1:]) < 1e-2
    assert len(set(env.actions[4:7])) == 1


def test_sarsa_takes_safer_path_than_q_learning_on_cliff_walking():
    greedy_returns = {}
    training_returns = {}
    for algorithm in (QLearning, Sarsa):
        env = gym.make("CliffWalking-v1", max_episode_steps=500)
        model = algorithm("TabularPolicy", env, epsilon=0.1, gamma=1, seed=100, stats_window_size=500).learn(30_000)
        training_returns[algorithm] = np.mean([episode["r"] for episode in model.ep_info_buffer])
        greedy_returns[algorithm] = evaluate_policy(model, model.get_env(), 1)[0]
    assert greedy_returns[QLearning] == -13
    assert greedy_returns[Sarsa] in (-15, -17)
    assert training_returns[Sarsa] > training_returns[QLearning] + 10


@pytest.mark.parametrize("algorithm", [QLearning, Sarsa, MonteCarlo])
def test_tabular_values_approach_value_iteration_on_frozen_lake(algorithm):
    """With random actions, Q-learning converges to the optimal values, and the others to those of that policy."""
    transitions = gym.make("FrozenLake-v1").unwrapped.P
    q = np.zeros((16, 4))
    for _ in range(200):
        values = q.max(axis=1) if algorithm is QLearning else q.mean(axis=1)
        q = np.array(
            [
                [
                    sum(
                        probability * (reward + (0 if terminated else 0.9 * values[next_state]))
                        for probability, next_state, reward, terminated in transitions[state][action]
                    )
                    for action in range(4)
                ]
                for state in range(16)
            ]
        )
    settings = {"greedy_returns": False} if algorithm is MonteCarlo else {"learning_rate": LinearSchedule(0.1, 0, 1)}
    model = algorithm("TabularPolicy", "FrozenLake-v1", epsilon=1, gamma=0.9, seed=100, **settings).learn(100_000)
    assert np.linalg.norm(model.q - q) < 0.2 * np.linalg.norm(q)


@pytest.mark.parametrize("algorithm", [QLearning, Sarsa, MonteCarlo])
def test_tabular_defaults_solve_taxi(algorithm):
    taxi = max(name for name in gym.registry if name.startswith("Taxi"))
    model = algorithm("TabularPolicy", taxi, seed=100).learn(150_000)
    assert np.median(evaluate_policy(model, model.get_env(), 100, return_episode_rewards=True)[0]) >= 6


@pytest.mark.parametrize("greedy_returns", [False, True])
def test_greedy_return_ends_at_exploratory_action(greedy_returns):
    second_actions = set()
    for seed in range(8):
        model, env = create_corridor_model(MonteCarlo, False, epsilon=1, greedy_returns=greedy_returns, seed=seed)
        q = model.learn(2).q
        first, second = env.actions
        assert q[0, first] == 1 + 0.5 * (6 if greedy_returns and second == 0 else 2)
        second_actions.add(second)
    assert second_actions == {0, 1}


def test_load_validates_and_applies_settings(tmp_path):
    path = tmp_path / "q.zip"
    QLearning("TabularPolicy", "CartPole-v0").save(path)
    assert QLearning.load(path, win_reward=None, gamma=0.5).win_reward == np.inf
    for invalid_settings, message in [
        ({"gamma": 5}, "gamma must be"),
        ({"thresholds": [[0]] * 4}, "cannot be changed"),
    ]:
        with pytest.raises(ValueError, match=message):
            QLearning.load(path, **invalid_settings)
