"""The base class of the tabular methods: ε-greedy exploration, greedy trials of table snapshots, and restarts."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule

from sb3_pendulum.classics.base import Auto, Classic
from sb3_pendulum.classics.policies import TabularPolicy
from sb3_pendulum.validation import validate_float, validate_integer

_FIVE_DEGREES = math.radians(5)
CARTPOLE_THRESHOLDS: list[list[float]] = [[-1, 0, 1], [-0.5, 0, 0.5], *[[-_FIVE_DEGREES, 0, _FIVE_DEGREES]] * 2]
#: A trial continues while its mean return is at least this fraction of `win_reward`.
MIN_TRIAL_RETURN_FRACTION = 0.995
#: A trial of this many episodes postpones the restart. Tables that never converge often reach shorter ones.
LONG_TRIAL_EPISODE_COUNT = 100
#: The defaults on any task but a survival task.
_GENERAL_DEFAULTS: dict[str, Any] = {"gamma": 0.99, "epsilon": LinearSchedule(1.0, 0.05, 0.5), "restart_after": None}


@dataclass(frozen=True)
class Fade:
    """An ε that decays linearly from `start` to zero over `episodes` episodes, independent of `total_timesteps`."""

    start: float
    episodes: int

    def __post_init__(self) -> None:
        validate_float("start", self.start, 0, 1)
        validate_integer("episodes", self.episodes, 1)


@dataclass(eq=False)
class Trial:
    """A snapshot of the table under greedy evaluation. `total` is the sum of its episode returns."""

    table: np.ndarray
    episodes: int = 0
    total: float = 0.0


class Tabular(Classic):
    """A table of action values, learned while acting ε-greedily.

    Arguments left at `"auto"` depend on the env. On a survival task, such as CartPole, the plain update rules are
    unstable, so they use optimistic initial values, trials and restarts. On any other task they use none of these.

    Args:
        learning_rate: α, a number or a schedule.
        epsilon: A number, a schedule or a `Fade`.
        gamma: The discount factor.
        thresholds: The bin edges of a Box observation: see `TabularPolicy`. CartPole has defaults.
        initial_value: The initial value of all entries. `"auto"` is 1 / (1 - γ) on a survival task, and otherwise 0.
        win_reward: An episode with at least this return starts a trial: a snapshot of the table selects greedy actions
            until its mean return is below 99.5% of `win_reward`, while updates continue. `predict` uses the snapshot
            with the longest trial. None disables trials.
        restart_after: The number of episodes without a 100-episode trial after which the table and a `Fade` are reset.
            None disables restarts.
        plain: Use the textbook rule on any task: `"auto"` then selects nothing that is specific to a survival task.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TabularPolicy": TabularPolicy}
    policy: TabularPolicy
    #: The defaults on a survival task.
    survival_defaults: ClassVar[dict[str, Any]] = {"gamma": 0.94, "epsilon": Fade(0.5, 370), "restart_after": 300}

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | VectorEnv | str | None,
        learning_rate: float | Schedule = 0.15,
        *,
        epsilon: float | Schedule | Fade | Auto = "auto",
        gamma: float | Auto = "auto",
        thresholds: Sequence[Sequence[float]] | None = None,
        initial_value: float | Auto = "auto",
        win_reward: float | Auto | None = "auto",
        restart_after: int | Auto | None = "auto",
        plain: bool = False,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, learning_rate, **kwargs)
        max_return = None if plain else self._get_max_episode_return()
        defaults = _GENERAL_DEFAULTS if max_return is None else self.survival_defaults
        self.gamma = validate_float("gamma", defaults["gamma"] if gamma == "auto" else gamma, 0, 1)
        self.epsilon: float | Schedule | Fade = defaults["epsilon"] if epsilon == "auto" else epsilon
        for name, rate in (("learning_rate", learning_rate), ("epsilon", self.epsilon)):
            if not callable(rate) and not isinstance(rate, Fade):
                validate_float(name, rate, 0, 1)
        if initial_value == "auto":
            initial_value = 0 if max_return is None else 1 / max(1 - self.gamma, 1 / max_return)
        self.initial_value = validate_float("initial_value", initial_value, -1e300, 1e300)
        min_return = max_return if win_reward == "auto" else win_reward
        self.win_reward = (
            math.inf if min_return is None else validate_float("win_reward", min_return, -math.inf, math.inf)
        )
        # Only trials can show that a table is good, so without them a restart would also reset good tables.
        interval = (
            (None if min_return is None else defaults["restart_after"]) if restart_after == "auto" else restart_after
        )
        self.restart_after = math.inf if interval is None else validate_integer("restart_after", interval, 1)

        if thresholds is None and getattr(self._get_env_spec(), "name", None) == "CartPole":
            thresholds = CARTPOLE_THRESHOLDS if isinstance(self.observation_space, spaces.Box) else None
        self.policy_kwargs = {"thresholds": thresholds, **self.policy_kwargs}
        self.trial: Trial | None = None
        #: Episodes since the last table reset (`age`), and since that reset or the last long trial (`fruitless`).
        self.age = self.fruitless = 0
        if _init_setup_model:
            self._setup_model()
            self._reset_table()

    @abstractmethod
    def _update_values(
        self,
        env_index: int,
        state: int,
        action: int,
        reward: float,
        next_state: int | None,
        next_action: int,
        done: bool,
    ) -> None:
        """Apply the update rule. `next_state` is None after a termination, and the final state after a truncation."""

    @property
    def q(self) -> np.ndarray:
        """The action-value table, shaped `(states, actions)`."""
        return self.policy.q.numpy()

    @property
    def exploration_rate(self) -> float:
        """The current ε."""
        if isinstance(self.epsilon, Fade):
            return self.epsilon.start * max(0.0, 1 - self.age / self.epsilon.episodes)
        return self.epsilon(self._current_progress_remaining) if callable(self.epsilon) else self.epsilon

    def _setup_model(self) -> None:
        super()._setup_model()
        self._q = self.q
        # A memoryview of the table: its scalar reads and writes are several times faster than those of NumPy.
        self._q_view: Any = self._q.data

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_q", "_q_view"]

    def _reset_table(self) -> None:
        self._q.fill(self.initial_value)
        self.policy.visits.zero_()
        self.age = self.fruitless = 0

    def _start_episodes(self, observations: np.ndarray) -> None:
        self._states = self.policy.compute_state_indices(observations).tolist()
        #: The trial that each env is running, or None where it acts ε-greedily.
        self._playing = [self.trial] * len(observations)
        self._actions = [
            self._select_action(env_index, state, self.rng.random(), self.exploration_rate)
            for env_index, state in enumerate(self._states)
        ]

    def _get_max_value(self, state: int) -> float:
        return max(self._q[state].tolist())

    def _select_action(self, env_index: int, state: int, uniform_sample: float, epsilon: float) -> int:
        """Return an action index. `uniform_sample`, in [0, 1), decides both whether to explore and which action."""
        if (trial := self._playing[env_index]) is not None:
            return int(trial.table[state].argmax())
        if uniform_sample < epsilon:
            return int(uniform_sample / epsilon * self._q.shape[1])
        return int(self._q[state].argmax())

    def _select_actions(self, observations: np.ndarray) -> np.ndarray:
        actions = np.array(self._actions)
        return actions + self.policy.first_action if self.policy.first_action else actions

    def _update_after_step(
        self, observations: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        self.alpha = self.lr_schedule(self._current_progress_remaining)
        epsilon = self.exploration_rate
        states = self._states
        self._states = self.policy.compute_state_indices(observations).tolist()
        transitions = zip(
            rewards.tolist(), self._states, dones.tolist(), self.rng.random(len(states)).tolist(), strict=True
        )
        for i, (reward, next_state, done, uniform_sample) in enumerate(transitions):
            if done:
                next_state = self.policy.compute_state_indices(
                    np.asarray(infos[i]["terminal_observation"])[None]
                ).item()
            # SARSA's update needs the next action, so every rule selects it first.
            next_action = self._select_action(i, next_state, uniform_sample, epsilon)
            terminated = done and not infos[i].get("TimeLimit.truncated")
            self._update_values(
                i, states[i], self._actions[i], reward, None if terminated else next_state, next_action, done
            )
            self._actions[i] = next_action

    def _update_after_episode(self, env_index: int, episode_return: float) -> None:
        self.age += 1
        self.fruitless += 1
        if (trial := self._playing[env_index]) is not None:
            self._update_trial(trial, episode_return)
        elif self.trial is None and episode_return >= self.win_reward:
            self.trial = Trial(self._q.copy())
        if self.trial is None and self.fruitless > self.restart_after:
            self._reset_table()
        self._playing[env_index] = self.trial
        self._actions[env_index] = self._select_action(
            env_index, self._states[env_index], self.rng.random(), self.exploration_rate
        )

    def _update_trial(self, trial: Trial, episode_return: float) -> None:
        if trial is not self.trial:  # The trial has already ended in another env.
            return
        trial.episodes += 1
        trial.total += episode_return
        if trial.total / trial.episodes < self.win_reward - abs(self.win_reward) * (1 - MIN_TRIAL_RETURN_FRACTION):
            self.trial = None
            return
        if trial.episodes > self.policy.kept_episodes:
            self.policy.kept.numpy()[:] = trial.table
            self.policy.kept_episodes.fill_(trial.episodes)
        if trial.episodes >= LONG_TRIAL_EPISODE_COUNT:
            self.fruitless = 0

    def dump_logs(self) -> None:
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        self.logger.record("train/learning_rate", self.lr_schedule(self._current_progress_remaining))
        self.logger.record("train/longest_trial", int(self.policy.kept_episodes))
        super().dump_logs()
