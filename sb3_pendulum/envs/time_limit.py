"""The default episode limit, which is a duration: its step count follows the control period."""

import math
from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from sb3_pendulum.envs.registration import DefaultStepLimit
from sb3_pendulum.tasks.base import EPISODE_SECONDS

#: An episode is truncated at this simulated time. The margin absorbs the rounding error of a sum of periods.
TRUNCATION_SECONDS = EPISODE_SECONDS - 1e-7


def count_episode_steps(period: float) -> int:
    """Return the number of steps of `period` seconds in an episode of `EPISODE_SECONDS`."""
    return math.ceil(TRUNCATION_SECONDS / period)


class DurationLimit(TimeLimit):
    """Truncates an episode after `EPISODE_SECONDS` of simulated time, also if the period changes within it.

    Once a caller assigns `_max_episode_steps`, it is a plain `TimeLimit`.
    """

    def __init__(self, env: gym.Env) -> None:
        self._simulator = env.get_wrapper_attr("simulator")
        self._elapsed_seconds = 0.0
        super().__init__(env, DefaultStepLimit(count_episode_steps(self._simulator.period)))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self._elapsed_seconds = 0.0
        return super().reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        self._elapsed_seconds += self._simulator.period
        if isinstance(self._max_episode_steps, DefaultStepLimit):
            truncated = self._elapsed_seconds >= TRUNCATION_SECONDS
        return observation, reward, terminated, truncated, info

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The env's spec, with the `max_episode_steps` of the current period."""
        limit = self._max_episode_steps
        if isinstance(limit, DefaultStepLimit):
            limit = count_episode_steps(self._simulator.period)
        return None if self.env.spec is None else replace(self.env.spec, max_episode_steps=limit)


def apply_duration_limit(env: gym.Env) -> gym.Env:
    """Replace the `TimeLimit` that `gym.make` adds by default. An explicit `max_episode_steps` is kept."""
    if isinstance(env, TimeLimit) and isinstance(env._max_episode_steps, DefaultStepLimit):
        return DurationLimit(env.env)
    return env
