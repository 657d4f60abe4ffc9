"""The phases of the fast recipe, and the rules for moving between them. All functions here are pure."""

from dataclasses import replace
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from sb3_pendulum.evaluation.acceptance import AcceptanceResult, Failure
from sb3_pendulum.recipes.progress import TrainingState
from sb3_pendulum.recipes.settings import FastSettings

#: The success rates in training at which the policy is checked, has found its swing, and has not stalled.
CHECK_SUCCESS_RATE = 0.7
REFINEMENT_SUCCESS_RATE = 0.15
MIN_SUCCESS_RATE = 0.1
#: A check of the controller costs as much as most of a schedule, so it needs this rate until the planner is due.
TRIAL_CHECK_SUCCESS_RATE = 0.85
#: With this score in that check, fine-tuning is likelier to pass than the planner, which is therefore tried later.
NEAR_PASS_SCORE = 0.95
#: Each attempt's schedule is this many times as long as that of the previous one.
_SCHEDULE_GROWTH = 1.5
#: The numbers of failed checks after which the period is halved, and halved again.
_FINE_TUNE_FAILURE_COUNT = 2
_FINE_TUNE_FURTHER_FAILURE_COUNT = 8
#: Positions in the schedule, whose length is 1. From the first, a failure on the nominal rig counts.
_FAILURE_COUNTING_FRACTION = 0.6
_PLANNER_FRACTION = 1.25
_NEAR_PASS_PLANNER_FRACTION = 1.75
_RELAXATION_FRACTION = 2
_RESTART_FRACTION = 2
#: A policy that is reliable on its nominal rig is restarted later.
_RELIABLE_RESTART_FRACTION = 3


class Phase(Enum):
    #: Learn a swing, with long training steps.
    SEARCH = auto()
    #: A swing has been found: make it reliable.
    REFINE = auto()
    #: Checks fail at the control rate: train with half the period, and then with a quarter.
    FINE_TUNE = auto()
    FINE_TUNE_FURTHER = auto()
    #: Try the planner in place of learning.
    PLAN = auto()
    #: Start a new attempt from random weights.
    RESTART = auto()
    SUCCEEDED = auto()
    BUDGET_EXHAUSTED = auto()


class AcceptanceLevel(IntEnum):
    STRICT = 0
    ANY_RETURN = 1
    #: Any return, and two episodes may fail.
    MINIMAL = 2


class Assessment(NamedTuple):
    """What the loop measures at intervals: the success rate in training and, if that warrants one, a check."""

    success_rate: float
    result: AcceptanceResult | None = None


def select_next_phase(
    settings: FastSettings, state: TrainingState, step_count: int, assessment: Assessment | None
) -> Phase:
    """The phase after `step_count` steps in all. `assessment` is that of the latest update, if one was due."""
    result = assessment.result if assessment else None
    if result is not None and result.failure is None:
        return Phase.SUCCEEDED
    if step_count >= settings.steps:
        return Phase.BUDGET_EXHAUSTED
    if assessment is not None:
        fraction = compute_schedule_fraction(settings, state)
        has_stalled = fraction >= 1 and assessment.success_rate < MIN_SUCCESS_RATE and not state.failure_count
        is_near_pass = result is not None and result.score >= NEAR_PASS_SCORE
        planner_fraction = _NEAR_PASS_PLANNER_FRACTION if is_near_pass else _PLANNER_FRACTION
        can_plan = settings.trial and settings.can_plan and not state.has_tried_planner
        if can_plan and (has_stalled or fraction >= planner_fraction):
            return Phase.PLAN
        is_reliable = result is not None and result.failure is not None and not result.failure.is_nominal
        is_overdue = fraction >= (_RELIABLE_RESTART_FRACTION if is_reliable else _RESTART_FRACTION)
        next_schedule_steps = _SCHEDULE_GROWTH * compute_schedule_length(settings, state) * settings.step_ratio
        if (has_stalled or is_overdue) and settings.steps - step_count >= next_schedule_steps:
            return Phase.RESTART
    if state.failure_count >= _FINE_TUNE_FURTHER_FAILURE_COUNT:
        return Phase.FINE_TUNE_FURTHER
    if state.failure_count >= _FINE_TUNE_FAILURE_COUNT:
        return Phase.FINE_TUNE
    return Phase.REFINE if state.has_found_swing else Phase.SEARCH


def get_phase_settings(settings: FastSettings, state: TrainingState, phase: Phase) -> FastSettings:
    """The settings of a phase that trains."""
    if state.has_found_swing:
        settings = settings.finishing()
    halvings = {Phase.FINE_TUNE: 1, Phase.FINE_TUNE_FURTHER: 2}.get(phase)
    return settings if halvings is None else settings.fine_tuning(halvings)


def compute_schedule_length(settings: FastSettings, state: TrainingState) -> float:
    """The training steps in the current attempt's schedule."""
    remaining = (settings.steps - state.start_step) / settings.step_ratio
    return min(settings.schedule * _SCHEDULE_GROWTH**state.restart_count, remaining)


def compute_schedule_fraction(settings: FastSettings, state: TrainingState) -> float:
    return state.training_step_count / compute_schedule_length(settings, state)


def advance_state(
    settings: FastSettings, state: TrainingState, rollout_size: int, success_rate: float
) -> tuple[TrainingState, bool]:
    """The state after an update, and whether an assessment is due. Finding a swing skips ahead in the schedule."""
    if settings.finish and not state.has_found_swing and success_rate >= REFINEMENT_SUCCESS_RATE:
        position = round((1 - settings.finish) * compute_schedule_length(settings, state))
        return replace(state, training_step_count=position, has_found_swing=True, failure_count=0), False
    next_state = replace(state, training_step_count=state.training_step_count + rollout_size)
    before, after = (
        int(compute_schedule_fraction(settings, each) * settings.evaluations) for each in (state, next_state)
    )
    return next_state, after > before


def select_acceptance_level(
    settings: FastSettings, state: TrainingState, step_count: int, success_rate: float
) -> AcceptanceLevel | None:
    """The level at which to check the policy, or None if it is too unlikely to pass."""
    fraction = compute_schedule_fraction(settings, state)
    if step_count >= settings.steps:
        return AcceptanceLevel.MINIMAL
    if success_rate < (MIN_SUCCESS_RATE if fraction >= 1 else CHECK_SUCCESS_RATE):
        return None
    if settings.trial and success_rate < TRIAL_CHECK_SUCCESS_RATE and fraction < _PLANNER_FRACTION:
        return None
    if fraction < _RELAXATION_FRACTION:
        return AcceptanceLevel.STRICT
    # A higher return does not justify a restart. After a restart, nor do one or two failed episodes.
    return AcceptanceLevel.MINIMAL if state.restart_count else AcceptanceLevel.ANY_RETURN


def count_failure(settings: FastSettings, state: TrainingState, failure: Failure) -> TrainingState:
    """The state after a failed check. Other failures than on the nominal rig lead only to the first fine-tuning."""
    fraction = compute_schedule_fraction(settings, state)
    if failure.is_nominal:
        is_counted = fraction >= _FAILURE_COUNTING_FRACTION
    else:
        is_counted = fraction >= 1 and state.failure_count < _FINE_TUNE_FAILURE_COUNT
    return replace(state, failure_count=state.failure_count + 1) if is_counted else state
