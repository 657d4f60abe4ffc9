"""MuJoCo models. A *pack* is one model that holds many rigs, as separate kinematic trees."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import mujoco
import numpy as np

from sb3_pendulum.model.base_joint import BaseJoint, get_base_type
from sb3_pendulum.model.inertial_parameters import compute_link_inertias
from sb3_pendulum.model.rig_batch import RigBatch

# With AUTORESET, MuJoCo would reset a diverged model to upright, which would count as a success.
_DISABLED_STAGES = ("CONTACT", "SENSOR", "WARMSTART", "ISLAND", "ACTUATION", "AUTORESET", "REFSAFE")
_LINK_ARRAYS = ("body_mass", "body_inertia", "body_ipos", "body_pos", "dof_damping", "dof_frictionloss")
#: The arrays that `mj_setConst` derives from the others.
DERIVED_ARRAYS = ("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0")
_SOLVER_ITERATIONS = 30
_SOLVER_TOLERANCE = 1e-14
#: The constraint impedance of dry friction. Close to 1, a joint in stiction does not creep.
_FRICTION_IMPEDANCE = 0.9999


class PackLayout(NamedTuple):
    """The structure that the rigs of a pack share.

    Dry friction is MuJoCo's `frictionloss`, which triples the time of a step. Drag is quadratic damping on a tendon
    that sums the hinge angles to a link's world angle. A pack has each only if a rig needs it.
    """

    base_type: type[BaseJoint]
    link_count: int
    has_dry_friction: bool
    has_drag: bool
    has_spring: bool

    @classmethod
    def from_rigs(cls, rigs: RigBatch) -> PackLayout:
        base_type = get_base_type(rigs)
        has_dry_friction = (rigs[base_type.dry_friction_key] > 0).any() or rigs["hinge_dry_friction"].any()
        has_spring = base_type.compute_stiffness(rigs).any()
        return cls(base_type, rigs.links, bool(has_dry_friction), bool(rigs["link_drag"].any()), bool(has_spring))


def add_chain(
    spec: mujoco.MjSpec, base_type: type[BaseJoint], lengths: Sequence[float], has_base_body: bool = False
) -> list[mujoco.MjsBody]:
    """Add one rig's bodies and joints to `spec`, and return the bodies from the base outwards.

    Without `has_base_body`, the base is only a joint of the first link, and its inertia is that joint's armature.
    """
    bodies = [spec.worldbody.add_body()]
    base_type.add_joint(bodies[0])
    for index, offset in enumerate([0, *lengths[:-1]]):
        if index or has_base_body:
            bodies.append(bodies[-1].add_body(pos=[0, 0, offset]))
        bodies[-1].add_joint(axis=[0, 1, 0])
    return bodies


@lru_cache(maxsize=16)
def build_pack(rig_count: int, layout: PackLayout) -> mujoco.MjModel:
    """A pack whose masses and lengths are placeholders, for `PackWriter` to overwrite."""
    spec = mujoco.MjSpec()
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_RK4
    spec.option.solver = mujoco.mjtSolver.mjSOL_PGS
    spec.option.iterations = _SOLVER_ITERATIONS
    spec.option.tolerance = _SOLVER_TOLERANCE
    spec.option.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE
    optional_stages = {"CONSTRAINT": layout.has_dry_friction, "SPRING": layout.has_spring}
    stages = [*_DISABLED_STAGES, *(stage for stage, is_needed in optional_stages.items() if not is_needed)]
    spec.option.disableflags = sum(int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{stage}")) for stage in stages)
    spec.default.joint.frictionloss = float(layout.has_dry_friction)
    spec.default.joint.solimp_friction[:2] = _FRICTION_IMPEDANCE
    for rig_index in range(rig_count):
        # Distinct placeholders keep the compiler from treating frames as coincident.
        for link_index, body in enumerate(add_chain(spec, layout.base_type, [2.0] * layout.link_count)):
            body.mass = 1
            body.ipos = [0, 0, 1]
            body.inertia = [1, 1, 1]
            body.explicitinertial = True
            if layout.has_drag:
                body.joints[-1].name = f"{rig_index}.{link_index}"
                tendon = spec.add_tendon(damping=[0, 1, 0])
                for hinge_index in range(link_index + 1):
                    tendon.wrap_joint(f"{rig_index}.{hinge_index}", 1)
    return spec.compile()


class PackWriter:
    """Writes the parameters of rigs into packs.

    `mj_setConst` takes a millisecond on a whole pack, so it runs on a model of one rig, whose arrays are then copied.
    """

    def __init__(self, layout: PackLayout) -> None:
        self._layout = layout
        self._single_model = copy.copy(build_pack(1, layout))
        self._data = mujoco.MjData(self._single_model)
        drag_arrays = ("tendon_dampingpoly",) if layout.has_drag else ()
        inputs = tuple(dict.fromkeys(_LINK_ARRAYS + drag_arrays + layout.base_type.joint_array_names))
        derived = (*DERIVED_ARRAYS, "tendon_invweight0") if layout.has_drag else DERIVED_ARRAYS
        self._array_names = inputs + derived
        self._input_count = len(inputs)
        self._single_views = self._create_views(self._single_model)
        self._pack_views: dict[int, list[np.ndarray]] = {}

    def write_rigs(
        self, models: list[mujoco.MjModel], pack_indices: np.ndarray, slots: np.ndarray, rigs: RigBatch
    ) -> None:
        """Write each of `rigs` into its slot of its pack. `pack_indices` ascends."""
        # A fit simulates each rig many times in a row, so runs of equal rows are computed once.
        bits = rigs.values.view(np.int64)
        is_new = np.r_[True, (bits[1:] != bits[:-1]).any(axis=1)]
        if is_new.all():
            arrays = self._compute_arrays(rigs)
        else:
            arrays = [array[is_new.cumsum() - 1] for array in self._compute_arrays(rigs.select_rows(is_new))]
        boundaries = np.searchsorted(pack_indices, np.arange(len(models) + 1)).tolist()
        for pack_index in dict.fromkeys(pack_indices.tolist()):
            if pack_index not in self._pack_views:
                self._pack_views[pack_index] = self._create_views(models[pack_index])
            rows = slice(boundaries[pack_index], boundaries[pack_index + 1])
            pack_slots = slots[rows]
            for view, values in zip(self._pack_views[pack_index], arrays, strict=True):
                view[pack_slots] = values[rows]

    def _create_views(self, model: mujoco.MjModel) -> list[np.ndarray]:
        """Views of the model's arrays with one row per rig. They omit body 0, which is the world."""
        rig_count = model.nv // self._single_model.nv
        arrays = (getattr(model, name)[1 if name.startswith("body") else 0 :] for name in self._array_names)
        return [array.reshape(rig_count, -1, *array.shape[1:]) for array in arrays]

    def _compute_arrays(self, rigs: RigBatch) -> list[np.ndarray]:
        links = compute_link_inertias(rigs)
        base_type = self._layout.base_type
        arrays = [np.zeros((len(rigs), *view.shape[1:])) for view in self._single_views]
        by_name = dict(zip(self._array_names, arrays, strict=True))
        by_name["body_mass"][:] = links.mass
        by_name["body_inertia"][:] = base_type.compute_principal_inertias(links.inertia)
        by_name["body_ipos"][..., 2] = links.com
        by_name["body_pos"][:, 1:, 2] = links.length[:, :-1]
        by_name["dof_damping"][:, 1:] = rigs["hinge_damping"]
        by_name["dof_frictionloss"][:, 1:] = rigs["hinge_dry_friction"]
        if self._layout.has_drag:
            by_name["tendon_dampingpoly"][..., 0] = rigs["link_drag"]
        for name, values in zip(base_type.joint_array_names, base_type.compute_joint_arrays(rigs), strict=True):
            by_name[name][:, 0] = values
        pairs = list(zip(self._single_views, arrays, strict=True))
        for row in range(len(rigs)):
            for view, values in pairs[: self._input_count]:
                view[0] = values[row]
            mujoco.mj_setConst(self._single_model, self._data)
            for view, values in pairs[self._input_count :]:
                values[row] = view[0]
        return arrays
