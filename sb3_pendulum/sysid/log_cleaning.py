"""From a log's samples to parts that have no gaps, no wrapped counters, no stale samples and no slips."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.joint_coordinates import compute_encoder_steps, wrap_angles
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sysid.log_reader import Columns, Log, list_angle_names

# These three durations are multiplied by the rig's `time_scale`.
_MAX_SAMPLE_INTERVAL_SECONDS = 0.06
_MAX_GAP_SECONDS = 0.05
_MIN_PART_SECONDS = 0.5
_MIN_PART_SAMPLES = 10
#: A sample that follows another within this fraction of the median interval is a duplicate.
_DUPLICATE_INTERVAL_FRACTION = 0.2
#: A counter has wrapped where a reading changes by over half of its range, if that range is at least this large.
_MIN_ANGLE_RANGE = 1.5  # rad
_MIN_POSITION_RANGE = 0.1  # m
#: A measured wrap-around within this fraction of a turn, or this many counts of a power of two, is exactly that.
_WRAP_TOLERANCE = 0.02
_COUNTER_TOLERANCE = 30
#: Any other wrap-around has to occur this often.
_MIN_WRAP_COUNT = 3
#: The first samples are stale up to a second difference that is this multiple of the 99th percentile of the others.
_STALE_RATIO = 4
_MAX_STALE_SAMPLES = 5
#: An encoder has slipped if its angle jumps by this much, and by this multiple of the 99th percentile of all jumps.
_MIN_SLIP = 0.03  # rad
_SLIP_RATIO = 10
_SLIP_FILTER_SAMPLES = 7
#: Intervals that vary by less than this fraction were counted, not measured.
_COUNTED_INTERVAL_TOLERANCE = 1e-3


class CleanLog(NamedTuple):
    """A log without the faults that its samples alone show.

    Attributes:
        parts: The contiguous parts, with `time` from the log's first sample.
        is_driven: Whether any command differs from 0.
        interval: The mean seconds between samples, not counting lost ones.
        has_counted_time: Whether all intervals are equal, so that they need not be those of a real clock.
        has_stale_sample: Whether any of the first samples were dropped.
        slip_range: The times from a jump of an angle to the end. They were dropped, since the zero has changed.
        wrapped_columns: Those that wrapped around, except for periodic ones that did so at whole turns.
    """

    parts: list[Columns]
    is_driven: bool
    interval: float
    has_counted_time: bool
    has_stale_sample: bool
    slip_range: tuple[float, float] | None
    wrapped_columns: list[str]


def clean_log(log: Log, rig: Rig) -> CleanLog:
    parts = _split_at_gaps(log, rig)
    names = ["x", *list_angle_names(rig.links)]
    scales = np.abs([rig.position_scale, *rig.angle_scale])
    raw_steps = compute_encoder_steps(RigBatch.from_rigs([rig]))[:, 0] / scales
    base = create_base_joint(rig)
    min_ranges = np.r_[_MIN_ANGLE_RANGE if base.is_rotating else _MIN_POSITION_RANGE, [_MIN_ANGLE_RANGE] * rig.links]
    min_ranges /= scales
    wrapped_columns = []
    for index, name in enumerate(names):
        if name not in log.columns:
            continue
        if period := _find_wrap_period([part[name] for part in parts], min_ranges[index], raw_steps[index]):
            for part in parts:
                part[name] = np.unwrap(part[name], period=period)
                if name == "x":
                    part[name] -= period * np.rint((np.median(part[name]) - rig.position_zero) / period)
            if (name == "x" and not base.is_periodic) or abs(wrap_angles(period * scales[index])) > _WRAP_TOLERANCE:
                wrapped_columns.append(name)
    stale_count = max(_count_stale_samples(parts[0][name]) for name in names if name in log.columns)
    parts[0] = {name: values[stale_count:] for name, values in parts[0].items()}
    slip_range = None
    for index, part in enumerate(parts):
        slip_rows = [
            _find_slip(part["time"], scale * part[name]) for name, scale in zip(names[1:], scales[1:], strict=True)
        ]
        if (row := min(slip_rows)) < len(part["time"]):
            slip_range = float(part["time"][row]), float(parts[-1]["time"][-1])
            parts[index:] = [{name: values[:row] for name, values in part.items()}]
            break
    intervals = np.concatenate([np.diff(part["time"]) for part in parts])
    median_interval = np.median(intervals)
    multiples = np.rint(intervals / median_interval)
    return CleanLog(
        parts=parts,
        is_driven=bool(np.any(log.columns.get("command", 0))),
        interval=float(intervals.sum() / multiples.sum()),
        has_counted_time=bool(np.abs(intervals / median_interval - multiples).max() < _COUNTED_INTERVAL_TOLERANCE),
        has_stale_sample=stale_count > 0,
        slip_range=slip_range,
        wrapped_columns=wrapped_columns,
    )


def _split_at_gaps(log: Log, rig: Rig) -> list[Columns]:
    """Split `log` at gaps and clock resets, and sort and deduplicate the samples of each part."""
    time = log.columns["time"] - log.columns["time"][0]
    intervals = np.diff(time)
    if not (intervals > 0).any():
        raise ValueError(f"{log.name}: its time never increases: check whether the columns are swapped")
    median_interval = float(np.median(intervals[intervals > 0]))
    if median_interval > (max_interval := _MAX_SAMPLE_INTERVAL_SECONDS * rig.time_scale):
        raise ValueError(
            f"{log.name}: its sample interval is {median_interval:g} s, and the maximum is {max_interval:.2g} s. "
            "If the time is not in seconds, give its unit in the header, as in time [ms]"
        )
    # One lost sample is never a gap.
    max_gap = max(_MAX_GAP_SECONDS * rig.time_scale, 2.5 * median_interval)
    min_duration = _MIN_PART_SECONDS * rig.time_scale
    parts = []
    for rows in np.split(np.arange(len(time)), 1 + np.flatnonzero(np.abs(intervals) > max_gap)):
        rows = rows[np.argsort(time[rows], kind="stable")]
        rows = rows[np.diff(time[rows], prepend=-np.inf) > _DUPLICATE_INTERVAL_FRACTION * median_interval]
        if len(rows) >= _MIN_PART_SAMPLES and np.ptp(time[rows]) > min_duration:
            parts.append({name: values[rows] for name, values in (log.columns | {"time": time}).items()})
    if not parts:
        raise ValueError(f"{log.name}: no part of it lasts {min_duration:.2g} s without a gap or a jump in time")
    return parts


def _find_wrap_period(parts: list[np.ndarray], min_range: float, count_size: float) -> float | None:
    """The amount by which the reading in `parts` wraps around, or None if it never does."""
    value_range = np.ptp(np.concatenate(parts))
    differences = np.concatenate([np.diff(values) for values in parts])
    is_jump = np.abs(differences) > value_range / 2
    if value_range < min_range or not is_jump[_MAX_STALE_SAMPLES:].any() or is_jump.all():
        return None
    # The true change during a jump is about that of the neighbouring samples.
    true_changes = np.interp(np.flatnonzero(is_jump), np.flatnonzero(~is_jump), differences[~is_jump])
    jump_sizes = np.abs(differences[is_jump] - true_changes)
    period = float(np.median(jump_sizes))
    counter_period = count_size * 2 ** np.rint(np.log2(period / count_size))
    if abs(counter_period - period) < min(_COUNTER_TOLERANCE * count_size, _WRAP_TOLERANCE * period):
        return counter_period
    if abs(2 * np.pi - period) < _WRAP_TOLERANCE * period:
        return 2 * np.pi
    # A bad reading also jumps, but it returns at once, and others have other sizes.
    is_isolated = (is_jump & ~np.r_[False, is_jump[:-1]] & ~np.r_[is_jump[1:], False])[is_jump]
    is_consistent = np.abs(jump_sizes - period) < _WRAP_TOLERANCE * period
    return period if (is_isolated & is_consistent).sum() >= _MIN_WRAP_COUNT else None


def _count_stale_samples(values: np.ndarray) -> int:
    curvatures = np.abs(np.diff(values, 2))
    threshold = _STALE_RATIO * np.percentile(curvatures[_MAX_STALE_SAMPLES:], 99)
    rows = np.flatnonzero(curvatures[:_MAX_STALE_SAMPLES] > threshold)
    return int(rows[-1]) + 1 if threshold and len(rows) else 0


def _find_slip(times: np.ndarray, angles: np.ndarray) -> int:
    """The row shortly before the first jump that the angle does not return from, or else the number of rows."""
    intervals = np.diff(times)
    anomalies = np.diff(angles) - intervals * median_filter(np.diff(angles) / intervals, _SLIP_FILTER_SAMPLES)
    # A median filter keeps a lasting step, and removes a few bad readings.
    levels = median_filter(anomalies.cumsum(), 2 * _SLIP_FILTER_SAMPLES + 1, mode="nearest")
    steps = np.abs(np.diff(levels))
    rows = np.flatnonzero(steps > max(_MIN_SLIP, _SLIP_RATIO * np.percentile(np.abs(anomalies), 99)))
    rows = rows[rows > _MIN_PART_SAMPLES]
    return int(rows[0]) if len(rows) else len(times)
