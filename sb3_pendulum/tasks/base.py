"""What the tasks share: the observation, the reward and the position limit. Arrays hold one episode per column."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.joint_coordinates import wrap_angles
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import State
from sb3_pendulum.tasks import observation
from sb3_pendulum.tasks.policy_spec import PolicySpec

#: A link counts as at its goal within this angle, in rad.
GOAL_TOLERANCE = np.radians(10)
#: The length of an episode that is scored.
EPISODE_SECONDS = 15
#: An episode terminates when the base reaches this fraction of the position of its end stop.
TERMINAL_POSITION_FRACTION = 2.3 / 2.4
#: The error that halves the reward for balance: of the squared tilt (rad²), of ω (rad/s), of the first hinge's
#: speed (m/s), and of x as a fraction of the end stop's position.
_ERROR_SCALES = np.array([GOAL_TOLERANCE**2, 0.5, 0.5, 1.5 / 2.4])
_ERROR_WEIGHTS = _ERROR_SCALES**-2
_HEIGHT_WEIGHT = 0.025
_BALANCE_WEIGHT = 0.95


class Task(ABC):
    """`count` episodes of a task whose constants follow from the nominal `rig`.

    Attributes:
        rigs: Each episode's nominal rig.
        observation_space: It carries the `PolicySpec` of a policy that is trained on this task.
        state_rewards: After a step, the rewards without the penalty for a termination.
        min_goal_cos: After a step, the cosine of the largest angle between a link and its goal.
        max_angular_speed: After a step, the largest |ω|.
    """

    name: ClassVar[str]
    #: The keyword arguments of the subclass.
    options: ClassVar[tuple[str, ...]]
    reset_options: ClassVar[tuple[str, ...]] = ("state",)
    #: The lower bound of the values of `extra`.
    lowest_extra: ClassVar[float]
    state_rewards: np.ndarray
    min_goal_cos: np.ndarray
    max_angular_speed: np.ndarray

    def __init__(self, rig: Rig, count: int) -> None:
        self.links = rig.links
        self.rigs = [rig] * count
        self.observation_space = observation.create_observation_space(rig.links, self.lowest_extra)

    def fit(self, rigs: Sequence[Rig], actual: Sequence[Rig]) -> None:
        """Derive the constants from the nominal `rigs`. `actual` has the simulated ones. Each has one per episode."""
        self.rigs = list(rigs)
        nominal, simulated = _get_common_rig(rigs), _get_common_rig(actual)
        bases = [create_base_joint(rig) for rig in (rigs if nominal is None else [nominal])]
        self._scale = np.hstack([observation.compute_scale(base.rig) for base in bases])
        self._position_scale = observation.split_fields(self._scale).x[0]
        self._end_stop_scale = self._position_scale * [base.has_end_stops for base in bases]
        self._lever_arms = np.array([base.lever_arm for base in bases], float)
        is_periodic = np.array([base.is_periodic for base in bases], float)
        self._is_periodic = is_periodic if is_periodic.any() else None
        PolicySpec(self.name, nominal, None if simulated == nominal else simulated).attach_to(self.observation_space)

    def observe(self, measured: State) -> np.ndarray:
        """The observations, one per row."""
        observations = observation.encode_state(measured, self.extra(), self._scale)
        if self._is_periodic is not None:
            observations[:1] = self.wrap_position(measured.base_position) * self._position_scale
        return observations.T.astype(np.float32, order="C")

    def wrap_position(self, positions: np.ndarray) -> np.ndarray:
        """`positions` of the base, between -π and π where it is periodic."""
        return positions if self._is_periodic is None else wrap_angles(positions, self._is_periodic)

    def judge(self, state: State, diverged: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The rewards for the step that led to `state`, and which episodes it terminates."""
        self.min_goal_cos = np.minimum.reduce(self.cos_from_goal(state.angles))
        self.max_angular_speed = np.maximum.reduce(np.abs(state.angular_velocities))
        squared_tilt = np.square(np.arccos(self.min_goal_cos))
        position = state.base_position[0] * self._end_stop_scale
        hinge_speed = state.base_velocity[0] * self._lever_arms
        squared_errors = np.square(np.array([squared_tilt, self.max_angular_speed, hinge_speed, position]))
        terminated = squared_errors[3] >= TERMINAL_POSITION_FRACTION**2
        if diverged is not None:
            terminated |= diverged
        height_reward = _HEIGHT_WEIGHT * (1.0 + self.min_goal_cos)
        balance_reward = _BALANCE_WEIGHT / (1.0 + _ERROR_WEIGHTS.dot(squared_errors))
        self.state_rewards = height_reward + balance_reward
        return self.state_rewards - terminated, terminated

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that recreate this task, with the values of the first episode."""

    @abstractmethod
    def begin(self, episodes: np.ndarray, states: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Reset these `episodes`, and return their initial states, one per row: `states`, or else random ones."""

    @abstractmethod
    def extra(self) -> np.ndarray:
        """The last field of the observation, shaped `(links, count)`."""

    @abstractmethod
    def cos_from_goal(self, angles: np.ndarray) -> np.ndarray:
        """The cosine of each link's angle from its goal."""


def _get_common_rig(rigs: Sequence[Rig]) -> Rig | None:
    """The rig that all of `rigs` equal, if there is one."""
    return rigs[0] if rigs.count(rigs[0]) == len(rigs) else None
