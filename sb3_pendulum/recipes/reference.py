"""The reference recipe: the published settings of `SeparateClipPPO`, on the plain task."""

import time
from dataclasses import dataclass
from typing import ClassVar, Self

import gymnasium as gym
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_pendulum.envs.registration import BASE_ENV_IDS
from sb3_pendulum.envs.sb3_adapter import as_vec_env
from sb3_pendulum.evaluation.acceptance import AcceptanceResult
from sb3_pendulum.evaluation.score import evaluate_swingup
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.ppo.threads import use_single_thread
from sb3_pendulum.recipes.base import Recipe
from sb3_pendulum.recipes.hooks import Hooks
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.recipes.training_metrics import SwingStatistics, read_training_metrics
from sb3_pendulum.seeding import MAX_SEED

#: The published step count for each number of links. Longer chains get that of three.
STEPS = {1: 2_000_000, 2: 8_000_000, 3: 20_000_000}
UPDATES_PER_SCORE = 100
_ENV_COUNT = 32
_LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class ReferenceRecipe(Recipe):
    name: ClassVar[str] = "reference"
    tuned_links: ClassVar[int] = max(STEPS)

    @classmethod
    def for_rig(cls, rig: Rig, steps: int | None = None) -> Self:
        return cls(rig, STEPS[min(rig.links, cls.tuned_links)] if steps is None else steps)

    def make_env(self) -> VecEnv:
        env = gym.make_vec(BASE_ENV_IDS[self.rig.base][self.task], num_envs=_ENV_COUNT, rig=self.rig)
        return as_vec_env(SwingStatistics(env, self.rig.period))

    @use_single_thread()  # otherwise the initial weights depend on the thread count
    def train(
        self, seed: int, progress: Progress, model: SeparateClipPPO | None = None, hooks: Hooks | None = None
    ) -> SeparateClipPPO:
        hooks = hooks or Hooks()
        if model is None:
            # Unlike the default schedule, this one spans the whole run, however often that is resumed.
            schedule = LinearSchedule(_LEARNING_RATE, 0.0, 1.0)
            model = SeparateClipPPO("MlpPolicy", self.make_env(), schedule, recipe="reference", seed=seed)
        else:
            model.set_env(self.make_env())
            model.set_random_seed((seed + progress.steps) % (MAX_SEED + 1))
        start_time = time.perf_counter() - progress.seconds
        steps_per_score = UPDATES_PER_SCORE * model.n_steps * model.n_envs
        with hooks.open_updates(model, self.steps - model.num_timesteps) as updates:
            for _ in updates:
                progress.steps = model.num_timesteps
                progress.seconds = time.perf_counter() - start_time
                if progress.steps % steps_per_score == 0 or progress.steps >= self.steps:
                    score = evaluate_swingup(model)
                    result = AcceptanceResult(score.held, score.starts, score.mean_return)
                    progress.append_row(result, **read_training_metrics(model))
                elif progress.is_row_due:
                    progress.append_row(None, **read_training_metrics(model))
                hooks.report_progress(model, progress)
        # This recipe has no acceptance check: it only runs its steps.
        progress.passed = True
        return model
