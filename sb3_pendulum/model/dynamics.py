"""The equations of motion, for code that cannot call MuJoCo: linearization, features and the estimator."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.inertial_parameters import compute_link_inertias
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.state import Array

#: Dry friction is the force that would stop its joint within this time, up to its limit.
_STOPPING_PERIODS = 3
_MIN_STOPPING_SECONDS = 0.01
#: The fundamental of a square wave has about this amplitude, relative to the wave's own.
_SQUARE_WAVE_GAIN = 1.3
_MIN_ACCELERATION = 1e-3
#: A larger acceleration than this many g is rarely of use.
_USEFUL_ACCELERATION_G = 2


class PendulumDynamics:
    """The base and the links of `rig` in the coordinates `[x, θ1…θn]`.

    Coordinates lie along the first axis of every array, and a batch along the last.

    Attributes:
        base: The base joint. `base_inertia`, `max_effort`, `base_damping`, `base_dry_friction` and `speed_limit` are
            its `BaseParameters`.
        total_inertia: Of the base with the links locked to it.
        moments: The first moment of each link and of all that it carries, about its hinge.
        inertia: The mass matrix when all links are upright.
        damping: The matrix of viscous friction.
    """

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.base = create_base_joint(rig)
        batch = RigBatch.from_rigs([rig])
        mass, length, com, inertia = (column[0] for column in compute_link_inertias(batch))
        self.base_inertia, self.max_effort, self.base_damping, self.base_dry_friction, self.speed_limit = (
            column.item() for column in self.base.compute_parameters(batch)
        )
        carried_mass = mass[::-1].cumsum()[::-1] - mass
        self.total_inertia = self.base_inertia + self.base.lever_arm**2 * float(mass.sum())
        self.moments = mass * com + carried_mass * length
        i, j = np.indices((rig.links + 1, rig.links + 1))
        self.inertia = np.r_[self.base.lever_arm, length][np.minimum(i, j)] * np.r_[0, self.moments][np.maximum(i, j)]
        np.fill_diagonal(self.inertia, np.r_[self.total_inertia, inertia + mass * com**2 + carried_mass * length**2])
        self._weights = rig.gravity * np.r_[0, self.moments][:, None]
        self._is_link = np.r_[0.0, np.ones(rig.links)][:, None]
        # Maps velocities to those of the joints, each relative to the link below.
        self._to_joints = np.eye(rig.links + 1) - np.diag(self._is_link[:-1, 0], -1)
        self.damping = self._to_joints.T * np.r_[self.base_damping, rig.hinge_damping] @ self._to_joints
        self._dry_friction = np.r_[self.base_dry_friction, rig.hinge_dry_friction][:, None]
        mobility = np.diag(self._to_joints @ np.linalg.solve(self.inertia, self._to_joints.T))
        stopping_time = max(_STOPPING_PERIODS * rig.period, _MIN_STOPPING_SECONDS)
        self._stopping_gain = self._to_joints / (mobility[:, None] * stopping_time)

    @cached_property
    def fundamental_frequency(self) -> float:
        """The lowest natural frequency of the hanging chain on a fixed base, in rad/s."""
        stiffness = np.diag(self.rig.gravity * self.moments)
        return float(np.sqrt(np.linalg.eigvals(np.linalg.solve(self.inertia[1:, 1:], stiffness)).real.min()))

    @cached_property
    def max_damping_rate(self) -> float:
        """The highest rate at which viscous friction damps any motion, in 1/s."""
        return float(np.abs(np.linalg.eigvals(np.linalg.solve(self.inertia, self.damping))).max())

    @cached_property
    def acceleration_limits(self) -> dict[str, float]:
        """The amplitude of the base's acceleration at `fundamental_frequency`, as each of three rig keys limits it."""
        net_effort = max(self.max_effort - self.base_dry_friction, 0)
        top_speed = min(self.speed_limit, net_effort / self.base_damping if self.base_damping else np.inf)
        effort_key = "max_acceleration" if self.rig.drive == "acceleration" else self.base.effort_key
        return {
            effort_key: net_effort / self.total_inertia,
            "max_speed": _SQUARE_WAVE_GAIN * top_speed * self.fundamental_frequency,
            self.base.range_key: self.base.end_stop * self.fundamental_frequency**2,
        }

    @property
    def swingup_duration_factor(self) -> float:
        """sqrt(max(1, g / a)) for the least of `acceleration_limits`. The number of swings grows with its square."""
        return max(1.0, self.base.gravity / max(min(self.acceleration_limits.values()), _MIN_ACCELERATION)) ** 0.5

    @property
    def max_acceleration(self) -> float:
        """That of the base under the full action, with the links locked to it and without friction."""
        return self.max_effort / self.total_inertia

    @property
    def action_per_speed(self) -> float:
        """The action that balances viscous friction and back EMF at unit speed of the base."""
        return self.base_damping / self.max_effort

    @property
    def action_scale(self) -> float:
        """The action that accelerates the whole rig with 2 g, or 1 if the drive cannot."""
        return min(1.0, _USEFUL_ACCELERATION_G * self.base.gravity * self.total_inertia / self.max_effort)

    def linearize_dynamics(self, goal: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """A and B of `d/dt [x, δθ…, v, ω…] = A state + B action` at an equilibrium, without dry friction and drag.

        Args:
            goal: +1 for each link that points up, and -1 for each that points down.
        """
        signs = np.r_[1, goal]
        size = len(signs)
        inverse = np.linalg.inv(self.inertia * np.outer(signs, signs))
        stiffness = self._weights[:, 0] * signs
        stiffness[0] -= self.base.stiffness
        a = np.block([[np.zeros((size, size)), np.eye(size)], [inverse * stiffness, -inverse @ self.damping]])
        return a, np.r_[np.zeros(size), inverse[:, 0] * self.max_effort][:, None]

    def compute_action_gains(self, positions: Array) -> Array:
        """The change of `[ẍ, θ̈1…θ̈n]` per unit of action, without dry friction."""
        mass_matrix, _ = self.base.compute_rigid_body_terms(self.inertia, positions, positions, self._weights)
        return self._solve_motion(mass_matrix, self.max_effort * (1 - self._is_link) + 0 * positions, 1.0)

    def compute_efforts(self, positions: Array, accelerations: Array) -> Array:
        """The product of the mass matrix and `accelerations`."""
        mass_matrix, _ = self.base.compute_rigid_body_terms(self.inertia, positions, positions, self._weights)
        return (mass_matrix * accelerations[None]).sum(1)

    def compute_accelerations(self, positions: Array, velocities: Array, action: Array) -> Array:
        """`[ẍ, θ̈1…θ̈n]` under `action`, in operations that can be exported."""
        mass_matrix, forces = self.base.compute_rigid_body_terms(self.inertia, positions, velocities, self._weights)
        drive_forces = (self.max_effort * (1 - self._is_link)) * action
        forces = forces - self.damping @ velocities + drive_forces
        if self._dry_friction.any():
            stopping_forces = self._stopping_gain @ velocities + drive_forces
            forces = forces - self._to_joints.T @ np.clip(stopping_forces, -self._dry_friction, self._dry_friction)
        if any(self.rig.link_drag):
            forces = forces - np.r_[0, self.rig.link_drag][:, None] * velocities * abs(velocities)
        return self._solve_motion(mass_matrix, forces, action)

    def _solve_motion(self, mass_matrix: Array, forces: Array, action: Array) -> Array:
        if self.rig.drive != "acceleration":
            return _solve_positive_definite(mass_matrix, forces)
        # `action` prescribes the base's acceleration, so exported code need not compute the forces on the base.
        base_acceleration = self.max_acceleration * action + 0 * forces[:1]
        link_forces = forces[1:] - mass_matrix[1:, 0] * base_acceleration
        return np.concatenate([base_acceleration, _solve_positive_definite(mass_matrix[1:, 1:], link_forces)])


def _solve_positive_definite(matrix: Array, vector: Array) -> Array:
    """Gauss-Jordan elimination without pivoting, because ONNX has no solver."""
    system = np.concatenate([matrix, vector[:, None]], axis=1)
    for index, is_pivot in enumerate(np.eye(vector.shape[0])[..., None, None]):
        column, remainder = system[:, :1], system[:, 1:]
        pivot_row = remainder[index : index + 1] / column[index : index + 1]
        system = (remainder - column * pivot_row) * (1 - is_pivot) + is_pivot * pivot_row
    return system[:, 0]
