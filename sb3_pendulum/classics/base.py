"""The training loop of all five classic methods."""

import time
from abc import abstractmethod
from typing import Any, Literal, Self

import numpy as np
import torch as th
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import safe_mean

from sb3_pendulum.vector_algorithm import VectorAlgorithm

#: In a survival task, the reward threshold is at least this fraction of the step limit.
MIN_SURVIVAL_THRESHOLD_FRACTION = 0.9
Auto = Literal["auto"]


class Classic(VectorAlgorithm):
    """Steps the envs, counts episodes, and calls callbacks and the logger. Subclasses select actions and update.

    These methods always run on the CPU, regardless of `device`.
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | VectorEnv | str | None,
        learning_rate: float | Schedule = 0.0,
        device: th.device | str = "cpu",
        **kwargs: Any,
    ) -> None:
        if isinstance(policy, str) and policy not in self.policy_aliases:
            raise ValueError(
                f"{type(self).__name__} does not support policy={policy!r}: use {next(iter(self.policy_aliases))!r}"
            )
        super().__init__(policy, env, learning_rate, device="cpu", support_multi_env=True, **kwargs)  # type: ignore[arg-type]
        self.rng = np.random.default_rng(self.seed)
        #: The number of finished episodes, over all calls of `learn`.
        self.episodes = 0

    @abstractmethod
    def _start_episodes(self, observations: np.ndarray) -> None:
        """Initialize the per-env state after a reset of all envs."""

    @abstractmethod
    def _select_actions(self, observations: np.ndarray) -> np.ndarray:
        """Return an action for each env."""

    def _update_after_step(
        self, observations: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        """Learn from the last step. For an env that is done, `observations` has the start of its next episode."""

    @abstractmethod
    def _update_after_episode(self, env_index: int, episode_return: float) -> None:
        """Learn from the episode that ended in env `env_index`."""

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = self.policy_class(self.observation_space, self.action_space, **self.policy_kwargs)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        # `_setup_model` calls this before it creates the policy, so a loaded model keeps its stored generator.
        if seed is not None and hasattr(self, "policy"):
            self.rng = np.random.default_rng(seed)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Learn for `total_timesteps` steps, logging every `log_interval` episodes."""
        if (env := self.env) is None:
            raise ValueError("the model has no env: pass env to load, or call set_env")
        resets_envs = reset_num_timesteps or self._last_obs is None
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or type(self).__name__, progress_bar
        )
        self._update_current_progress_remaining(self.num_timesteps, max(total_timesteps, 1))
        new_obs: Any = self._last_obs
        if resets_envs:
            self._returns = np.zeros(env.num_envs)
            self._start_episodes(new_obs)
        callback.on_training_start(locals(), globals())

        continue_training = True
        while continue_training and self.num_timesteps < total_timesteps:
            # For callbacks, a rollout lasts until an episode ends.
            callback.on_rollout_start()
            done_indices: list[int] = []
            while continue_training and not done_indices and self.num_timesteps < total_timesteps:
                actions = self._select_actions(new_obs)
                new_obs, rewards, dones, infos = env.step(actions)
                self._last_obs = new_obs
                self.num_timesteps += env.num_envs
                self._current_progress_remaining = max(0.0, 1 - self.num_timesteps / total_timesteps)
                self._returns += rewards
                self._update_after_step(new_obs, rewards, dones, infos)
                done_indices = dones.nonzero()[0].tolist()
                for env_index in done_indices:
                    self._finish_episode(env_index, infos[env_index], log_interval)
                callback.update_locals(locals())
                continue_training = callback.on_step()
            callback.on_rollout_end()
        callback.on_training_end()
        return self

    def _finish_episode(self, env_index: int, info: dict[str, Any], log_interval: int | None) -> None:
        self.episodes += 1
        self._episode_num += 1
        self._update_info_buffer([info], np.ones(1, dtype=bool))
        self._update_after_episode(env_index, float(self._returns[env_index]))
        self._returns[env_index] = 0
        if log_interval and self._episode_num % log_interval == 0:
            self.dump_logs()

    def dump_logs(self) -> None:
        elapsed_seconds = max(time.time_ns() - self.start_time, 1) / 1e9
        if self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", safe_mean([episode["r"] for episode in self.ep_info_buffer]))
            self.logger.record("rollout/ep_len_mean", safe_mean([episode["l"] for episode in self.ep_info_buffer]))
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / elapsed_seconds))
        self.logger.record("time/time_elapsed", int(elapsed_seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)

    def _get_env_spec(self) -> EnvSpec | None:
        return self.env.get_attr("spec", 0)[0] if self.env is not None and self.env.has_attr("spec") else None

    def _get_max_episode_return(self) -> float | None:
        """Return the maximum episode return of a survival task, such as CartPole, or None for any other task.

        A survival task is one whose spec has a reward threshold at, or slightly below, its step limit.
        """
        spec = self._get_env_spec()
        if spec is None or spec.reward_threshold is None or spec.max_episode_steps is None:
            return None
        is_survival_task = MIN_SURVIVAL_THRESHOLD_FRACTION <= spec.reward_threshold / spec.max_episode_steps <= 1
        return spec.max_episode_steps if is_survival_task else None
