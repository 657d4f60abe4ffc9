"""Sampling a rollout's actions and filling its buffer. `create_sampler` selects the fastest applicable class."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor

from sb3_pendulum.ppo.numpy_features import Observations
from sb3_pendulum.ppo.numpy_mlp import ActorCritic
from sb3_pendulum.ppo.policies import MlpPolicy

#: The number of samples whose activations fit the CPU cache.
_CHUNK_SAMPLE_COUNT = 512
#: The observations as a tensor, the actions, the values and the log probabilities. Deferred entries are None.
type Sample = tuple[th.Tensor | dict[str, th.Tensor] | None, np.ndarray, th.Tensor | None, th.Tensor | None]


@dataclass(eq=False)
class TorchSampler:
    """Runs any actor-critic policy through torch, as SB3 does."""

    policy: ActorCriticPolicy
    buffer: RolloutBuffer

    @th.no_grad()
    def sample_actions(self, observations: Observations) -> Sample:
        obs_tensor = obs_as_tensor(observations, self.policy.device)
        actions, values, log_probs = self.policy(obs_tensor)
        return obs_tensor, actions.cpu().numpy(), values, log_probs

    @th.no_grad()
    def predict_values(self, observations: Observations) -> th.Tensor:
        return self.policy.predict_values(self.policy.obs_to_tensor(observations)[0])

    def store_step(self, *step: Any) -> None:
        """Store a step, given as the arguments of `RolloutBuffer.add`."""
        self.buffer.add(*step)

    def finish_rollout(self) -> None:
        """Complete the buffer after the last step."""


@dataclass(eq=False)
class NumpySampler(TorchSampler):
    """Runs the policy's `networks` in NumPy."""

    networks: ActorCritic

    def __post_init__(self) -> None:
        # A torch call between two steps of the env takes several times as long as in a loop of its own.
        self._noise = self.networks.distribution.draw_noise(self.buffer.buffer_size, self.buffer.n_envs)
        self._action_shape = (-1, *(self.buffer.action_space.shape or ()))

    def sample_actions(self, observations: Observations) -> Sample:
        actions, actor_data = self._run_actor(observations)
        values, log_probs = self._evaluate_samples(*actor_data)
        obs_tensor = obs_as_tensor(observations, self.policy.device)
        return obs_tensor, actions, th.from_numpy(values.T), th.from_numpy(log_probs)

    def predict_values(self, observations: Observations) -> th.Tensor:
        return th.from_numpy(self.networks.critic(self.networks.extract_features(observations)).T)

    def _run_actor(self, observations: Observations) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Return the sampled actions, and the arguments of `_evaluate_samples`."""
        networks = self.networks
        features = networks.extract_features(observations)
        outputs = networks.actor(features)
        noise = self._noise[self.buffer.pos]
        actions = networks.distribution.compute_actions(outputs, features, noise)
        return actions.T.reshape(self._action_shape), (outputs, features, noise)

    def _evaluate_samples(
        self, outputs: np.ndarray, features: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the log probabilities."""
        log_probs = self.networks.distribution.compute_sampled_log_probs(outputs, features, noise)
        return self.networks.critic(features), log_probs


@dataclass(eq=False)
class DeferringSampler(NumpySampler):
    """Runs only the actor in each step, and computes values and log probabilities in batches after the last step.

    The results are bitwise equal to those of `NumpySampler`, so a callback that reads steps does not change a run.
    """

    #: The arguments of `_evaluate_samples` for each step.
    _deferred_samples: list[tuple[np.ndarray, ...]] = field(default_factory=list, init=False)

    def sample_actions(self, observations: Observations) -> Sample:
        actions, actor_data = self._run_actor(observations)
        self._deferred_samples.append(actor_data)
        return None, actions, None, None

    def store_step(self, *step: Any) -> None:
        buffer = self.buffer
        row = buffer.pos
        observations, actions, buffer.rewards[row], buffer.episode_starts[row] = step[:4]
        if isinstance(buffer, DictRolloutBuffer):
            for key, entries in buffer.observations.items():
                entries[row] = observations[key].reshape(entries.shape[1:])
        else:
            buffer.observations[row] = observations.reshape(buffer.observations.shape[1:])
        buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
        buffer.pos += 1

    def finish_rollout(self) -> None:
        outputs, features, noise = map(np.array, zip(*self._deferred_samples, strict=True))
        steps_per_chunk = max(_CHUNK_SAMPLE_COUNT // self.buffer.n_envs, 1)
        # Each step has a separate matrix product, because rounding depends on the index of a column in the product.
        for start in range(0, len(features), steps_per_chunk):
            rows = slice(start, start + steps_per_chunk)
            self.buffer.values[rows, None], self.buffer.log_probs[rows] = self._evaluate_samples(
                outputs[rows], features[rows], noise[rows]
            )
        self.buffer.full = True


def create_sampler(policy: ActorCriticPolicy, buffer: RolloutBuffer, can_defer: bool) -> TorchSampler:
    """Return the fastest sampler for `policy`. `can_defer` means that nothing reads values before `buffer` is full."""
    networks = policy.create_numpy_networks() if isinstance(policy, MlpPolicy) else None
    if networks is None:
        return TorchSampler(policy, buffer)
    sampler_class = (
        DeferringSampler if can_defer and type(buffer) in (RolloutBuffer, DictRolloutBuffer) else NumpySampler
    )
    return sampler_class(policy, buffer, networks)
