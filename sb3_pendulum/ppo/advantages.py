"""Generalized advantage estimation, with the results of SB3's `RolloutBuffer` and a shorter loop."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer


def compute_returns_and_advantages(buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
    """The equivalent of `buffer.compute_returns_and_advantage`, which is called instead if it is overridden."""
    method = buffer.compute_returns_and_advantage
    if getattr(method, "__func__", None) is not RolloutBuffer.compute_returns_and_advantage:
        method(last_values=last_values, dones=dones)
        return
    continues = 1 - np.vstack([buffer.episode_starts[1:], dones], dtype=np.float32)
    next_values = np.vstack([buffer.values[1:], last_values.numpy(force=True).ravel()])
    advantages = buffer.advantages
    advantages[:] = buffer.rewards + buffer.gamma * next_values * continues - buffer.values
    decays = buffer.gamma * buffer.gae_lambda * continues
    next_advantages = advantages[-1]
    for step_advantages, decay in zip(advantages[-2::-1], decays[-2::-1], strict=True):
        step_advantages += decay * next_advantages
        next_advantages = step_advantages
    buffer.returns = advantages + buffer.values
