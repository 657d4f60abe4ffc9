"""Turning the model of a recipe into an ordinary model on the plain task."""

import copy

import gymnasium as gym

from sb3_pendulum.envs.registration import BASE_ENV_IDS
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.tasks.continuation import compute_continuation_settings
from sb3_pendulum.tasks.custom_reward import RewardFunction
from sb3_pendulum.tasks.policy_spec import PolicySpec

_ENV_COUNT = 32


def finalize_model(model: SeparateClipPPO, spec: PolicySpec, reward: RewardFunction | None = None) -> SeparateClipPPO:
    """Give `model` the plain env of `spec`, and settings with which further learning keeps its policy."""
    rig = spec.require_rig()
    env = gym.make_vec(BASE_ENV_IDS[rig.base][spec.task], _ENV_COUNT, rig=rig, reward=reward)
    spec.attach_to(env.single_observation_space)
    if model.env is not None:
        model.env.close()
    model.set_env(env)
    model.observation_space = model.policy.observation_space = copy.copy(env.single_observation_space)
    model.configure(**compute_continuation_settings(rig))
    model.settings_on_load = None
    model.policy.log_std.requires_grad_(True)
    return model
