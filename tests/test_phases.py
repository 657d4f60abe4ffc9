"""The pure transition rules of the fast recipe, and the progress that a checkpoint stores."""

import json
from dataclasses import replace

import pytest

from sb3_pendulum import FastRecipe, Rig
from sb3_pendulum.evaluation.acceptance import AcceptanceResult, Failure, FailureKind
from sb3_pendulum.planning.library_search import GoalProgress
from sb3_pendulum.recipes.phases import (
    CHECK_SUCCESS_RATE,
    MIN_SUCCESS_RATE,
    NEAR_PASS_SCORE,
    REFINEMENT_SUCCESS_RATE,
    TRIAL_CHECK_SUCCESS_RATE,
    AcceptanceLevel,
    Assessment,
    Phase,
    advance_state,
    compute_schedule_length,
    count_failure,
    get_phase_settings,
    select_acceptance_level,
    select_next_phase,
)
from sb3_pendulum.recipes.progress import BestPolicy, Progress, TrainingState

BUDGET = 1_000_000
#: The first schedule has 1000 training steps of 5 steps each, and an assessment is due every 100.
SETTINGS = FastRecipe(Rig(1), BUDGET, period=0.05, schedule=1000, finish=0.25, evaluations=10)
TRIAL_SETTINGS = replace(SETTINGS, trial=True)

NOMINAL_FAILURE = Failure(FailureKind.NOMINAL_EPISODES, "fails 3 of 64 episodes")
RETURN_FAILURE = Failure(FailureKind.LOW_RETURN, "has a low return")
PASSED = Assessment(1, AcceptanceResult(64, 64, 1400))
UNRELIABLE = Assessment(0.9, AcceptanceResult(61, 64, 1300, 0.8, NOMINAL_FAILURE))
RELIABLE = Assessment(1, AcceptanceResult(64, 64, 1000, 0.95, RETURN_FAILURE))
NEAR_PASS = Assessment(1, AcceptanceResult(310, 320, 1300, NEAR_PASS_SCORE, NOMINAL_FAILURE))
STALLED = Assessment(0)


def create_state(training_step_count, **fields):
    return TrainingState(training_step_count=training_step_count, **fields)


#: For each case: the settings, the state, the total step count, the assessment and the expected phase.
PHASE_CASES = {
    "start": (SETTINGS, create_state(0), 0, None, Phase.SEARCH),
    "swing_found": (SETTINGS, create_state(750, has_found_swing=True), 0, None, Phase.REFINE),
    "one_failure": (SETTINGS, create_state(900, failure_count=1), 0, UNRELIABLE, Phase.SEARCH),
    "two_failures": (SETTINGS, create_state(900, failure_count=2, has_found_swing=True), 0, None, Phase.FINE_TUNE),
    "seven_failures": (SETTINGS, create_state(900, failure_count=7), 0, None, Phase.FINE_TUNE),
    "eight_failures": (SETTINGS, create_state(900, failure_count=8), 0, None, Phase.FINE_TUNE_FURTHER),
    "passed": (SETTINGS, create_state(500), 0, PASSED, Phase.SUCCEEDED),
    "passed_at_budget": (SETTINGS, create_state(500), BUDGET, PASSED, Phase.SUCCEEDED),
    "failed_at_budget": (TRIAL_SETTINGS, create_state(2000), BUDGET, UNRELIABLE, Phase.BUDGET_EXHAUSTED),
    "unassessed_at_budget": (SETTINGS, create_state(500), BUDGET, None, Phase.BUDGET_EXHAUSTED),
    "no_success_within_schedule": (SETTINGS, create_state(999), 0, STALLED, Phase.SEARCH),
    "stalled": (SETTINGS, create_state(1000), 0, STALLED, Phase.RESTART),
    "min_success_rate": (SETTINGS, create_state(1000), 0, Assessment(MIN_SUCCESS_RATE), Phase.SEARCH),
    "stalled_after_failure": (SETTINGS, create_state(1000, failure_count=2), 0, STALLED, Phase.FINE_TUNE),
    "stalled_with_small_budget": (SETTINGS, create_state(1000), BUDGET - 5000, STALLED, Phase.SEARCH),
    "stalled_in_longer_schedule": (SETTINGS, create_state(1000, restart_count=1), 0, STALLED, Phase.SEARCH),
    "overdue_unassessed": (SETTINGS, create_state(5000), 0, None, Phase.SEARCH),
    "unreliable_before_deadline": (SETTINGS, create_state(1999), 0, UNRELIABLE, Phase.SEARCH),
    "unreliable_overdue": (SETTINGS, create_state(2000), 0, UNRELIABLE, Phase.RESTART),
    "reliable_before_deadline": (SETTINGS, create_state(2999), 0, RELIABLE, Phase.SEARCH),
    "reliable_overdue": (SETTINGS, create_state(3000), 0, RELIABLE, Phase.RESTART),
    "trial_stalled": (TRIAL_SETTINGS, create_state(1000), 0, STALLED, Phase.PLAN),
    "trial_before_deadline": (TRIAL_SETTINGS, create_state(1249), 0, UNRELIABLE, Phase.SEARCH),
    "trial_overdue": (TRIAL_SETTINGS, create_state(1250), 0, UNRELIABLE, Phase.PLAN),
    "trial_near_pass": (TRIAL_SETTINGS, create_state(1749, failure_count=2), 0, NEAR_PASS, Phase.FINE_TUNE),
    "trial_near_pass_overdue": (TRIAL_SETTINGS, create_state(1750), 0, NEAR_PASS, Phase.PLAN),
    "trial_after_planner": (TRIAL_SETTINGS, create_state(1000, has_tried_planner=True), 0, STALLED, Phase.RESTART),
}


