"""Time-varying LQR along a trajectory that ends at an equilibrium."""

from dataclasses import dataclass

import numpy as np
import scipy

from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.state import State
from sb3_pendulum.planning.discrete_dynamics import DiscreteDynamics
from sb3_pendulum.sim.plant import count_fine_substeps

#: A *defect* is the difference between the state that one node leads to and the next node. In SI units, the largest
#: defect of a converged trajectory, and that of a diverged one.
_DEFECT_TOLERANCE = 1e-9
_MAX_DEFECT = 1
_MAX_ITERATIONS = 8
#: The compensation of dry friction changes sign smoothly over about this speed, in m/s.
_SLIDING_SPEED = 0.05
#: On the default rig, a cost of 1 is that of `action_scale` for this long.
_COST_SECONDS = 0.1
_VELOCITY_WEIGHT = 0.1


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A feasible motion and the feedback that stabilizes it: `action = actions[k] - gains[k] @ error`.

    Attributes:
        period: The seconds from one node to the next.
        states: One row `[x, θ…, v, ω…]` per node. The last is the equilibrium, where the chain then stays.
        actions: One per node.
        gains: One row per node.
        values: For each node, the matrix P for which `error @ P @ error` is the LQR's cost-to-go.
    """

    period: float
    states: np.ndarray
    actions: np.ndarray
    gains: np.ndarray
    values: np.ndarray

    @property
    def seconds(self) -> float:
        return (len(self.states) - 1) * self.period

    @property
    def travel(self) -> float:
        """The largest cumulative rotation of any link, in rad."""
        return float(np.abs(np.diff(State.from_vectors(self.states.T).angles)).sum(axis=1).max())


def compute_tvlqr(dynamics: PendulumDynamics, nodes: np.ndarray, period: float) -> Trajectory | None:
    """The feasible trajectory near `nodes`, with its feedback, or None if the iteration fails.

    Each iteration solves the LQR problem with the defects as known disturbances, and moves the nodes to its solution.
    That is Newton's method, so it converges in a few iterations. The last node must be an equilibrium.
    """
    discrete = DiscreteDynamics(dynamics, len(nodes), period, count_fine_substeps(period))
    nodes = nodes.copy()
    goal_node = nodes[-1].copy()
    q, r = compute_weights(dynamics, period)
    for _ in range(_MAX_ITERATIONS):
        jacobians = discrete.compute_jacobians(nodes)
        defects = discrete.compute_next_states(nodes)[:-1] - nodes[1:, :-1]
        # The equilibrium's own feedback removes the last defect.
        defects[-1:] = 0
        max_defect = np.abs(defects).max(initial=0)
        if not max_defect < _MAX_DEFECT:
            return None
        try:
            gains, values, feedforward = _solve_riccati(jacobians, defects, q, r)
        except np.linalg.LinAlgError:
            return None
        if max_defect < _DEFECT_TOLERANCE:
            # The discrete dynamics omit dry friction, so the actions compensate it.
            speeds = nodes[:, 1 + dynamics.rig.links] * dynamics.base.lever_arm
            friction = np.tanh(speeds / _SLIDING_SPEED) * dynamics.base_dry_friction / dynamics.max_effort
            return Trajectory(period, nodes[:, :-1], nodes[:, -1] + friction, gains, values)
        update = np.zeros(nodes.shape[1])
        for k, defect in enumerate(defects):
            update[-1] = feedforward[k] - gains[k] @ update[:-1]
            nodes[k] += update
            update[:-1] = jacobians[k] @ update + defect
        nodes[-1] = goal_node
    return None


def compute_weights(dynamics: PendulumDynamics, period: float) -> tuple[np.ndarray, float]:
    """Q and R for one period."""
    rig, base = dynamics.rig, dynamics.base
    squared_frequency = rig.gravity / rig.mean_length
    duration = period / (_COST_SECONDS * rig.time_scale)
    velocity_weight = _VELOCITY_WEIGHT / (squared_frequency * base.length_scale**2)
    weights = np.repeat([1 / base.position_limit**2, 1, velocity_weight, 1 / squared_frequency], [1, rig.links] * 2)
    return duration * np.diag(weights), duration / dynamics.action_scale**2


def _solve_riccati(jacobians: np.ndarray, defects: np.ndarray, q: np.ndarray, r: float) -> tuple[np.ndarray, ...]:
    """The gains, the cost-to-go matrices, and the feedforward actions that correct the defects."""
    a, b = jacobians[..., :-1], jacobians[..., -1]
    p = scipy.linalg.solve_discrete_are(a[-1], b[-1, :, None], q, [[r]])
    gradient = np.zeros(len(q))
    gains, values, feedforward = np.zeros(b.shape), np.zeros(a.shape), np.zeros(len(a))
    for k in reversed(range(len(a))):
        pb = p @ b[k]
        curvature = r + b[k] @ pb
        gains[k] = pb @ a[k] / curvature
        closed_loop = a[k] - b[k, :, None] * gains[k]
        if k < len(defects):
            gradient = gradient + p @ defects[k]
            feedforward[k] = -(b[k] @ gradient) / curvature
            gradient = gradient @ closed_loop
        # Joseph's form, which stays positive definite however large the gains are.
        values[k] = p = q + r * gains[k, :, None] * gains[k] + closed_loop.T @ p @ closed_loop
    return gains, values, feedforward
