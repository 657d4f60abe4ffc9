"""A `TrajectoryLibrary` as an SB3 model, which saves, loads and predicts like any other."""

import math
from dataclasses import asdict

import gymnasium as gym
import torch as th

from sb3_pendulum.control.trajectory_library import TrajectoryLibrary
from sb3_pendulum.envs.registration import BASE_ENV_IDS
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes.finalization import finalize_model
from sb3_pendulum.recipes.policy_config import get_policy_arguments
from sb3_pendulum.recipes.tracking import SWINGUP_KEY

_ACTION_STD = 0.02
_CRITIC_WIDTH = 16


def wrap_library(library: TrajectoryLibrary, seed: int) -> SeparateClipPPO:
    """A model whose features extractor is the tracker, and whose actor is the identity."""
    spec = library.spec
    assert library.fallback is not None
    config = {
        "features": "tracking",
        "net_arch": {"pi": [], "vf": [_CRITIC_WIDTH]},
        "noise_slope": 0.0,
        "experts": library.node_counts if spec.has_goal else {SWINGUP_KEY: sum(library.node_counts.values())},
        "fallback": asdict(library.fallback),
    }
    policy_class, policy_kwargs = get_policy_arguments(config, spec.require_rig())
    env = gym.make_vec(BASE_ENV_IDS[spec.require_rig().base][spec.task], 1, rig=spec.rig)
    model = SeparateClipPPO(policy_class, env, recipe="reference", ent_coef=0.0, policy_kwargs=policy_kwargs, seed=seed)
    with th.no_grad():
        for buffer, values in zip(model.policy.features_extractor.buffers(), library.weights, strict=True):
            buffer.copy_(th.from_numpy(values))
        model.policy.get_parameter("action_net.weight").fill_(1)
        model.policy.log_std.fill_(math.log(_ACTION_STD))
    return finalize_model(model, spec)
