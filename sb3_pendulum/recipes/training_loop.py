"""The loop that runs the fast recipe's phases."""

import math
import time
from dataclasses import replace

import numpy as np

from sb3_pendulum.evaluation import acceptance
from sb3_pendulum.evaluation.acceptance import AcceptanceResult, FailureKind
from sb3_pendulum.evaluation.control_policies import extract_policy
from sb3_pendulum.model.domain_randomization import Spread
from sb3_pendulum.planning.library_search import STEPS_PER_ATTEMPT
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes import phases
from sb3_pendulum.recipes.hooks import Hooks
from sb3_pendulum.recipes.phases import AcceptanceLevel, Assessment, Phase
from sb3_pendulum.recipes.planned import PlannedRecipe
from sb3_pendulum.recipes.progress import STEP_SECONDS, BestPolicy, Progress, TrainingState
from sb3_pendulum.recipes.settings import FastSettings
from sb3_pendulum.recipes.training_metrics import read_training_metrics
from sb3_pendulum.recipes.training_model import apply_schedule, reconfigure_model
from sb3_pendulum.seeding import derive_check_seed, derive_seed
from sb3_pendulum.tasks.base import EPISODE_SECONDS

_PLANNER_ATTEMPT_COUNT = 4
_MINIMAL_LEVEL_FAILURE_COUNT = 2


