"""The progress of a training. With the model, it is all that a checkpoint needs."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from sb3_pendulum.evaluation.acceptance import AcceptanceResult, Failure
from sb3_pendulum.migrations import FORMAT_VERSION
from sb3_pendulum.planning.library_search import GoalProgress

#: Budgets and progress count steps of this duration, whatever the period of the training env.
STEP_SECONDS = 0.01
#: A row is due once the step count has grown by this factor. That gives at most 117 rows for each factor of 10.
_ROW_STEP_FACTOR = 1.02


@dataclass(frozen=True)
class TrainingState:
    """The counters of the fast recipe's current *attempt*, which is a training from random weights.

    Attributes:
        restart_count: The number of earlier attempts.
        start_step: The steps that they took.
        training_step_count: The steps of the training env, which also measure the position in the schedule.
        has_found_swing: Whether the success rate has reached the threshold for refinement.
        failure_count: The failed checks late in the schedule.
        has_tried_planner: Whether the planner has been tried as a fallback.
    """

    restart_count: int = 0
    start_step: int = 0
    training_step_count: int = 0
    has_found_swing: bool = False
    failure_count: int = 0
    has_tried_planner: bool = False


@dataclass(frozen=True)
class BestPolicy:
    """The weights with the highest `AcceptanceResult.score` of all attempts."""

    score: float
    failure: Failure | None
    weights: list[float]


@dataclass
class Progress:
    """What a recipe updates as it trains.

    Attributes:
        steps: Of 10 ms, over all attempts.
        seconds: The elapsed time.
        passed: Whether the policy has passed the recipe's checks, if it has any.
        failure: Of the latest check, and at the end that of the returned policy.
        state: For the fast recipe.
        best: For the fast recipe.
        goals: For the planner.
        rows: Of `progress.csv`.
    """

    steps: int = 0
    seconds: float = 0.0
    passed: bool = False
    failure: Failure | None = None
    state: TrainingState = field(default_factory=TrainingState)
    best: BestPolicy | None = None
    goals: dict[str, GoalProgress] = field(default_factory=dict)
    rows: list[dict[str, float]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        # `asdict` would copy each row, and each of the best policy's weights, separately.
        best = self.best and {**vars(self.best), "failure": self.best.failure and asdict(self.best.failure)}
        others = asdict(replace(self, best=None, rows=[]))
        return {"format_version": FORMAT_VERSION, **others, "best": best, "rows": self.rows}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        best = data["best"]
        return cls(
            steps=data["steps"],
            seconds=data["seconds"],
            passed=data["passed"],
            failure=Failure.from_json(data["failure"]),
            state=TrainingState(**data["state"]),
            best=best and BestPolicy(best["score"], Failure.from_json(best["failure"]), best["weights"]),
            goals={goal: GoalProgress.from_json(progress) for goal, progress in data["goals"].items()},
            rows=data["rows"],
        )

    @property
    def is_row_due(self) -> bool:
        return not self.rows or self.steps >= _ROW_STEP_FACTOR * self.rows[-1]["steps"]

    def append_row(self, result: AcceptanceResult | None, **columns: float) -> None:
        row = {"steps": self.steps, "seconds": round(self.seconds, 3), **columns}
        if result is not None:
            row.update(held=result.success_count, starts=result.episode_count)
            row["mean_return"] = round(result.logged_return, 1)
        self.rows.append(row)

    def format_status(self) -> str:
        """The latest rows, in a few words."""
        parts = []
        latest = self.rows[-1] if self.rows else {}
        if (success_rate := latest.get("caught", latest.get("success_rate"))) is not None:
            parts.append(f"{success_rate:.0%} success in training")
        if checks := [row for row in self.rows if "held" in row]:
            parts.append(f"held {checks[-1]['held']}/{checks[-1]['starts']}")
        if self.state.restart_count:
            parts.append(f"restart {self.state.restart_count}")
        if self.failure is not None:
            parts.append(self.failure.message)
        return ", ".join(parts)
