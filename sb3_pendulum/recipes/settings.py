"""The settings of the fast recipe, and the quantities that follow from them."""

import math
from abc import abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar, Self

from stable_baselines3.common.vec_env import VecEnv

from sb3_pendulum.evaluation.disturbances import list_disturbances
from sb3_pendulum.model.domain_randomization import Spread
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes.base import Recipe
from sb3_pendulum.recipes.domain_randomization import create_estimated_rig
from sb3_pendulum.recipes.progress import STEP_SECONDS
from sb3_pendulum.tasks.policy_spec import PolicySpec
from sb3_pendulum.validation import validate_choices, validate_float, validate_integer

_FRACTION_FIELDS = ("finish", "critic_share")
_NON_NEGATIVE_FIELDS = (
    *("any_pose_starts", "upright_starts", "upright_spread", "task_share", "capture_share"),
    *("penalty", "quiet", "lost_return"),
)
_MIN_POSITIVE = 1e-9
_MAX_VALUE = 1e6


@dataclass(frozen=True)
class FastSettings(Recipe):
    """The fields of `FastRecipe`, and the methods of it that the training loop calls.

    Times are seconds for the default rig. They scale with the square root of the link length, and for a weak drive.

    Attributes:
        period: Real seconds for which training holds each action, as one RK4 step. That is a *training step*.
        force: The part of the drive's full command that features and noise are sized for, in the drive's unit.
        schedule: Training steps over which noise and learning rate decay, in the first attempt.
        spread: The domain randomization, if there is any.
        one_at_a_time: Names of required disturbances, of which each episode then has one.
        robust: Whether the policy must withstand the required disturbances.
        trial: Whether the policy is for the controller of a real rig, and must pass its trial.
        finish: The fraction of the schedule that remains for refining a swing, once it is found. 0 skips nothing.
        evaluations: The maximum number of acceptance checks in one schedule.
        num_envs: Episodes that run in parallel.
        episode: The maximum duration of a training episode.
        stay: After it reaches upright, an episode continues for about twice this long.
        upright_starts: The fraction of training episodes that start upright.
        upright_spread: Scales how far from upright those start.
        any_pose_starts: The fraction of training episodes that start from any pose.
        task_share: The weight of the task's own reward in the shaped one.
        capture_share: The weight of capturability in the remainder.
        penalty: The cost of a termination, in horizons of full reward.
        horizon: The discount γ, as a time constant.
        trace: GAE's λ, as a time constant.
        features: `"swingup"` or `"long_chain"`.
        sideways: Whether the features include each link's ω cos θ.
        informed: Whether the critic also sees the rotation budget or, where rigs vary, how each episode's rig differs.
        width: Of the two hidden layers.
        noise: The standard deviation of actions at the start of the schedule.
        final_noise: The same at its end.
        quiet: The log of that deviation is this much lower at full capturability.
        learning_rate: At the start of the schedule.
        rate_fall: The learning rate ends the schedule this many times lower.
        critic_pace: The critic's learning rate is this many times the actor's.
        critic_share: The critic learns from this fraction of each minibatch.
        target_kl: PPO's.
        n_steps: Training steps per env in a rollout.
        n_epochs: Passes over a rollout.
        batch_size: Training steps in a minibatch.
        lost_return: Training continues until the mean return is within this of 1500.
    """

    #: Whether the planner may replace a training for the trial that stalls.
    can_plan: ClassVar[bool] = True
    period: float = 0.05
    force: float = 10.0
    schedule: int = 700_000
    spread: Spread | None = None
    one_at_a_time: tuple[str, ...] = ()
    robust: bool = False
    trial: bool = False
    finish: float = 0.0
    evaluations: int = 16
    num_envs: int = 256
    episode: float = 4.2
    stay: float = 0.9
    upright_starts: float = 0.25
    upright_spread: float = 0.6
    any_pose_starts: float = 0.0
    task_share: float = 0.15
    capture_share: float = 0.3
    penalty: float = 0.025
    horizon: float = 1.1
    trace: float = 0.22
    features: str = "long_chain"
    sideways: bool = False
    informed: bool = False
    width: int = 48
    noise: float = 0.5
    final_noise: float = 0.1
    quiet: float = 0.85
    learning_rate: float = 4e-3
    rate_fall: float = 8
    critic_pace: float = 1.0
    critic_share: float = 1.0
    target_kl: float = 0.033
    n_steps: int = 16
    n_epochs: int = 3
    batch_size: int = 512
    lost_return: float = 320

    def __post_init__(self) -> None:
        object.__setattr__(self, "spread", Spread.of(self.spread))
        validate_choices("kind of features", [self.features], ["observation", "swingup", "long_chain"])
        validate_choices("disturbance", self.one_at_a_time, list_disturbances(self.rig))
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                validate_integer(field.name, value, 1)
            elif field.name in _FRACTION_FIELDS:
                validate_float(field.name, value, 0, 1)
            elif field.type is float:
                validate_float(
                    field.name, value, 0 if field.name in _NON_NEGATIVE_FIELDS else _MIN_POSITIVE, _MAX_VALUE
                )

    @abstractmethod
    def make_env(self) -> VecEnv: ...
    @abstractmethod
    def make_model(self, seed: int) -> SeparateClipPPO: ...
    @abstractmethod
    def set_noise(self, model: SeparateClipPPO, share: float) -> None: ...
    @abstractmethod
    def finishing(self) -> Self: ...
    @abstractmethod
    def fine_tuning(self, halvings: int) -> Self: ...

    @property
    def policy_spec(self) -> PolicySpec:
        return PolicySpec(self.task, self.rig, trial=self.trial, covers_imperfections=self.trial)

    @property
    def training_rig(self) -> Rig:
        return create_estimated_rig(self.rig) if self.trial else self.rig

    @property
    def check_rig(self) -> Rig:
        """The rig on which checks run the policy without its controller."""
        if not self.trial:
            return self.rig
        return self.training_rig.updated(control_rate=min(self.rig.control_rate, 1 / STEP_SECONDS))

    @cached_property
    def duration_scale(self) -> float:
        """The duration of a swing, relative to that on the default rig."""
        return compute_duration_scale(self.rig)

    @property
    def gamma(self) -> float:
        return math.exp(-self.period / (self.horizon * self.duration_scale))

    @property
    def gae_lambda(self) -> float:
        return math.exp(-self.period / (self.trace * self.rig.time_scale))

    @property
    def step_ratio(self) -> float:
        """The steps of 10 ms in one training step."""
        return self.period / STEP_SECONDS

    @property
    def expected_steps(self) -> int:
        return min(round(self.schedule * self.step_ratio), self.steps)


def compute_duration_scale(rig: Rig) -> float:
    return rig.time_scale * PendulumDynamics(rig).swingup_duration_factor
