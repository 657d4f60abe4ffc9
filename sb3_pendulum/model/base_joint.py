"""The driven joint that carries the chain. This module holds all that depends on how that joint moves."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.state import Array, State

if TYPE_CHECKING:
    from mujoco import MjsBody

#: An acceleration drive is modelled as a base of this inertia with a motor to match, so that no link disturbs it.
IMMOVABLE_INERTIA = 1e8
#: The `position_limit` of an arm without end stops, in rad.
_FREE_ARM_LIMIT = math.pi
_ARC_POINT_COUNT = 73


class BaseParameters(NamedTuple):
    """Any drive as an effort on an inertia, which for a cart is a force on a mass. Arrays have one row per rig.

    Attributes:
        inertia: Of the base without the links.
        max_effort: At an action of 1.
        damping: Viscous friction, including the back EMF of a voltage drive.
        dry_friction: Coulomb friction.
        speed_limit: The speed above which the drive does not push. It is infinite if there is none.
    """

    inertia: np.ndarray
    max_effort: np.ndarray
    damping: np.ndarray
    dry_friction: np.ndarray
    speed_limit: np.ndarray


class BaseJoint(ABC):
    """The base of `rig`. Its position is coordinate 0, and is 0 in the middle of its range.

    Near an equilibrium every base is equivalent to a cart. So other modules state lengths in metres at the first hinge,
    and divide them by `lever_arm`. Class methods serve batches of rigs.

    Attributes:
        position_limit: Half of the range of the position. Without end stops it is only the position's scale.
        end_stop: The |position| that the base must not reach: `position_limit`, or infinity without end stops.
        is_periodic: Whether positions that differ by a whole turn are equivalent.
        is_rotating: Whether the base turns, so that its speed causes a centrifugal torque on the links.
        stiffness: Of a spring that pulls the position towards 0.
        lever_arm: The metres that the first hinge moves for one unit of position.
    """

    #: The value of the rig key `base`.
    name: ClassVar[str]
    #: The rig key of each parameter.
    range_key: ClassVar[str]
    inertia_key: ClassVar[str]
    effort_key: ClassVar[str]
    damping_key: ClassVar[str]
    dry_friction_key: ClassVar[str]
    resolution_key: ClassVar[str]
    stiffness_key: ClassVar[str | None] = None
    position_unit: ClassVar[str]
    #: The title of the position in a log.
    position_title: ClassVar[str]
    #: The unit in which reports give a small position, and its number per `position_unit`.
    report_unit: ClassVar[str]
    report_factor: ClassVar[float]
    #: What messages call the base's range.
    track_name: ClassVar[str]
    #: The arrays of a MuJoCo model that depend on the rig at this joint.
    joint_array_names: ClassVar[tuple[str, ...]] = ("dof_armature", "dof_damping", "dof_frictionloss")
    position_limit: float
    end_stop: float
    lever_arm: float
    is_periodic = False
    is_rotating = False
    stiffness = 0.0

    def __init__(self, rig: Rig) -> None:
        self.rig = rig

    @property
    def length_scale(self) -> float:
        """The mean link length, in units of position."""
        return self.rig.mean_length / self.lever_arm

    @property
    def gravity(self) -> float:
        """The rig's gravity, in units of position per s²."""
        return self.rig.gravity / self.lever_arm

    @property
    def has_end_stops(self) -> bool:
        return math.isfinite(self.end_stop)

    def get_periodic_mask(self) -> np.ndarray:
        """A column with 1 for each of `[x, θ…]` that `wrap_angles` may wrap, and otherwise 0."""
        return np.r_[float(self.is_periodic), np.ones(self.rig.links)][:, None]

    @classmethod
    def compute_stiffness(cls, rigs: RigBatch) -> np.ndarray:
        """The `stiffness` of each of `rigs`."""
        return np.zeros(len(rigs))

    @classmethod
    def compute_parameters(cls, rigs: RigBatch) -> BaseParameters:
        """A voltage drive exerts `max_effort × (action - v / max_speed)`, which is an effort and viscous friction."""
        max_speed = rigs.get_or_default("max_speed", np.inf)
        is_voltage_drive = rigs["max_voltage"] > 0
        max_effort = rigs.get_or_default(cls.effort_key, IMMOVABLE_INERTIA * rigs["max_acceleration"])
        return BaseParameters(
            rigs.get_or_default(cls.inertia_key, IMMOVABLE_INERTIA),
            max_effort,
            rigs.get_or_default(cls.damping_key, 0.0) + is_voltage_drive * max_effort / max_speed,
            rigs.get_or_default(cls.dry_friction_key, 0.0),
            np.where(is_voltage_drive, np.inf, max_speed),
        )

    @classmethod
    def compute_joint_arrays(cls, rigs: RigBatch) -> list[np.ndarray]:
        """The joint's entry in each of MuJoCo's arrays in `joint_array_names`, with one row per rig."""
        parameters = cls.compute_parameters(rigs)
        return [parameters.inertia[:, 0], parameters.damping[:, 0], parameters.dry_friction[:, 0]]

    @classmethod
    @abstractmethod
    def compute_resolution(cls, rigs: RigBatch) -> np.ndarray:
        """One count of the base's encoder in units of position, or NaN without an encoder."""

    @classmethod
    @abstractmethod
    def convert_resolution(cls, step: float) -> float:
        """The value of `resolution_key` for which one count is `step`."""

    @classmethod
    @abstractmethod
    def add_joint(cls, body: MjsBody) -> None:
        """Add the joint to a MuJoCo body whose origin is the first hinge."""

    @classmethod
    @abstractmethod
    def compute_principal_inertias(cls, transverse_inertias: np.ndarray) -> np.ndarray:
        """Each link's three principal moments of inertia for MuJoCo, along a new last axis."""

    @abstractmethod
    def compute_rigid_body_terms(
        self, inertia: np.ndarray, positions: Array, velocities: Array, weights: np.ndarray
    ) -> tuple[Array, Array]:
        """The mass matrix, and the generalized forces from velocity products and gravity.

        Args:
            inertia: The mass matrix when all links are upright.
            positions: `[x, θ…]`, one rig per column.
            velocities: `[v, ω…]`.
            weights: The gravity torque on each coordinate when its link is horizontal, as a column.
        """

    @abstractmethod
    def compute_centroidal_motion(self, state: State, inertia: np.ndarray) -> tuple[Array, Array]:
        """A position and a velocity, close to those of the base, that only the drive and friction can accelerate.

        Args:
            state: The state.
            inertia: The mass matrix when all links are upright.
        """

    @abstractmethod
    def sample_slope_directions(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """For each of `count` tilted rigs, the position at which +x points most steeply downhill."""

    @abstractmethod
    def compute_slope_forces(
        self, inertia: np.ndarray, moments: np.ndarray, positions: np.ndarray, accelerations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The effort on the base and the torque on each link from the component of gravity along a tilted base.

        Args:
            inertia: The mass matrix when all links are upright.
            moments: The first moment of each link and of all that it carries, as a column.
            positions: `[x, θ…]`, one rig per column, with x relative to the slope's direction.
            accelerations: That component for each rig, in m/s².
        """

    def compute_tip_jacobian(self, state: State) -> np.ndarray:
        """The effort on the base and the torque on each hinge from a force of 1 N towards +x on the chain's tip."""
        heights = np.array(self.rig.link_length)[:, None] * state.cos
        return np.vstack([np.full_like(state.base_position, self.lever_arm), heights[::-1].cumsum(axis=0)[::-1]])

    def locate_joints(self, state: State) -> np.ndarray:
        """The hinges and the tip of the first rig, one row `[right, back, up]` in metres each."""
        hinge, tangent = self.locate_hinge(state.base_position[0, 0])
        directions = np.outer(state.sin[:, 0], tangent) + np.outer(state.cos[:, 0], [0, 0, 1])
        return np.cumsum([hinge, *(np.array(self.rig.link_length)[:, None] * directions)], axis=0)

    @abstractmethod
    def locate_hinge(self, position: float) -> tuple[np.ndarray, np.ndarray]:
        """The first hinge as `[right, back, up]` in metres, and the unit vector along which it moves."""

    @abstractmethod
    def locate_track(self) -> np.ndarray:
        """The path of the first hinge, as the points of a polyline."""

    @abstractmethod
    def describe_position(self) -> str:
        """What coordinate 0 means, as one ASCII sentence."""


class PrismaticBase(BaseJoint):
    """A cart on a straight, level rail."""

    name = "cart"
    range_key = "rail_length"
    inertia_key = "cart_mass"
    effort_key = "motor_force"
    damping_key = "cart_friction"
    dry_friction_key = "cart_dry_friction"
    resolution_key = "position_resolution"
    position_unit = "m"
    position_title = "x"
    report_unit = "mm"
    report_factor = 1000
    track_name = "rail"
    lever_arm = 1

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.position_limit = self.end_stop = rig.half_rail

    @classmethod
    def compute_resolution(cls, rigs: RigBatch) -> np.ndarray:
        return rigs[cls.resolution_key]

    @classmethod
    def convert_resolution(cls, step: float) -> float:
        return step

    @classmethod
    def add_joint(cls, body: MjsBody) -> None:
        from mujoco import mjtJoint

        body.add_joint(type=mjtJoint.mjJNT_SLIDE, axis=[1, 0, 0])

    @classmethod
    def compute_principal_inertias(cls, transverse_inertias: np.ndarray) -> np.ndarray:
        """The links turn in one plane, so only one of the three has an effect."""
        return transverse_inertias[..., None].repeat(3, axis=-1)

    def compute_rigid_body_terms(
        self, inertia: np.ndarray, positions: Array, velocities: Array, weights: np.ndarray
    ) -> tuple[Array, Array]:
        return _compute_planar_terms(inertia, positions, velocities, weights)[:2]

    def compute_centroidal_motion(self, state: State, inertia: np.ndarray) -> tuple[Array, Array]:
        """Those of the centre of mass of the cart and the links."""
        return _compute_planar_centroid(state, inertia)

    def sample_slope_directions(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A rail has the same slope everywhere."""
        return np.zeros(count)

    def compute_slope_forces(
        self, inertia: np.ndarray, moments: np.ndarray, positions: np.ndarray, accelerations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return inertia[0, 0] * accelerations, accelerations * moments * np.cos(positions[1:])

    def locate_hinge(self, position: float) -> tuple[np.ndarray, np.ndarray]:
        return np.array([position, 0, 0]), np.array([1, 0, 0])

    def locate_track(self) -> np.ndarray:
        return np.array([[-self.position_limit, 0, 0], [self.position_limit, 0, 0]])

    def describe_position(self) -> str:
        return f"The cart's position in m, 0 in the middle of the rail, whose ends are at +-{self.position_limit:g} m."


class RevoluteBase(BaseJoint):
    """A level arm that turns about a vertical axis. The chain hinges at its tip, about the arm's own direction.

    A point of the chain that is u to the side of the arm moves as on a cart at `arm_length × φ`, and also radially at
    u φ̇. So the kinetic energy is the cart's plus `φ̇² Σ m u² / 2`, where `Σ m u² = Σij G[i, j] sin θi sin θj`.
    """

    name = "rotary"
    range_key = "arm_range"
    inertia_key = "arm_inertia"
    effort_key = "motor_torque"
    damping_key = "arm_damping"
    dry_friction_key = "arm_dry_friction"
    resolution_key = "arm_encoder_counts"
    stiffness_key = "arm_spring"
    position_unit = "rad"
    position_title = "arm_angle"
    report_unit = "°"
    report_factor = 180 / math.pi
    is_rotating = True
    track_name = "arm's range"
    joint_array_names = (*BaseJoint.joint_array_names, "jnt_pos", "jnt_stiffness")

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.lever_arm = rig.arm_length
        self.stiffness = rig.arm_spring or 0.0
        self.end_stop = math.inf if rig.arm_range is None else rig.arm_range / 2
        self.position_limit = self.end_stop if self.has_end_stops else _FREE_ARM_LIMIT
        self.is_periodic = not (self.has_end_stops or self.stiffness)

    @classmethod
    def compute_stiffness(cls, rigs: RigBatch) -> np.ndarray:
        return rigs.get_or_default("arm_spring", 0.0)[:, 0]

    @classmethod
    def compute_joint_arrays(cls, rigs: RigBatch) -> list[np.ndarray]:
        """At an angle of 0 the arm points to the front, so its axis is `arm_length` behind the first hinge."""
        return [*super().compute_joint_arrays(rigs), rigs["arm_length"] * [0, 1, 0], cls.compute_stiffness(rigs)]

    @classmethod
    def compute_resolution(cls, rigs: RigBatch) -> np.ndarray:
        return 2 * np.pi / rigs[cls.resolution_key]

    @classmethod
    def convert_resolution(cls, step: float) -> float:
        return 2 * np.pi / step

    @classmethod
    def add_joint(cls, body: MjsBody) -> None:
        body.add_joint(axis=[0, 0, 1], pos=[0, 1, 0])

    @classmethod
    def compute_principal_inertias(cls, transverse_inertias: np.ndarray) -> np.ndarray:
        """A thin link has no inertia about its own length."""
        return transverse_inertias[..., None] * [1, 1, 0]

    def compute_rigid_body_terms(
        self, inertia: np.ndarray, positions: Array, velocities: Array, weights: np.ndarray
    ) -> tuple[Array, Array]:
        mass_matrix, forces, cos, sin = _compute_planar_terms(inertia, positions, velocities, weights)
        is_base = 1.0 * (weights == 0)
        # Half of the derivative of Σ m u² by each sin θ, and then by each θ.
        sine_gradient = (inertia * (1 - is_base)) @ sin
        angle_gradient = sine_gradient * cos
        arm_rate = velocities[:1]
        arm_torque = -2 * arm_rate * (angle_gradient * velocities).sum(0)[None]
        if self.stiffness:
            arm_torque = arm_torque - self.stiffness * positions[:1]
        mass_matrix = mass_matrix + (is_base * is_base.T)[..., None] * (sine_gradient * sin).sum(0)
        return mass_matrix, forces + arm_rate**2 * angle_gradient + is_base * arm_torque

    def compute_centroidal_motion(self, state: State, inertia: np.ndarray) -> tuple[Array, Array]:
        """The velocity is the angular momentum about the axis, divided by the inertia of the hanging rig."""
        position, velocity = _compute_planar_centroid(state, inertia)
        added_inertia_fraction = ((inertia[1:, 1:] / inertia[0, 0]) @ state.sin * state.sin).sum(0)[None]
        return position, velocity + added_inertia_fraction * state.base_velocity

    def sample_slope_directions(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-np.pi, np.pi, count)

    def compute_slope_forces(
        self, inertia: np.ndarray, moments: np.ndarray, positions: np.ndarray, accelerations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """No key gives the arm's own centre of mass, so the arm counts as balanced."""
        tangential, radial = accelerations * np.cos(positions[0]), accelerations * np.sin(positions[0])
        chain_moment = self.lever_arm * (sum(self.rig.link_mass) + sum(self.rig.tip_mass))
        arm_torques = tangential * chain_moment - radial * (moments * np.sin(positions[1:])).sum(axis=0)
        return arm_torques, tangential * moments * np.cos(positions[1:])

    def locate_hinge(self, position: float) -> tuple[np.ndarray, np.ndarray]:
        """The origin is on the motor's axis."""
        cos, sin = math.cos(position), math.sin(position)
        return self.lever_arm * np.array([sin, -cos, 0]), np.array([cos, sin, 0])

    def locate_track(self) -> np.ndarray:
        angles = min(self.position_limit, np.pi) * np.linspace(-1, 1, _ARC_POINT_COUNT)
        return np.array([self.locate_hinge(angle)[0] for angle in angles])

    def describe_position(self) -> str:
        if self.has_end_stops:
            return f"The arm's angle in rad, 0 in the middle of its range, whose ends are at +-{self.end_stop:g} rad."
        return f"The arm's angle in rad, {'wrapped or not' if self.is_periodic else '0 where its spring is relaxed'}."


def _compute_planar_terms(
    inertia: np.ndarray, positions: Array, velocities: Array, weights: np.ndarray
) -> tuple[Array, Array, Array, Array]:
    """`compute_rigid_body_terms` for a cart, and then the cosines and the sines of `[0, θ…]`.

    With the cart written as a link 0 whose angle stays 0, and `inertia` as G, the equations are

    Σj G[i, j] (cos(θi - θj) q̈j + sin(θi - θj) ωj²) = weights[i] sin θi + drive and friction
    """
    is_link = weights > 0
    angles = positions * is_link
    squared_rates = (velocities * is_link) ** 2
    cos, sin = np.cos(angles), np.sin(angles)
    # The diagonal terms are constant or cancel, so exported code need not compute them.
    diagonal = inertia * np.eye(len(inertia))
    coupling = inertia - diagonal
    forces = cos * (coupling @ (sin * squared_rates)) - sin * (coupling @ (cos * squared_rates)) + weights * sin
    return coupling[..., None] * (cos[:, None] * cos + sin[:, None] * sin) + diagonal[..., None], forces, cos, sin


def _compute_planar_centroid(state: State, inertia: np.ndarray) -> tuple[Array, Array]:
    """The position and the velocity of the centre of mass of a cart with this mass matrix."""
    offsets = inertia[:1, 1:] / inertia[0, 0]
    position = state.base_position + offsets @ state.sin
    return position, state.base_velocity + offsets @ (state.cos * state.angular_velocities)


BASE_JOINTS: dict[str, type[BaseJoint]] = {base_type.name: base_type for base_type in (PrismaticBase, RevoluteBase)}


def create_base_joint(rig: Rig) -> BaseJoint:
    return BASE_JOINTS[rig.base](rig)


def get_base_type(rigs: RigBatch) -> type[BaseJoint]:
    """The class of the base, which all of `rigs` share."""
    return BASE_JOINTS[rigs.base]


def compute_base_parameters(rigs: RigBatch) -> BaseParameters:
    return get_base_type(rigs).compute_parameters(rigs)
