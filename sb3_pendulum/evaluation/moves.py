"""The score of the equilibria task: every *move*, which is a transition from one equilibrium to another."""

from dataclasses import dataclass

import numpy as np

from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.metrics import EpisodeMetrics
from sb3_pendulum.evaluation.model_inspection import resolve_rigs
from sb3_pendulum.evaluation.scenarios import Scenario, Subject, run_scenario
from sb3_pendulum.evaluation.score import (
    MAX_EPISODE_COUNT,
    MAX_EVALUATION_SEED,
    SOLVED_SUCCESS_RATE,
    append_rig,
    format_solved,
)
from sb3_pendulum.evaluation.wrappers import WrappedPredictor
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig, RigLike
from sb3_pendulum.tasks.base import EPISODE_SECONDS, TERMINAL_POSITION_FRACTION
from sb3_pendulum.tasks.equilibria import enumerate_goals, format_goal
from sb3_pendulum.tasks.initial_states import sample_arbitrary_states, sample_equilibrium_states
from sb3_pendulum.validation import validate_integer

EPISODES_PER_TRANSITION = 20
POSES_PER_GOAL = 100
TRANSITION_HOLD_SECONDS = 3


@dataclass(frozen=True, eq=False)
class Moves:
    """The result of a policy on each move. Tables have a row for each initial equilibrium and a column for each goal.

    An episode is held if the base never reaches its position limit, and every link is within 10° of the goal for the
    last 3 of 15 seconds. The diagonal is for staying at an equilibrium, which is not a move.

    Attributes:
        goals: The names of the equilibria, such as `"UDU"`.
        held: The episodes of each move that were held.
        starts: The number of episodes of each move.
        seconds: The median settling time of each move's held episodes. It is NaN if none was held.
        from_any_pose: For each goal, the fraction of the episodes from any pose that were held.
        rig: The rig that was simulated.
    """

    goals: list[str]
    held: np.ndarray
    starts: int
    seconds: np.ndarray
    from_any_pose: np.ndarray
    rig: Rig

    def _remove_diagonal(self, table: np.ndarray) -> np.ndarray:
        return table[~np.eye(len(self.goals), dtype=bool)]

    @property
    def moves(self) -> int:
        """The number of moves."""
        return len(self.goals) * (len(self.goals) - 1)

    @property
    def moves_solved(self) -> int:
        """The number of moves that were held in 90% of their episodes."""
        return int((self._remove_diagonal(self.held) >= SOLVED_SUCCESS_RATE * self.starts).sum())

    @property
    def solved(self) -> bool:
        """Whether every move is solved."""
        return self.moves_solved == self.moves

    @property
    def median_seconds(self) -> float:
        """The median settling time over the moves. That of a move that is never held is infinite."""
        return float(np.median(np.nan_to_num(self._remove_diagonal(self.seconds), nan=np.inf)))

    def summary(self) -> str:
        return (
            f"{self.moves_solved} of {self.moves} moves, a median of {self.median_seconds:.1f} s to settle, "
            f"{self.from_any_pose.mean():.1%} held from any pose: {format_solved(self.solved)}"
        )

    def __str__(self) -> str:
        width = max(len(self.goals[0]), len("100%")) + 1
        rows = [["from\\to", *self.goals], *([name, *row] for name, row in zip(self.goals, self.held, strict=True))]
        rows.append(["any", *(f"{rate:.0%}" for rate in self.from_any_pose)])
        lines = [f"{name:<{max(width, 8)}}" + "".join(f"{cell:>{width}}" for cell in cells) for name, *cells in rows]
        return "\n".join([f"starts held of {self.starts}", *lines, append_rig(self.summary(), self.rig)])


def evaluate_transitions(
    subject: Subject,
    rig: Rig,
    simulated_rig: Rig | None = None,
    episode_count: int = EPISODES_PER_TRANSITION,
    pose_count: int = POSES_PER_GOAL,
    seed: int = 0,
) -> Moves:
    """The table of a policy or a controller, with `episode_count` episodes per move and `pose_count` per goal."""
    goals = enumerate_goals(rig.links)
    table_shape = (len(goals), len(goals), episode_count)
    transition_count = len(goals) ** 2 * episode_count
    total_count = transition_count + len(goals) * pose_count
    if total_count > MAX_EPISODE_COUNT:
        raise ValueError(
            f"that is {total_count:,} episodes, and the most is {MAX_EPISODE_COUNT:,}: ask for fewer starts"
        )
    rng = np.random.default_rng(seed)
    origins = goals.repeat(len(goals) * episode_count, axis=0)
    states = np.vstack(
        [
            sample_equilibrium_states(create_base_joint(rig).position_limit, origins, rng),
            sample_arbitrary_states(rig, len(goals) * pose_count, rng),
        ]
    )
    targets = np.vstack(
        [np.tile(goals.repeat(episode_count, axis=0), (len(goals), 1)), goals.repeat(pose_count, axis=0)]
    )
    simulated_rig = simulated_rig or rig
    scenario = Scenario(rig, states, EPISODE_SECONDS, rng, targets.T.copy(), [simulated_rig], uses_threads=True)
    # The task terminates before the position limit. A controller may use the whole range.
    metrics = EpisodeMetrics(scenario, TERMINAL_POSITION_FRACTION if isinstance(subject, Predictor) else 1.0)
    run_scenario(subject, scenario, [metrics.record_step])

    is_held, is_pose_held = np.split(metrics.is_successful(TRANSITION_HOLD_SECONDS), [transition_count])
    settling_times = np.ma.masked_array(metrics.settling_times[:transition_count], ~is_held).reshape(table_shape)
    return Moves(
        goals=list(map(format_goal, goals)),
        held=is_held.reshape(table_shape).sum(axis=2),
        starts=episode_count,
        seconds=np.ma.median(settling_times, axis=2).filled(np.nan),
        from_any_pose=is_pose_held.reshape(len(goals), -1).mean(axis=1),
        rig=simulated_rig,
    )


def evaluate_equilibria(
    model: Predictor,
    links: int | None = None,
    *,
    rig: RigLike = None,
    starts: int = EPISODES_PER_TRANSITION,
    poses: int = POSES_PER_GOAL,
    seed: int = 0,
    env: object = None,
) -> Moves:
    """Score a policy on every move of `CartPoleEquilibria-v0`, with the mean action and 2 ms physics.

    Args:
        model: Anything with SB3's `predict`.
        links: As in `evaluate_swingup`.
        rig: As in `evaluate_swingup`.
        starts: The number of episodes for each move.
        poses: The number of episodes from any pose for each goal.
        seed: Determines the initial states.
        env: As in `evaluate_swingup`.
    """
    rigs = resolve_rigs(model, "equilibria", links, rig, env)
    return evaluate_transitions(
        WrappedPredictor(model, env),
        *rigs,
        episode_count=validate_integer("starts", starts, 1),
        pose_count=validate_integer("poses", poses, 1),
        seed=validate_integer("seed", seed, 0, MAX_EVALUATION_SEED),
    )
