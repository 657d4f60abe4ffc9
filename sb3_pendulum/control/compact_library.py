"""The part of a `TrajectoryLibrary` that a controller needs, derived from its stored weights."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sb3_pendulum.control.trajectory_library import TrajectoryLibrary, compute_feature_scale, compute_features
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import wrap_angles
from sb3_pendulum.model.state import State

#: A node is dropped if interpolation reproduces its action within this fraction of the rig's `action_scale`, for the
#: states around it that have the second value as their cost.
_ACTION_TOLERANCE = 0.1
_PROBE_COST = 0.1
#: Above this gain, in `action_scale` per rad, the tolerance of a trajectory is inversely proportional to its gain.
_SENSITIVE_GAIN = 100.0
#: The time between checkpoints on the default rig. A trajectory that starts with a link up has the longer one, because
#: it is mostly entered at its start.
_CHECKPOINT_SECONDS = 0.15
_DIRECT_CHECKPOINT_SECONDS = 0.45
#: On the default rig, a scan of all checkpoints of a goal takes about this long at most.
_SCAN_SECONDS = 0.08


class Nodes(NamedTuple):
    """The nodes of a library in SI units. Each field has the nodes along its first axis.

    Attributes:
        states: `[x, θ…, v, ω…]`.
        cost_factors: Upper triangular. The cost of a state is the squared norm of `cost_factors[node] @ error`.
        allowances: The cost up to which a node may take over.
        feedback: The coefficients of the features in the action.
    """

    states: np.ndarray
    cost_factors: np.ndarray
    allowances: np.ndarray
    feedback: np.ndarray

    def select_rows(self, rows: slice | np.ndarray) -> Nodes:
        return Nodes._make(field[rows] for field in self)


@dataclass(frozen=True, eq=False)
class CompactLibrary:
    """Tables with one column per node, per checkpoint or per goal. A *checkpoint* is a node that keeps its cost.

    Attributes:
        feedback: For each node, as in `NodeWeights`.
        durations: For each node, the control periods until the next. It is 0 for the last node of a trajectory.
        node_checkpoints: For each node, the index of the latest checkpoint up to it.
        checkpoint_nodes: For each checkpoint, the index of its node.
        states: For each checkpoint, as in `Nodes`.
        allowances: For each checkpoint, as in `Nodes`.
        cost_rows: One table for each row of the checkpoints' triangular cost factors, without its leading zeros.
        scan_order: The checkpoints of one goal after another, in the order in which they are tested.
        scan_ranges: For each goal, its first index in `scan_order`, and the offset of its last window from that.
        window_size: The number of checkpoints that are tested in each step.
    """

    feedback: np.ndarray
    durations: np.ndarray
    node_checkpoints: np.ndarray
    checkpoint_nodes: np.ndarray
    states: np.ndarray
    allowances: np.ndarray
    cost_rows: list[np.ndarray]
    scan_order: np.ndarray
    scan_ranges: np.ndarray
    window_size: int


class _Selection(NamedTuple):
    """The nodes that are kept. Each field has one element per node.

    Attributes:
        indices: In the `TrajectoryLibrary`.
        durations: As in `CompactLibrary`.
        is_checkpoint: Whether the node keeps its cost.
        scan_keys: The checkpoints of a goal are tested in ascending order of these.
    """

    indices: np.ndarray
    durations: np.ndarray
    is_checkpoint: np.ndarray
    scan_keys: np.ndarray


def compact_library(library: TrajectoryLibrary) -> CompactLibrary:
    """The tables for a library that is tracked by state."""
    rig = library.spec.require_rig()
    dynamics = PendulumDynamics(rig)
    nodes = recover_nodes(library)
    goal_slices = library.list_node_slices()
    parts = [
        _select_nodes(dynamics, nodes, rows, is_first=rows.start == goal_rows.start)
        for goal_rows in goal_slices
        for rows in _split_trajectories(nodes, goal_rows)
    ]
    kept = _Selection._make(map(np.concatenate, zip(*parts, strict=True)))
    checkpoint_indices, scan_keys = kept.indices[kept.is_checkpoint], kept.scan_keys[kept.is_checkpoint]
    checkpoints = nodes.select_rows(checkpoint_indices)

    bounds = checkpoint_indices.searchsorted([(rows.start, rows.stop) for rows in goal_slices])
    orders = [start + scan_keys[start:stop].argsort(kind="stable") for start, stop in bounds]
    window_size = math.ceil(max(map(len, orders)) * min(rig.period / (_SCAN_SECONDS * rig.time_scale), 1))
    # The last window of a goal is filled with its first checkpoints.
    orders = [np.resize(order, math.ceil(len(order) / window_size) * window_size) for order in orders]
    lengths = np.array([len(order) for order in orders])
    return CompactLibrary(
        feedback=nodes.feedback[kept.indices].T.copy(),
        durations=kept.durations[None],
        node_checkpoints=kept.is_checkpoint.cumsum()[None] - 1,
        checkpoint_nodes=np.flatnonzero(kept.is_checkpoint)[None],
        states=checkpoints.states.T.copy(),
        allowances=checkpoints.allowances[None],
        cost_rows=[checkpoints.cost_factors[:, row, row:].T.copy() for row in range(nodes.states.shape[1])],
        scan_order=np.concatenate(orders)[None],
        scan_ranges=np.array([lengths.cumsum() - lengths, lengths - window_size]),
        window_size=window_size,
    )


def recover_nodes(library: TrajectoryLibrary) -> Nodes:
    """Invert the formulas that express the nodes as `NodeWeights`. The costs agree to second order in the angles."""
    rig = library.spec.require_rig()
    n = rig.links
    factors, offsets, feedback = (np.asarray(array, float) for array in library.weights)
    factors = factors.transpose(1, 0, 2) * np.r_[compute_feature_scale(rig)[:, 0], 1]
    cos, sin = slice(2, 2 + n), slice(2 + n, 2 + 2 * n)
    # The offset is Σ weight (1 - cos(θ - θ_k)) - allowance.
    angles = np.arctan2(-offsets[:, sin], -offsets[:, cos])
    angle_weights = np.hypot(offsets[:, sin], offsets[:, cos])
    allowances = angle_weights.sum(1) - offsets[:, -1]
    # The factors are 0 at the node, which determines its x, v and ω. Their rows differ by orders of magnitude.
    linear_factors = factors[..., np.r_[0, 1, 2 + 2 * n : 2 + 3 * n]]
    angle_factors = factors[..., sin] * np.cos(angles)[:, None] - factors[..., cos] * np.sin(angles)[:, None]
    error_factors = np.concatenate([linear_factors[..., :1], angle_factors, linear_factors[..., 1:]], axis=2)
    row_weights = 1 / np.maximum(np.square(error_factors).sum(2, keepdims=True), np.finfo(np.float32).tiny)
    weighted = (row_weights * linear_factors).mT
    linear_states = -np.linalg.solve(weighted @ linear_factors, weighted @ factors[..., -1:])[..., 0]
    states = np.hstack([linear_states[:, :1], angles, linear_states[:, 1:]])
    offset_factors = np.sqrt(angle_weights / 2)[..., None] * np.eye(n, 2 + 2 * n, 1)
    return Nodes(states, np.linalg.qr(np.hstack([error_factors, offset_factors]), mode="r"), allowances, feedback.T)


def _split_trajectories(nodes: Nodes, rows: slice) -> list[slice]:
    """The trajectories in `rows`. The allowance grows along each, so it decreases where the next one starts."""
    starts = rows.start + 1 + np.flatnonzero(np.diff(nodes.allowances[rows]) < 0)
    return [slice(start, stop) for start, stop in pairwise([rows.start, *starts, rows.stop])]


def _select_nodes(dynamics: PendulumDynamics, nodes: Nodes, rows: slice, is_first: bool) -> _Selection:
    """The nodes and checkpoints of the trajectory in `rows`. `is_first` is whether it is the first of its goal."""
    rig = dynamics.rig
    trajectory = nodes.select_rows(rows)
    # The features after x and v are the cosines and sines.
    max_gain = abs(trajectory.feedback[:, 2 : 2 + 2 * rig.links]).max() / dynamics.action_scale
    tolerance = _ACTION_TOLERANCE * dynamics.action_scale / max(max_gain / _SENSITIVE_GAIN, 1)
    indices = _select_node_indices(
        trajectory.feedback, _compute_probes(trajectory, compute_feature_scale(rig)), tolerance
    )
    times = indices * max(_estimate_node_period(trajectory.states), rig.period)

    starts_with_link_up = (State.from_vectors(trajectory.states[0]).cos > 0).any()
    interval = (_DIRECT_CHECKPOINT_SECONDS if starts_with_link_up else _CHECKPOINT_SECONDS) * rig.time_scale
    checkpoint_times = np.linspace(0, times[-1], 2 + int(times[-1] / interval))
    is_checkpoint = np.zeros(len(indices), bool)
    is_checkpoint[abs(times[:, None] - checkpoint_times).argmin(0)] = True

    # Checkpoints that are nearer to the goal are tested earlier, but the goal itself is needed only once. A start with
    # a link up is tested next after the goal, before the fallback lets that link fall.
    scan_keys = times[-1] - times
    if not is_first:
        scan_keys[-1] = np.inf
    if starts_with_link_up:
        scan_keys[0] = 0
    return _Selection(rows.start + indices, np.diff(times, append=times[-1]) / rig.period, is_checkpoint, scan_keys)


def _estimate_node_period(states: np.ndarray) -> float:
    """The seconds between the rows of `states`, by Simpson's rule for the angles. It is 0 for fewer than three rows."""
    if len(states) < 3:
        return 0.0
    state = State.from_vectors(states.T)
    rates = state.angular_velocities
    rate_sums = (rates[:, :-2] + 4 * rates[:, 1:-1] + rates[:, 2:]) / 3
    changes = wrap_angles(np.diff(state.angles))
    periods = np.linalg.norm(changes[:, :-1] + changes[:, 1:], axis=0) / np.linalg.norm(rate_sums, axis=0)
    # The median ignores the fastest parts of the motion, where the rule is inaccurate.
    return float(np.median(periods))


def _compute_probes(nodes: Nodes, scale: np.ndarray) -> np.ndarray:
    """For each node, the features of states on all sides of it at `_PROBE_COST`, shaped `(node, probe, feature)`."""
    errors = math.sqrt(_PROBE_COST) * np.linalg.inv(nodes.cost_factors).mT
    states = nodes.states[:, None] + np.hstack([errors, -errors])
    features = compute_features(State.from_vectors(states.reshape(-1, states.shape[2]).T), scale)
    return features.T.reshape(*states.shape[:2], -1)


def _select_node_indices(feedback: np.ndarray, probes: np.ndarray, tolerance: float) -> np.ndarray:
    """The indices of nodes between which linear interpolation gives the actions at `probes` within `tolerance`."""
    kept = [0]
    for end in range(2, len(feedback)):
        start = kept[-1]
        fractions = np.arange(1, end - start)[:, None] / (end - start)
        errors = feedback[start] + fractions * (feedback[end] - feedback[start]) - feedback[start + 1 : end]
        if abs(np.matvec(probes[start + 1 : end], errors)).max() > tolerance:
            kept.append(end - 1)
    return np.union1d(kept, len(feedback) - 1)
