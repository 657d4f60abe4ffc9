"""Compiling trajectories into a `TrajectoryLibrary`. `control/compact_library.py` inverts these formulas."""

from collections.abc import Mapping, Sequence

import numpy as np

from sb3_pendulum.control.trajectory_library import (
    FallbackTuning,
    NodeWeights,
    TrajectoryLibrary,
    compute_feature_scale,
)
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import State
from sb3_pendulum.planning.tvlqr import Trajectory
from sb3_pendulum.tasks.observation import split_fields
from sb3_pendulum.tasks.policy_spec import PolicySpec

#: The cost up to which a node may act: at the start of its trajectory, and the increase by its end.
_ALLOWANCE = (0.5, 8.0)
#: The same for a trajectory that starts with a link up. It must take over before the damper lets that link fall, but
#: must not capture a chain that only passes by.
_DIRECT_ALLOWANCE = (1.5, 3.0)
#: The further cost of a link that is a quarter turn from a node. The LQR's cost, in sin(θ - θ_k), is 0 at half a turn.
_QUARTER_TURN_COST = 3.0


def compile_library(spec: PolicySpec, trajectories: Mapping[str, Sequence[Trajectory]]) -> TrajectoryLibrary:
    """The library whose nodes are selected by cost, from the `trajectories` to each goal. Its weights are float32."""
    parts = [_compile_nodes(spec.require_rig(), each) for group in trajectories.values() for each in group]
    factors, offsets, feedback = (np.concatenate(arrays, dtype=np.float32) for arrays in zip(*parts, strict=True))
    weights = NodeWeights(np.ascontiguousarray(factors.transpose(1, 0, 2)), offsets, np.ascontiguousarray(feedback.T))
    node_counts = {goal: sum(len(each.states) for each in group) for goal, group in trajectories.items()}
    return TrajectoryLibrary(spec, node_counts, weights, FallbackTuning())


def compile_clocked_library(spec: PolicySpec, trajectory: Trajectory) -> TrajectoryLibrary:
    """The library that follows a swing-up by time. The feedforward actions lead by the drive's delay and lag."""
    rig = spec.require_rig()
    times = rig.period * np.arange(len(trajectory.actions))
    actions = np.interp(times + rig.action_delay + rig.drive_lag, times, trajectory.actions)
    errors, _, one = _express_errors(rig, trajectory)
    feedback = _express_feedback(actions, trajectory.gains, errors, one)
    weights = NodeWeights(np.zeros(0), np.zeros(0), np.ascontiguousarray(feedback.T))
    return TrajectoryLibrary(spec, {"U" * rig.links: len(times)}, weights, fallback=None)


def _compile_nodes(rig: Rig, trajectory: Trajectory) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cost factors, the cost offsets and the feedback, each with the nodes along its first axis."""
    errors, misalignment, one = _express_errors(rig, trajectory)
    eigenvalues, eigenvectors = np.linalg.eigh(trajectory.values)
    factors = np.sqrt(eigenvalues.clip(0))[..., None] * eigenvectors.mT @ errors
    node_count = len(trajectory.states)
    starts_with_link_up = node_count > 1 and (State.from_vectors(trajectory.states[0]).cos > 0).any()
    initial_allowance, increase = _DIRECT_ALLOWANCE if starts_with_link_up else _ALLOWANCE
    # A single node gets the allowance of the end.
    allowances = initial_allowance + increase * np.linspace(1, 0, node_count)[::-1, None]
    offsets = _QUARTER_TURN_COST * misalignment - allowances * one
    return factors, offsets, _express_feedback(trajectory.actions, trajectory.gains, errors, one)


def _express_errors(rig: Rig, trajectory: Trajectory) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As coefficients of the features: each node's state error, its Σ (1 - cos(θ - θ_k)), and the constant 1."""
    n = rig.links
    basis = np.diag(np.r_[1 / compute_feature_scale(rig)[:, 0], 1])
    one = basis[-1]
    x, v, cos, sin, rates, _ = split_fields(np.vstack([basis[:-1], np.zeros((n, len(basis)))]))
    nodes = State.from_vectors(trajectory.states.T)
    node_x, node_v, node_cos, node_sin, node_rates = (
        values.T[..., None]
        for values in (nodes.base_position, nodes.base_velocity, nodes.cos, nodes.sin, nodes.angular_velocities)
    )
    errors = np.hstack([x - node_x * one, sin * node_cos - cos * node_sin, v - node_v * one, rates - node_rates * one])
    return errors, (one - cos * node_cos - sin * node_sin).sum(axis=1), one


def _express_feedback(actions: np.ndarray, gains: np.ndarray, errors: np.ndarray, one: np.ndarray) -> np.ndarray:
    return actions[:, None] * one - (gains[:, None] @ errors)[:, 0]
