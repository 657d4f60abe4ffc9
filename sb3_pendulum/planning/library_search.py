"""The search for a `TrajectoryLibrary` that passes the acceptance checks, one goal after another."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any, Self

import numpy as np

from sb3_pendulum.control.predictor import PolicyPredictor
from sb3_pendulum.control.tracker import TrajectoryTracker
from sb3_pendulum.control.trajectory_library import TrajectoryLibrary
from sb3_pendulum.evaluation import acceptance
from sb3_pendulum.evaluation.acceptance import CHECK_EPISODE_COUNT, AcceptanceResult, Failure, FailureKind
from sb3_pendulum.evaluation.control_policies import create_policy_pipeline
from sb3_pendulum.evaluation.moves import TRANSITION_HOLD_SECONDS
from sb3_pendulum.evaluation.score import SOLVED_SUCCESS_RATE
from sb3_pendulum.model.domain_randomization import Spread
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.planning.jitter_tolerance import select_jitter_tolerant
from sb3_pendulum.planning.library import compile_library
from sb3_pendulum.planning.search import MAX_SWINGUP_ROTATION, create_balance_trajectory, generate_trajectories
from sb3_pendulum.planning.tvlqr import Trajectory
from sb3_pendulum.seeding import derive_check_seed, derive_seed
from sb3_pendulum.tasks.base import EPISODE_SECONDS
from sb3_pendulum.tasks.equilibria import enumerate_goals, format_goal, parse_goals
from sb3_pendulum.tasks.policy_spec import PolicySpec

#: Budgets are in simulated steps, and one attempt simulates about this many.
STEPS_PER_ATTEMPT = 1_000_000
#: With direct transitions: the most attempts for each trajectory from hanging, and for each direct one.
ATTEMPTS_PER_GOAL = 8
ATTEMPTS_PER_TRANSITION = 2
#: The time between nodes, unless the control period is longer. Direct transitions have half as many nodes.
_NODE_SECONDS = 0.01
#: The score has more episodes than a check, so the first attempts for a goal must settle this much earlier.
_STRICT_ATTEMPT_COUNT = 3
_STRICT_MARGIN_SECONDS = 1.5
_MIN_EPISODES_PER_ORIGIN = 4
#: A direct transition is checked in this many episodes, which must settle within this long after its end.
_DIRECT_EPISODE_COUNT = 16
_DIRECT_MARGIN_SECONDS = 1


@dataclass
class GoalProgress:
    """The search for one goal. Attempts are quick to repeat from their seeds, so it stores no trajectory.

    Attributes:
        attempt_count: The attempts at a trajectory from hanging.
        best_attempt: The index of the best of those, if any found a trajectory.
        score: Its `AcceptanceResult.score`.
        failure: Its `AcceptanceResult.failure`.
        direct_attempts: Once they are chosen, the index of the attempt for each origin of a direct transition.
    """

    attempt_count: int = 0
    best_attempt: int | None = None
    score: float = -1.0
    failure: Failure | None = Failure(FailureKind.NO_TRAJECTORY, "has no trajectory")  # noqa: RUF009
    direct_attempts: dict[str, int] | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "failure": Failure.from_json(data["failure"])})


def list_goal_names(spec: PolicySpec) -> list[str]:
    """The goals that need trajectories. The damper reaches hanging rest without one."""
    goals = enumerate_goals(spec.require_rig().links)
    return list(map(format_goal, goals[1:] if spec.has_goal else goals[-1:]))


@dataclass
class LibrarySearch:
    """For each goal, it plans trajectories until the tracker passes its check with one, or the budget is used up.

    Attributes:
        spec: Of the policy.
        seed: Determines the initial guesses and the checks.
        is_robust: Whether the policy must withstand the required disturbances.
        has_direct_transitions: Whether to plan from each other equilibrium as well as from hanging.
        spread: The rigs of the closed-loop check, for a policy for the trial.
        step_budget: The most steps.
        step_count: The steps so far.
        goals: The progress so far. It is updated in place.
        on_attempt: Is called after each attempt, with its library and result if it found a trajectory. It returns
            whether to continue.
    """

    spec: PolicySpec
    seed: int
    is_robust: bool
    has_direct_transitions: bool
    spread: Spread
    step_budget: int
    step_count: int
    goals: dict[str, GoalProgress]
    on_attempt: Callable[[TrajectoryLibrary | None, AcceptanceResult | None], bool]

    def __post_init__(self) -> None:
        self._rig = self.spec.require_rig()
        self._goal_names = list_goal_names(self.spec)
        self._is_stopped = False
        self._goal_step_limit = 0

    def build_library(self) -> TrajectoryLibrary:
        return compile_library(self.spec, {goal: self._search_goal(goal) for goal in self._goal_names})

    def _search_goal(self, goal: str) -> list[Trajectory]:
        """Each goal may use an equal part of the remaining budget, and gets at least one attempt."""
        progress = self.goals.setdefault(goal, GoalProgress())
        index = self._goal_names.index(goal)
        self._goal_step_limit = self.step_count + (self.step_budget - self.step_count) // (
            len(self._goal_names) - index
        )
        period = max(_NODE_SECONDS, self._rig.period)
        max_rotation = math.inf if self.spec.trial or self.spec.has_goal else MAX_SWINGUP_ROTATION
        rng = np.random.default_rng(derive_seed(self.seed, index))
        signs = self._parse_goal(goal)
        attempts = generate_trajectories(self._rig, -abs(signs), signs, period, rng, max_rotation)
        if self.spec.covers_imperfections and get_standard_imperfections(self._rig).jitter:
            attempts = select_jitter_tolerant(self._rig, attempts)
        trajectories = list(islice(attempts, progress.attempt_count))
        max_attempts = ATTEMPTS_PER_GOAL if self.has_direct_transitions else math.inf
        may_continue = not self._is_stopped
        while progress.failure is not None and may_continue and progress.attempt_count < max_attempts:
            trajectory = next(attempts)
            trajectories.append(trajectory)
            progress.attempt_count += 1
            library = result = None
            if trajectory is not None:
                library = self._compile_goal(goal, [trajectory])
                check_seed = derive_check_seed(self.seed, self.step_count + STEPS_PER_ATTEMPT)
                result = self._check_library(library, goal, check_seed, progress.attempt_count <= _STRICT_ATTEMPT_COUNT)
                if result.failure is None or result.score > progress.score:
                    progress.best_attempt = progress.attempt_count - 1
                    progress.score, progress.failure = result.score, result.failure
            may_continue = self._finish_attempt(library, result)
        if progress.best_attempt is None:
            # Without a trajectory, the policy can still balance at the goal.
            best = create_balance_trajectory(self._rig, signs, period)
        else:
            best = trajectories[progress.best_attempt]
        if best is None:
            raise ValueError(f"no controller can balance this rig at {goal}: check its description")
        if self.has_direct_transitions and may_continue:
            return [best, *self._search_direct_transitions(goal, best)]
        return [best]

    def _search_direct_transitions(self, goal: str, from_hanging: Trajectory) -> list[Trajectory]:
        """Plan from each other equilibrium, and then drop trajectories for as long as they make the policy worse."""
        progress = self.goals[goal]
        if progress.direct_attempts is not None:
            repeated = [self._plan_direct(origin, goal, index) for origin, index in progress.direct_attempts.items()]
            return [trajectory for trajectory in repeated if trajectory is not None]
        indices: dict[str, int] = {}
        trajectories: list[Trajectory] = []
        for origin, index in product(self._goal_names, range(ATTEMPTS_PER_TRANSITION)):
            if origin == goal or origin in indices:
                continue
            trajectory = self._plan_direct(origin, goal, index)
            library = result = None
            if trajectory is not None:
                library = self._compile_goal(goal, [trajectory])
                origins = np.tile(self._parse_goal(origin), (_DIRECT_EPISODE_COUNT, 1))
                deadline = trajectory.seconds + _DIRECT_MARGIN_SECONDS
                result = self._check_transitions(library, origins, goal, 0, deadline, self.seed)
                if result.success_count >= SOLVED_SUCCESS_RATE * result.episode_count:
                    indices[origin] = index
                    trajectories.append(trajectory)
            if not self._finish_attempt(library, result):
                break
        while trajectories:
            library = self._compile_goal(goal, [from_hanging, *trajectories])
            result = self._check_library(library, goal, derive_check_seed(self.seed, len(trajectories)), is_strict=True)
            self._finish_attempt(library, result)
            if result.failure is None or (progress.failure is not None and result.score > progress.score):
                progress.score, progress.failure = result.score, result.failure
                break
            indices.popitem()
            trajectories.pop()
        progress.direct_attempts = indices
        return trajectories

    def _plan_direct(self, origin: str, goal: str, attempt_index: int) -> Trajectory | None:
        rng = np.random.default_rng([self.seed, attempt_index, *(origin + goal).encode()])
        period = max(2 * _NODE_SECONDS, self._rig.period)
        return next(generate_trajectories(self._rig, self._parse_goal(origin), self._parse_goal(goal), period, rng))

    def _check_library(self, library: TrajectoryLibrary, goal: str, seed: int, is_strict: bool) -> AcceptanceResult:
        rig = self._rig
        if self.spec.has_goal:
            origins = enumerate_goals(rig.links)
            origins = origins.repeat(max(_MIN_EPISODES_PER_ORIGIN, CHECK_EPISODE_COUNT // len(origins)), axis=0)
            deadline = EPISODE_SECONDS - TRANSITION_HOLD_SECONDS - (_STRICT_MARGIN_SECONDS if is_strict else 0)
            return self._check_transitions(library, origins, goal, CHECK_EPISODE_COUNT // 2, deadline, seed)
        tracker = TrajectoryTracker(library)
        predictor = PolicyPredictor(tracker)
        if self.spec.trial:
            result = acceptance.check_closed_loop(tracker, self.spread, seed, max_failures=0)
        else:
            result = acceptance.check_task(predictor, rig, seed, -math.inf, max_failures=0, physics_steps=None)
        if self.is_robust and result.failure is None:
            score, failure = acceptance.check_disturbances(
                predictor, rig, seed, has_rotation_budget=not self.spec.trial
            )
            result = replace(result, score=score, failure=failure)
        return result

    def _check_transitions(
        self, library: TrajectoryLibrary, origins: np.ndarray, goal: str, pose_count: int, deadline: float, seed: int
    ) -> AcceptanceResult:
        tracker = TrajectoryTracker(library)
        return acceptance.check_transitions(
            create_policy_pipeline(tracker) if self.spec.trial else PolicyPredictor(tracker),
            self._rig,
            origins,
            self._parse_goal(goal),
            pose_count=pose_count,
            deadline=deadline,
            seed=seed,
            is_robust=self.is_robust,
        )

    def _finish_attempt(self, library: TrajectoryLibrary | None, result: AcceptanceResult | None) -> bool:
        """Count and report an attempt, and return whether this goal may have another."""
        self.step_count += STEPS_PER_ATTEMPT
        self._is_stopped = not self.on_attempt(library, result)
        return self.step_count < self._goal_step_limit and not self._is_stopped

    def _compile_goal(self, goal: str, trajectories: Sequence[Trajectory]) -> TrajectoryLibrary:
        return compile_library(self.spec, {goal: trajectories})

    def _parse_goal(self, goal: str) -> np.ndarray:
        return parse_goals(goal, self._rig.links)[0]
