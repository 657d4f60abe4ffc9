"""The checks that decide whether training may stop."""

from unittest.mock import Mock

import numpy as np
import pytest
from stub_policies import ExpiringPolicy

from sb3_pendulum import Rig, Spread, load_pretrained
from sb3_pendulum.evaluation import acceptance
from sb3_pendulum.evaluation.acceptance import (
    CHECK_EPISODE_COUNT,
    AcceptanceResult,
    Failure,
    FailureKind,
    check_closed_loop,
    check_disturbances,
    check_task,
)
from sb3_pendulum.evaluation.control_policies import extract_policy
from sb3_pendulum.evaluation.score import SwingupEvaluation, create_swingup_scenario
from sb3_pendulum.tasks import swingup


def create_check_evaluation(seed):
    """Return an evaluation of the episodes that `check_task` runs for `seed`."""
    return SwingupEvaluation(create_swingup_scenario(Rig(), CHECK_EPISODE_COUNT, seed, physics_steps=1))


def test_check_task_stops_early_only_on_failure(monkeypatch):
    policy = load_pretrained(1)
    score = create_check_evaluation(5).compute_score(policy)
    expected = AcceptanceResult(score.held, score.starts, score.mean_return, score=1.0, failure=None)
    assert check_task(policy, Rig(), 5, score.mean_return - 1, 0) == expected

    monkeypatch.setattr(policy, "predict", Mock(wraps=policy.predict))
    assert check_task(policy, Rig(), 5, score.mean_return + 20, 0).failure.kind is FailureKind.LOW_RETURN
    assert 0 < policy.predict.call_count < 1000


def test_check_task_detects_late_fall():
    assert check_task(ExpiringPolicy(1400), Rig(), 5, 1000, 0).failure.kind is FailureKind.NOMINAL_EPISODES


def test_check_task_runs_more_episodes_near_rotation_budget(monkeypatch):
    policy = load_pretrained(1)
    max_rotations = []
    for seed in range(6):
        evaluation = create_check_evaluation(seed)
        evaluation.compute_score(policy)
        max_rotations.append(evaluation.task.plant.simulator.task.rotations.max())
    # The episodes of one seed stay just within this budget, and those of the other seeds exceed it.
    for module in (swingup, acceptance):
        monkeypatch.setattr(module, "ROTATION_BUDGET", min(max_rotations) + 1e-6)
    result = check_task(policy, Rig(), int(np.argmin(max_rotations)), 1000, 0)
    assert result.success_count == CHECK_EPISODE_COUNT
    assert result.failure.kind is FailureKind.NOMINAL_EPISODES
    assert "of 192 episodes" in result.failure.message


@pytest.mark.parametrize(
    ("further_failure_count", "expected"),
    [(3, None), (12, Failure(FailureKind.PERTURBED_EPISODES, "fails 13 of 224 episodes with link_length +5 %"))],
)
def test_check_disturbances_runs_more_episodes_after_one_failure(monkeypatch, further_failure_count, expected):
    def count_failures(model, rig, simulated_rigs, episode_count, seed, has_rotation_budget):
        is_longer = np.array([max(simulated.link_length) > max(rig.link_length) for simulated in simulated_rigs])
        return is_longer * (1 if episode_count == 32 else further_failure_count)

    monkeypatch.setattr(acceptance, "count_failures", count_failures)
    _, failure = check_disturbances(None, Rig(), 0, has_rotation_budget=True)
    assert failure == expected


@pytest.mark.parametrize(("balance_position", "expected_kind"), [(0, None), (1.2, FailureKind.DRIFT)])
def test_check_closed_loop_rejects_balance_far_from_center(balance_position, expected_kind):
    policy = load_pretrained(1)
    actor = policy.create_numpy_actor()
    offset = np.r_[balance_position / Rig().half_rail, np.zeros(5)][:, None]
    policy.create_numpy_actor = lambda: lambda observations: actor(observations - offset)
    failure = check_closed_loop(extract_policy(policy), Spread(), 0, max_failures=0).failure
    assert (failure and failure.kind) is expected_kind


@pytest.mark.parametrize(("failure_count", "expected_kind"), [(2, None), (3, FailureKind.NOMINAL_EPISODES)])
def test_check_closed_loop_rejects_more_than_one_percent_of_failed_swingups(failure_count, expected_kind):
    policy = load_pretrained(1)
    actor = policy.create_numpy_actor()

    def compute_actions(observations):
        """0 in `failure_count` of the nominal swing-ups, which are the episodes 32 to 287."""
        episodes = np.arange(observations.shape[1])
        return actor(observations) * ~np.isin(episodes, [32, 150, 287][:failure_count])

    policy.create_numpy_actor = lambda: compute_actions
    result = check_closed_loop(extract_policy(policy), Spread(), 0, max_failures=0)
    assert (result.failure and result.failure.kind) is expected_kind
    assert result.episode_count - result.success_count >= failure_count
