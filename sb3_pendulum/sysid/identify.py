"""Fitting a rig to recordings of it."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from sb3_pendulum.model.rig import Rig, RigLike
from sb3_pendulum.sysid import contradictions, fitted_rig, report
from sb3_pendulum.sysid.coarse_calibration import find_coarse_calibration
from sb3_pendulum.sysid.data_split import create_too_little_motion_error, sample_motions, select_held_out_stretches
from sb3_pendulum.sysid.equations import RecordedMotion
from sb3_pendulum.sysid.exclusions import (
    Exclusion,
    classify_windows,
    find_exclusions,
    find_held_windows,
    list_dropped_ranges,
    mask_excluded_windows,
)
from sb3_pendulum.sysid.least_squares import Estimate, LeastSquaresProblem
from sb3_pendulum.sysid.link_regression import LinkRegression
from sb3_pendulum.sysid.log_cleaning import clean_log
from sb3_pendulum.sysid.log_reader import LogSource, read_log
from sb3_pendulum.sysid.model_selection import Selection, select_parameters
from sb3_pendulum.sysid.parameters import BASE_MOTION_KEYS, FitModel, create_initial_rig, list_parameters
from sb3_pendulum.sysid.resampling import Segment, compute_grid_step, resample_part
from sb3_pendulum.sysid.result import Identification, PoorFitError
from sb3_pendulum.sysid.validation import Validation, validate_model

_MAX_STEP_COUNT = 20
#: A fit is rejected if it leaves more than this fraction of one kind of motion unexplained.
_MAX_UNEXPLAINED_FRACTION = 0.5


def identify(
    recordings: LogSource | Sequence[LogSource], rig: RigLike, *, columns: Mapping[str, str] | None = None
) -> Identification:
    """Fit the links, the drive and the errors of the sensors to recordings of raw readings and commands.

    The links' masses and lengths and the base's range stay as given. Parts that no model explains are left out. Some
    other parts are held out from the fit, and the reported error is measured on them.

    Args:
        recordings: One recording or a list of them. Each is a CSV file, a pandas table or a dict of columns: `time`,
            `angle1`…, and optionally `x` and `command`. On a rotary base, `x` may have the title `arm_angle`.
        rig: The measured values: a `Rig`, a dict or a TOML file.
        columns: Other titles for those columns, such as `{"time": "t [ms]"}`. For a file without a header, give
            column numbers from 1, such as `{"time": "1 [ms]", "angle1": "2"}`.

    Raises:
        ValueError: If a recording cannot be read, or has a fault such as a wrong unit. The message names it.
        PoorFitError: If the best model does not explain the recordings. It is a subclass of `ValueError`.
    """
    rig = Rig.of(rig)
    sources = list(recordings) if isinstance(recordings, list | tuple) else [recordings]
    if not sources:
        raise ValueError("identify needs at least one recording")
    with threadpool_limits(1):
        result = _fit_recordings(sources, rig, columns)
    if not result.validation.explained:
        raise PoorFitError(result)
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


class _InitialFit(NamedTuple):
    """A fit of every parameter in the mask `is_free` to all motion."""

    problem: LeastSquaresProblem
    estimate: Estimate
    is_free: np.ndarray


class _FinalFit(NamedTuple):
    """The fit of the parameters that the data support, to the motion that is neither excluded nor held out."""

    problem: LeastSquaresProblem
    selection: Selection
    is_used: np.ndarray
    validation: Validation


def _fit_recordings(sources: list[LogSource], given: Rig, columns: Mapping[str, str] | None) -> Identification:
    logs = [read_log(source, given, columns, number) for number, source in enumerate(sources, start=1)]
    log_names = [log.name for log in logs]
    clean_logs = [clean_log(log, given) for log in logs]
    motions = [
        RecordedMotion([segment], given)
        for index, log in enumerate(clean_logs)
        for part in log.parts
        for segment in resample_part(part, index, log.is_driven, given)
    ]
    segments = _sample_segments(motions)
    if not segments:
        raise create_too_little_motion_error(compute_grid_step(given))
    log_segments = itertools.groupby(segments, lambda segment: segment.log_index)
    regressions = {index: LinkRegression(list(group), given) for index, group in log_segments}

    def sample_whole_log(index: int) -> LinkRegression:
        return LinkRegression(_sample_segments([item for item in motions if item.log_indices[0] == index]), given)

    coarse = find_coarse_calibration(regressions, sample_whole_log, log_names, given)
    motion = RecordedMotion(segments, coarse.rig)
    has_counted_time = all(log.has_counted_time and np.isclose(log.interval, given.period) for log in clean_logs)

    initial = _fit_all_parameters(motion, create_initial_rig(coarse.rig), coarse.raw_zeros, given, has_counted_time)
    rig, notes = contradictions.check_drive(*initial)
    if rig is not initial.problem.rig:
        initial = _fit_all_parameters(motion, rig, initial.estimate.raw_zeros, given, has_counted_time)
    initial_model = initial.problem.create_model(initial.estimate)
    table = classify_windows(motions, initial_model, initial.estimate.residual_stds)
    exclusions = find_exclusions(table, initial_model)
    final = _fit_selected_parameters(initial, exclusions, table.compute_unexplained_fraction())
    if final.validation.explained:
        contradictions.check_scales(*initial, given)
    model = final.problem.create_model(final.selection.estimate)

    fitted_logs = table.list_explained_logs() or list(regressions)
    offsets = fitted_rig.compute_zero_offsets(model, given)[fitted_logs]
    rig = fitted_rig.apply_resolutions(fitted_rig.apply_selection(given, final.problem, final.selection), given, logs)
    rig, zero_notes = fitted_rig.apply_zeros(rig, offsets)
    rig, rate_notes = fitted_rig.apply_loop_rate(rig, clean_logs, model.clock_scale)
    has_x = np.isin(table.log_indices, [i for i in fitted_logs if "x" in logs[i].columns]) & ~table.is_unexplained[1]
    positions = table.readings[0, has_x] * rig.position_scale / initial_model.rig.position_scale
    rig, range_notes = contradictions.check_range(rig, positions) if has_x.any() else (rig, [])
    notes = contradictions.check_commands(rig, logs) + notes + contradictions.check_inertia(rig, final.problem.rig)
    notes += zero_notes + rate_notes + range_notes + report.describe_wrapped_counters(log_names, clean_logs, given)
    undetermined = report.list_undetermined(final.problem.parameters, final.selection)
    return Identification(
        given=given,
        rig=rig,
        validation=final.validation,
        undetermined=[name for name, _ in undetermined],
        zeros=max(offsets, key=lambda row: np.abs(row).sum()),
        notes=notes,
        dropped_lines=[sentence for log in logs if (sentence := log.describe_dropped_lines())],
        log_names=log_names,
        log_zeros=dict(zip(fitted_logs, offsets, strict=True)),
        exclusions=sorted(exclusions + list_dropped_ranges(clean_logs)),
        corrections=report.describe_corrections(given, rig, model),
        advice=report.describe_missing_recordings(
            undetermined, coarse.has_position_sign, final.is_used[0].any(), given
        ),
        windows=table,
    )


def _sample_segments(motions: list[RecordedMotion]) -> list[Segment]:
    return [motion.segments[0] for motion in sample_motions(motions)]


def _fit_selected_parameters(
    initial: _InitialFit, exclusions: list[Exclusion], unexplained_fraction: float
) -> _FinalFit:
    problem = initial.problem.restrict_to_rig_keys()
    motion = problem.motion
    is_mostly_explained = unexplained_fraction <= _MAX_UNEXPLAINED_FRACTION
    # A rejected fit is validated on all motion, so that its plot shows the error.
    is_excluded = mask_excluded_windows(motion, exclusions if is_mostly_explained else [])
    held_out = select_held_out_stretches(motion, is_excluded)
    has_commands = motion.is_driven & ~is_excluded[0]
    is_excluded[:, np.concatenate(held_out)] = True
    is_used = _select_residuals(motion, problem.create_model(initial.estimate), is_excluded)
    is_free = _select_free_parameters(problem, is_used)
    is_free[problem.get_index("effort_gain")] = False
    selection = select_parameters(problem, initial.estimate, is_free, is_used)
    validation = validate_model(motion, problem.create_model(selection.estimate), held_out, has_commands)
    validation = validation._replace(explained=validation.explained and is_mostly_explained)
    return _FinalFit(problem, selection, is_used, validation)


def _fit_all_parameters(
    motion: RecordedMotion, rig: Rig, raw_zeros: np.ndarray, given: Rig, has_counted_time: bool
) -> _InitialFit:
    problem = LeastSquaresProblem(motion, rig, list_parameters(rig, given.position_scale, has_counted_time))
    model = FitModel(rig, raw_zeros)
    is_used = _select_residuals(motion, model, np.array([find_held_windows(motion, model)] * 2))
    is_free = _select_free_parameters(problem, is_used)
    estimate = problem.fit_parameters(Estimate(problem.given, raw_zeros), is_free, is_used, _MAX_STEP_COUNT)
    return _InitialFit(problem, estimate, is_free)


def _select_residuals(motion: RecordedMotion, model: FitModel, is_excluded: np.ndarray) -> np.ndarray:
    """A mask of the residuals to fit. Rest is skipped."""
    is_drive_used = motion.select_drive_windows(model) & motion.is_base_moving & ~is_excluded[0]
    return np.array([is_drive_used, *[motion.is_moving & ~is_excluded[1]] * model.rig.links])


def _select_free_parameters(problem: LeastSquaresProblem, is_used: np.ndarray) -> np.ndarray:
    """A mask of the parameters on which the residuals in the mask `is_used` depend."""
    has_base_motion = (is_used[1] & problem.motion.is_base_moving).any()
    return np.array(
        [
            is_used[0].any() if item.is_drive else has_base_motion or item.key not in BASE_MOTION_KEYS
            for item in problem.parameters
        ]
    )
