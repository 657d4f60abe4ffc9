"""The conversion of whole recordings between a rig's raw signals and those of its model, by its calibration keys."""

from itertools import accumulate

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.calibration import apply_dead_band, compute_eccentric_fraction
from sb3_pendulum.model.rig import Rig

#: Each iteration reduces the remaining error of the eccentricity at least tenfold.
_ECCENTRICITY_ITERATIONS = 3


def apply_backlash(positions: np.ndarray, play: float) -> np.ndarray:
    """The positions of a follower that moves only as far as it must to stay within `play / 2` of `positions`."""
    if not play:
        return positions
    # Each step clips the follower to an interval. Clips compose to a clip, so a prefix scan applies.
    bounds = positions + np.array([[-play / 2], [play / 2]])
    bounds[:, 0] = positions[0]
    shift = 1
    while shift < len(positions) and (bounds[0] != bounds[1]).any():
        bounds[:, shift:] = np.clip(bounds[:, :-shift], bounds[0, shift:], bounds[1, shift:])
        shift *= 2
    return bounds[0]


def correct_angles(scaled_angles: np.ndarray, eccentricity: float) -> np.ndarray:
    """The joint angles for readings that already have their zero and scale applied."""
    angles = scaled_angles
    for _ in range(_ECCENTRICITY_ITERATIONS if eccentricity else 0):
        angles = scaled_angles - eccentricity * compute_eccentric_fraction(angles)
    return angles


def correct_commands(raw_commands: np.ndarray, rig: Rig) -> np.ndarray:
    """The commands that have the effect of `raw_commands` on a drive without a reversal, a dead band or a bias."""
    commands = np.clip(rig.motor_sign * raw_commands, -rig.max_command, rig.max_command)
    return apply_dead_band(commands, rig.dead_band) + _compute_bias_command(rig)


def to_raw_commands(commands: np.ndarray, rig: Rig) -> np.ndarray:
    """The inverse of `correct_commands`, within the drive's range and `max_slew_rate`. There is one per period."""
    commands = commands - _compute_bias_command(rig)
    commands = np.clip(commands + rig.dead_band * np.sign(commands), -rig.max_command, rig.max_command)
    if rig.max_slew_rate:
        max_change = rig.max_slew_rate * rig.period
        limited = accumulate(
            commands.tolist(),
            lambda previous, command: min(max(command, previous - max_change), previous + max_change),
            initial=0.0,
        )
        commands = np.fromiter(limited, float)[1:]
    # Adding 0 replaces -0.0, which a CSV file would show as "-0".
    return rig.motor_sign * commands + 0.0


def _compute_bias_command(rig: Rig) -> float:
    """The command that exerts `force_bias`."""
    if not rig.force_bias:
        return 0.0
    return rig.force_bias / getattr(rig, create_base_joint(rig).effort_key) * rig.max_command
