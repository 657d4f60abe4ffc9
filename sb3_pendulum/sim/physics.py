"""Many rigs, stepped together by `mujoco.rollout`.

On so small a mechanism, most of the time of an `mj_step` is fixed cost. So up to 64 rigs share one model, a *pack*,
and `rollout` iterates over the packs.
"""

import copy
import logging
import math
from functools import lru_cache

import mujoco
import numpy as np
from mujoco.rollout import Rollout

from sb3_pendulum.model.joint_coordinates import to_joint_coordinates
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sim.mjcf import PackLayout, PackWriter, build_pack

MAX_PACK_SIZE = 64
#: No position or velocity of a valid simulation comes near this, in SI units.
DIVERGENCE_THRESHOLD = 1e4
_APPLIED_FORCE = int(mujoco.mjtState.mjSTATE_QFRC_APPLIED)

type _PickledPhysics = tuple[PackLayout, list[mujoco.MjModel], tuple[int, int, int, int], np.ndarray, np.ndarray]

# By default, MuJoCo writes its warnings to a file in the working directory. This callback is deprecated in C, but
# MuJoCo 4.2 has no Python binding for its successor, mju_setLogHandler, and MjLogConfig cannot forward to a logger.
if mujoco.get_mju_user_warning() is None:
    mujoco.set_mju_user_warning(logging.getLogger("mujoco").warning)


@lru_cache(maxsize=16)
def _build_uniform_pack(size: int, layout: PackLayout, rig_row: bytes) -> mujoco.MjModel:
    """A pack whose rigs all have the parameters in this row of a `RigBatch`."""
    model = copy.copy(build_pack(size, layout))
    rigs = RigBatch(layout.link_count, np.tile(np.frombuffer(rig_row), (size, 1)), layout.base_type.name)
    PackWriter(layout).write_rigs([model], np.zeros(size, dtype=int), np.arange(size), rigs)
    return model


