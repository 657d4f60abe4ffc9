"""The fast recipe for a user's reward: it finds a swing that holds, and then optimizes that reward alone."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_pendulum.evaluation.custom_reward import collect_custom_rewards
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes.fast import FastRecipe
from sb3_pendulum.recipes.finalization import finalize_model
from sb3_pendulum.recipes.hooks import Hooks
from sb3_pendulum.recipes.hyperparameters import select_optimization_changes
from sb3_pendulum.recipes.phases import AcceptanceLevel, Assessment, Phase, compute_schedule_fraction
from sb3_pendulum.recipes.progress import Progress, TrainingState
from sb3_pendulum.recipes.reward_normalization import RewardRange
from sb3_pendulum.recipes.training_env import create_training_env
from sb3_pendulum.recipes.training_loop import TrainingLoop, check_model
from sb3_pendulum.seeding import derive_check_seed
from sb3_pendulum.tasks.custom_reward import RewardFunction, validate_reward_function

#: With shaping, the user's reward replaces this fraction of the task's. With all of it, costs can hide the catch.
_SHAPED_REWARD_SHARE = 0.3
#: A warning reports a rejected policy whose return is higher by this fraction of the range of returns.
_NOTABLE_RETURN_FRACTION = 0.02


@dataclass(frozen=True)
class CustomRewardRecipe(FastRecipe):
    """The recipe of `train_swingup(reward=…)`. It has these fields in addition to those of `FastSettings`.

    Attributes:
        reward_range: The user's function, and its values on probe states.
        shaping: Whether the search for a swing adds the task's reward and the recipe's dense one.
        must_hold: Whether the policy must pass the recipe's checks. Otherwise, the search is one schedule.
        reward_schedules: The length of the optimization of `reward` alone, in schedules.
    """

    can_plan: ClassVar[bool] = False
    reward_range: RewardRange = field(kw_only=True)
    shaping: bool = True
    must_hold: bool = True
    reward_schedules: float = 1.5
    #: The task's own return is no criterion.
    lost_return: float = 1e6

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shaping:
            object.__setattr__(self, "task_share", 1.0)

    @classmethod
    def for_reward(cls, reward: RewardFunction, rig: Rig, *args: Any, **changes: Any) -> Self:
        """`for_rig` for `reward`. It raises for a function that is not valid."""
        reward_range = RewardRange.from_reward(validate_reward_function(reward), rig)
        return cls.for_rig(rig, *args, reward_range=reward_range, **changes)

    def make_env(self) -> VecEnv:
        return create_training_env(self, self.reward_range, _SHAPED_REWARD_SHARE if self.shaping else 1.0)

    def train(
        self, seed: int, progress: Progress, model: SeparateClipPPO | None = None, hooks: Hooks | None = None
    ) -> SeparateClipPPO:
        hooks = hooks or Hooks()
        source_weights = None if model is None else model.policy.parameters_to_vector()
        if self.must_hold:
            model = TrainingLoop(self, seed, progress, hooks).run_phases(model)
        else:
            model = model or self.make_model(seed)
            _ScheduleLoop(self, seed, progress, hooks).run_schedule(model)
            progress.passed = True
        if progress.passed:
            previous = self.finishing() if progress.state.has_found_swing else self
            _OptimizationLoop(previous, seed, progress, hooks).optimize_reward(model, source_weights)
        model = finalize_model(model, self.policy_spec, self.reward_range.reward)
        assert model.reward_scale is not None
        model.configure(reward_scale=model.reward_scale / self.reward_range.width)
        return model


class _ScheduleLoop(TrainingLoop):
    """Trains to the end of the schedule, without checks."""

    def run_schedule(self, model: SeparateClipPPO) -> None:
        while not self._hooks.is_stopped and (phase := self._select_phase(None)) is not Phase.SUCCEEDED:
            self._train_phase(model, phase)

    def _select_phase(self, assessment: Assessment | None) -> Phase:
        settings, progress = self._settings, self._progress
        if progress.steps >= settings.steps or compute_schedule_fraction(settings, progress.state) >= 1:
            return Phase.SUCCEEDED
        return Phase.REFINE if progress.state.has_found_swing else Phase.SEARCH

    def _assess_model(self, model: SeparateClipPPO, success_rate: float) -> Assessment:
        return Assessment(success_rate)


class _Candidate(NamedTuple):
    weights: np.ndarray
    #: Shaped `(steps, episodes)`.
    rewards: np.ndarray

    @property
    def mean_return(self) -> float:
        return float(self.rewards.sum(axis=0).mean())


class _OptimizationLoop(_ScheduleLoop):
    """Measures the user's return in place of each check, and checks only at the end."""

    _settings: CustomRewardRecipe

    def optimize_reward(self, model: SeparateClipPPO, source_weights: np.ndarray | None = None) -> None:
        """Train `model`, which has passed, and give it the weights with the highest return that pass too.

        `source_weights` are those of `start_from`. They are a candidate as well.
        """
        search = self._settings
        initial = self._measure_candidate(model)
        reward_range = search.reward_range.fit_gain(initial.rewards)
        changes = select_optimization_changes(search, search.reward_schedules, reward_range.gain)
        self._settings = replace(search, reward_range=reward_range, **changes)
        self._progress.state = TrainingState(start_step=self._progress.steps)
        self._candidates = [initial]
        self.run_schedule(model)
        if source_weights is not None:
            model.policy.load_from_vector(source_weights)
            self._candidates.append(self._measure_candidate(model))
        self._load_best_candidate(model)

    def _load_best_candidate(self, model: SeparateClipPPO) -> None:
        settings, initial = self._settings, self._candidates[0]
        ranking = sorted(self._candidates, key=lambda candidate: candidate.mean_return, reverse=True)
        seed = derive_check_seed(self._seed, self._progress.steps)
        failures = []
        for candidate in ranking:
            model.policy.load_from_vector(candidate.weights)
            if candidate is initial or not settings.must_hold:
                break
            if (failure := check_model(settings, model, seed, AcceptanceLevel.ANY_RETURN).failure) is None:
                break
            failures.append(failure)
        best_return = ranking[0].mean_return
        return_range = settings.reward_range.width / settings.reward_range.gain * len(initial.rewards)
        if best_return - candidate.mean_return > _NOTABLE_RETURN_FRACTION * return_range:
            warnings.warn(
                f"the policy has a mean return of {candidate.mean_return:.4g}. One with {best_return:.4g} was "
                f"rejected, because it {failures[0].message}: must_hold=False accepts it",
                stacklevel=6,
            )

    def _assess_model(self, model: SeparateClipPPO, success_rate: float) -> Assessment:
        self._candidates.append(self._measure_candidate(model))
        return super()._assess_model(model, success_rate)

    def _measure_candidate(self, model: SeparateClipPPO) -> _Candidate:
        """All candidates get the same initial states."""
        reward_range, seed = self._settings.reward_range, derive_check_seed(self._seed, 0)
        rewards = collect_custom_rewards(model, self._settings.check_rig, reward_range.reward, reward_range.low, seed)
        return _Candidate(model.policy.parameters_to_vector(), rewards)
