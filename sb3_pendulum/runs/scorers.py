"""Scoring any SB3 model on new episodes, without touching its training env or its random numbers."""

import copy
import warnings
from dataclasses import asdict
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorWrapper
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_pendulum.evaluation.dispatch import evaluate_policy_on_task, serialize_result
from sb3_pendulum.evaluation.model_inspection import get_policy_spec, require_policy_spec
from sb3_pendulum.migrations import Json
from sb3_pendulum.seeding import MAX_SEED
from sb3_pendulum.tasks.observation import create_action_space
from sb3_pendulum.vector_algorithm import VectorAlgorithm

#: Keyword arguments of `gym.make` and `gym.make_vec` that are not part of an env's identity.
_IGNORED_KWARGS = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")
#: The wrappers that a copy of the training env does not need, or gets automatically.
_TRANSPARENT_WRAPPER_NAMES = (
    *("Monitor", "AutoMonitor", "RecordEpisodeStatistics", "RecordVideo", "DurationLimit"),
    *("VecMonitor", "VecNormalize", "VecCheckNan", "VecTransposeImage", "VecVideoRecorder"),
)


class TaskScorer:
    """Gives the score of one of this package's tasks, as `sb3-pendulum train` does."""

    def describe_task(self, model: BaseAlgorithm) -> Json:
        """Return the keys of `run.json` that name the task. A curriculum may change the rig during training."""
        spec = require_policy_spec(model)
        rig = asdict(spec.simulated_rig or spec.require_rig())
        return {"task": spec.task, "rig": rig, "trial": spec.trial, "covers_imperfections": spec.covers_imperfections}

    def score_model(self, model: BaseAlgorithm) -> Json:
        return serialize_result(evaluate_policy_on_task(model))


class EnvScorer:
    """Runs `episode_count` episodes of `env` with deterministic actions.

    An episode is a success if its last info has `is_success`, or without that key, if it reaches `reward_threshold`.
    """

    def __init__(self, env: VecEnv, episode_count: int) -> None:
        spec = get_env_spec(env)
        self.reward_threshold = None if spec is None else spec.reward_threshold
        self._env_name = type(env.get_attr("unwrapped", 0)[0]).__name__ if spec is None else _describe_spec(spec)
        self._env = env
        self._episode_count = episode_count

    def describe_task(self, model: BaseAlgorithm) -> Json:
        return {"env": self._env_name}

    def score_model(self, model: BaseAlgorithm) -> Json:
        env = self._normalize_env(model)
        # Training seeds are at most MAX_SEED, so these episodes are new.
        env.seed(int(model.seed or 0) + MAX_SEED + 1)
        env.reset()
        successes: list[bool] = []

        def record_success(variables: dict[str, Any], _: dict[str, Any]) -> None:
            if variables["done"] and "is_success" in variables["info"]:
                successes.append(bool(variables["info"]["is_success"]))

        returns: Any = evaluate_policy(
            model, env, self._episode_count, callback=record_success, return_episode_rewards=True, warn=False
        )[0]
        if not successes and self.reward_threshold is not None:
            successes = [bool(value >= self.reward_threshold) for value in returns]
        held = sum(successes) if successes else None
        return {"held": held, "starts": len(returns), "mean_return": float(np.mean(returns))}

    def _normalize_env(self, model: BaseAlgorithm) -> VecEnv:
        """Return the env with the current observation statistics of the model's `VecNormalize`, if it has one."""
        env = self._env
        if (training_normalizer := model.get_vec_normalize_env()) is None:
            return env
        normalizer = vec_env.unwrap_vec_normalize(env)
        if normalizer is None:
            # A copy of a VecNormalize has no env.
            env = normalizer = copy.deepcopy(training_normalizer)
            normalizer.set_venv(self._env)
        elif training_normalizer.norm_obs:
            normalizer.obs_rms = copy.deepcopy(training_normalizer.obs_rms)
        normalizer.training = normalizer.norm_reward = False
        return env


def create_scorer(model: BaseAlgorithm, eval_env: GymEnv | None, episode_count: int) -> TaskScorer | EnvScorer:
    """Return the scorer for `eval_env`, or else for the training env. Raise `ValueError` if that cannot be copied."""
    training_env = model.get_env()
    assert training_env is not None
    if eval_env is None:
        spec = get_policy_spec(model)
        if spec is not None and spec.rig is not None and model.action_space == create_action_space():
            return TaskScorer()
        eval_env = _copy_env(training_env)
    env = VectorAlgorithm._wrap_env(eval_env)
    if _list_env_identities(env) & _list_env_identities(training_env):
        raise ValueError("eval_env is the training env, whose episodes an evaluation would reset: make a second env")
    check_for_correct_spaces(env, model.observation_space, model.action_space)
    return EnvScorer(env, episode_count)


def get_env_spec(env: VecEnv) -> EnvSpec | None:
    return env.get_attr("spec", 0)[0] if env.has_attr("spec") else None


def _list_env_identities(env: VecEnv) -> set[int]:
    """Return the `id` of the innermost `VecEnv`, and of the Gymnasium envs that it holds in this process."""
    inner = env.unwrapped
    return {id(inner), *(id(each.unwrapped) for each in getattr(inner, "envs", []))}


def _copy_env(env: VecEnv) -> gym.Env:
    spec = get_env_spec(env)
    if spec is None or spec.id not in gym.registry:
        raise ValueError("the training env has no spec from gym.make, so it cannot be copied: pass eval_env")
    # gym.make applies the wrappers in the registry itself.
    registered_count = len(gym.spec(spec.id).additional_wrappers)
    wrapper_names = [wrapper.name for wrapper in spec.additional_wrappers[registered_count:]]
    while isinstance(env, vec_env.VecEnvWrapper):
        wrapper_names.append(type(env).__name__)
        env = env.venv
    if isinstance(vector_env := getattr(env, "vector_env", None), VectorWrapper):
        wrapper_names.append(type(vector_env).__name__)
    if names := [name for name in wrapper_names if name not in _TRANSPARENT_WRAPPER_NAMES]:
        raise ValueError(f"the training env's {', '.join(names)} cannot be copied: pass an eval_env with that wrapper")
    if spec.max_episode_steps is None:
        raise ValueError(f"{spec.id} has no max_episode_steps, so an evaluation may never end: pass eval_env")
    # The training env has already given any warning about its version.
    with warnings.catch_warnings(action="ignore"):
        return gym.make(spec.id, **_select_kwargs(spec))


def _select_kwargs(spec: EnvSpec) -> dict[str, Any]:
    kwargs = {name: value for name, value in spec.kwargs.items() if name not in _IGNORED_KWARGS}
    return {**kwargs, "max_episode_steps": spec.max_episode_steps}


def _describe_spec(spec: EnvSpec) -> str:
    """Return the env's id, and the arguments that differ from those in the registry."""
    values, defaults = (
        {name: repr(value) for name, value in _select_kwargs(each).items()}
        for each in (spec, gym.registry.get(spec.id, spec))
    )
    changes = [f"{name}={value}" for name, value in sorted(values.items()) if value != defaults.get(name)]
    return f"{spec.id} ({', '.join(changes)})" if changes else spec.id
