"""Conversions between joint angles, encoder readings and world angles. Coordinates lie along the first axis."""

from functools import cache

import numpy as np

from sb3_pendulum.model.base_joint import BaseJoint, get_base_type
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.state import Array


@cache
def _get_world_transform(coordinate_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrix of the cumulative sum over the hinges, and the world coordinates at which all readings are 0."""
    summation = np.tri(coordinate_count)
    summation[1:, 0] = 0
    return summation, np.r_[0, np.full(coordinate_count - 1, np.pi)][:, None]


def to_joint_coordinates(world: np.ndarray) -> np.ndarray:
    """From `[x, θ1…θn]` to MuJoCo's coordinates, with each angle relative to the link below. It also maps rates."""
    joints = world.copy()
    joints[2:] -= world[1:-1]
    return joints


def to_readings(positions: np.ndarray) -> np.ndarray:
    """From `[x, θ1…θn]` to the readings `[x, q1…qn]`: joint coordinates that are 0 when the chain hangs."""
    readings = to_joint_coordinates(positions)
    readings[1] -= np.pi
    return readings


def to_world_coordinates(readings: Array) -> Array:
    """The inverse of `to_readings`."""
    summation, hanging_positions = _get_world_transform(readings.shape[0])
    return summation @ readings + hanging_positions


def wrap_angles(values: Array, is_angle: np.ndarray | float = 1.0) -> Array:
    """The same angles between -π and π. Values for which `is_angle` is 0 are unchanged."""
    return values - 2 * np.pi * np.rint(values * (0.5 / np.pi * is_angle))


def wrap_position(base: BaseJoint, position: Array) -> Array:
    """The equivalent of a position of `base`, or of a difference of two, that is nearest to 0."""
    return wrap_angles(position) if base.is_periodic else position


def compute_encoder_steps(rigs: RigBatch) -> np.ndarray:
    """One count of each reading, with one column per rig. It is NaN where there is no encoder."""
    return np.hstack([get_base_type(rigs).compute_resolution(rigs), 2 * np.pi / rigs["encoder_counts"]]).T


def compute_reading_stds(rig: Rig) -> np.ndarray:
    """The standard deviation of the error in each of `[x, θ1…θn]`, from noise and quantization."""
    steps = np.nan_to_num(compute_encoder_steps(RigBatch.from_rigs([rig]))[:, 0])
    noise = np.r_[rig.position_noise, [rig.angle_noise] * rig.links]
    return np.sqrt(noise**2 + _get_world_transform(len(steps))[0] @ steps**2 / 12)
