"""The form that a policy which tracks by state takes inside the controller, small enough for a microcontroller."""

import numpy as np

from sb3_pendulum.control.compact_library import compact_library
from sb3_pendulum.control.policy import Policy
from sb3_pendulum.control.tracker import TrajectoryTracker, apply_feedback, clamp_index, gather_columns
from sb3_pendulum.control.trajectory_library import compute_feature_scale, compute_features
from sb3_pendulum.model.joint_coordinates import wrap_angles
from sb3_pendulum.model.state import Array, State
from sb3_pendulum.tasks.equilibria import parse_goals


class CompactTracker:
    """A `Policy` that enters a trajectory of `tracker` by state, and then follows it by time.

    Until it has a trajectory, it applies the fallback of `tracker`, and tests one window of the goal's checkpoints in
    each step. It enters at a checkpoint whose *excess*, the cost minus the allowance, is negative. The remaining
    windows of that scan may replace it with one of lower excess.

    It then interpolates the feedback between the nodes, and tests only the checkpoint that it is passing. If that costs
    more than any node allows, or if the goal changes, the scan starts again.

    The rows of its memory are the offset of the next window, the excess at entry or 0 without a trajectory, the index
    of the node, the control periods since that node, and for a task with goals the index of the goal.
    """

    is_global = True
    swingup_seconds = 0.0

    def __init__(self, tracker: TrajectoryTracker) -> None:
        self.spec = tracker.spec
        self.memory_size = 5 if self.spec.has_goal else 4
        self.library = compact_library(tracker.library)
        rig = self.spec.require_rig()
        self._tracker = tracker
        self._scale = compute_feature_scale(rig)
        self._goals = np.vstack([parse_goals(name, rig.links) for name in tracker.library.node_counts])
        self._window = np.arange(self.library.window_size)[:, None]
        self._max_cost = float(self.library.allowances.max())

    def compute_action(self, state: State, goal: Array | None, memory: Array | None) -> tuple[Array, Array | None]:
        assert memory is not None
        if goal is None:
            return self._compute_goal_action(state, memory, self.library.scan_ranges, has_nodes=True)
        distances = -self._goals @ goal
        goal_index = distances.argmin(0)
        action, memory = self._compute_goal_action(
            state,
            np.where(abs(memory[-1:] - goal_index) < 0.5, memory[:-1], 0.0),
            gather_columns(self.library.scan_ranges, goal_index),
            has_nodes=distances.min(0)[None] < 0.5 - self._goals.shape[1],
        )
        return action, np.concatenate([memory, goal_index[None]])

    def _compute_goal_action(
        self, state: State, memory: Array, scan_range: Array, has_nodes: Array
    ) -> tuple[Array, Array]:
        """`compute_action` for the goal with `scan_range`. Where `has_nodes` is False, the fallback acts."""
        library = self.library
        first_scan_index, max_scan_offset = scan_range[:1], scan_range[1:]
        scan_offset = clamp_index(memory[:1], max_scan_offset)
        entry_excess = memory[1:2]
        node = clamp_index(memory[2:3], library.feedback.shape[1] - 1.0)
        elapsed = memory[3:]

        scan_index = first_scan_index + scan_offset
        checkpoint = _gather_elements(library.node_checkpoints, node)
        candidates = _gather_elements(library.scan_order, scan_index + self._window)
        costs = self._compute_costs(state, np.concatenate([checkpoint, candidates]))
        is_at_checkpoint = (node - _gather_elements(library.checkpoint_nodes, checkpoint) < 0.5) & (elapsed < 0.5)
        is_lost = is_at_checkpoint & (costs[:1] > self._max_cost)
        entry_excess = np.where(is_lost, 0.0, entry_excess)

        is_scanning = (entry_excess >= 0) | (scan_offset > 0)
        excesses = costs[1:] - _gather_elements(library.allowances, candidates)
        min_excess = excesses.min(0)[None]
        entry = _gather_elements(library.scan_order, scan_index + excesses.argmin(0)[None])
        enters = is_scanning & (min_excess < entry_excess)
        entry_excess = np.where(has_nodes, np.where(enters, min_excess, entry_excess), 0.0)
        node = np.where(enters, _gather_elements(library.checkpoint_nodes, entry), node)
        scan_offset = np.where(is_scanning & (scan_offset < max_scan_offset), scan_offset + library.window_size, 0.0)

        node_action, node, elapsed = self._follow_trajectory(state, node, np.where(enters, 0.0, elapsed))
        action = np.where(entry_excess < 0, node_action, self._tracker.compute_fallback_action(state))
        return np.clip(action, -1.0, 1.0), np.concatenate([scan_offset, entry_excess, node, elapsed])

    def _compute_costs(self, state: State, checkpoints: Array) -> Array:
        """The cost of `state` at each of `checkpoints`, which are shaped `(count, batch)`."""
        raw = State.from_vectors(state.to_vectors()[:, None] - gather_columns(self.library.states, checkpoints))
        errors = np.concatenate([raw.base_position, wrap_angles(raw.angles), raw.base_velocity, raw.angular_velocities])
        terms = [
            (gather_columns(table, checkpoints) * errors[row:]).sum(0)[None]
            for row, table in enumerate(self.library.cost_rows)
        ]
        return (np.concatenate(terms) ** 2).sum(0)

    def _follow_trajectory(self, state: State, node: Array, elapsed: Array) -> tuple[Array, Array, Array]:
        """The unclipped action at `elapsed` periods after `node`, and those two values one period later."""
        duration = _gather_elements(self.library.durations, node)
        has_next_node = duration > 0
        next_node = np.where(has_next_node, node + 1, node)
        features = compute_features(state, self._scale)
        action, next_action = (apply_feedback(features, self.library.feedback, each[0]) for each in (node, next_node))
        action = action + (next_action - action) * elapsed / np.maximum(duration, 1.0)
        # A node starts at the step that is nearest to its time, so `elapsed` is at least -0.5.
        elapsed = np.where(has_next_node, elapsed + 1, 0.0)
        advances = elapsed >= duration - 0.5
        return action, np.where(advances, next_node, node), np.where(advances, elapsed - duration, elapsed)


def compact_policy(policy: Policy) -> Policy:
    """`policy` as the controller runs it. Only a policy that tracks by state changes."""
    return CompactTracker(policy) if isinstance(policy, TrajectoryTracker) and policy.is_global else policy


def _gather_elements(table: np.ndarray, indices: Array) -> Array:
    """The elements of the one row of `table`, in the shape of `indices`."""
    return gather_columns(table, indices)[0]
