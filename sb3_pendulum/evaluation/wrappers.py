"""Applying a model's `VecNormalize` and `VecFrameStack` to the task's observations, without stepping or changing them.

This package must not import SB3, so wrappers are recognized by the names of their classes.
"""

import math
import warnings
from operator import attrgetter
from threading import Lock
from typing import Any

import numpy as np

from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.model.rig import MAX_LINKS
from sb3_pendulum.tasks.observation import compute_observation_size, count_links, create_observation_space, split_fields

#: SB3's wrappers that change neither observations nor actions.
_TRANSPARENT_WRAPPERS = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")
#: In a raw observation, cos² + sin² is within this of 1.
_UNIT_CIRCLE_TOLERANCE = 1e-3


class WrappedPredictor:
    """A `Predictor` of the task's observations, for episodes that start together. Its `state` holds the frame stacks.

    Several threads may share it.

    Args:
        model: It takes the observations of `env`.
        env: A `VecEnv` with any number of envs. By default, it is the one that is attached to `model`, if any.
    """

    def __init__(self, model: Predictor, env: object = None) -> None:
        self._wrappers = list_observation_wrappers(model, env)
        check_wrappers(model, env)
        self._predict = getattr(type(model), "create_loop_predictor", attrgetter("predict"))(model)
        # An SB3 policy keeps the distribution of its current call in an attribute.
        self._lock = Lock()

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        stacks, model_state = (None, None) if state is None else state
        next_stacks = {}
        for index, wrapper in enumerate(self._wrappers):
            if _is_instance(wrapper, "VecNormalize"):
                observation = wrapper.normalize_obs(observation)
                continue
            # As in SB3, the newest frame is last, and those before the episode's start are zeros.
            count, size = observation.shape
            stack = stacks[index] if stacks else np.zeros((count, size * wrapper.stacked_obs.n_stack), np.float32)
            observation = next_stacks[index] = np.hstack([stack[:, size:], observation])
        with self._lock:
            actions, model_state = self._predict(
                observation, state=model_state, episode_start=episode_start, deterministic=deterministic
            )
        return actions, (next_stacks, model_state)


def list_env_chain(model: object, env: object = None) -> list[Any]:
    """The innermost `VecEnv` and then each of its wrappers, for `env` or else for the env that `model` has attached."""
    if env is None:
        env = getattr(model, "env", None)
    elif not _is_instance(env, "VecEnv"):
        raise TypeError(
            f"env must be an SB3 VecEnv inside the model's wrappers, such as VecNormalize.load(path, venv), "
            f"got {type(env).__name__}"
        )
    chain: list[Any] = []
    while env is not None:
        chain.insert(0, env)
        env = getattr(env, "venv", None)
    return chain


def list_observation_wrappers(model: object, env: object = None) -> list[Any]:
    """Each `VecFrameStack`, and each `VecNormalize` with `norm_obs`, of `list_env_chain`."""
    return [
        wrapper
        for wrapper in list_env_chain(model, env)
        if _is_instance(wrapper, "VecFrameStack") or (_is_instance(wrapper, "VecNormalize") and wrapper.norm_obs)
    ]


def count_wrapper_frames(model: object, env: object = None) -> int:
    """The number of the task's observations that the wrappers stack."""
    wrappers = list_observation_wrappers(model, env)
    return math.prod(wrapper.stacked_obs.n_stack for wrapper in wrappers if _is_instance(wrapper, "VecFrameStack"))


def check_wrappers(model: object, env: object = None) -> None:
    """Raise `ValueError` if `model` shows that it was trained behind other wrappers than those of `list_env_chain`."""
    frame_count = _count_model_frames(model)
    if frame_count not in (None, wrapper_frame_count := count_wrapper_frames(model, env)):
        raise ValueError(
            f"this model takes {frame_count} of the task's observations at a time, but gets {wrapper_frame_count}: "
            f"pass the wrappers of its training, as in env=VecFrameStack(venv, {frame_count})"
        )
    normalizers = [each for each in list_observation_wrappers(model, env) if _is_instance(each, "VecNormalize")]
    has_statistics = any(each.obs_rms.mean.any() or (each.obs_rms.var != 1).any() for each in normalizers)
    was_only_reset = any(round(each.obs_rms.count) == each.num_envs for each in normalizers)
    was_normalized = _infer_normalization(model, env)
    if was_normalized and (was_only_reset or not has_statistics):
        cause = "the VecNormalize of its env has no statistics" if normalizers else "has no VecNormalize"
        raise ValueError(
            f"this model was trained with normalization, but {cause}: pass env=VecNormalize.load(path, venv). "
            f"Gymnasium's NormalizeObservation is not supported"
        )
    if was_normalized is False and has_statistics:
        raise ValueError("this model was trained on raw observations: remove VecNormalize from env")
    for wrapper in list_env_chain(model, env)[1:]:
        if not _is_instance(wrapper, "VecNormalize", "VecFrameStack", *_TRANSPARENT_WRAPPERS):
            warnings.warn(
                f"{type(wrapper).__name__} is not applied: if it changes observations or actions, the result is wrong",
                stacklevel=1,
            )


def requires_wrappers(model: object) -> bool:
    """Whether `model` takes stacked or normalized observations."""
    is_stacked = (_count_model_frames(model) or 1) > 1
    return bool(is_stacked or list_observation_wrappers(model) or _infer_normalization(model))


def _is_instance(value: object, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(value).__mro__)


def _count_model_frames(model: object) -> int | None:
    return count_stacked_frames(getattr(getattr(model, "observation_space", None), "high", np.empty(0)))


def count_stacked_frames(high: np.ndarray) -> int | None:
    """The number of the task's observations in a space with the upper bounds `high`, or None for any other space.

    The shape is ambiguous: three frames of one link are as large as one frame of four. `VecFrameStack` repeats each
    bound, so the bounds are not.
    """
    for link_count in range(1, MAX_LINKS + 1):
        frame_count, remainder = divmod(high.size, compute_observation_size(link_count))
        if remainder or not frame_count:
            continue
        if np.array_equal(high, create_observation_space(link_count, 0).high.repeat(frame_count)):
            return frame_count
    return None


def _infer_normalization(model: object, env: object = None) -> bool | None:
    """Whether an SB3 model was trained on normalized observations, or None if it does not show that.

    SB3 records it only in private attributes, and drops `_last_obs` when it attaches another env.
    """
    observations = getattr(model, "_last_obs", None)
    # An on-policy algorithm keeps a raw observation only behind VecNormalize, and an off-policy one always.
    is_off_policy = hasattr(model, "replay_buffer")
    had_wrapper = not is_off_policy and getattr(model, "_last_original_obs", None) is not None
    if not isinstance(observations, np.ndarray):
        normalizers = [each for each in list_env_chain(model, env) if _is_instance(each, "VecNormalize")]
        return True if had_wrapper and all(each.norm_obs for each in normalizers) else None
    frame_count = _count_model_frames(model)
    frame_size = observations.shape[-1] // (frame_count or 1)
    if observations.ndim != 2 or frame_size != compute_observation_size(count_links(frame_size)):
        return None
    fields = split_fields(observations[:, -frame_size:].T)
    if np.allclose(fields.cos**2 + fields.sin**2, 1, atol=_UNIT_CIRCLE_TOLERANCE):
        return False
    # Noise also moves an observation off the unit circle. Gymnasium's NormalizeObservation changes the bounds.
    return True if had_wrapper or is_off_policy or frame_count is None else None
