"""The published swing-up task. Its rules are frozen."""

from typing import Any

import numpy as np

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import Array, State
from sb3_pendulum.tasks.base import Task
from sb3_pendulum.tasks.initial_states import sample_swingup_states
from sb3_pendulum.validation import validate_float

#: The cumulative rotation of a link, in both directions, that terminates an episode, in rad.
ROTATION_BUDGET = 4 * np.pi
#: The range of each option.
LIMITS = {"upright_starts": (0, 1), "upright_spread": (0, 90)}


class Swingup(Task):
    """Bring all links upright before any exceeds its rotation budget.

    Args:
        rig: The nominal rig.
        count: The number of episodes.
        upright_starts: The fraction of episodes that start near upright.
        upright_spread: Scales how far from upright rest those episodes start.

    Attributes:
        rotations: The cumulative rotation of each link in its episode, shaped `(links, count)`.
    """

    name = "swingup"
    options = tuple(LIMITS)
    lowest_extra = 0.0

    def __init__(self, rig: Rig, count: int, upright_starts: float = 0.25, upright_spread: float = 1.0) -> None:
        super().__init__(rig, count)
        self.upright_starts, self.upright_spread = (
            np.full(count, validate_float(name, value, *LIMITS[name]))
            for name, value in zip(LIMITS, (upright_starts, upright_spread), strict=True)
        )
        self.rotation_budget = ROTATION_BUDGET
        self.rotations = np.zeros((rig.links, count))
        self._previous_angles = np.zeros((rig.links, count))

    def begin(self, episodes: np.ndarray, states: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        if states is None:
            upright_options = self.upright_starts[episodes, None], self.upright_spread[episodes, None]
            states = sample_swingup_states(self.links, len(episodes), rng, *upright_options)
        self.rotations[:, episodes] = 0
        self._previous_angles[:, episodes] = states[:, 1 : 1 + self.links].T
        return states

    def judge(self, state: State, diverged: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        rewards, terminated = super().judge(state, diverged)
        self.rotations += np.abs(state.angles - self._previous_angles)
        self._previous_angles[...] = state.angles
        return rewards, terminated | (np.maximum.reduce(self.rotations) >= self.rotation_budget)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name)[0] for name in self.options}

    def extra(self) -> np.ndarray:
        return compute_remaining_budget(self.rotations)

    def cos_from_goal(self, angles: np.ndarray) -> np.ndarray:
        return np.cos(angles)


def compute_remaining_budget(rotations: Array) -> Array:
    """The fraction of the rotation budget that remains after these cumulative `rotations`."""
    return np.maximum(1.0 - rotations * (1 / ROTATION_BUDGET), 0.0)
