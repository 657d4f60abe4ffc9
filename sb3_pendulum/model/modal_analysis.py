"""The links' energy and unstable modes, for features, rewards and the controller's mode switches."""

import numpy as np
from numpy.typing import ArrayLike

from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import Array, State


class ModalAnalysis:
    """Constants of `rig` near an equilibrium, without friction, for angular velocities in units of `frequency_scale`.

    An equilibrium with k links up has k unstable modes. The *unstable-mode coordinates* are the growing part of each,
    whitened by their controllability Gramian: the norm of that vector is the effort that stabilizes the chain, and
    about 1 is the limit of the drive.

    Args:
        rig: The rig.
        action_scale: The action that counts as the limit of the drive.
        goal: +1 for each link that points up, and -1 for each that points down. By default, all point up.

    Attributes:
        frequency_scale: sqrt(g / L) in rad/s, for the mean link length L.
        growth_rates: Of the unstable modes in 1/s, in descending order.
        projection: Maps `[sin(θ - goal)…, ω…]` to the unstable-mode coordinates, with zeros for stable modes.
        potential: With `kinetic` and `goal_energy`, the arguments of `compute_energy`.
    """

    def __init__(self, rig: Rig, action_scale: float = 1.0, goal: ArrayLike | None = None) -> None:
        dynamics = PendulumDynamics(rig)
        n = rig.links
        signs = np.ones(n) if goal is None else np.asarray(goal, dtype=float)
        self.frequency_scale = np.sqrt(rig.gravity / rig.mean_length)
        self.potential = dynamics.moments / dynamics.moments.sum()
        self.kinetic = np.linalg.cholesky(dynamics.inertia[1:, 1:] / (2 * rig.mean_length * dynamics.moments.sum())).T
        self.goal_energy = float(self.potential @ signs)

        a, b = dynamics.linearize_dynamics(signs)
        eigenvalues, shapes = np.linalg.eig(a[n + 2 :, 1 : n + 1])
        order = np.argsort(-eigenvalues.real)[: int((signs > 0).sum())]
        self.growth_rates = rates = np.sqrt(eigenvalues.real[order])
        self.projection = np.zeros((n, 2 * n))
        if len(rates):
            to_modes = np.linalg.inv(shapes.real)[order]
            input_gains = to_modes @ b[n + 2 :, 0] * action_scale
            gramian = np.outer(input_gains, input_gains) / (rates[:, None] + rates)
            whitening = np.linalg.inv(np.linalg.cholesky(gramian)) * np.sqrt(rates[-1])
            growing_parts = np.hstack([rates[:, None] * to_modes, self.frequency_scale * to_modes])
            self.projection[: len(rates)] = whitening @ growing_parts

    def compute_excess_energy(self, state: State) -> Array:
        """The links' energy above that of the goal, shaped `(1, count)`."""
        rates = state.angular_velocities / self.frequency_scale
        return compute_energy(self.potential, self.kinetic, self.goal_energy, state.cos, state.sin, rates)

    def project_state(self, state: State) -> Array:
        """The unstable-mode coordinates, for a goal with all links up."""
        return self.projection @ np.concatenate([state.sin, state.angular_velocities / self.frequency_scale])


def compute_energy(potential: Array, kinetic: Array, offset: float, cos: Array, sin: Array, rates: Array) -> Array:
    """The links' energy on a fixed base, minus `offset`. Upright rest is 1 and hanging rest is -1.

    Links lie along the first axis, and the result keeps that axis.
    """
    horizontal, vertical = kinetic @ (rates * cos), kinetic @ (rates * sin)
    return (horizontal * horizontal + vertical * vertical).sum(0)[None] + potential[None] @ cos - offset


def compute_capturability(min_cos: Array, mode_coordinates: Array) -> Array:
    """1 at rest at the goal. It tends to 0 as the chain is further from the goal or harder to stabilize."""
    return (0.5 + 0.5 * min_cos) ** 2 / (1 + (mode_coordinates * mode_coordinates).sum(0)) ** 0.5
