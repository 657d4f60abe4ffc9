"""The three tabular update rules. `Tabular` defines their training loop and their arguments."""

from typing import Any, ClassVar

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_pendulum.classics.base import Auto
from sb3_pendulum.classics.policies import TabularPolicy
from sb3_pendulum.classics.tabular import Fade, Tabular


class QLearning(Tabular):
    """Off-policy TD control: the target is the reward plus the discounted value of the best next action."""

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
        next_value = 0.0 if next_state is None else self._get_max_value(next_state)
        self._q_view[state, action] += self.alpha * (reward + self.gamma * next_value - self._q_view[state, action])


class Sarsa(Tabular):
    """On-policy TD control: the target is the reward plus the discounted value of the selected next action."""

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
        next_value = 0.0 if next_state is None else self._q_view[next_state, next_action]
        self._q_view[state, action] += self.alpha * (reward + self.gamma * next_value - self._q_view[state, action])


class MonteCarlo(Tabular):
    """Every-visit Monte Carlo control: each value is the mean of the returns observed from its state and action.

    The return of a truncated episode bootstraps from the value of its final state.

    Args:
        learning_rate: The minimum weight of a new return. Above the default of 0, old returns decay exponentially.
        greedy_returns: Whether a return also ends at the next exploratory action, and bootstraps from the maximum value
            of that state. Otherwise it includes the cost of exploration, which masks a sparse reward. `"auto"` is True,
            except on a survival task and with `plain`.
    """

    survival_defaults: ClassVar[dict[str, Any]] = {"gamma": 0.6, "epsilon": Fade(1.0, 300), "restart_after": 230}

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | VectorEnv | str | None,
        learning_rate: float | Schedule = 0.0,
        *,
        greedy_returns: bool | Auto = "auto",
        plain: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, learning_rate, plain=plain, **kwargs)
        if greedy_returns == "auto":
            greedy_returns = not plain and self._get_max_episode_return() is None
        self.greedy_returns = bool(greedy_returns)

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
        episode = self._episodes[env_index]
        episode.append((state, action, reward, self.greedy_returns and action != self._q[state].argmax()))
        if done:
            visits: Any = self.policy.visits.numpy().data
            discounted_return = 0.0 if next_state is None else self._get_max_value(next_state)
            while episode:
                state, action, reward, is_exploratory = episode.pop()
                discounted_return = reward + self.gamma * discounted_return
                visits[state, action] += 1
                self._q_view[state, action] += max(1 / visits[state, action], self.alpha) * (
                    discounted_return - self._q_view[state, action]
                )
                if is_exploratory:
                    discounted_return = self._get_max_value(state)

    def _start_episodes(self, observations: np.ndarray) -> None:
        super()._start_episodes(observations)
        self._episodes: list[list[tuple[int, int, float, bool]]] = [[] for _ in observations]
