"""The policy that tracks planned trajectories. Stored policies depend on these formulas."""

import numpy as np

from sb3_pendulum.control.damper import Damper
from sb3_pendulum.control.safety_filter import SafetyFilter
from sb3_pendulum.control.trajectory_library import (
    NodeWeights,
    TrajectoryLibrary,
    compute_feature_scale,
    compute_features,
)
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.state import Array, State
from sb3_pendulum.tasks.equilibria import parse_goals

#: The cost of a node that belongs to another goal.
_EXCLUDED_COST = 1e6
#: States are processed in chunks of this many costs, which keeps the arrays in the processor's cache.
_CHUNK_SIZE = 120_000


class TrajectoryTracker:
    """A `Policy` that selects one node of `library`, and applies that node's action and LQR feedback.

    In a clocked library, the node is the number of periods since the start, which is the policy's memory.

    In any other library, it is the goal's node of least cost, and there is no memory. The cost is

        error' P error - an allowance that grows along the trajectory

    where P is the LQR's cost-to-go. Applying a node's action lowers the next node's cost below its own, so the state
    advances along the trajectory. Where no cost is negative, the damper brings the chain to hanging rest, from where
    each goal has a trajectory.
    """

    def __init__(self, library: TrajectoryLibrary) -> None:
        self.library = library
        self.spec = library.spec
        self.is_global = library.fallback is not None
        self.memory_size = 0 if self.is_global else 1
        rig = library.spec.require_rig()
        self.swingup_seconds = 0.0 if self.is_global else sum(library.node_counts.values()) * rig.period
        self._scale = compute_feature_scale(rig)
        self._node_slices = library.list_node_slices()
        self._goals = [parse_goals(name, rig.links) for name in library.node_counts]
        if library.fallback is not None:
            dynamics = PendulumDynamics(rig)
            self._damper = Damper(dynamics, library.fallback.damper)
            self._safety_filter = SafetyFilter(dynamics, library.fallback.safety)

    def compute_action(self, state: State, goal: Array | None, memory: Array | None) -> tuple[Array, Array | None]:
        weights = self.library.weights
        if memory is None:
            return np.clip(self.compute_nearest_action(state, goal, weights), -1.0, 1.0), None
        node = clamp_index(memory, weights.feedback.shape[1] - 1.0)
        action = apply_feedback(compute_features(state, self._scale), weights.feedback, node[0])
        return np.clip(action, -1.0, 1.0), node + 1

    def compute_nearest_action(self, state: State, goal: Array | None, weights: NodeWeights) -> Array:
        """The unclipped action of the node of least cost. `weights` are the library's, possibly as torch tensors."""
        features = compute_features(state, self._scale)
        action = self.compute_fallback_action(state)
        for signs, nodes in zip(self._goals, self._node_slices, strict=True):
            goal_weights = NodeWeights(
                weights.cost_factors[:, nodes], weights.cost_offsets[nodes], weights.feedback[:, nodes]
            )
            has_goal = None if goal is None else -signs @ goal < 0.5 - signs.size
            if isinstance(features, np.ndarray):
                _override_near_nodes(action, features, goal_weights, has_goal)
            else:
                node_action, cost = _evaluate_best_node(features, goal_weights)
                if has_goal is not None:
                    cost = np.where(has_goal, cost, _EXCLUDED_COST)
                action = np.where(cost < 0, node_action, action)
        return action

    def compute_fallback_action(self, state: State) -> Array:
        """The action where no node is near. A clocked library has none."""
        return self._safety_filter.filter_action(self._damper.compute_action(state), state, 0.0)


def _override_near_nodes(
    action: np.ndarray, features: np.ndarray, weights: NodeWeights, has_goal: np.ndarray | None
) -> None:
    """Write the best node's action into `action` where its cost is negative. A traced graph cannot prune like this."""
    columns = np.arange(features.shape[1]) if has_goal is None else np.flatnonzero(has_goal)
    chunk_width = max(1, _CHUNK_SIZE // len(weights.cost_offsets))
    for start in range(0, len(columns), chunk_width):
        chunk = columns[start : start + chunk_width]
        chunk_features = features[:, chunk].astype(np.float32)
        # The largest factor alone gives a lower bound on the cost, which excludes most nodes.
        lower_bounds = np.square(weights.cost_factors[-1] @ chunk_features)
        lower_bounds += weights.cost_offsets @ chunk_features
        (near,) = (lower_bounds < 0).any(axis=1).nonzero()
        if len(near):
            near_weights = NodeWeights(
                weights.cost_factors[:, near], weights.cost_offsets[near], weights.feedback[:, near]
            )
            node_action, cost = _evaluate_best_node(chunk_features, near_weights)
            action[:, chunk] = np.where(cost < 0, node_action, action[:, chunk])


def _evaluate_best_node(features: Array, weights: NodeWeights) -> tuple[Array, Array]:
    """The action and the cost of the node of least cost."""
    errors = weights.cost_factors @ features
    costs = (errors * errors).sum(0) + weights.cost_offsets @ features
    return apply_feedback(features, weights.feedback, costs.argmin(0)), costs.min(0)[None]


def apply_feedback(features: Array, feedback: Array, nodes: Array) -> Array:
    """The unclipped action of one node for each column of `features`."""
    return (gather_columns(feedback, nodes) * features).sum(0)[None]


def gather_columns(table: Array, indices: Array) -> Array:
    """`table[:, indices]`, for `indices` that may be floats, and may be traced."""
    return table.take(indices.astype(int), 1) if isinstance(indices, np.ndarray) else indices.gather_columns(table)


def clamp_index(index: Array, max_index: Array) -> Array:
    """`index` within 0 and `max_index`. The comparison also replaces NaN, which is no valid index."""
    return np.minimum(np.where(index > 0, index, 0.0), max_index)
