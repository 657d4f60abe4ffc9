"""The planner's gains and its choice of a trajectory, for a control loop with jitter."""

from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from sb3_pendulum import Rig
from sb3_pendulum.control.tracker import TrajectoryTracker
from sb3_pendulum.evaluation.control_policies import create_policy_pipeline
from sb3_pendulum.evaluation.metrics import EpisodeMetrics
from sb3_pendulum.evaluation.scenarios import Scenario, run_scenario
from sb3_pendulum.evaluation.trial import sample_trial_states
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.planning.jitter_tolerance import CANDIDATE_COUNT, select_jitter_tolerant, tune_gains
from sb3_pendulum.planning.library import compile_library
from sb3_pendulum.planning.search import generate_trajectories
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec

RIG = Rig.of(Path(__file__).parent.parent / "examples" / "rigs" / "glueck_triple.toml").updated(control_rate=200)
EPISODE_COUNT = 40


@pytest.fixture(scope="module")
def trajectories():
    attempts = generate_trajectories(RIG, -np.ones(3), np.ones(3), 0.01, np.random.default_rng(100))
    return list(islice(filter(None, attempts), 2))


def count_swingups(trajectory):
    """Return the episodes in which the controller's first swing succeeds, with the standard imperfections."""
    spec = PolicySpec("swingup", RIG, trial=True, method=Method.PLANNED)
    controller = create_policy_pipeline(TrajectoryTracker(compile_library(spec, {"UUU": [trajectory]})))
    rng = np.random.default_rng(0)
    states = sample_trial_states(RIG, EPISODE_COUNT, 0, rng)
    imperfections = [get_standard_imperfections(RIG)]
    scenario = Scenario(RIG, states, trajectory.seconds + 4, rng, physics_steps=1, imperfections=imperfections)
    metrics = EpisodeMetrics(scenario)
    run_scenario(controller, scenario, [metrics.record_step])
    return metrics.is_successful(0.5).sum()


def test_tuned_gains_swing_up_where_lqr_gains_fail(trajectories):
    trajectory = trajectories[0]
    tuned = tune_gains(PendulumDynamics(RIG), trajectory).trajectory
    np.testing.assert_array_equal(tuned.gains[-1], trajectory.gains[-1])
    assert count_swingups(trajectory) <= 0.65 * EPISODE_COUNT
    assert count_swingups(tuned) >= 0.85 * EPISODE_COUNT


def test_select_jitter_tolerant_yields_least_risk_of_each_batch_or_none(trajectories):
    tuned = [tune_gains(PendulumDynamics(RIG), trajectory) for trajectory in trajectories]
    best_index, worst_index = np.argsort([each.saturation_risk for each in tuned])
    attempts = [None] * (2 * CANDIDATE_COUNT - 3) + [trajectories[i] for i in (worst_index, best_index, worst_index)]
    first, second = select_jitter_tolerant(RIG, iter(attempts))
    assert first is None
    np.testing.assert_array_equal(second.gains, tuned[best_index].trajectory.gains)