@pytest.mark.parametrize("case", PHASE_CASES)
def test_select_next_phase_returns_expected_phase(case):
    *arguments, expected = PHASE_CASES[case]
    assert select_next_phase(*arguments) is expected


def test_phase_cases_cover_every_phase():
    assert {case[-1] for case in PHASE_CASES.values()} == set(Phase)


def test_get_phase_settings_shortens_period_in_each_phase():
    state = create_state(750, has_found_swing=True)
    assert get_phase_settings(SETTINGS, TrainingState(), Phase.SEARCH) == SETTINGS
    refinement = get_phase_settings(SETTINGS, state, Phase.REFINE)
    assert refinement == SETTINGS.finishing()
    fine_tuning = get_phase_settings(SETTINGS, state, Phase.FINE_TUNE)
    further_tuning = get_phase_settings(SETTINGS, state, Phase.FINE_TUNE_FURTHER)
    assert SETTINGS.period > refinement.period > fine_tuning.period > further_tuning.period >= SETTINGS.rig.period
    for settings in (fine_tuning, further_tuning):
        assert settings.learning_rate < refinement.learning_rate
        assert settings.n_steps > refinement.n_steps
        assert settings.batch_size > refinement.batch_size


def test_compute_schedule_length_grows_with_restarts_within_budget():
    first, second, third = (compute_schedule_length(SETTINGS, TrainingState(count)) for count in range(3))
    assert first == SETTINGS.schedule
    assert first < second < third
    assert compute_schedule_length(SETTINGS, TrainingState(1, start_step=BUDGET - 500)) == pytest.approx(100)


@pytest.mark.parametrize(
    ("settings", "state", "success_rate", "expected_state", "expected_is_due"),
    [
        (SETTINGS, create_state(0), 0, create_state(60), False),
        (SETTINGS, create_state(60), 0, create_state(120), True),
        (SETTINGS, create_state(120), 0, create_state(180), False),
        (
            SETTINGS,
            create_state(60, failure_count=1),
            REFINEMENT_SUCCESS_RATE,
            create_state(750, has_found_swing=True),
            False,
        ),
        (SETTINGS, create_state(750, has_found_swing=True), 1, create_state(810, has_found_swing=True), True),
        (replace(SETTINGS, finish=0), create_state(0), 1, create_state(60), False),
    ],
)
def test_advance_state_counts_steps_or_skips_ahead(settings, state, success_rate, expected_state, expected_is_due):
    assert advance_state(settings, state, 60, success_rate) == (expected_state, expected_is_due)


