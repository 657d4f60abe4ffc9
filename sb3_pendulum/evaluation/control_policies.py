"""From a model to its `Policy` and its controller."""

import copy
from dataclasses import replace

import numpy as np

from sb3_pendulum.control.compact_tracker import compact_policy
from sb3_pendulum.control.pipeline import ControlPipeline
from sb3_pendulum.control.policy import NeuralPolicy, Policy
from sb3_pendulum.control.predictor import PolicyPredictor, Predictor
from sb3_pendulum.control.tracker import TrajectoryTracker
from sb3_pendulum.evaluation.metrics import TaskMetrics
from sb3_pendulum.evaluation.model_inspection import get_policy_spec, get_recipe_extractor
from sb3_pendulum.evaluation.scenarios import run_scenario
from sb3_pendulum.evaluation.score import SCORE_HOLD_SECONDS, create_swingup_scenario
from sb3_pendulum.evaluation.wrappers import requires_wrappers
from sb3_pendulum.model.rig import Rig, RigLike
from sb3_pendulum.tasks.base import EPISODE_SECONDS
from sb3_pendulum.tasks.swingup import ROTATION_BUDGET

_ROTATION_EPISODE_COUNT = 15


def extract_policy(model: Predictor) -> Policy:
    """A model, an SB3 policy or a plan of this package, as a function of the state."""
    if isinstance(model, PolicyPredictor):
        return model.control_policy
    if requires_wrappers(model):
        raise ValueError(
            "a controller cannot be made from a model that was trained inside VecNormalize or VecFrameStack"
        )
    network = getattr(model, "policy", model)
    spec = get_policy_spec(model)
    if not hasattr(network, "create_numpy_actor") or spec is None or spec.rig is None:
        raise ValueError(
            "a controller needs a policy from this package's recipes, or one of SeparateClipPPO on one rig"
        )
    extractor = get_recipe_extractor(model)
    if extractor is not None:
        return extractor.create_policy(spec, network)
    return NeuralPolicy(
        spec, network.create_numpy_actor(), None if spec.has_goal else _measure_rotations(network, spec.rig)
    )


def create_pipeline(model: Predictor, rig: RigLike = None) -> ControlPipeline:
    """`create_policy_pipeline` for the policy of `model`."""
    return create_policy_pipeline(extract_policy(model), rig)


def create_policy_pipeline(policy: Policy, rig: RigLike = None) -> ControlPipeline:
    """The controller of `policy`. `rig` may change the calibration keys and the drive limits of the policy's rig."""
    if rig is not None:
        policy = replace_policy_rig(policy, policy.spec.require_rig().replace_controller_keys(rig))
    return ControlPipeline(compact_policy(policy))


def replace_policy_rig(policy: Policy, rig: Rig) -> Policy:
    """`policy` for `rig`, which must have the mechanics of the policy's own rig."""
    if rig == policy.spec.rig:
        return policy
    spec = replace(policy.spec, rig=rig)
    if isinstance(policy, TrajectoryTracker):
        return TrajectoryTracker(replace(policy.library, spec=spec))
    policy = copy.copy(policy)
    policy.spec = spec
    return policy


def _measure_rotations(model: Predictor, rig: Rig) -> np.ndarray:
    """The median cumulative rotation of each link at the start of the score's hold."""
    scenario = create_swingup_scenario(rig, _ROTATION_EPISODE_COUNT, seed=1, physics_steps=1)
    metrics = TaskMetrics(scenario)
    run_scenario(model, replace(scenario, duration=EPISODE_SECONDS - SCORE_HOLD_SECONDS), [metrics.record_step])
    return np.median(metrics.plant.simulator.task.rotations, axis=1).clip(max=ROTATION_BUDGET)
