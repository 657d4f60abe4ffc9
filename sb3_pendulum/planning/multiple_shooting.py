"""Trajectory optimization by multiple shooting.

The unknowns are a state and an action at each node, with the first and the last state fixed. The cost is quadratic in
the action, x and ω, with steeper penalties beyond soft bounds on the action, x and v. An augmented Lagrangian, whose
penalty doubles in each round, drives the defects to zero. Each step is a Levenberg-Marquardt step on banded normal
equations.
"""

import numpy as np
import scipy

from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.planning.discrete_dynamics import DiscreteDynamics

#: The weights of (x / position limit)², of ω² L / g and of (action / action scale)².
_POSITION_WEIGHT = 2.3
_RATE_WEIGHT = 0.2
_ACTION_WEIGHT = 2
#: The soft bounds, as fractions of each limit, and the weights of the squared excess in the same units.
_POSITION_BOUND = 0.62
_SPEED_BOUND = 0.75
_ACTION_BOUND = 0.6
_STATE_BOUND_WEIGHT = 200
_ACTION_BOUND_WEIGHT = 50
#: Replaces an infinite speed limit.
_MAX_SPEED = 1e3
#: The cost of |ω| is smoothed below about this rate, in rad/s.
_RATE_SMOOTHING = 0.5

_INITIAL_PENALTY = 30.0
_MAX_ROUNDS = 28
_STEPS_PER_ROUND = 4
_MAX_REJECTED_STEPS = 8
_DEFECT_TOLERANCE = 1e-4
_DAMPING_DECREASE = 4
_DAMPING_INCREASE = 6
_MIN_DAMPING = 1e-4
#: The weight that fixes the first and the last state.
_BOUNDARY_WEIGHT = 1e16


