"""One step of the physics and its Jacobian, for all nodes of a trajectory at once."""

import numpy as np

from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sim.physics import Physics
from sb3_pendulum.sim.plant import MAX_DAMPING_PER_STEP

_FINITE_DIFFERENCE_STEP = 1e-6


class DiscreteDynamics:
    """The map from a *node* `[x, θ…, v, ω…, action]` to the next state, on `mujoco.rollout`.

    It omits dry friction, which has no derivative, and the drive's delay, lag and limits.

    Args:
        dynamics: Of the rig.
        node_count: The number of rows in each call.
        period: The seconds from one node to the next.
        substeps: The RK4 steps in that time. Jacobians use as few as are stable.
    """

    def __init__(self, dynamics: PendulumDynamics, node_count: int, period: float, substeps: int = 1) -> None:
        rigs = RigBatch.from_rigs([dynamics.rig])
        rigs[dynamics.base.dry_friction_key][:] = rigs["hinge_dry_friction"][:] = 0
        self._state_size = 2 + 2 * rigs.links
        self._max_effort = dynamics.max_effort
        min_substeps = int(dynamics.max_damping_rate * period / MAX_DAMPING_PER_STEP) + 1
        self._physics = Physics(rigs.select_rows([0] * node_count), period, max(substeps, min_substeps))
        # Row 0 is the unperturbed node. Only a spring makes the dynamics depend on x, so otherwise x needs no row.
        self._has_spring = dynamics.base.stiffness > 0
        self._perturbations = _FINITE_DIFFERENCE_STEP * np.eye(self._state_size + 2, self._state_size + 1, -1)
        if not self._has_spring:
            self._perturbations = np.delete(self._perturbations, 1, axis=0)
        perturbed_rigs = rigs.select_rows([0] * node_count * len(self._perturbations))
        self._perturbed_physics = Physics(perturbed_rigs, period, min_substeps)

    def compute_next_states(self, nodes: np.ndarray) -> np.ndarray:
        return self._simulate_step(self._physics, nodes)

    def compute_jacobians(self, nodes: np.ndarray) -> np.ndarray:
        """`[A B]` for each node, by forward differences."""
        perturbed_nodes = (nodes[:, None] + self._perturbations).reshape(-1, self._state_size + 1)
        states = self._simulate_step(self._perturbed_physics, perturbed_nodes).reshape(len(nodes), -1, self._state_size)
        jacobians = (states - states[:, :1]) / _FINITE_DIFFERENCE_STEP
        if self._has_spring:
            return jacobians[:, 1:].mT
        jacobians[:, 0, 0] = 1
        return jacobians.mT

    def _simulate_step(self, physics: Physics, nodes: np.ndarray) -> np.ndarray:
        physics.reset_states(np.arange(len(nodes)), nodes[:, :-1])
        physics.efforts[:] = self._max_effort * nodes[:, -1]
        physics.step()
        return physics.coordinates.reshape(self._state_size, -1).T.copy()