class TrainingLoop:
    """Runs the phases of `settings` until a policy passes, the budget is exhausted or a callback stops it."""

    def __init__(self, settings: FastSettings, seed: int, progress: Progress, hooks: Hooks) -> None:
        self._settings = settings
        self._seed = seed
        self._progress = progress
        self._hooks = hooks
        self._start_time = time.perf_counter() - progress.seconds
        self._is_planner_infeasible = False
        #: The phase for which the model has its env and its settings.
        self._configured_phase: Phase | None = None

    def run_phases(self, model: SeparateClipPPO | None) -> SeparateClipPPO:
        """The model that passed, or else one with the best weights of all attempts."""
        progress = self._progress
        if model is None:
            model = self._create_model()
        assessment = None
        while not (progress.passed or self._hooks.is_stopped):
            match phase := self._select_phase(assessment):
                case Phase.BUDGET_EXHAUSTED:
                    self._restore_best_policy(model)
                    break
                case Phase.RESTART:
                    progress.state = TrainingState(progress.state.restart_count + 1, start_step=progress.steps)
                    model = self._create_model()
                    assessment = None
                case Phase.PLAN:
                    model = self._run_planner() or model
                case _:
                    assessment = self._train_phase(model, phase)
        model.num_timesteps = progress.steps
        progress.best = None
        self._update_time()
        return model

    def _select_phase(self, assessment: Assessment | None) -> Phase:
        return phases.select_next_phase(self._settings, self._progress.state, self._progress.steps, assessment)

    def _create_model(self) -> SeparateClipPPO:
        self._configured_phase = Phase.SEARCH
        restart_count = self._progress.state.restart_count
        return self._settings.make_model(derive_seed(self._seed, restart_count) if restart_count else self._seed)

    def _train_phase(self, model: SeparateClipPPO, phase: Phase) -> Assessment | None:
        """Train until the phase changes, and return the assessment of the last update, if there was one."""
        settings, progress = self._settings, self._progress
        phase_settings = phases.get_phase_settings(settings, progress.state, phase)
        model.num_timesteps = progress.steps
        if phase is not self._configured_phase:
            self._configured_phase = phase
            reconfigure_model(phase_settings, model, derive_seed(self._seed, progress.steps))
        apply_schedule(phase_settings, model, phases.compute_schedule_fraction(settings, progress.state))
        rollout_size = model.n_steps * model.n_envs
        assert model.env is not None
        with self._hooks.open_updates(model, settings.steps) as updates:
            for _ in updates:
                success_rate = model.env.get_attr("caught", 0)[0]
                progress.state, is_due = phases.advance_state(settings, progress.state, rollout_size, success_rate)
                progress.steps += round(rollout_size * phase_settings.step_ratio)
                model.num_timesteps = progress.steps
                apply_schedule(phase_settings, model, phases.compute_schedule_fraction(settings, progress.state))
                self._update_time()
                assessment = (
                    self._assess_model(model, success_rate) if is_due or progress.steps >= settings.steps else None
                )
                self._log_row(model, assessment)
                self._hooks.report_progress(model, progress)
                if self._select_phase(assessment) is not phase:
                    return assessment
        return None

    def _assess_model(self, model: SeparateClipPPO, success_rate: float) -> Assessment:
        """Check the policy if it may pass."""
        settings, progress = self._settings, self._progress
        level = phases.select_acceptance_level(settings, progress.state, progress.steps, success_rate)
        result = None
        if level is not None:
            result = check_model(settings, model, derive_check_seed(self._seed, progress.steps), level)
            progress.passed = result.failure is None
            progress.failure = result.failure
            if result.failure is not None:
                progress.state = phases.count_failure(settings, progress.state, result.failure)
            if progress.best is None or result.score >= progress.best.score:
                progress.best = BestPolicy(result.score, result.failure, model.policy.parameters_to_vector().tolist())
        return Assessment(success_rate, result)

    def _log_row(self, model: SeparateClipPPO, assessment: Assessment | None) -> None:
        progress = self._progress
        if assessment is not None or progress.is_row_due:
            result = None if assessment is None else assessment.result
            progress.append_row(result, restarts=progress.state.restart_count, **read_training_metrics(model))

    def _run_planner(self) -> SeparateClipPPO | None:
        """A planned model that passes the trial's checks, if the planner finds one."""
        settings, progress = self._settings, self._progress
        progress.state = replace(progress.state, has_tried_planner=True)
        recipe = PlannedRecipe(settings.rig, _PLANNER_ATTEMPT_COUNT * STEPS_PER_ATTEMPT, settings.robust, trial=True)
        planner_progress = Progress()
        model = recipe.train(derive_seed(self._seed, progress.steps), planner_progress)
        if planner_progress.failure is not None:
            self._is_planner_infeasible = planner_progress.failure.kind is FailureKind.NO_TRAJECTORY
            return None
        progress.passed = True
        progress.failure = None
        return model

    def _restore_best_policy(self, model: SeparateClipPPO) -> None:
        best = self._progress.best
        if best is None or best.failure is None:
            return
        model.policy.load_from_vector(np.array(best.weights, dtype=np.float32))
        message = best.failure.message
        if self._is_planner_infeasible:
            message += "; the planner finds no swing within this rig's drive and rail either"
        self._progress.failure = replace(best.failure, message=message)

    def _update_time(self) -> None:
        self._progress.seconds = time.perf_counter() - self._start_time


def check_model(settings: FastSettings, model: SeparateClipPPO, seed: int, level: AcceptanceLevel) -> AcceptanceResult:
    """The acceptance checks that `settings` calls for."""
    rig = settings.check_rig
    max_failures = _MINIMAL_LEVEL_FAILURE_COUNT if level is AcceptanceLevel.MINIMAL else 0
    if settings.trial:
        result = acceptance.check_closed_loop(extract_policy(model), settings.spread or Spread(), seed, max_failures)
    else:
        lost_seconds = settings.lost_return * STEP_SECONDS * max(1, settings.duration_scale)
        min_return = (EPISODE_SECONDS - lost_seconds) / rig.period if level is AcceptanceLevel.STRICT else -math.inf
        result = acceptance.check_task(model, rig, seed, min_return, max_failures)
    if settings.robust and result.failure is None:
        success_rate, failure = acceptance.check_disturbances(model, rig, seed, not settings.any_pose_starts)
        result = replace(result, score=result.score + success_rate, failure=failure)
    return result
