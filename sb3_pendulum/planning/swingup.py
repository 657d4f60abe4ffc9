"""A planned swing-up that is tracked by time: the classical baseline."""

from itertools import islice
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from sb3_pendulum.control.predictor import PolicyPredictor
from sb3_pendulum.control.tracker import TrajectoryTracker
from sb3_pendulum.evaluation.acceptance import CHECK_EPISODE_COUNT
from sb3_pendulum.evaluation.metrics import TaskMetrics, is_at_goal
from sb3_pendulum.evaluation.scenarios import Scenario, run_scenario
from sb3_pendulum.evaluation.score import SCORE_HOLD_SECONDS
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.rig import Rig, RigLike
from sb3_pendulum.planning.library import compile_clocked_library
from sb3_pendulum.planning.search import MAX_SWINGUP_ROTATION, generate_trajectories
from sb3_pendulum.planning.tvlqr import Trajectory, compute_tvlqr
from sb3_pendulum.seeding import MAX_SEED
from sb3_pendulum.tasks.base import EPISODE_SECONDS
from sb3_pendulum.tasks.initial_states import sample_swingup_states
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec
from sb3_pendulum.validation import validate_integer

_MAX_FAILURES = 2
#: On the default rig: the rest before the swing, per link, and the balance after it in a check.
_REST_SECONDS_PER_LINK = 0.5
_BALANCE_SECONDS = 3


class PlannedSwingup(PolicyPredictor):
    """Tracks a planned swing-up with time-varying LQR. Nothing in it is learned.

    It first damps the hanging chain, then swings, and then balances indefinitely. Its clock is `predict`'s `state`, so
    pass back the state that each call returns.

    Attributes:
        trajectory: The plan with its feedback.
        observation_space: The task's.
    """

    def __init__(self, rig: Rig, trajectory: Trajectory) -> None:
        self.trajectory = trajectory
        self._library = compile_clocked_library(PolicySpec("swingup", rig, method=Method.PLANNED), trajectory)
        super().__init__(TrajectoryTracker(self._library))

    def save(self, path: str | Path) -> None:
        """Write an `.npz` file, which `evaluate`, `watch`, `export` and `Controller.load` take."""
        self._library.save(path)


def plan_swingup(links: int | None = None, seed: int = 0, *, rig: RigLike = None, tries: int = 12) -> PlannedSwingup:
    """Plan a swing-up on the rig's own model, and return the policy that tracks it. It is planned, not learned.

    Each plan is tracked in simulation in 64 episodes from hanging, and the first that holds 62 is returned.

    Args:
        links: The number of links: by default the rig's, or 3 if no rig is given.
        seed: Determines the initial guesses.
        rig: A `Rig`, a dict of its quantities or a TOML file.
        tries: The maximum number of plans.

    Raises:
        RuntimeError: If no plan could be tracked.
    """
    rig = Rig.asked_for(rig, links)
    rng = np.random.default_rng(validate_integer("seed", seed, 0, MAX_SEED))
    upright = np.ones(rig.links)
    swings = generate_trajectories(rig, -upright, upright, rig.period, rng, MAX_SWINGUP_ROTATION)
    success_counts = []
    with threadpool_limits(1):
        for swing in islice(swings, validate_integer("tries", tries, 1)):
            trajectory = None if swing is None else _prepend_rest(rig, swing)
            if trajectory is not None:
                plan = PlannedSwingup(rig, trajectory)
                success_counts.append(_count_successes(plan, rig, rng))
                if success_counts[-1] >= CHECK_EPISODE_COUNT - _MAX_FAILURES:
                    return plan
    if success_counts:
        raise RuntimeError(
            f"{len(success_counts)} of {tries} tries found a swing, but the best was tracked in only "
            f"{max(success_counts)} of {CHECK_EPISODE_COUNT} episodes: try another seed, more tries, finer sensors or "
            "less delay"
        )
    raise RuntimeError(f"none of {tries} tries found a swing within this rig's force, speed, rail and rotation budget")


def _prepend_rest(rig: Rig, swing: Trajectory) -> Trajectory | None:
    """`swing` after an interval at hanging rest, in which the feedback damps the initial tilt."""
    available_time = EPISODE_SECONDS - SCORE_HOLD_SECONDS - swing.seconds
    duration = np.clip(available_time, _REST_SECONDS_PER_LINK, _REST_SECONDS_PER_LINK * rig.links * rig.time_scale)
    rest_nodes = [np.r_[swing.states[0], 0]] * round(duration / rig.period)
    nodes = np.vstack([rest_nodes, np.column_stack([swing.states, swing.actions])])
    return compute_tvlqr(PendulumDynamics(rig), nodes, rig.period)


def _count_successes(plan: PlannedSwingup, rig: Rig, rng: np.random.Generator) -> int:
    step_count = round((plan.trajectory.seconds + _BALANCE_SECONDS * rig.time_scale) / rig.period)
    scenario = Scenario(rig, sample_swingup_states(rig.links, CHECK_EPISODE_COUNT, rng), step_count * rig.period, rng)
    metrics = TaskMetrics(scenario)
    run_scenario(plan, scenario, [metrics.record_step, lambda *_: not metrics.is_alive.any()])
    return int((metrics.is_alive & is_at_goal(metrics.plant.state, None)).sum())
