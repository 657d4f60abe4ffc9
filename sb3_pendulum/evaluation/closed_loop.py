"""The one closed loop. Every score, check, video and live view is a scenario or an observer of it."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Protocol

import numpy as np

from sb3_pendulum.model.state import State

#: Times that differ by less than this many seconds are equal.
TIME_TOLERANCE = 1e-6


class Plant(Protocol):
    """A batch of rigs that are controlled in lockstep.

    Attributes:
        period: The seconds for which each action is held.
        state: The best available state, for observers. In a simulation, it is the true one.
    """

    @property
    def period(self) -> float: ...
    @property
    def state(self) -> State: ...

    def read_sensors(self) -> np.ndarray:
        """The agent's input."""

    def apply_action(self, actions: np.ndarray) -> None:
        """Hold one action per rig, as a fraction of the full command, and return at the end of the period."""


class Agent(Protocol):
    """A policy or a controller, with its memory."""

    def compute_action(self, inputs: np.ndarray) -> np.ndarray:
        """One action per rig, for the result of `Plant.read_sensors`."""


#: Is called after each step with the elapsed time and the plant. A true result stops the loop.
type Observer[PlantT] = Callable[[float, PlantT], bool | None]


def run_closed_loop[PlantT: Plant](
    agent: Agent, plant: PlantT, observers: Sequence[Observer[PlantT]], timeout: float
) -> None:
    """Run `agent` on `plant` for `timeout` seconds, or until an observer stops it. All observers see the last step."""
    for step_count in count(1):
        plant.apply_action(agent.compute_action(plant.read_sensors()))
        time = step_count * plant.period
        stop_requests = [observe(time, plant) for observe in observers]
        if any(stop_requests) or time > timeout - TIME_TOLERANCE:
            return