@pytest.mark.parametrize(
    ("state", "step_count", "success_rate", "expected"),
    [
        (create_state(500), 0, CHECK_SUCCESS_RATE - 0.01, None),
        (create_state(500), 0, CHECK_SUCCESS_RATE, AcceptanceLevel.STRICT),
        (create_state(1000), 0, MIN_SUCCESS_RATE - 0.01, None),
        (create_state(1000), 0, MIN_SUCCESS_RATE, AcceptanceLevel.STRICT),
        (create_state(1999), 0, 1, AcceptanceLevel.STRICT),
        (create_state(2000), 0, 1, AcceptanceLevel.ANY_RETURN),
        (create_state(2000, restart_count=1), 0, 1, AcceptanceLevel.STRICT),
        (create_state(3000, restart_count=1), 0, 1, AcceptanceLevel.MINIMAL),
        (create_state(500), BUDGET, 0, AcceptanceLevel.MINIMAL),
    ],
)
def test_select_acceptance_level_relaxes_with_schedule(state, step_count, success_rate, expected):
    assert select_acceptance_level(SETTINGS, state, step_count, success_rate) is expected


@pytest.mark.parametrize(
    ("training_step_count", "success_rate", "expected"),
    [
        (500, TRIAL_CHECK_SUCCESS_RATE, AcceptanceLevel.STRICT),
        (1249, TRIAL_CHECK_SUCCESS_RATE - 0.01, None),
        (1250, MIN_SUCCESS_RATE, AcceptanceLevel.STRICT),
    ],
)
def test_select_acceptance_level_skips_premature_check_for_trial(training_step_count, success_rate, expected):
    assert select_acceptance_level(TRIAL_SETTINGS, create_state(training_step_count), 0, success_rate) is expected


@pytest.mark.parametrize(
    ("state", "failure", "expected_count"),
    [
        (create_state(599), NOMINAL_FAILURE, 0),
        (create_state(600), NOMINAL_FAILURE, 1),
        (create_state(600, failure_count=2), NOMINAL_FAILURE, 3),
        (create_state(999), RETURN_FAILURE, 0),
        (create_state(1000, failure_count=1), RETURN_FAILURE, 2),
        (create_state(1000, failure_count=2), RETURN_FAILURE, 2),
    ],
)
def test_count_failure_counts_only_late_failures(state, failure, expected_count):
    assert count_failure(SETTINGS, state, failure) == replace(state, failure_count=expected_count)


FULL_PROGRESS = Progress(
    steps=12_345,
    seconds=6.5,
    passed=True,
    failure=NOMINAL_FAILURE,
    state=TrainingState(1, 5000, 700, has_found_swing=True, failure_count=2, has_tried_planner=True),
    best=BestPolicy(0.95, RETURN_FAILURE, [0.1, -2.5]),
    goals={"UD": GoalProgress(), "UU": GoalProgress(3, 1, 1.0, None, {"UD": 2})},
    rows=[{"steps": 100, "seconds": 0.5}],
)


@pytest.mark.parametrize("progress", [Progress(), Progress(best=BestPolicy(1.0, None, [0.5])), FULL_PROGRESS])
def test_progress_round_trips_through_json(progress):
    assert Progress.from_json(json.loads(json.dumps(progress.to_json()))) == progress


def test_progress_from_json_restores_failure_kind_as_enum():
    restored = Progress.from_json(json.loads(json.dumps(FULL_PROGRESS.to_json())))
    assert restored.failure.kind is FailureKind.NOMINAL_EPISODES
    assert restored.best.failure.kind is FailureKind.LOW_RETURN
    assert restored.goals["UD"].failure.kind is FailureKind.NO_TRAJECTORY
