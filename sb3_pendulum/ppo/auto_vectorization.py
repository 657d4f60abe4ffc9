"""Replacing a single env by a vector env of its copies during `learn`, where only the speed can differ."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvObs
from stable_baselines3.common.vec_env.dummy_vec_env import DummyVecEnv

from sb3_pendulum.envs.time_limit import DurationLimit

MAX_COPY_COUNT = 32
#: Advantage estimates are truncated at the end of each copy's segment of a rollout, so the segments must be long.
MIN_STEPS_PER_COPY = 256
#: The wrappers that `gym.make` may add, from the outermost to the innermost.
_DEFAULT_WRAPPER_TYPES = ((TimeLimit, DurationLimit), (OrderEnforcing,), (PassiveEnvChecker,))
#: These callbacks read the step count and the model, but no observations, actions or rewards.
_STEP_INDEPENDENT_CALLBACK_TYPES = (
    callbacks.CallbackList,
    callbacks.CheckpointCallback,
    callbacks.ConvertCallback,
    callbacks.EvalCallback,
    callbacks.EveryNTimesteps,
    callbacks.LogEveryNTimesteps,
    callbacks.ProgressBarCallback,
    callbacks.StopTrainingOnNoModelImprovement,
    callbacks.StopTrainingOnRewardThreshold,
)


class AutoMonitor(Monitor):
    """The `Monitor` that `SeparateClipPPO` adds. A user-supplied `Monitor` disables automatic vectorization."""


@dataclass
class VectorizedEnvState:
    """The vector env that replaces a single env, and its rollout state.

    The last two fields have the names of SB3's attributes, so `collect_rollouts` updates this or the model alike.
    """

    make_vec_kwargs: dict[str, Any]
    env: VecEnv
    buffer: RolloutBuffer
    _last_obs: VecEnvObs
    _last_episode_starts: np.ndarray


def get_make_vec_kwargs(env: VecEnv | None, n_steps: int, callback: object) -> dict[str, Any] | None:
    """Return the arguments of `gym.make_vec` for a vector env that can replace `env`, or None if none can.

    `env` must hold one env that has a `copy_arguments` method and only the wrappers of `gym.make`. `callback` must not
    read step data.
    """
    if type(env) is not DummyVecEnv or env.num_envs != 1 or needs_step_data(callback):
        return None
    inner_env: Any = env.envs[0]
    if type(inner_env) is AutoMonitor:
        inner_env = inner_env.env
    # Read below the monitor, which caches the spec: a `DurationLimit`'s step count changes with the period.
    spec = inner_env.spec
    for wrapper_types in _DEFAULT_WRAPPER_TYPES:
        if type(inner_env) in wrapper_types:
            inner_env = inner_env.env
    if (
        isinstance(inner_env, gym.Wrapper)
        or not hasattr(inner_env, "copy_arguments")
        or inner_env.render_mode == "human"
    ):
        return None
    max_copy_count = min(MAX_COPY_COUNT, n_steps // MIN_STEPS_PER_COPY)
    copy_counts = [count for count in range(2, max_copy_count + 1) if n_steps % count == 0]
    if not copy_counts or spec is None or spec.vector_entry_point is None:
        return None
    return {
        "id": spec.id,
        "num_envs": max(copy_counts),
        "max_episode_steps": spec.max_episode_steps or -1,
        **inner_env.copy_arguments(),
    }


def needs_step_data(callback: object) -> bool:
    """Return whether `callback` or one of its children may read step data. `reads_steps = False` opts out."""
    if callback is None or isinstance(callback, list):
        return any(map(needs_step_data, callback or []))
    reads_steps = getattr(callback, "reads_steps", type(callback) not in _STEP_INDEPENDENT_CALLBACK_TYPES)
    children = (getattr(callback, name, None) for name in ("callbacks", "callback", "callback_on_new_best"))
    return reads_steps or any(map(needs_step_data, children))
