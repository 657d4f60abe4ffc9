"""Resampling of a log's irregular samples to segments on a uniform time grid."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.ndimage import convolve1d
from scipy.signal import savgol_coeffs, savgol_filter

from sb3_pendulum.model.joint_coordinates import to_joint_coordinates
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.log_reader import Columns, list_angle_names

#: The grid points of a segment, without its margins. Long logs are subsampled by whole segments.
SEGMENT_POINTS = 1200
#: The grid points at each end of a segment that only support the windows between them.
MARGIN_POINTS = 30
#: A log with this many control periods between its samples lacks some commands, and they are interpolated.
MIN_DECIMATION = 1.5
_DERIVATIVE_POINTS = 13
_DERIVATIVE_DEGREE = 6


@dataclass(frozen=True, eq=False)
class Segment:
    """A contiguous part of a log, with raw signals.

    Attributes:
        log_index: The index of the log among those of the fit.
        start_time: The seconds since the log's first sample.
        step: The seconds between grid points.
        readings: `[x, q1…qn]`, unwrapped, with one column per grid point.
        command_times: The seconds from `start_time` at which each of `commands` was sent. The first is 0.
        commands: Those of the log's own samples. They are 0 if the log has none.
        is_driven: Whether the log has commands.
    """

    log_index: int
    start_time: float
    step: float
    readings: np.ndarray
    command_times: np.ndarray
    commands: np.ndarray
    is_driven: bool

    def __len__(self) -> int:
        return self.readings.shape[1]

    def slice_points(self, start: int, stop: int) -> Segment:
        first, last = np.searchsorted(self.command_times, [start * self.step, stop * self.step], side="right")
        return replace(
            self,
            start_time=self.start_time + start * self.step,
            readings=self.readings[:, start:stop],
            command_times=np.maximum(self.command_times[first - 1 : last] - start * self.step, 0),
            commands=self.commands[first - 1 : last],
        )


def compute_grid_step(rig: Rig) -> float:
    """The seconds between grid points."""
    return 0.005 * min(rig.time_scale, 1.5)


def to_world_increments(joint_increments: np.ndarray) -> np.ndarray:
    """The inverse of `to_joint_coordinates`, for rates, accelerations and offsets of the readings."""
    return np.linalg.inv(to_joint_coordinates(np.eye(len(joint_increments)))) @ joint_increments


def differentiate_signals(
    signals: np.ndarray, order: int, step: float, point_count: int = _DERIVATIVE_POINTS
) -> np.ndarray:
    """The derivative along the last axis, from a polynomial fitted to `point_count` points around each."""
    return convolve1d(signals, _get_derivative_kernel(order, point_count) / step**order, mode="nearest")


@cache
def _get_derivative_kernel(order: int, point_count: int) -> np.ndarray:
    return savgol_coeffs(point_count, _DERIVATIVE_DEGREE, deriv=order)


def resample_part(columns: Columns, log_index: int, is_driven: bool, rig: Rig) -> list[Segment]:
    """The segments of a part of a log that has no gaps. Neighbours overlap by their margins."""
    step = compute_grid_step(rig)
    time = columns["time"] - columns["time"][0]
    zeros = np.zeros(len(time))
    spline = CubicSpline(time, [columns.get(name, zeros) for name in ("x", *list_angle_names(rig.links))], axis=1)
    oversampling = max(1, round(step * (len(time) - 1) / time[-1]))
    readings = spline(np.arange(int(time[-1] / step) * oversampling + 1) * (step / oversampling))
    if oversampling > 1:
        # A local cubic averages the noise without attenuating the motion.
        readings = savgol_filter(readings, 2 * oversampling + 1, polyorder=3)[:, ::oversampling].copy()
    command_times, commands = time, columns.get("command", zeros)
    if np.median(np.diff(time)) > MIN_DECIMATION * rig.period:
        command_times = np.arange(0, time[-1], rig.period)
        commands = CubicSpline(time, commands)(command_times)
    part = Segment(log_index, columns["time"][0], step, readings, command_times, commands, is_driven)
    starts = range(0, len(part) - 2 * MARGIN_POINTS, SEGMENT_POINTS)
    return [part.slice_points(start, start + SEGMENT_POINTS + 2 * MARGIN_POINTS) for start in starts]
