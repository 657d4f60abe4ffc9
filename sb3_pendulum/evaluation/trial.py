"""The trial: a controller on its rig, with raw readings, no rotation budget and the base's real position limit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sb3_pendulum.control.fault_detection import FAULT_DESCRIPTIONS, Fault
from sb3_pendulum.control.pipeline import ControlFunction
from sb3_pendulum.evaluation.closed_loop import TIME_TOLERANCE, Plant
from sb3_pendulum.evaluation.metrics import EpisodeMetrics
from sb3_pendulum.evaluation.scenarios import Scenario, run_scenario
from sb3_pendulum.evaluation.score import append_rig, format_solved
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.imperfections import Imperfections, get_standard_imperfections
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.tasks.initial_states import sample_arbitrary_states, sample_swingup_states

SWINGUP_COUNT = 50
SWINGUP_SECONDS = 20
RECOVERY_COUNT = 100
RECOVERY_SECONDS = 30
TRIAL_HOLD_SECONDS = 5
_MIN_SWINGUP_RATE = 0.96
_MIN_RECOVERY_RATE = 0.9


class TrialConfig(NamedTuple):
    """The amounts from which the episodes of one trial sample their errors, and the numbers of those episodes."""

    imperfections: Imperfections
    swingup_count: int = SWINGUP_COUNT
    recovery_count: int = RECOVERY_COUNT


@dataclass(frozen=True)
class TrialResult:
    """An episode is held if every link is within 10° of upright for its last 5 seconds, and it has no fault.

    Attributes:
        held: The episodes from hanging that were held after 20 seconds.
        starts: The number of episodes from hanging.
        recovered: The episodes from any pose that were held after 30 seconds.
        falls: The number of episodes from any pose.
        off_rail: The episodes of either kind in which the base reached its position limit.
        rig: The rig that was simulated.
        imperfections: The amounts that were simulated.
        faults: For each fault that occurred, the episodes of either kind that ended with it.
        standard_result: If this trial lacks the rig's standard imperfections, the result of one with them, if it ran.
    """

    held: int
    starts: int
    recovered: int
    falls: int
    off_rail: int
    rig: Rig
    imperfections: Imperfections = field(default_factory=Imperfections)
    faults: dict[Fault, int] = field(default_factory=dict)
    standard_result: TrialResult | None = None

    @property
    def solved(self) -> bool:
        """Whether 96% of the swing-ups and 90% of the recoveries were held, and the base never reached its limit."""
        has_swung_up = self.held >= _MIN_SWINGUP_RATE * self.starts
        return has_swung_up and self.recovered >= _MIN_RECOVERY_RATE * self.falls and not self.off_rail

    def summary(self) -> str:
        base = create_base_joint(self.rig)
        limit = f"left the {base.track_name} {self.off_rail} times"
        if not self.off_rail:
            limit = f"never left the {base.track_name}" if base.has_end_stops else "has no end stop"
        counts = f"swung up {self.held} of {self.starts}, recovered {self.recovered} of {self.falls}"
        summary = f"the controller {counts} and {limit}{self._describe_faults()}: {format_solved(self.solved)}"
        if self.imperfections:
            return f"with imperfections, {summary}"
        return f"without imperfections, {summary}" if get_standard_imperfections(self.rig) else summary

    def _describe_faults(self) -> str:
        total = sum(self.faults.values())
        causes = [f"{count} × {FAULT_DESCRIPTIONS[fault]}" for fault, count in self.faults.items()]
        return f", with {total} {'fault' if total == 1 else 'faults'} ({'; '.join(causes)})" if total else ""

    def __str__(self) -> str:
        return append_rig(self.summary(), self.rig)


def sample_trial_states(rig: Rig, swingup_count: int, recovery_count: int, rng: np.random.Generator) -> np.ndarray:
    """Hanging states and then arbitrary ones, all with the base at rest in the middle half of its range."""
    states = sample_arbitrary_states(rig, swingup_count + recovery_count, rng)
    link_columns = np.r_[1 : 1 + rig.links, 2 + rig.links : 2 + 2 * rig.links]
    states[:swingup_count, link_columns] = sample_swingup_states(rig.links, swingup_count, rng)[:, link_columns]
    return states


def run_trial(controller: ControlFunction, seed: int = 0, imperfections: Imperfections | None = None) -> TrialResult:
    """The trial of a swing-up controller. By default, `imperfections` are the standard ones of its rig."""
    if imperfections is None:
        imperfections = get_standard_imperfections(controller.rig)
    return run_trials(controller, [TrialConfig(imperfections)], seed)[0]


def run_trials(controller: ControlFunction, configs: Sequence[TrialConfig], seed: int = 0) -> list[TrialResult]:
    """The trial for each of `configs`, with all episodes in one batch."""
    rig = controller.rig
    rng = np.random.default_rng(seed)
    states = [sample_trial_states(rig, config.swingup_count, config.recovery_count, rng) for config in configs]
    config_indices = np.repeat(range(len(configs)), list(map(len, states)))
    imperfections = [configs[index].imperfections for index in config_indices]
    scenario = Scenario(
        rig, np.vstack(states), RECOVERY_SECONDS, rng, uses_threads=len(configs) > 1, imperfections=imperfections
    )
    metrics = EpisodeMetrics(scenario)
    has_swung_up = None

    def record_swingups(time: float, plant: Plant) -> None:
        nonlocal has_swung_up
        if has_swung_up is None and time > SWINGUP_SECONDS - TIME_TOLERANCE:
            has_swung_up = metrics.is_successful(TRIAL_HOLD_SECONDS)

    faults = run_scenario(controller, scenario, [metrics.record_step, record_swingups])
    assert has_swung_up is not None
    is_swingup_held = has_swung_up & (faults == Fault.NONE)
    is_recovery_held = metrics.is_successful(TRIAL_HOLD_SECONDS) & (faults == Fault.NONE)
    results = []
    for index, config in enumerate(configs):
        episodes = np.flatnonzero(config_indices == index)
        results.append(
            TrialResult(
                held=int(is_swingup_held[episodes[: config.swingup_count]].sum()),
                starts=config.swingup_count,
                recovered=int(is_recovery_held[episodes[config.swingup_count :]].sum()),
                falls=config.recovery_count,
                off_rail=int(metrics.has_reached_limit[episodes].sum()),
                rig=rig,
                imperfections=config.imperfections,
                faults=dict(Counter(Fault(code) for code in faults[episodes].tolist() if code).most_common()),
            )
        )
    return results
