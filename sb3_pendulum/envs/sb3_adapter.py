"""A Gymnasium `VectorEnv` as an SB3 `VecEnv`."""

import time
from collections.abc import Iterable, Sequence
from copy import deepcopy
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_pendulum.envs.runtime_parameters import RuntimeParameters

#: Vector envs that hold one single env per index. Any other vector env is called native.
_POOL_TYPES = (SyncVectorEnv, AsyncVectorEnv)


def as_vec_env(vector_env: VectorEnv) -> VecEnv:
    """Wrap a Gymnasium `VectorEnv` as a `VecEnv` for SB3 and sb3-contrib, with episode statistics.

    SB3 needs each step to be a real transition. So the env has to reset in the same step (`SAME_STEP`), or to
    reset by mask, as `CartPoleSwingup-v0` and Gymnasium's sync and async envs do. Any other raises `ValueError`.
    """
    if not isinstance(vector_env, VectorEnv):
        raise TypeError(f"as_vec_env needs a VectorEnv, as gym.make_vec returns, got {type(vector_env).__name__}")
    return VectorEnvAdapter(vector_env)


class VectorEnvAdapter(VecEnv):
    """The `VecEnv` that `as_vec_env` returns."""

    def __init__(self, vector_env: VectorEnv) -> None:
        self.vector_env = vector_env
        self._list_info_env: Any = DictInfoToList(vector_env)
        self._resets_in_same_step = vector_env.metadata.get("autoreset_mode") is AutoresetMode.SAME_STEP
        if not self._resets_in_same_step:
            _require_reset_by_mask(vector_env)
        self._unwrapped_env: Any = vector_env.unwrapped
        self._pool = self._unwrapped_env if isinstance(self._unwrapped_env, _POOL_TYPES) else None
        # Attribute values for individual envs of a native VectorEnv, which has no per-env objects to store them.
        self._per_env_attributes: dict[str, dict[int, Any]] = {}
        super().__init__(vector_env.num_envs, vector_env.single_observation_space, vector_env.single_action_space)
        self.metadata = vector_env.metadata
        self._episode_returns = np.zeros(self.num_envs)
        self._episode_start_steps = np.zeros(self.num_envs, dtype=np.int64)
        self._step_count = 0
        self._start_time = time.time()

    def reset(self) -> VecEnvObs:
        options = self._options[0]
        if any(other.keys() != options.keys() for other in self._options):
            raise ValueError("a VectorEnv resets all its envs with the same options: give each env the same keys")
        # A native env takes an option that differs between its envs as one array with a row for each.
        for key in list(options):
            values = [other[key] for other in self._options]
            if not all(np.array_equal(value, values[0]) for value in values):
                if self._pool is not None:
                    raise ValueError(f"the envs of a {type(self._pool).__name__} must share one value of {key!r}")
                options[key] = np.array(values)
        observations, self.reset_infos = self._list_info_env.reset(seed=self._seeds[0], options=options or None)
        self._reset_seeds()
        self._reset_options()
        self._episode_returns[:] = 0
        self._episode_start_steps[:] = self._step_count
        return _copy_observations(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, infos = self._list_info_env.step(self._actions)
        # SB3 keeps observations past the next step and edits rewards in place, so it gets its own copies.
        observations = _copy_observations(observations)
        dones = terminated | truncated
        self._episode_returns += rewards
        self._step_count += 1
        done_indices = dones.nonzero()[0].tolist()
        for index in done_indices:
            if self._resets_in_same_step:
                final_observation = infos[index].pop("final_obs")
                self.reset_infos[index] = infos[index]
                infos[index] = infos[index].pop("final_info", {})
            else:
                final_observation = _select_observation(observations, index)
            infos[index]["terminal_observation"] = final_observation
            infos[index]["TimeLimit.truncated"] = not terminated[index]
            elapsed_seconds = round(time.time() - self._start_time, 6)
            infos[index]["episode"] = {
                "r": float(self._episode_returns[index]),
                "l": int(self._step_count - self._episode_start_steps[index]),
                "t": elapsed_seconds,
            }
            self._episode_returns[index] = 0
            self._episode_start_steps[index] = self._step_count
        if done_indices and not self._resets_in_same_step:
            observations, reset_infos = self._list_info_env.reset(options={"reset_mask": dones.copy()})
            observations = _copy_observations(observations)
            for index in done_indices:
                self.reset_infos[index] = reset_infos[index]
        return observations, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self._list_info_env.render() or [None] * self.num_envs)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        env_indices = self._resolve_indices(indices)
        if self._pool is not None:
            self._require_pool_attribute(attr_name, env_indices)
            if isinstance(self._pool, SyncVectorEnv):
                return [self._pool.envs[index].get_wrapper_attr(attr_name) for index in env_indices]
            self._require_pool_attribute(attr_name, range(self.num_envs))
            values = self._pool.call("get_wrapper_attr", attr_name)
            return [values[index] for index in env_indices]
        if self._is_runtime_parameter(attr_name):
            return self._unwrapped_env.get_parameter(attr_name, env_indices)
        if attr_name in ("observation_space", "action_space"):
            attr_name = f"single_{attr_name}"
        overrides = self._per_env_attributes.get(attr_name, {})
        return [
            overrides[index] if index in overrides else getattr(self._find_attribute_owner(attr_name), attr_name)
            for index in env_indices
        ]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        env_indices = self._resolve_indices(indices)
        if isinstance(self._pool, SyncVectorEnv):
            for index in env_indices:
                self._pool.envs[index].set_wrapper_attr(attr_name, value)
        elif self._pool is not None:
            old_values = [None] * self.num_envs if self._contains_all_envs(env_indices) else self.get_attr(attr_name)
            self._pool.set_attr(
                attr_name, [value if index in env_indices else old for index, old in enumerate(old_values)]
            )
        elif self._is_runtime_parameter(attr_name):
            self._unwrapped_env.set_parameter(attr_name, value, env_indices)
        elif self._contains_all_envs(env_indices) or not hasattr(self._find_attribute_owner(attr_name), attr_name):
            self._per_env_attributes.setdefault(attr_name, {}).update(dict.fromkeys(env_indices, value))
            if self._contains_all_envs(env_indices):
                setattr(self._find_attribute_owner(attr_name), attr_name, value)
                del self._per_env_attributes[attr_name]
        else:
            raise ValueError(f"{attr_name} is shared by all envs of this VectorEnv: omit indices")
        if self._pool is not None and "render_fps" in self.metadata:
            # A sync or async env keeps a copy of its first env's metadata, which the attribute may have changed.
            self.metadata["render_fps"] = self.get_attr("metadata", 0)[0]["render_fps"]

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        env_indices = self._resolve_indices(indices)
        if isinstance(self._pool, SyncVectorEnv):
            return [method(*args, **kwargs) for method in self.get_attr(method_name, env_indices)]
        # SB3's docs recommend these two methods for accessing an attribute through wrappers.
        if method_name == "get_wrapper_attr":
            return self.get_attr(*args, indices=env_indices, **kwargs)  # type: ignore[misc]
        if method_name == "set_wrapper_attr":
            self.set_attr(args[0], args[1], env_indices)
            return [True] * len(env_indices)
        if not self._contains_all_envs(env_indices):
            raise ValueError(f"this VectorEnv calls {method_name} on all its envs together: omit indices")
        if self._pool is None:
            return [getattr(self._find_attribute_owner(method_name), method_name)(*args, **kwargs)] * self.num_envs
        self._require_pool_attribute(method_name, env_indices)
        return list(self._pool.call(method_name, *args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # This adapter reports episodes as Monitor does.
        is_wrapped = wrapper_class is Monitor or any(
            isinstance(env, wrapper_class) for env in _list_wrapper_chain(self.vector_env)
        )
        return [is_wrapped] * len(self._resolve_indices(indices))

    def _find_attribute_owner(self, name: str) -> VectorEnv:
        """Return the outermost wrapper that has the attribute `name`, or else the unwrapped env."""
        return next(
            (env for env in _list_wrapper_chain(self.vector_env) if hasattr(env, name)), self.vector_env.unwrapped
        )

    def _is_runtime_parameter(self, name: str) -> bool:
        return isinstance(self._unwrapped_env, RuntimeParameters) and self._unwrapped_env.has_parameter(name)

    def _require_pool_attribute(self, name: str, env_indices: Iterable[int]) -> None:
        # An AttributeError inside a worker would shut an async env down.
        has_attribute = self._unwrapped_env.call("has_wrapper_attr", name)
        if not all(has_attribute[index] for index in env_indices):
            raise AttributeError(f"the envs have no attribute {name!r}")

    def _resolve_indices(self, indices: VecEnvIndices) -> list[int]:
        if indices is None:
            return list(range(self.num_envs))
        return [range(self.num_envs)[index] for index in ([indices] if isinstance(indices, Integral) else indices)]  # type: ignore[union-attr]

    def _contains_all_envs(self, env_indices: list[int]) -> bool:
        return len(set(env_indices)) == self.num_envs


def _list_wrapper_chain(env: VectorEnv) -> list[VectorEnv]:
    """Return `env` and each env that it wraps, outermost first."""
    return [env, *_list_wrapper_chain(env.env)] if isinstance(env, VectorWrapper) else [env]


def _require_reset_by_mask(env: VectorEnv) -> None:
    is_autoreset_disabled = env.metadata.get("autoreset_mode") is AutoresetMode.DISABLED
    if not (is_autoreset_disabled or env.metadata.get("reset_mask") or isinstance(env.unwrapped, _POOL_TYPES)):
        raise ValueError(
            f"{env} resets in a separate step, which SB3 would store as a transition, and cannot reset by "
            'mask. Make it with gym.make_vec(..., vectorization_mode="sync"), or in the SAME_STEP autoreset mode'
        )
    if isinstance(env, VectorWrapper):
        # Some wrappers reject a partial reset. Detect that here, rather than at the end of the first episode.
        env.reset()
        try:
            env.reset(options={"reset_mask": np.arange(env.num_envs) == 0})
        except (AssertionError, ValueError) as error:
            raise ValueError(
                f"a wrapper of {env} cannot reset individual envs. Remove it and wrap the result of as_vec_env in "
                "SB3's counterpart, such as VecNormalize"
            ) from error


def _copy_observations(observations: VecEnvObs) -> VecEnvObs:
    return observations.copy() if isinstance(observations, np.ndarray) else deepcopy(observations)


def _select_observation(observations: Any, index: int) -> Any:
    """Return a copy of the observation of the env at `index`. Dicts and tuples may be nested."""
    if isinstance(observations, dict):
        return {key: _select_observation(value, index) for key, value in observations.items()}
    if isinstance(observations, tuple):
        return tuple(_select_observation(value, index) for value in observations)
    return observations[index].copy()
