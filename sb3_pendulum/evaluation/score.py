"""The score of the swing-up task."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.closed_loop import TIME_TOLERANCE, Observer
from sb3_pendulum.evaluation.metrics import EpisodeMetrics, TaskMetrics
from sb3_pendulum.evaluation.model_inspection import resolve_rigs
from sb3_pendulum.evaluation.scenarios import Scenario, ScenarioPlant, run_scenario
from sb3_pendulum.evaluation.wrappers import WrappedPredictor
from sb3_pendulum.model.rig import Rig, RigLike
from sb3_pendulum.tasks.base import EPISODE_SECONDS
from sb3_pendulum.tasks.initial_states import sample_swingup_states
from sb3_pendulum.validation import validate_integer

SCORE_HOLD_SECONDS = 5
SCORE_EPISODE_COUNT = 50
SOLVED_SUCCESS_RATE = 0.9
MAX_EPISODE_COUNT = 65_536
MAX_EVALUATION_SEED = 2**64


@dataclass(frozen=True)
class Score:
    """The result of a policy on episodes that start hanging.

    Attributes:
        held: The episodes that never terminated and kept every link within 10° of upright for the last 5 of 15 seconds.
        starts: The number of episodes.
        mean_return: The mean sum of rewards. The maximum is 1 per step: 1500 at 100 Hz.
        force_jump: The mean change of the drive's command per step, in the last 5 seconds of the held episodes.
        rig: The rig that was simulated.
    """

    held: int
    starts: int
    mean_return: float
    force_jump: float | None = None
    rig: Rig | None = field(default=None, compare=False)

    @property
    def solved(self) -> bool:
        """Whether 90% of the episodes were held."""
        return self.held >= SOLVED_SUCCESS_RATE * self.starts

    def summary(self) -> str:
        counts = f"held {self.held} of {self.starts} starts"
        return f"{counts}, mean return {self.mean_return:.0f}: {format_solved(self.solved)}"

    def __str__(self) -> str:
        return append_rig(self.summary(), self.rig)


def format_solved(is_solved: bool) -> str:
    return "solved" if is_solved else "not solved"


def append_rig(summary: str, rig: Rig | None) -> str:
    """The summary of a result, followed by the rig that it is for."""
    return summary if rig is None else f"{summary} (rig: {rig.describe_changes()})"


def create_swingup_scenario(
    rig: Rig,
    episode_count: int,
    seed: int,
    simulated_rigs: list[Rig] | None = None,
    physics_steps: int | None = None,
) -> Scenario:
    """The task's episodes from hanging."""
    rng = np.random.default_rng(seed)
    states = sample_swingup_states(rig.links, episode_count, rng)
    return Scenario(rig, states, EPISODE_SECONDS, rng, simulated_rigs=simulated_rigs, physics_steps=physics_steps)


class SwingupEvaluation:
    """The metrics of the score, for one run of `scenario`."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._hold_start_time = scenario.duration - SCORE_HOLD_SECONDS
        self.episodes = EpisodeMetrics(scenario)
        self.task = TaskMetrics(scenario, self._hold_start_time)

    def compute_score(self, model: Predictor, observers: Sequence[Observer[ScenarioPlant]] = ()) -> Score:
        """Run `model`. If one of the further `observers` stops it early, the last step is extrapolated."""
        episodes, task = self.episodes, self.task
        run_scenario(model, self._scenario, [episodes.record_step, task.record_step, self._is_terminated, *observers])
        period = self._scenario.rig.period
        remaining_steps = max(round((self._scenario.duration - episodes.time) / period), 0)
        returns = task.returns + remaining_steps * task.plant.rewards * task.is_alive
        deadline = min(self._hold_start_time, episodes.time - period)
        is_held = task.is_alive & (episodes.settling_times <= deadline + TIME_TOLERANCE)
        mean_change = None
        if is_held.any() and not remaining_steps:
            mean_change = float(task.command_changes[is_held].mean()) / round(SCORE_HOLD_SECONDS / period)
        return Score(int(is_held.sum()), is_held.size, float(returns.mean()), mean_change)

    def _is_terminated(self, time: float, plant: ScenarioPlant) -> bool:
        return not np.count_nonzero(self.task.is_alive)


def evaluate_swingup(
    model: Predictor,
    links: int | None = None,
    *,
    rig: RigLike = None,
    starts: int = SCORE_EPISODE_COUNT,
    seed: int = 0,
    env: object = None,
) -> Score:
    """Score a policy on the untouched task: hanging starts, the mean action, the rig's control rate and 2 ms physics.

    A model with an env attached is scored on that env's rig. Without one, a model that trained on this package's env
    has its rig stored. For any other, name the rig with `links` or `rig`. The score names the rig that it is for.

    Args:
        model: Anything with SB3's `predict`.
        links: The number of links. For a model without a stored rig, this selects the default rig.
        rig: A dict of changes to the model's own rig, or another rig as a `Rig` or a TOML file.
        starts: The number of episodes.
        seed: Determines the initial states.
        env: An SB3 `VecEnv` that counts as attached to `model`. Its `VecNormalize` and `VecFrameStack` wrappers are
            applied to the observations. It is neither stepped nor changed, and the returns are the task's own.
    """
    nominal, simulated = resolve_rigs(model, "swingup", links, rig, env)
    episode_count = validate_integer("starts", starts, 1, MAX_EPISODE_COUNT)
    seed = validate_integer("seed", seed, 0, MAX_EVALUATION_SEED)
    scenario = replace(create_swingup_scenario(nominal, episode_count, seed, [simulated]), uses_threads=True)
    return replace(SwingupEvaluation(scenario).compute_score(WrappedPredictor(model, env)), rig=simulated)
