"""The live view, in MuJoCo's viewer."""

import os
import sys
import threading
import time
from collections.abc import Callable
from itertools import cycle, pairwise
from typing import TYPE_CHECKING, Protocol

import mujoco
import numpy as np
from PIL.ImageColor import getrgb

from sb3_pendulum.model.base_joint import BaseJoint, create_base_joint
from sb3_pendulum.model.inertial_parameters import LINK_RADIUS, compute_link_inertias
from sb3_pendulum.model.joint_coordinates import to_joint_coordinates
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.state import State
from sb3_pendulum.render.arm_view import (
    ARM_RADIUS,
    CAMERA_AZIMUTH_DEGREES,
    CAMERA_ELEVATION_DEGREES,
    COLUMN_COLOR,
    compute_column_size,
)
from sb3_pendulum.render.side_view import BACKGROUND_COLOR, BASE_COLOR, BASE_HALF_SIZE, LINK_COLORS, TRACK_COLOR
from sb3_pendulum.sim.mjcf import add_chain

if TYPE_CHECKING:
    from mujoco.viewer import Handle

_FRAME_SECONDS = 1 / 60
_MAX_LAG_SECONDS = 0.1
_CLOSE_TIMEOUT_SECONDS = 5
#: The camera's distance is at least the first times the track's half length, and the second times the chain's length.
_CAMERA_DISTANCE_FACTORS = (1.76, 2.86)
# The viewer's default force is several times a link's weight at the slightest drag, which no policy could resist.
_DRAG_STIFFNESS = 2
#: The radius of the links on an arm, in mean link lengths.
_THIN_LINK_RADIUS = 0.0625
_CAPSULE = mujoco.mjtGeom.mjGEOM_CAPSULE


class NoDisplayError(RuntimeError):
    """There is no display to open a window on."""


class DraggablePlant(Protocol):
    """The members of a plant that the viewer uses."""

    @property
    def period(self) -> float: ...
    @property
    def state(self) -> State: ...
    def apply_external_forces(self, forces: np.ndarray) -> None: ...


class Viewer:
    """Shows the first rig of a plant in real time, and applies the user's drags to it as forces.

    Args:
        rig: The rig to draw.
        on_key: Called with the code of each key that is pressed.
    """

    def __init__(self, rig: Rig, on_key: Callable[[int], None] | None = None) -> None:
        self.rig = rig
        self._on_key = on_key
        self._model = build_scene(rig)
        self._data = mujoco.MjData(self._model)
        self._viewer: Handle | None = None
        self._threads: set[threading.Thread] = set()
        self._next_step_time = self._frame_time = 0.0

    @property
    def is_closed(self) -> bool:
        """True once the user has closed the window."""
        return self._viewer is not None and not self._viewer.is_running()

    def show_plant(self, plant: DraggablePlant) -> None:
        """Show the state of `plant`, and sleep until its period has elapsed in real time."""
        if self._viewer is None:
            self._viewer = self._open_window()
        if self.is_closed:
            return
        data = self._data
        vectors = plant.state.to_vectors()
        now = time.perf_counter()
        with self._viewer.lock():
            data.qpos[:], data.qvel[:] = to_joint_coordinates(vectors[:, 0].reshape(2, -1).T).T
            mujoco.mj_forward(self._model, data)
            if data.xfrc_applied.any():
                forces = np.zeros((vectors.shape[1], self._model.nv))
                for body, wrench in enumerate(data.xfrc_applied):
                    mujoco.mj_applyFT(self._model, data, wrench[:3], wrench[3:], data.xipos[body], body, forces[0])
                plant.apply_external_forces(forces)
        if now - self._frame_time >= _FRAME_SECONDS:
            self._viewer.sync()
            self._frame_time = now
        # The loop catches up after a slow frame, but not after a long pause.
        self._next_step_time = max(self._next_step_time, now - _MAX_LAG_SECONDS) + plant.period
        time.sleep(max(0.0, self._next_step_time - time.perf_counter()))

    def close(self) -> None:
        if self._viewer is not None:
            self._viewer.close()
            # The process crashes if it ends while the viewer's thread still tears down its window.
            for thread in self._threads:
                thread.join(timeout=_CLOSE_TIMEOUT_SECONDS)

    def _open_window(self) -> Handle:
        if sys.platform == "darwin" and not has_display():
            raise RuntimeError("on macOS, MuJoCo's viewer needs its own launcher: use mjpython in place of python")
        if not (has_display() and _can_connect_to_display()):
            raise NoDisplayError('there is no display to open a window on: use render_mode="rgb_array" or record_video')
        from mujoco.viewer import launch_passive

        previous_threads = set(threading.enumerate())
        handle = launch_passive(
            self._model, self._data, key_callback=self._on_key, show_left_ui=False, show_right_ui=False
        )
        self._threads = set(threading.enumerate()) - previous_threads
        with handle.lock():
            aim_camera(handle.cam, self.rig)
        self._next_step_time = time.perf_counter()
        return handle


