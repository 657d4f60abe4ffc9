"""Rollout collection, and the envs and buffers that it uses."""

import copy
import math
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_pendulum.ppo.advantages import compute_returns_and_advantages
from sb3_pendulum.ppo.auto_vectorization import AutoMonitor, VectorizedEnvState, get_make_vec_kwargs, needs_step_data
from sb3_pendulum.ppo.numpy_features import Observations
from sb3_pendulum.ppo.samplers import create_sampler
from sb3_pendulum.vector_algorithm import VectorAlgorithm

#: Steps in a rollout, summed over all envs, if `n_steps` is omitted.
DEFAULT_ROLLOUT_SIZE = 8192
MIN_STEPS_PER_ENV = 32


class BatchedRollouts(VectorAlgorithm, OnPolicyAlgorithm):
    """Collects the same rollouts as SB3, on any number of envs, and bootstraps all truncated episodes in one batch."""

    #: The multiplier of the rewards in the buffer. None disables scaling.
    reward_scale: float | None = None
    #: The advantage in a state of value v is divided by max(1, |v| / value_threshold).
    value_threshold: float = math.inf
    #: While `n_steps` equals this, the user has not set it, and it is derived from `n_envs`.
    _default_n_steps: int | None = None
    #: The vector env that replaces a single env during `learn`, if any.
    _vectorized: VectorizedEnvState | None = None

    @staticmethod
    def _wrap_env(env: GymEnv | gym.vector.VectorEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if monitor_wrapper and isinstance(env, gym.Env) and not is_wrapped(env, Monitor):
            env = AutoMonitor(env)
        return VectorAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def set_env(self, env: GymEnv | gym.vector.VectorEnv, force_reset: bool = True) -> None:
        """SB3's `set_env`, for any number of envs."""
        env = self._wrap_env(env, self.verbose)
        previous_env_count = self.n_envs
        try:
            self.n_envs = env.num_envs
            super().set_env(env, force_reset or previous_env_count != env.num_envs)
        except ValueError:
            self.n_envs = previous_env_count
            raise
        self._vectorized = None
        self._update_default_n_steps()

    def _setup_model(self) -> None:
        self._update_default_n_steps()
        super()._setup_model()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_vectorized"]

    def _update_default_n_steps(self) -> None:
        if self.n_steps == self._default_n_steps:
            self.n_steps = self._default_n_steps = max(math.ceil(DEFAULT_ROLLOUT_SIZE / self.n_envs), MIN_STEPS_PER_ENV)

    def _create_buffer(self, n_steps: int, n_envs: int) -> RolloutBuffer:
        assert self.rollout_buffer_class is not None
        return self.rollout_buffer_class(
            n_steps,
            self.observation_space,
            self.action_space,
            self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=n_envs,
            **self.rollout_buffer_kwargs,
        )

    def _update_buffer(self) -> None:
        """Replace the rollout buffer if `n_steps`, `n_envs`, `gamma` or `gae_lambda` has changed."""
        buffer = self.rollout_buffer
        expected = (self.n_steps, self.n_envs, self.gamma, self.gae_lambda)
        if (buffer.buffer_size, buffer.n_envs, buffer.gamma, buffer.gae_lambda) != expected:
            self.rollout_buffer = self._create_buffer(self.n_steps, self.n_envs)

    def _update_vectorized_env(self, callback: MaybeCallback, force_reset: bool) -> None:
        """Create, keep or drop the vector env. Its episodes continue unless the env changed or `force_reset` is set."""
        make_vec_kwargs = get_make_vec_kwargs(self.env, self.n_steps, callback)
        if make_vec_kwargs is None:
            self._vectorized = None
            return
        buffer = self._create_buffer(self.n_steps // make_vec_kwargs["num_envs"], make_vec_kwargs["num_envs"])
        if self._vectorized is not None and self._vectorized.make_vec_kwargs == make_vec_kwargs and not force_reset:
            self._vectorized.buffer = buffer
            return
        env = self._wrap_env(gym.make_vec(**make_vec_kwargs))
        env.seed(None if self.seed is None else self.seed + self._n_updates)
        self._vectorized = VectorizedEnvState(make_vec_kwargs, env, buffer, env.reset(), np.ones(env.num_envs, bool))
        if self.verbose >= 1:
            print(f"Collecting steps from {env.num_envs} copies of {make_vec_kwargs['id']}")

    def _sync_observation_space(self) -> None:
        """Copy the env's observation space, with the metadata that the env attaches to it, to the model and policy."""
        if self.env is not None:
            self.observation_space = self.policy.observation_space = copy.copy(self.env.observation_space)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        # The local variables have SB3's names, because callbacks read them from `locals`.
        env_state: Any = self._vectorized or self
        calls_per_step = 1
        if self._vectorized is not None:
            env = self._vectorized.env
            rollout_buffer = self._vectorized.buffer
            n_rollout_steps = rollout_buffer.buffer_size
            # Callbacks count their calls, so each step of each copy is one call, as it is on the single env.
            is_null_callback = type(callback) is ConvertCallback and callback.callback is None
            calls_per_step = 1 if is_null_callback else env.num_envs
        self.rollout_buffer = rollout_buffer
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        reads_steps = needs_step_data(callback)
        sampler = create_sampler(
            self.policy, rollout_buffer, can_defer=not reads_steps and n_rollout_steps == rollout_buffer.buffer_size
        )
        truncations = []
        for n_steps in range(n_rollout_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.policy.reset_noise(env.num_envs)
            obs = env_state._last_obs
            obs_tensor, actions, values, log_probs = sampler.sample_actions(obs)
            clipped_actions = self._clip_actions(actions)
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            if reads_steps:
                callback.update_locals(locals())
            for _ in range(calls_per_step):
                self.num_timesteps += env.num_envs // calls_per_step
                if not callback.on_step():
                    return False

            if any(infos):
                self._update_info_buffer(infos, dones)
            for i in dones.nonzero()[0].tolist():
                if infos[i].get("TimeLimit.truncated") and infos[i].get("terminal_observation") is not None:
                    truncations.append((n_steps, i, infos[i]["terminal_observation"]))
            sampler.store_step(obs, actions, rewards, env_state._last_episode_starts, values, log_probs)
            env_state._last_obs = new_obs
            env_state._last_episode_starts = dones

        sampler.finish_rollout()
        if self.reward_scale is not None:
            rollout_buffer.rewards *= self.reward_scale
        if truncations:
            step_indices, env_indices, terminal_observations = zip(*truncations, strict=True)
            terminal_values = sampler.predict_values(_stack_observations(terminal_observations))
            rollout_buffer.rewards[step_indices, env_indices] += self.gamma * terminal_values.cpu().numpy().ravel()
        values = sampler.predict_values(env_state._last_obs)
        compute_returns_and_advantages(rollout_buffer, values, dones)
        rollout_buffer.advantages /= np.maximum(1, np.abs(rollout_buffer.values) / self.value_threshold)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _clip_actions(self, actions: np.ndarray) -> np.ndarray:
        """Map sampled Box actions into the bounds of the action space."""
        if not isinstance(self.action_space, gym.spaces.Box):
            return actions
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, self.action_space.low), self.action_space.high)


def _stack_observations(observations: tuple[Any, ...]) -> Observations:
    if isinstance(observations[0], dict):
        return {key: np.array([observation[key] for observation in observations]) for key in observations[0]}
    return np.array(observations)
