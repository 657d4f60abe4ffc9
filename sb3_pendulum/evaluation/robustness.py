"""The robustness sweep: a score at each level of each disturbance, and for a controller of each imperfection."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from sb3_pendulum.control.fault_detection import Fault
from sb3_pendulum.control.pipeline import ControlFunction
from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.disturbances import (
    PUSH,
    apply_disturbance,
    create_push_observer,
    list_applicable_disturbances,
)
from sb3_pendulum.evaluation.metrics import EpisodeMetrics
from sb3_pendulum.evaluation.scenarios import Scenario, run_scenario
from sb3_pendulum.evaluation.score import SCORE_EPISODE_COUNT, Score, SwingupEvaluation, create_swingup_scenario
from sb3_pendulum.evaluation.trial import SWINGUP_SECONDS, TRIAL_HOLD_SECONDS, sample_trial_states
from sb3_pendulum.evaluation.wrappers import WrappedPredictor
from sb3_pendulum.model.imperfections import DISPLAY_UNITS, Imperfections, get_standard_imperfections
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sim.plant import allocate_physics_threads

#: The name and the amount of a disturbance or an imperfection.
type Level = tuple[str, float]
_UNDISTURBED: Level = (PUSH, 0)
_MAX_THREAD_COUNT = 4
#: The multiples of its standard amount at which each imperfection is tested.
_IMPERFECTION_FACTORS = (0, 0.5, 1, 2)


class SweepRow(NamedTuple):
    """The result at one level. `mean_command_change` is `Score.force_jump`, and is None for a controller."""

    name: str
    amount: float
    unit: str
    success_count: int
    mean_command_change: float | None = None


def list_levels(rig: Rig) -> list[Level]:
    disturbances = list_applicable_disturbances(rig)
    return [(name, amount) for name, disturbance in disturbances.items() for amount in disturbance.levels]


def list_imperfection_levels(rig: Rig) -> dict[Level, Imperfections]:
    """The levels of each imperfection that applies to `rig`, with amounts in `DISPLAY_UNITS`."""
    singles = get_standard_imperfections(rig).split_amounts()
    scaled = [(name, each.scale_amounts(factor)) for name, each in singles.items() for factor in _IMPERFECTION_FACTORS]
    return {(name, each.get_display_amount(name)): each for name, each in scaled}


def score_disturbance(
    model: Predictor, rig: Rig, name: str, amount: float, episode_count: int = SCORE_EPISODE_COUNT
) -> Score:
    """The score under one disturbance. The observations are still scaled for `rig`."""
    scenario = create_swingup_scenario(rig, episode_count, 0, [apply_disturbance(rig, name, amount)])
    observers = [create_push_observer(rig, amount)] if name == PUSH else []
    return SwingupEvaluation(scenario).compute_score(model, observers)


def sweep_policy(model: Predictor, rig: Rig) -> Iterator[SweepRow]:
    """The task's score at each level. Levels run in threads, since the physics releases the GIL."""
    predictor = WrappedPredictor(model)
    levels = _list_distinct_levels(list_levels(rig))
    with (
        allocate_physics_threads(SCORE_EPISODE_COUNT * len(levels)) as thread_count,
        ThreadPoolExecutor(min(thread_count, _MAX_THREAD_COUNT)) as executor,
    ):
        try:
            futures = {level: executor.submit(score_disturbance, predictor, rig, *level) for level in levels}
            for level in list_levels(rig):
                score = futures.get(level, futures[_UNDISTURBED]).result()
                yield SweepRow(*level, _get_unit(rig, level), score.held, score.force_jump)
        finally:
            executor.shutdown(cancel_futures=True)


def sweep_controller(controller: ControlFunction) -> Iterator[SweepRow]:
    """The swing-ups of the trial at each level, with all levels in one batch."""
    rig = controller.rig
    rng = np.random.default_rng(0)
    imperfection_levels = list_imperfection_levels(rig)
    all_levels = [*list_levels(rig), *imperfection_levels]
    levels = _list_distinct_levels(all_levels)
    rigs = [rig if level in imperfection_levels else apply_disturbance(rig, *level) for level in levels]
    imperfections = [imperfection_levels.get(level, Imperfections()) for level in levels]
    forces = np.repeat([amount if name == PUSH else 0 for name, amount in levels], SCORE_EPISODE_COUNT)
    states = np.tile(sample_trial_states(rig, SCORE_EPISODE_COUNT, 0, rng), (len(levels), 1))
    scenario = Scenario(
        rig,
        states,
        SWINGUP_SECONDS,
        rng,
        simulated_rigs=_repeat_per_episode(rigs),
        uses_threads=True,
        imperfections=_repeat_per_episode(imperfections),
    )
    metrics = EpisodeMetrics(scenario)
    faults = run_scenario(controller, scenario, [metrics.record_step, create_push_observer(rig, forces)])
    is_held = metrics.is_successful(TRIAL_HOLD_SECONDS) & (faults == Fault.NONE)
    success_counts = dict(zip(levels, is_held.reshape(len(levels), -1).sum(axis=1).tolist(), strict=True))
    for level in all_levels:
        yield SweepRow(*level, _get_unit(rig, level), success_counts.get(level, success_counts[_UNDISTURBED]))


def _list_distinct_levels(levels: list[Level]) -> list[Level]:
    """All amounts of 0 are the same scenario, which runs once."""
    return [_UNDISTURBED, *((name, amount) for name, amount in levels if amount)]


def _repeat_per_episode[T](values: list[T]) -> list[T]:
    return [value for value in values for _ in range(SCORE_EPISODE_COUNT)]


def _get_unit(rig: Rig, level: Level) -> str:
    name, _ = level
    return DISPLAY_UNITS[name][0] if name in DISPLAY_UNITS else list_applicable_disturbances(rig)[name].unit