class MultipleShooting:
    """Optimizes trajectories whose rows are nodes `[x, θ…, v, ω…, action]`.

    Args:
        dynamics: Of the rig.
        step_count: A trajectory has one node more than this.
        period: The duration of a step.
        max_rotation: A link whose cumulative rotation exceeds this gets an increasing cost on |ω|.
    """

    def __init__(self, dynamics: PendulumDynamics, step_count: int, period: float, max_rotation: float) -> None:
        rig, base = dynamics.rig, dynamics.base
        self._discrete = DiscreteDynamics(dynamics, step_count, period)
        self._period = period
        self._max_rotation = max_rotation
        self._rate_columns = slice(2 + rig.links, -1)
        counts = [1, rig.links, 1, rig.links, 1]
        frequency = np.sqrt(rig.gravity / rig.mean_length)
        limit = base.position_limit
        speed = min(dynamics.speed_limit, _MAX_SPEED)
        self._state_scale = 1 / np.repeat([base.length_scale, 1, frequency * base.length_scale, frequency], counts[:-1])
        self._fixed_weights = np.repeat(
            [_POSITION_WEIGHT / limit**2, 0, 0, _RATE_WEIGHT / frequency**2, _ACTION_WEIGHT / dynamics.action_scale**2],
            counts,
        )
        self._bounds = np.repeat([_POSITION_BOUND * limit, np.inf, _SPEED_BOUND * speed, np.inf, _ACTION_BOUND], counts)
        self._bound_weights = np.repeat(
            [_STATE_BOUND_WEIGHT / limit**2, 0, _STATE_BOUND_WEIGHT / speed**2, 0, _ACTION_BOUND_WEIGHT], counts
        )
        self._damping_scale = np.r_[self._state_scale, 1] ** 2
        node_size = sum(counts)
        self._diagonal_block = np.tril_indices(node_size)
        self._subdiagonal_block = np.indices((node_size - 1, node_size)).reshape(2, -1)

    def optimize_nodes(self, guess: np.ndarray) -> np.ndarray | None:
        """The optimum near `guess`, with the same first and last state, or None if it does not converge."""
        nodes = guess
        defects = self._compute_defects(guess)
        multipliers = np.zeros_like(defects)
        penalty = _INITIAL_PENALTY
        damping = 1.0
        rotation_costs = np.zeros(len(guess[0, self._rate_columns]))
        for _ in range(_MAX_ROUNDS):
            # Iterative reweighting: near these rates, ω² with these weights costs as much as |ω|.
            rates = np.abs(nodes[:, self._rate_columns])
            rotation_costs = np.maximum(rotation_costs + rates.sum(axis=0) * self._period / self._max_rotation - 1, 0)
            self._weights = np.tile(self._fixed_weights, (len(nodes), 1))
            self._weights[:, self._rate_columns] += rotation_costs / (rates + _RATE_SMOOTHING)
            for _ in range(_STEPS_PER_ROUND):
                jacobians = self._discrete.compute_jacobians(nodes[:-1]) * self._state_scale[:, None]
                band, gradient = self._build_normal_equations(nodes, defects + multipliers, jacobians, penalty)
                cost = self._compute_cost(nodes, defects + multipliers, penalty)
                for _ in range(_MAX_REJECTED_STEPS):
                    trial_nodes = nodes - self._solve_damped(band, gradient, damping)
                    trial_defects = self._compute_defects(trial_nodes)
                    if self._compute_cost(trial_nodes, trial_defects + multipliers, penalty) < cost:
                        nodes, defects = trial_nodes, trial_defects
                        damping = max(damping / _DAMPING_DECREASE, _MIN_DAMPING)
                        break
                    damping *= _DAMPING_INCREASE
            if np.abs(defects).max() < _DEFECT_TOLERANCE:
                return nodes
            # The multipliers are stored divided by the penalty.
            multipliers = (multipliers + defects) / 2
            penalty *= 2
        return None

    def _compute_defects(self, nodes: np.ndarray) -> np.ndarray:
        return (self._discrete.compute_next_states(nodes[:-1]) - nodes[1:, :-1]) * self._state_scale

    def _compute_excess(self, nodes: np.ndarray) -> np.ndarray:
        return nodes - np.clip(nodes, -self._bounds, self._bounds)

    def _compute_cost(self, nodes: np.ndarray, defects: np.ndarray, penalty: float) -> float:
        node_costs = nodes**2 * self._weights + self._compute_excess(nodes) ** 2 * self._bound_weights
        return node_costs.sum() + penalty * (defects**2).sum()

    def _build_normal_equations(
        self, nodes: np.ndarray, defects: np.ndarray, jacobians: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower band of the Gauss-Newton matrix, shaped `(diagonals, *nodes.shape)`, and the gradient."""
        excess = self._compute_excess(nodes)
        node_size = nodes.shape[1]
        gradient = self._weights * nodes + self._bound_weights * excess
        gradient[:-1] += penalty * (defects[:, None] @ jacobians)[:, 0]
        gradient[1:, :-1] -= penalty * defects * self._state_scale
        band = np.zeros((2 * node_size - 1, *nodes.shape))
        rows, columns = self._diagonal_block
        band[rows - columns, :-1, columns] = penalty * (jacobians.mT @ jacobians)[:, rows, columns].T
        rows, columns = self._subdiagonal_block
        coupling = (jacobians * self._state_scale[:, None])[:, rows, columns].T
        band[node_size + rows - columns, :-1, columns] = -penalty * coupling
        band[0] += self._weights + self._bound_weights * (excess != 0)
        band[0, 1:, :-1] += penalty * self._state_scale**2
        band[0, [0, -1], :-1] += _BOUNDARY_WEIGHT * penalty
        return band, gradient

    def _solve_damped(self, band: np.ndarray, gradient: np.ndarray, damping: float) -> np.ndarray:
        damped_band = band.copy()
        damped_band[0] += damping * self._damping_scale
        try:
            step = scipy.linalg.solveh_banded(
                damped_band.reshape(len(band), -1), gradient.ravel(), overwrite_ab=True, lower=True, check_finite=False
            )
        except np.linalg.LinAlgError:
            return np.zeros_like(gradient)
        return step.reshape(gradient.shape)
