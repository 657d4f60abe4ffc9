"""A feedback law that brings the chain to hanging rest, with the base centred, from any state."""

from dataclasses import dataclass

import numpy as np
import scipy  # its subpackages load on first use

from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.modal_analysis import ModalAnalysis
from sb3_pendulum.model.state import Array, State


@dataclass(frozen=True)
class DamperTuning:
    """Every constant of the damper. A planned policy stores the values that it was made with.

    Attributes:
        energy_cost: The LQR's cost of the links' energy, relative to that of accelerating the base with g.
        position_cost: The same for the base at its position limit.
        blend_energy: The energy above hanging rest, where upright is 2, at which the two laws have equal weights.
        centering_factor: The natural frequency of the centring term, in units of sqrt(g / position limit).
        friction_compensation: The fraction of the base's dry friction that is compensated.
        friction_sharpness: The slope at an action of 0 of the tanh that gives that compensation its sign.
        arm_speed_cost: The LQR's cost of an arm that turns at the chain's fundamental frequency. At that speed the
            centrifugal torque, which the linear model lacks, cancels gravity and can sustain a limit cycle.
    """

    energy_cost: float = 30.0
    position_cost: float = 3.0
    blend_energy: float = 0.4
    centering_factor: float = 0.5
    friction_compensation: float = 0.8
    friction_sharpness: float = 20.0
    arm_speed_cost: float = 45.0


class Damper:
    """Removes energy from the links, and centres the base.

    A base acceleration a changes the links' energy at the rate -a Σ moment cos θ ω. At high energy, the damper
    accelerates in proportion to that sum, which can only lower the energy. That damps the high-frequency modes slowly,
    so near hanging rest it blends into an LQR whose cost is the energy.
    """

    def __init__(self, dynamics: PendulumDynamics, tuning: DamperTuning) -> None:
        rig, base = dynamics.rig, dynamics.base
        self._dynamics = dynamics
        self._tuning = tuning
        self._modes = ModalAnalysis(rig, goal=-np.ones(rig.links))
        self._action_per_acceleration = dynamics.total_inertia / dynamics.max_effort
        speed_scale = self._modes.frequency_scale * base.length_scale
        self._energy_gain = speed_scale * self._modes.potential[None] * self._action_per_acceleration
        centering_frequency = tuning.centering_factor * np.sqrt(base.gravity / base.position_limit)
        self._position_gain = centering_frequency**2 * self._action_per_acceleration
        self._velocity_gain = 2 * centering_frequency * self._action_per_acceleration
        self._lqr_gain = self._compute_lqr_gain()

    def compute_action(self, state: State) -> Array:
        """The action, unclipped."""
        dynamics, tuning = self._dynamics, self._tuning
        x, v, rates = state.base_position, state.base_velocity, state.angular_velocities
        energy_action = self._energy_gain @ (state.cos * rates) - self._position_gain * x - self._velocity_gain * v
        energy_action = energy_action + dynamics.action_per_speed * v
        lqr_action = -self._lqr_gain @ np.concatenate([x, -state.sin, v, rates])
        relative_energy = self._modes.compute_excess_energy(state) * (1 / tuning.blend_energy)
        action = energy_action + (lqr_action - energy_action) / (1 + relative_energy**2)
        if dynamics.base_dry_friction:
            compensation = tuning.friction_compensation * dynamics.base_dry_friction / dynamics.max_effort
            action = action + np.tanh(tuning.friction_sharpness * action) * compensation
        return action

    def _compute_lqr_gain(self) -> np.ndarray:
        dynamics, tuning = self._dynamics, self._tuning
        rig, base = dynamics.rig, dynamics.base
        a, b = dynamics.linearize_dynamics(-np.ones(rig.links))
        # Zero-order hold. `scipy.signal.cont2discrete` does the same, but its import takes 0.6 s.
        transition = scipy.linalg.expm(np.block([[a, b], [np.zeros((1, len(a) + 1))]]) * rig.period)
        a, b = transition[:-1, :-1], transition[:-1, -1:]
        position_weight = tuning.position_cost / base.position_limit**2
        q = np.diag(np.r_[position_weight, tuning.energy_cost * self._modes.potential, np.zeros(rig.links + 1)])
        if base.is_rotating:
            q[rig.links + 1, rig.links + 1] = tuning.arm_speed_cost / dynamics.fundamental_frequency**2
        # The diagonal counts twice, because links that oscillate against each other hold little energy.
        inertia = dynamics.inertia[1:, 1:] + np.diag(np.diag(dynamics.inertia)[1:])
        q[-rig.links :, -rig.links :] = tuning.energy_cost * inertia / (rig.gravity * dynamics.moments.sum())
        r = np.array([[max(1 / (base.gravity * self._action_per_acceleration), 1) ** 2]])
        p = scipy.linalg.solve_discrete_are(a, b, q, r)
        return np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a)
