"""Random initial states, one row `[x, θ…, v, ω…]` each."""

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig

#: The standard deviation of every coordinate and velocity that has no other distribution, in SI units.
_NOISE_STD = 0.01
#: The half-widths of the uniform distributions.
_HANGING_TILT_DEGREES = 5
_HANGING_BEND_DEGREES = 1
_UPRIGHT_TILT_DEGREES = 2
_UPRIGHT_RATE = 0.2  # rad/s
_EQUILIBRIUM_TILT_DEGREES = 0.5
_EQUILIBRIUM_POSITION_FRACTION = 0.2
_ARBITRARY_POSITION_FRACTION = 0.5
_ARBITRARY_RATE = 3  # rad/s


def sample_swingup_states(
    link_count: int,
    count: int,
    rng: np.random.Generator,
    upright_probability: np.ndarray | float = 0.0,
    upright_scale: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Near hanging rest, or with `upright_probability` near upright rest, with errors scaled by `upright_scale`."""
    states = rng.normal(0, _NOISE_STD, (count, 2, 1 + link_count))
    samples = rng.uniform(-1, 1, (count, 2 + 2 * link_count))
    is_upright = samples[:, :1] < 2 * upright_probability - 1
    tilts, angles, rates = samples[:, 1:2], samples[:, 2 : 2 + link_count], samples[:, 2 + link_count :]
    hanging_angles = 180 + _HANGING_TILT_DEGREES * tilts + _HANGING_BEND_DEGREES * angles
    states[:, 0, 1:] = np.radians(np.where(is_upright, _UPRIGHT_TILT_DEGREES * upright_scale * angles, hanging_angles))
    np.copyto(states[:, 1, 1:], _UPRIGHT_RATE * upright_scale * rates, where=is_upright)
    return states.reshape(count, -1)


def sample_equilibrium_states(
    position_limit: float | np.ndarray, equilibria: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Near rest at each row of `equilibria`."""
    count, link_count = equilibria.shape
    states = rng.normal(0, _NOISE_STD, (count, 2, 1 + link_count))
    positions = rng.uniform(-_EQUILIBRIUM_POSITION_FRACTION, _EQUILIBRIUM_POSITION_FRACTION, count)
    tilts = rng.uniform(-_EQUILIBRIUM_TILT_DEGREES, _EQUILIBRIUM_TILT_DEGREES, equilibria.shape)
    states[:, 0, 0] = positions * position_limit
    states[:, 0, 1:] = np.pi * (equilibria < 0) + np.radians(tilts)
    return states.reshape(count, -1)


def sample_arbitrary_states(rig: Rig, count: int, rng: np.random.Generator) -> np.ndarray:
    """Any pose of turning links, with the base at rest."""
    max_position = _ARBITRARY_POSITION_FRACTION * create_base_joint(rig).position_limit
    half_widths = np.repeat([max_position, np.pi, 0, _ARBITRARY_RATE], [1, rig.links, 1, rig.links])
    return rng.uniform(-1, 1, (count, len(half_widths))) * half_widths
