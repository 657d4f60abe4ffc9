"""The recipes that plan a `TrajectoryLibrary` and return it as an SB3 model. Nothing here is learned from reward.

Exploration noise finds no swing of six links or more, and not every equilibrium of three.
"""

import time
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from sb3_pendulum.control.trajectory_library import TrajectoryLibrary
from sb3_pendulum.evaluation.acceptance import AcceptanceResult, Failure
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.planning.library_search import (
    ATTEMPTS_PER_GOAL,
    ATTEMPTS_PER_TRANSITION,
    STEPS_PER_ATTEMPT,
    LibrarySearch,
)
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.ppo.threads import use_single_thread
from sb3_pendulum.recipes.base import Recipe
from sb3_pendulum.recipes.domain_randomization import compute_training_spread
from sb3_pendulum.recipes.hooks import Hooks
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.recipes.sb3_bridge import wrap_library
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec
from sb3_pendulum.validation import validate_choices, validate_integer

_MIN_ATTEMPT_BUDGET = 30
_EXPECTED_ATTEMPTS_PER_TRAJECTORY = 2
#: The score of a longer chain would need more episodes than a simulator takes.
MAX_EQUILIBRIA_LINK_COUNT = 5
_MIN_DIRECT_LINK_COUNT = 3


@dataclass(frozen=True)
class PlannedRecipe(Recipe):
    """Plans the swing-up.

    Attributes:
        robust: Whether the policy must withstand the required disturbances.
        trial: Whether the policy is for the controller of a real rig, and must pass its trial.
    """

    name: ClassVar[str] = "planned"
    tuned_links: ClassVar[int] = 8

    robust: bool = False
    trial: bool = False

    @classmethod
    def for_rig(
        cls, rig: Rig, steps: int | None = None, robust: bool = False, trial: bool = False, **changes: Any
    ) -> Self:
        validate_choices(f"setting of the {cls.name} recipe", changes, [field.name for field in fields(cls)])
        recipe = cls(rig, 1, robust, trial, **changes)
        if steps is None:
            attempts_per_goal = ATTEMPTS_PER_GOAL
            if recipe.has_direct_transitions:
                attempts_per_goal += (ATTEMPTS_PER_TRANSITION + 1) * recipe.goal_count
            steps = max(_MIN_ATTEMPT_BUDGET, recipe.goal_count * attempts_per_goal) * STEPS_PER_ATTEMPT
        return replace(recipe, steps=validate_integer("steps", steps, 1))

    @property
    def goal_count(self) -> int:
        """The number of goals that need trajectories."""
        return 1

    @property
    def has_direct_transitions(self) -> bool:
        return False

    @property
    def expected_steps(self) -> int:
        trajectory_count = self.goal_count**2 if self.has_direct_transitions else self.goal_count
        return _EXPECTED_ATTEMPTS_PER_TRAJECTORY * STEPS_PER_ATTEMPT * trajectory_count

    @use_single_thread()
    def train(
        self, seed: int, progress: Progress, model: SeparateClipPPO | None = None, hooks: Hooks | None = None
    ) -> SeparateClipPPO:
        hooks = hooks or Hooks()
        start_time = time.perf_counter() - progress.seconds

        def update_progress() -> None:
            progress.steps = search.step_count
            progress.seconds = time.perf_counter() - start_time
            progress.failure = self._combine_failures(progress)

        def report_attempt(library: TrajectoryLibrary | None, result: AcceptanceResult | None) -> bool:
            update_progress()
            progress.append_row(result)
            hooks.report_progress(None, progress)
            if library is not None and (hooks.callback is not None or hooks.has_logging):
                hooks.report_planned_model(wrap_library(library, seed), progress)
            return not hooks.is_stopped

        search = LibrarySearch(
            spec=PolicySpec(
                self.task,
                self.rig,
                trial=self.trial,
                method=Method.PLANNED,
                covers_imperfections=self.trial and self.task == "swingup",
            ),
            seed=seed,
            is_robust=self.robust,
            has_direct_transitions=self.has_direct_transitions,
            spread=compute_training_spread(self.rig, is_wide=False),
            step_budget=self.steps,
            step_count=progress.steps,
            goals=progress.goals,
            on_attempt=report_attempt,
        )
        model = wrap_library(search.build_library(), seed)
        update_progress()
        progress.passed = progress.failure is None
        model.num_timesteps = progress.steps
        hooks.configure_logging(model)
        return model

    def _combine_failures(self, progress: Progress) -> Failure | None:
        """The kind of the first goal's failure, with the messages of all."""
        failures = {goal: each.failure for goal, each in progress.goals.items() if each.failure is not None}
        first = next(iter(failures.values()), None)
        if first is None or self.task == "swingup":
            return first
        return Failure(first.kind, "; ".join(f"{failure.message} for {goal}" for goal, failure in failures.items()))


@dataclass(frozen=True)
class PlannedEquilibriaRecipe(PlannedRecipe):
    """Plans from hanging to each other equilibrium.

    Attributes:
        direct: Whether to plan from each other equilibrium as well. Moves are then much quicker, but planning takes
            longer and there are more nodes. The default is True from three links on, but not for the trial.
    """

    name: ClassVar[str] = "planned equilibria"
    task: ClassVar[str] = "equilibria"
    tuned_links: ClassVar[int] = 4

    direct: bool = False

    @classmethod
    def for_rig(
        cls, rig: Rig, steps: int | None = None, robust: bool = False, trial: bool = False, **changes: Any
    ) -> Self:
        if rig.links > MAX_EQUILIBRIA_LINK_COUNT:
            raise ValueError(f"a policy for equilibria takes 1 to {MAX_EQUILIBRIA_LINK_COUNT} links, got {rig.links}")
        changes.setdefault("direct", rig.links >= _MIN_DIRECT_LINK_COUNT and not trial)
        return super().for_rig(rig, steps, robust, trial, **changes)

    @property
    def goal_count(self) -> int:
        return 2**self.rig.links - 1

    @property
    def has_direct_transitions(self) -> bool:
        return self.direct
