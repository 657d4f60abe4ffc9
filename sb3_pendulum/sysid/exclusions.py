"""The time ranges of a log that no model explains. They are left out of the fit."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_propagation, maximum_filter1d

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.sysid.equations import RecordedMotion
from sb3_pendulum.sysid.least_squares import STD_PER_MEDIAN, compute_raw_gravity
from sb3_pendulum.sysid.log_cleaning import CleanLog
from sb3_pendulum.sysid.parameters import FitModel

#: The tolerance of a residual is the sum of these multiples of the residuals' standard deviation, of the recorded
#: acceleration nearby, and of the acceleration of gravity.
_STD_TOLERANCE = 5
_ACCELERATION_TOLERANCE = 0.1
_GRAVITY_TOLERANCE = 0.015
#: The last one for a chain at rest, which dry friction can hold away from the vertical.
_REST_GRAVITY_TOLERANCE = 0.15
_NEARBY_WINDOW_COUNT = 9
#: A link is held if its residual is this multiple of the recorded acceleration nearby.
_HELD_RATIO = 4
#: Faster motion has larger residuals. So a segment has its own standard deviation, up to this multiple of the fit's.
_MAX_STD_RATIO = 3
#: Ranges that are closer than this are merged, and each excludes the windows this close to it.
_MERGE_SECONDS = 0.5
_PADDING_SECONDS = 0.1
#: From this fraction of the distance to an end stop, the base is at it.
_END_STOP_FRACTION = 0.95


class Cause(StrEnum):
    """The likely cause of an exclusion, in the words of the report."""

    STALE_SAMPLE = "a stale first sample"
    LINKS = "a hand or an obstacle on a link, or bad readings"
    SLIP = "an angle jumps, as when an encoder slips"
    END_STOP = "the base is at an end stop"
    DEAD_DRIVE = "the drive does not respond, or the base is blocked"
    DRIVE = "the base does not follow the commands"


class Exclusion(NamedTuple):
    """A part of a recording that was left out of the fit.

    Attributes:
        log_index: The recording's index, from 0.
        start_time: In seconds since its first sample.
        stop_time: Likewise.
        cause: If it concerns only the drive, the links were still fitted to this part.
    """

    log_index: int
    start_time: float
    stop_time: float
    cause: Cause


class WindowTable(NamedTuple):
    """One column for each window of all logs, in order.

    Attributes:
        log_indices: The window's log.
        times: The time of its centre.
        readings: The corrected `[x, θ1]`.
        is_base_moving: Whether x changes in it.
        is_usable: Whether the drive's equation, and the links', would be fitted to it. Rest and a held link are not.
        is_unexplained: Whether the residual of each exceeds its tolerance.
    """

    log_indices: np.ndarray
    times: np.ndarray
    readings: np.ndarray
    is_base_moving: np.ndarray
    is_usable: np.ndarray
    is_unexplained: np.ndarray

    def list_explained_logs(self) -> list[int]:
        """The logs that have more explained motion of the links than unexplained."""
        votes = np.bincount(self.log_indices, self.is_usable[1] * np.where(self.is_unexplained[1], -1, 1))
        return np.flatnonzero(votes > 0).tolist()

    def compute_unexplained_fraction(self) -> float:
        """The largest fraction among the drive's windows, and the links' with the base moving and at rest."""
        groups = [(0, True), (1, self.is_base_moving), (1, ~self.is_base_moving)]
        outcomes = [self.is_unexplained[row, self.is_usable[row] & mask] for row, mask in groups]
        # A group that is a small part of the motion, such as a push on the base, may be unexplained as a whole.
        min_count = self.is_usable[1].sum() / 5
        return max(outcome.sum() / max(len(outcome), min_count, 1) for outcome in outcomes)


def find_held_windows(motion: RecordedMotion, model: FitModel) -> np.ndarray:
    """A mask of the windows in which a link hardly accelerates although it should fall. A rough `model` suffices."""
    gravity = compute_raw_gravity(model.rig)[1:, None]
    residuals = np.abs(motion.compute_residuals(model))[1:]
    accelerations = _measure_nearby_accelerations(motion, model)[1:]
    is_held = (residuals > np.maximum(_HELD_RATIO * accelerations, _REST_GRAVITY_TOLERANCE * gravity)).any(axis=0)
    # A lift starts at small angles, which a rough model cannot tell from a zero offset.
    is_slow = (_HELD_RATIO * accelerations < _REST_GRAVITY_TOLERANCE * gravity).all(axis=0)
    return binary_propagation(is_held, mask=is_held | is_slow)


def _measure_nearby_accelerations(motion: RecordedMotion, model: FitModel) -> np.ndarray:
    """The peak acceleration of the base, and of any link, around each window, in the units of the residuals."""
    accelerations = np.abs(motion.average_windows(motion.compute_kinematics(model).accelerations))
    accelerations[1:] = accelerations[1:].max(axis=0)
    accelerations /= np.abs([model.rig.position_scale, *model.rig.angle_scale])[:, None]
    return maximum_filter1d(accelerations, _NEARBY_WINDOW_COUNT)


def classify_windows(motions: Sequence[RecordedMotion], model: FitModel, residual_stds: np.ndarray) -> WindowTable:
    """Compare the residuals of `model` on all `motions` with their tolerances."""
    tables = [_classify_motion(motion, model, residual_stds) for motion in motions]
    return WindowTable(*(np.concatenate(columns, axis=-1) for columns in zip(*tables, strict=True)))


def _classify_motion(motion: RecordedMotion, model: FitModel, residual_stds: np.ndarray) -> WindowTable:
    rig = model.rig
    kinematics = motion.compute_kinematics(model)
    residuals = np.abs(motion.compute_residuals(model))
    accelerations = _measure_nearby_accelerations(motion, model)
    local_stds = STD_PER_MEDIAN * np.median(residuals, axis=1)
    tolerances = (
        _STD_TOLERANCE * np.clip(local_stds, residual_stds, _MAX_STD_RATIO * residual_stds)[:, None]
        + _ACCELERATION_TOLERANCE * accelerations
        + np.where(motion.is_moving, _GRAVITY_TOLERANCE, _REST_GRAVITY_TOLERANCE) * compute_raw_gravity(rig)[:, None]
    )
    is_exceeded = residuals > tolerances
    is_held = (residuals > np.maximum(tolerances, _HELD_RATIO * accelerations))[1:].any(axis=0)
    is_drive_valid = motion.select_drive_windows(model)
    table = WindowTable(
        log_indices=motion.log_indices,
        times=motion.times,
        readings=kinematics.positions[:2, motion.centres],
        is_base_moving=motion.is_base_moving,
        is_usable=np.array([is_drive_valid & motion.is_base_moving, motion.is_moving & ~is_held]),
        is_unexplained=np.array([is_exceeded[0] & is_drive_valid, is_exceeded[1:].any(axis=0)]),
    )
    motion.clear_caches()
    return table


def find_exclusions(table: WindowTable, model: FitModel) -> list[Exclusion]:
    """Merge the unexplained windows to ranges."""
    exclusions = []
    time_scale = model.rig.time_scale
    end_stop_position = _END_STOP_FRACTION * create_base_joint(model.rig).end_stop
    # A range of the links excludes the drive too.
    for is_link_row, mask in [(True, table.is_unexplained[1]), (False, table.is_unexplained[0])]:
        indices = np.flatnonzero(mask if is_link_row else mask & ~table.is_unexplained[1])
        is_new_range = np.abs(np.diff(table.times[indices])) > _MERGE_SECONDS * time_scale
        is_new_range |= np.diff(table.log_indices[indices]) != 0
        for windows in np.split(indices, 1 + np.flatnonzero(is_new_range)) if len(indices) else []:
            if is_link_row:
                cause = Cause.LINKS
            elif np.abs(table.readings[0, windows]).max() > end_stop_position:
                cause = Cause.END_STOP
            else:
                cause = Cause.DRIVE if table.is_base_moving[windows].mean() > 0.8 else Cause.DEAD_DRIVE
            padding = _PADDING_SECONDS * time_scale
            start_time, stop_time = table.times[windows].min() - padding, table.times[windows].max() + padding
            # The first window of a log is a little after its first sample.
            start_time = 0.0 if 0 <= start_time < 2 * padding else start_time
            exclusions.append(Exclusion(int(table.log_indices[windows[0]]), float(start_time), float(stop_time), cause))
    return exclusions


def list_dropped_ranges(logs: Sequence[CleanLog]) -> list[Exclusion]:
    """The parts that were dropped before the fit."""
    stale = [Exclusion(index, 0, 0, Cause.STALE_SAMPLE) for index, log in enumerate(logs) if log.has_stale_sample]
    return stale + [Exclusion(index, *log.slip_range, Cause.SLIP) for index, log in enumerate(logs) if log.slip_range]


def mask_excluded_windows(motion: RecordedMotion, exclusions: Sequence[Exclusion]) -> np.ndarray:
    """A mask of the windows that are excluded for the drive's equation, and one for the links'."""
    is_excluded = np.zeros((2, len(motion.times)), bool)
    for log_index, start_time, stop_time, cause in exclusions:
        is_inside = (motion.log_indices == log_index) & (start_time <= motion.times) & (motion.times <= stop_time)
        is_excluded[: 2 if cause is Cause.LINKS else 1] |= is_inside
    return is_excluded
