"""The selection of the segments to fit, and of the stretches that are held out to validate the fit."""

from collections.abc import Sequence

import numpy as np

from sb3_pendulum.sysid.equations import WINDOW_STRIDE, RecordedMotion

#: The segments that are used with the base in motion, and again with it at rest.
_MAX_SEGMENT_COUNT = 15
#: The windows in a held-out stretch. Short logs get fewer, so that they still have this many stretches.
_MAX_STRETCH_WINDOWS = 16
_MIN_STRETCH_WINDOWS = 5
_MIN_STRETCH_COUNT = 5
#: One stretch in this many is held out, and none of a kind of motion that has fewer than the second number.
_VALIDATION_INTERVAL = 6
_MIN_KIND_STRETCH_COUNT = 3


def sample_motions(motions: Sequence[RecordedMotion]) -> list[RecordedMotion]:
    """Evenly spaced ones of `motions`, which have one segment each, and at least one of each log that moves."""
    moving = [index for index, motion in enumerate(motions) if motion.is_moving.any()]
    selected = set()
    for is_base_moving in (False, True):
        indices = [index for index in moving if motions[index].is_base_moving.any() == is_base_moving]
        positions = np.linspace(0, len(indices) - 1, min(len(indices), _MAX_SEGMENT_COUNT))
        selected |= {indices[round(position)] for position in positions}
    sampled_logs = {motions[index].log_indices[0] for index in selected}
    by_motion = sorted(moving, key=lambda index: motions[index].is_moving.sum())
    most_active = {motions[index].log_indices[0]: index for index in by_motion}
    selected |= {index for log_index, index in most_active.items() if log_index not in sampled_logs}
    return [motions[index] for index in sorted(selected)]


def select_held_out_stretches(motion: RecordedMotion, is_excluded: np.ndarray) -> list[np.ndarray]:
    """The consecutive windows of each stretch. They all have motion, and none is excluded for the links.

    `is_excluded` has a mask for the drive and one for the links. In each stretch, the first is the same throughout.

    Raises:
        ValueError: If there is too little such motion.
    """
    windows = np.flatnonzero(motion.is_moving & ~is_excluded[1])
    is_break = (
        (np.diff(windows) > 1) | (np.diff(motion.segment_indices[windows]) > 0) | np.diff(is_excluded[0, windows])
    )
    runs = np.split(windows, 1 + np.flatnonzero(is_break))
    longest = int(np.clip(len(windows) // _MIN_STRETCH_COUNT, _MIN_STRETCH_WINDOWS, _MAX_STRETCH_WINDOWS))
    for length in range(longest, _MIN_STRETCH_WINDOWS - 1, -1):
        stretches = [run[start : start + length] for run in runs for start in range(0, len(run) - length + 1, length)]
        held_out = []
        for is_base_moving in (False, True):
            kind = [stretch for stretch in stretches if motion.is_base_moving[stretch].any() == is_base_moving]
            if len(kind) >= _MIN_KIND_STRETCH_COUNT:
                held_out += kind[min(_VALIDATION_INTERVAL, len(kind)) // 2 :: _VALIDATION_INTERVAL]
        if held_out:
            return held_out
    raise create_too_little_motion_error(motion.step)


def create_too_little_motion_error(step: float) -> ValueError:
    seconds = _MIN_STRETCH_COUNT * _MIN_STRETCH_WINDOWS * WINDOW_STRIDE * step
    return ValueError(f"the recordings have too little motion: let the chain swing for at least {seconds + 1:.0f} s")
