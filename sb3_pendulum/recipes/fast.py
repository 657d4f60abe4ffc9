"""The fast recipe. Each method delegates to the module that does its job."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from stable_baselines3.common.vec_env import VecEnv

from sb3_pendulum.evaluation.model_inspection import require_policy_spec
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes.finalization import finalize_model
from sb3_pendulum.recipes.hooks import Hooks
from sb3_pendulum.recipes.hyperparameters import (
    BY_LINK_COUNT,
    select_fine_tuning_changes,
    select_refinement_changes,
    select_search_settings,
)
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.recipes.settings import FastSettings
from sb3_pendulum.recipes.training_env import create_training_env
from sb3_pendulum.recipes.training_loop import TrainingLoop
from sb3_pendulum.recipes.training_model import create_training_model
from sb3_pendulum.validation import validate_choices

#: The default budget, in schedules.
_BUDGET_SCHEDULE_COUNT = 20


@dataclass(frozen=True)
class FastRecipe(FastSettings):
    """The recipe of `train_swingup`. Make one with `for_rig`. `FastSettings` lists its fields."""

    name: ClassVar[str] = "fast"
    tuned_links: ClassVar[int] = max(BY_LINK_COUNT)

    @classmethod
    def for_rig(
        cls, rig: Rig, steps: int | None = None, robust: bool = False, trial: bool = False, **changes: Any
    ) -> Self:
        """The recipe for `rig`, with `changes` to any field."""
        validate_choices("setting", changes, [field.name for field in fields(cls)])
        settings = select_search_settings(rig, robust, trial, has_own_spread=bool(changes.get("spread")))
        recipe = cls(rig, steps=1, robust=robust, trial=trial, **settings | changes)
        if steps is None:
            steps = round(_BUDGET_SCHEDULE_COUNT * recipe.schedule * recipe.step_ratio)
        return replace(recipe, steps=steps)

    def make_env(self) -> VecEnv:
        """The training env: the task with long steps, short episodes and a shaped reward."""
        return create_training_env(self)

    def make_model(self, seed: int) -> SeparateClipPPO:
        """A model with random weights, on the training env."""
        return create_training_model(self, seed)

    def set_noise(self, model: SeparateClipPPO, share: float) -> None:
        """Set the exploration noise for this fraction of the schedule. A learned noise would vanish at upright."""
        std = self.noise * (self.final_noise / self.noise) ** min(share, 1) * self.force / self.rig.max_command
        model.policy.log_std.requires_grad_(False).fill_(math.log(std))

    def finishing(self) -> Self:
        """The recipe for the refinement phase."""
        return replace(self, **select_refinement_changes(self))

    def fine_tuning(self, halvings: int) -> Self:
        """The recipe for a fine-tuning phase, in which the period is halved `halvings` times."""
        return replace(self, **select_fine_tuning_changes(self, 0.5**halvings))

    def train(
        self, seed: int, progress: Progress, model: SeparateClipPPO | None = None, hooks: Hooks | None = None
    ) -> SeparateClipPPO:
        model = TrainingLoop(self, seed, progress, hooks or Hooks()).run_phases(model)
        return finalize_model(model, replace(self.policy_spec, method=require_policy_spec(model).method))
