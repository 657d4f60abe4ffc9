"""Observers that measure a batch of episodes."""

import math

import numpy as np

from sb3_pendulum.evaluation.closed_loop import TIME_TOLERANCE, Plant
from sb3_pendulum.evaluation.scenarios import Scenario, ScenarioPlant, TaskPlant
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.state import State
from sb3_pendulum.tasks.base import GOAL_TOLERANCE

_GOAL_COS = math.cos(GOAL_TOLERANCE)


def is_at_goal(state: State, goals: np.ndarray | None) -> np.ndarray:
    """For each rig, whether every link is within 10° of its goal. Without `goals`, that is upright."""
    return np.minimum.reduce(state.cos if goals is None else state.cos * goals) >= _GOAL_COS


class EpisodeMetrics:
    """Settling times and position ranges in `scenario`.

    Attributes:
        time: The elapsed time.
        settling_times: The last time at which each episode was not at its goal.
        max_positions: The largest |x| of each episode.
        position_limit: The largest |x| that counts as a success is `position_fraction` of the base's end stop.
    """

    def __init__(self, scenario: Scenario, position_fraction: float = 1.0) -> None:
        self._goals = scenario.goals
        self.position_limit = position_fraction * create_base_joint(scenario.rig).end_stop
        self.time = 0.0
        self.settling_times = np.zeros(scenario.episode_count)
        self.max_positions = np.zeros(scenario.episode_count)

    def record_step(self, time: float, plant: Plant) -> None:
        state = plant.state
        self.time = time
        self.settling_times[~is_at_goal(state, self._goals)] = time
        np.maximum(self.max_positions, np.abs(state.base_position[0]), out=self.max_positions)

    @property
    def has_reached_limit(self) -> np.ndarray:
        return self.max_positions >= self.position_limit

    def is_settled(self, hold_duration: float) -> np.ndarray:
        """Which episodes have been at their goal for the last `hold_duration` seconds."""
        return self.settling_times <= self.time - hold_duration + TIME_TOLERANCE

    def is_successful(self, hold_duration: float) -> np.ndarray:
        """Which episodes are settled, and have never reached `position_limit`."""
        return self.is_settled(hold_duration) & ~self.has_reached_limit


class TaskMetrics:
    """Returns, terminations and command changes in `scenario`, for a `Predictor`.

    Attributes:
        is_alive: Which episodes have not terminated.
        returns: The sum of each episode's rewards until it terminated.
        command_changes: The sum of the command's absolute changes after `change_start_time`, in the drive's unit.
        plant: The observed plant, after the first step.
    """

    plant: TaskPlant

    def __init__(self, scenario: Scenario, change_start_time: float = math.inf) -> None:
        self._rig = scenario.rig
        self._change_start_time = change_start_time
        self._previous_commands: np.ndarray | None = None
        self.is_alive = np.ones(scenario.episode_count, dtype=bool)
        self.returns = np.zeros(scenario.episode_count)
        self.command_changes = np.zeros(scenario.episode_count)

    def record_step(self, time: float, plant: ScenarioPlant) -> None:
        assert isinstance(plant, TaskPlant)
        self.plant = plant
        self.returns += plant.rewards * self.is_alive
        self.is_alive &= ~plant.terminated
        if time > self._change_start_time - TIME_TOLERANCE:
            commands = np.minimum(np.maximum(plant.actions, -1), 1) * self._rig.max_command
            if self._previous_commands is not None:
                self.command_changes += np.abs(commands - self._previous_commands)
            self._previous_commands = commands