def aim_camera(camera: mujoco.MjvCamera, rig: Rig) -> None:
    """Point `camera` at the whole of `rig`, from the direction in which a video shows it."""
    base = create_base_joint(rig)
    chain_length = sum(rig.link_length)
    camera.lookat[:] = 0
    if base.is_rotating:
        camera.azimuth = 90 - CAMERA_AZIMUTH_DEGREES
        camera.elevation = -CAMERA_ELEVATION_DEGREES
        camera.distance = _CAMERA_DISTANCE_FACTORS[1] * (chain_length + base.lever_arm / 2)
    else:
        camera.azimuth = 90
        camera.elevation = 0
        camera.distance = np.multiply(_CAMERA_DISTANCE_FACTORS, [base.position_limit, chain_length]).max()


def has_display() -> bool:
    if sys.platform == "darwin":
        # There, MuJoCo's viewer only opens under its own launcher.
        return "MJPYTHON_BIN" in os.environ
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _can_connect_to_display() -> bool:
    """Return whether GLFW initializes. If it does not, MuJoCo's viewer would exit the process."""
    if sys.platform != "linux":
        return True
    import glfw

    # glfw would otherwise report its failure as a warning of several lines.
    previous_reporting = glfw.ERROR_REPORTING
    glfw.ERROR_REPORTING = "ignore"
    is_connected = glfw.init()
    glfw.ERROR_REPORTING = previous_reporting
    return bool(is_connected)


def build_scene(rig: Rig) -> mujoco.MjModel:
    """Return a model of `rig` with geometry to show and to drag. It is never stepped."""
    base = create_base_joint(rig)
    links = compute_link_inertias(RigBatch.from_rigs([rig]))
    spec = mujoco.MjSpec()
    spec.modelname = "FurutaSwingup" if base.is_rotating else "CartPoleSwingup"
    spec.option.disableflags = mujoco.mjtDisableBit.mjDSBL_CONTACT
    spec.visual.headlight.ambient = [0.5] * 3
    spec.visual.map.stiffness = _DRAG_STIFFNESS
    sky_color = _convert_color(BACKGROUND_COLOR)[:3]
    spec.add_texture(
        name="sky",
        type=mujoco.mjtTexture.mjTEXTURE_SKYBOX,
        builtin=mujoco.mjtBuiltin.mjBUILTIN_FLAT,
        rgb1=sky_color,
        rgb2=sky_color,
        width=8,
        height=8,
    )
    base_body, *link_bodies = add_chain(spec, type(base), rig.link_length, has_base_body=True)
    if base.is_rotating:
        _add_arm_geoms(spec, base_body, base)
    else:
        _add_cart_geoms(spec, base_body, base)
    radius = _THIN_LINK_RADIUS * rig.mean_length if base.is_rotating else LINK_RADIUS
    for body, mass, length, tip_mass, color in zip(
        link_bodies, links.mass[0], rig.link_length, rig.tip_mass, cycle(LINK_COLORS), strict=False
    ):
        ends = [0, 0, 0, 0, 0, length]
        body.add_geom(type=_CAPSULE, fromto=ends, size=[radius, 0, 0], mass=mass, rgba=_convert_color(color))
        if tip_mass:
            body.add_geom(pos=[0, 0, length], size=[1.6 * radius, 0, 0], mass=0, rgba=_convert_color(BASE_COLOR))
    return spec.compile()


def _add_cart_geoms(spec: mujoco.MjSpec, base_body: mujoco.MjsBody, base: BaseJoint) -> None:
    """The rail and the cart lie behind the plane of the links."""
    unit = base.rig.mean_length
    offset = np.array([0, unit / 4, 0])
    _add_track_geoms(spec, base.locate_track() + offset, unit / 40)
    base_body.add_geom(
        type=mujoco.mjtGeom.mjGEOM_BOX,
        pos=offset,
        size=unit * np.array([BASE_HALF_SIZE[0], 1 / 8, BASE_HALF_SIZE[1]]),
        mass=getattr(base.rig, base.inertia_key) or 1,
        rgba=_convert_color(BASE_COLOR),
    )


def _add_arm_geoms(spec: mujoco.MjSpec, base_body: mujoco.MjsBody, base: BaseJoint) -> None:
    """The motor's axis passes through the world's origin."""
    unit = base.rig.mean_length
    hinge = base.locate_hinge(0)[0]
    base_body.pos = hinge
    base_body.joints[0].pos = -hinge
    _add_track_geoms(spec, base.locate_track(), unit / 80)
    radius, height = compute_column_size(base.lever_arm, base.rig.link_length)
    spec.worldbody.add_geom(
        type=mujoco.mjtGeom.mjGEOM_CYLINDER,
        fromto=[0, 0, -height, 0, 0, 0],
        size=[radius, 0, 0],
        rgba=_convert_color(COLUMN_COLOR),
    )
    base_body.add_geom(
        type=_CAPSULE, fromto=[0, 0, 0, *-hinge], size=[ARM_RADIUS * unit, 0, 0], rgba=_convert_color(BASE_COLOR)
    )


def _add_track_geoms(spec: mujoco.MjSpec, points: np.ndarray, radius: float) -> None:
    for start, end in pairwise(points):
        ends = [*start, *end]
        spec.worldbody.add_geom(type=_CAPSULE, fromto=ends, size=[radius, 0, 0], rgba=_convert_color(TRACK_COLOR))


def _convert_color(color: str) -> list[float]:
    return [channel / 255 for channel in (*getrgb(color), 255)]
