"""The env on which the fast recipe trains."""

import math
from functools import partial
from typing import cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_pendulum.control.safety_filter import SafetyFilter, SafetyTuning
from sb3_pendulum.envs.registration import BASE_ENV_IDS
from sb3_pendulum.envs.sb3_adapter import as_vec_env
from sb3_pendulum.envs.vector_env import ChainVectorEnv
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.model.modal_analysis import ModalAnalysis
from sb3_pendulum.recipes.aids import InitialStates, Practice, PrivilegedObservations, ShapedReward
from sb3_pendulum.recipes.domain_randomization import create_disturbance_levels
from sb3_pendulum.recipes.progress import STEP_SECONDS
from sb3_pendulum.recipes.residual_errors import ResidualErrors
from sb3_pendulum.recipes.reward_normalization import NormalizedReward, RewardRange
from sb3_pendulum.recipes.settings import FastSettings
from sb3_pendulum.recipes.training_metrics import SwingStatistics
from sb3_pendulum.tasks.custom_reward import RewardFunction
from sb3_pendulum.tasks.initial_states import sample_arbitrary_states, sample_swingup_states

#: Outside the trial, episodes end at the safety filter's limit only if it leaves this fraction of the range.
_MIN_SAFE_FRACTION = 0.7
#: Up to this many links, a swing that is not robust stays within that limit by itself.
_MAX_SHORT_CHAIN_LINK_COUNT = 2


def create_training_env(
    settings: FastSettings, reward_range: RewardRange | None = None, reward_share: float = 1.0
) -> VecEnv:
    """With `reward_range`, its function replaces `reward_share` of the task's reward."""
    rig = settings.rig
    env: VectorEnv = _create_unwrapped_env(settings, None if reward_range is None else reward_range.reward)
    if settings.any_pose_starts:
        env = InitialStates(env, partial(_sample_states, settings))
    if settings.informed and settings.spread:
        env = PrivilegedObservations(env)
    duration = settings.episode * settings.duration_scale
    env = Practice(env, duration, settings.stay * rig.time_scale, _select_safety_filter(settings))
    if settings.trial and get_standard_imperfections(rig):
        env = ResidualErrors(env, rig)
    env = SwingStatistics(env, STEP_SECONDS if settings.trial else rig.period)
    modes = ModalAnalysis(rig, settings.force / rig.max_command)
    horizon = settings.horizon * settings.duration_scale
    if reward_range is not None:
        env = NormalizedReward(env, reward_range, reward_share, horizon)
    return as_vec_env(ShapedReward(env, modes, settings.task_share, settings.capture_share, horizon, settings.penalty))


def _create_unwrapped_env(settings: FastSettings, reward: RewardFunction | None) -> ChainVectorEnv:
    rig = settings.training_rig
    env = gym.make_vec(
        BASE_ENV_IDS[rig.base][settings.task],
        settings.num_envs,
        autoreset_mode="Disabled",
        max_episode_steps=-1,
        rig=rig,
        reward=reward,
        actual=create_disturbance_levels(rig, settings.one_at_a_time) if settings.one_at_a_time else None,
        period=settings.period,
        spread=settings.spread,
        upright_starts=settings.upright_starts,
        upright_spread=settings.upright_spread,
    )
    env = cast(ChainVectorEnv, env)
    settings.policy_spec.attach_to(env.single_observation_space)
    if settings.any_pose_starts:
        # The trial has no rotation budget, and a weak drive needs more swings than the budget allows.
        env.simulator.task.rotation_budget = math.inf
    return env


def _sample_states(settings: FastSettings, count: int, rng: np.random.Generator) -> np.ndarray:
    """The task's own initial states, and a fraction in any pose."""
    states = sample_swingup_states(settings.rig.links, count, rng, settings.upright_starts, settings.upright_spread)
    is_arbitrary = rng.random((count, 1)) < settings.any_pose_starts
    return np.where(is_arbitrary, sample_arbitrary_states(settings.rig, count, rng), states)


def _select_safety_filter(settings: FastSettings) -> SafetyFilter | None:
    """The filter at whose limit episodes end, if any. A swing within that limit also works in the controller."""
    dynamics = PendulumDynamics(settings.rig)
    safety_filter = SafetyFilter(dynamics, SafetyTuning())
    has_range = safety_filter.position_limit > _MIN_SAFE_FRACTION * dynamics.base.position_limit
    is_useful = settings.robust or settings.rig.links > _MAX_SHORT_CHAIN_LINK_COUNT
    return safety_filter if settings.trial or (is_useful and has_range) else None
