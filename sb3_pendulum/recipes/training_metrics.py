"""The columns of `progress.csv` that come from training itself. They need no further episodes and no random numbers."""

import math
from collections import deque
from statistics import fmean
from typing import Any, cast

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pendulum.control.supervisor import NEAR_GOAL_COS
from sb3_pendulum.envs.vector_env import ChainVectorEnv
from sb3_pendulum.recipes.aids import StepResult
from sb3_pendulum.tasks.base import EPISODE_SECONDS, GOAL_TOLERANCE
from sb3_pendulum.tasks.observation import split_fields

_UPDATE_METRICS = ("policy_grad_norm", "value_grad_norm", "approx_kl", "std")
#: The size of SB3's window of episode statistics.
_WINDOW_EPISODE_COUNT = 100
_GOAL_COS = math.cos(GOAL_TOLERANCE)


def read_training_metrics(model: BaseAlgorithm) -> dict[str, float]:
    """Return the columns that describe the latest training episodes and the latest update of `model`."""
    env = model.get_env()
    metrics = {}
    if env is not None and env.has_attr("swing_returns"):
        returns, successes = (env.get_attr(name, 0)[0] for name in ("swing_returns", "swing_successes"))
    else:
        returns, successes = [episode["r"] for episode in model.ep_info_buffer or ()], model.ep_success_buffer
    if env is not None and env.has_attr("caught"):
        # The fast recipe has its own criterion, which its phases depend on.
        metrics["caught"] = env.get_attr("caught", 0)[0]
    elif successes:
        metrics["success_rate"] = fmean(successes)
    if returns:
        metrics["training_return"] = fmean(returns)
    logged = model.logger.name_to_value
    metrics.update({name: logged[f"train/{name}"] for name in _UPDATE_METRICS if f"train/{name}" in logged})
    return {name: float(f"{value:.5g}") for name, value in metrics.items()}


class SwingStatistics(VectorWrapper):
    """Records the latest episodes that did not start upright, with returns on the scale of the task's episodes.

    A reward counts once for each `reward_period` seconds of its step. If an episode is truncated before
    `EPISODE_SECONDS`, its last reward counts for the remaining time. A success is an episode that is truncated with
    all links within 10° of upright. The caller must reset finished episodes by mask, as `as_vec_env` does.
    """

    def __init__(self, env: VectorEnv, reward_period: float) -> None:
        super().__init__(env)
        self.swing_returns: deque[float] = deque(maxlen=_WINDOW_EPISODE_COUNT)
        self.swing_successes: deque[bool] = deque(maxlen=_WINDOW_EPISODE_COUNT)
        self._simulator = cast(ChainVectorEnv, env.unwrapped).simulator
        self._reward_weight = self._simulator.period / reward_period
        self._returns = np.zeros(self.num_envs)
        self._remaining_steps = np.zeros(self.num_envs)
        self._is_swing = np.zeros(self.num_envs, dtype=bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        observations, infos = self.env.reset(seed=seed, options=options)
        mask = (options or {}).get("reset_mask", slice(None))
        self._returns[mask] = 0
        self._remaining_steps[mask] = EPISODE_SECONDS / self._simulator.period
        self._is_swing[mask] = split_fields(observations[mask].T).cos.min(axis=0) <= NEAR_GOAL_COS
        return observations, infos

    def step(self, actions: np.ndarray) -> StepResult:
        _, rewards, terminated, truncated, _ = result = self.env.step(actions)
        self._returns += rewards
        self._remaining_steps -= 1
        for index in ((terminated | truncated) & self._is_swing).nonzero()[0].tolist():
            remainder = 0.0 if terminated[index] else rewards.item(index) * max(self._remaining_steps.item(index), 0)
            self.swing_returns.append(self._reward_weight * (self._returns.item(index) + remainder))
            is_upright = self._simulator.task.min_goal_cos.item(index) >= _GOAL_COS
            self.swing_successes.append(is_upright and not terminated[index])
        return result