class Physics:
    """The true motion of many rigs.

    Args:
        rigs: One row per rig.
        period: The seconds that one call of `step` simulates.
        substeps: The RK4 steps in that period.
        threads: The threads that share the packs.

    Attributes:
        coordinates: `[x, θ1…θn]` in world angles, then their velocities, shaped `(2, 1 + links, count)`. Rigs lie along
            the last axis so that each quantity is contiguous.
        efforts: The drive's effort during each substep of the next period, shaped `(substeps, count)`.
    """

    def __init__(self, rigs: RigBatch, period: float, substeps: int, threads: int = 1) -> None:
        count = len(rigs)
        gravity = rigs["gravity"][:, 0]
        threads = min(threads, count)
        # Gravity belongs to a whole model, so rigs that differ in it cannot share one.
        pack_count = count if np.ptp(gravity) else threads * math.ceil(count / threads / MAX_PACK_SIZE)
        pack_size = math.ceil(count / pack_count)
        self._layout = PackLayout.from_rigs(rigs)
        first_row = rigs.values[0].tobytes()
        is_uniform = rigs.values.tobytes() == first_row * count
        template = _build_uniform_pack(pack_size, self._layout, first_row)
        self._models = [copy.copy(template) for _ in range(1 if is_uniform else pack_count)]
        for pack_index, model in enumerate(self._models):
            # Friction that can stop a joint within a step does so with the time constant of half a step.
            model.opt.timestep = model.dof_solref[:, 0] = period / substeps
            model.opt.gravity[2] = -gravity[min(pack_index * pack_size, count - 1)]
        if is_uniform:
            # The packs share one model until `set_rigs` makes them differ.
            self._models *= pack_count
        self._allocate_buffers(count, pack_size, substeps, threads)
        if not is_uniform:
            self.set_rigs(np.arange(count), rigs)

    def _allocate_buffers(self, count: int, pack_size: int, substeps: int, threads: int) -> None:
        self._count, self._pack_size, self._substeps = count, pack_size, substeps
        self._data = [mujoco.MjData(self._models[0]) for _ in range(threads)]
        self._rollout = Rollout(nthread=threads if threads > 1 else 0)
        self._writer: PackWriter | None = None
        pack_count = len(self._models)
        joint_count = 1 + self._layout.link_count
        self._initial_state = np.zeros((pack_count, 1 + 2 * pack_size * joint_count))
        self._trajectory = np.zeros((pack_count, substeps, self._initial_state.shape[1]))
        self._control = np.zeros((pack_count, substeps, pack_size * joint_count))
        # Views of those three arrays. The last pack may end in unused slots, which stay at rest.
        self._final_state = self._trajectory[:, -1, 1:]
        self._initial_joints = self._initial_state[:, 1:].reshape(pack_count, 2, pack_size, joint_count)
        self._final_joints = self._final_state.reshape(pack_count, 2, pack_size, joint_count)
        self._joint_forces = self._control.reshape(pack_count, substeps, pack_size, joint_count)
        self._base_forces = self._joint_forces[..., 0].transpose(1, 0, 2)

        padded_efforts = np.zeros((substeps, pack_count * pack_size))
        self._packed_efforts = padded_efforts.reshape(substeps, pack_count, pack_size)
        padded = self._padded_coordinates = np.zeros((2, joint_count, pack_count * pack_size))
        self._packed_coordinates = padded.reshape(2, joint_count, pack_count, pack_size).transpose(2, 0, 3, 1)
        self._adjacent_links = [(padded[:, index], padded[:, index - 1]) for index in range(2, joint_count)]
        self.coordinates = padded[..., :count]
        self.efforts = padded_efforts[:, :count]

    def __getstate__(self) -> _PickledPhysics:
        # Threads and array views cannot be copied, so `__setstate__` creates them again.
        sizes = (self._count, self._pack_size, self._substeps, len(self._data))
        return self._layout, self._models, sizes, self._initial_state, self._padded_coordinates

    def __setstate__(self, pickled: _PickledPhysics) -> None:
        self._layout, self._models, sizes, initial_state, padded_coordinates = pickled
        self._allocate_buffers(*sizes)
        self._initial_state[...] = initial_state
        self._padded_coordinates[...] = padded_coordinates

    def reset_states(self, indices: np.ndarray, states: np.ndarray) -> None:
        """Set the rigs with these `indices` to `states`, one row `[x, θ…, v, ω…]` each."""
        world = states.reshape(len(indices), 2, -1)
        self.coordinates[..., indices] = world.transpose(1, 2, 0)
        self._initial_joints[indices // self._pack_size, :, indices % self._pack_size] = to_joint_coordinates(world.T).T

    def set_rigs(self, indices: np.ndarray, rigs: RigBatch) -> None:
        """Give the rigs with these ascending `indices` the masses, lengths and friction of `rigs`, one row each."""
        if self._writer is None:
            self._writer = PackWriter(self._layout)
            if self._models[0] is self._models[-1]:
                self._models[1:] = map(copy.copy, self._models[1:])
        self._writer.write_rigs(self._models, indices // self._pack_size, indices % self._pack_size, rigs)

    def step(self, external_forces: np.ndarray | None = None) -> np.ndarray | None:
        """Simulate one period under `efforts`.

        Args:
            external_forces: Further generalized forces on the base and the hinges, shaped `(count, 1 + links)`.

        Returns:
            A mask of the rigs that diverged, which are reset to hanging rest, or None if none did.
        """
        self._base_forces[...] = self._packed_efforts
        if external_forces is not None:
            pack_indices, slots = np.divmod(np.arange(self._count), self._pack_size)
            self._joint_forces[pack_indices, :, slots] += external_forces[:, None]
        diverged = None if self._run_rollout() else self._repeat_without_diverged()
        if external_forces is not None:
            self._control.fill(0)
        self._initial_joints[...] = self._packed_coordinates[...] = self._final_joints
        # `to_world_coordinates` in place, on views that are made once.
        for link, link_below in self._adjacent_links:
            link += link_below
        return diverged

    def _run_rollout(self) -> bool:
        """Fill the trajectory, and return whether all of it is valid."""
        self._rollout.rollout(
            self._models,
            self._data,
            self._initial_state,
            self._control,
            control_spec=_APPLIED_FORCE,
            skip_checks=True,
            nstep=self._substeps,
            state=self._trajectory,
        )
        # A pack that MuJoCo stopped early keeps the diverged values that stopped it, so this detects that too.
        return np.maximum.reduce(np.abs(self._final_state), axis=None) < DIVERGENCE_THRESHOLD

    def _repeat_without_diverged(self) -> np.ndarray:
        """A diverged rig can stop its whole pack, so reset it to hanging rest and repeat the step."""
        diverged = np.zeros((len(self._models), self._pack_size), dtype=bool)
        hanging_joints = np.zeros((2, 1 + self._layout.link_count))
        hanging_joints[0, 1] = np.pi
        while True:
            is_invalid = ~(np.abs(self._final_joints) < DIVERGENCE_THRESHOLD).all(axis=(1, 3))
            if (is_invalid & diverged).any():
                raise FloatingPointError("the simulation diverges even at rest: raise physics_steps or lower friction")
            diverged |= is_invalid
            pack_indices, slots = np.nonzero(is_invalid)
            self._initial_joints[pack_indices, :, slots] = hanging_joints
            self._joint_forces[pack_indices, :, slots] = 0
            if self._run_rollout():
                return diverged.ravel()[: self._count]

    def close(self) -> None:
        """End the threads. SB3's checker steps an env after closing it, so `step` continues to work without them."""
        self._rollout.close()
        self._rollout = Rollout(nthread=0)
        self._data = self._data[:1]
