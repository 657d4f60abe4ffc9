"""The task of moving the chain to a commanded equilibrium."""

import itertools
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.tasks.base import Task
from sb3_pendulum.tasks.initial_states import sample_equilibrium_states


def enumerate_goals(links: int) -> np.ndarray:
    """Every equilibrium, one per row, from all links down to all links up."""
    return np.array(list(itertools.product((-1.0, 1.0), repeat=links)))


def format_goal(goal: Iterable[float]) -> str:
    """`"UDU"` for `[1, -1, 1]`."""
    return "".join("U" if sign > 0 else "D" for sign in goal)


def parse_goals(goal: ArrayLike, links: int, count: int = 1) -> np.ndarray:
    """One goal or `count` of them, as letters or as numbers, shaped `(count, links)`."""
    try:
        signs = np.asarray(goal)
        if signs.dtype.kind in "US":
            words = [[{"U": 1, "D": -1}[letter] for letter in word.strip().upper()] for word in signs.ravel().tolist()]
            signs = np.array(words)
        if (np.abs(signs) == 1).all() and np.atleast_1d(signs).shape in ((links,), (1, links), (count, links)):
            return np.broadcast_to(signs, (count, links)).astype(float)
    except KeyError, ValueError, TypeError:
        pass
    example = ([1, -1] * links)[:links]
    raise ValueError(
        f"a goal says of each of the {links} links whether it is up or down, as {format_goal(example)!r} or {example}. "
        f"Give one goal, or one for each env, not {reprlib.repr(goal)}"
    )


class Equilibria(Task):
    """Bring each link up or down as the goal says. Episodes start at a random equilibrium.

    Args:
        rig: The nominal rig.
        count: The number of episodes.
        goal: The goal of every episode. By default, each episode samples one.
    """

    name = "equilibria"
    options = ("goal",)
    lowest_extra = -1.0
    reset_options = ("state", "goal")

    def __init__(self, rig: Rig, count: int, goal: ArrayLike | None = None) -> None:
        super().__init__(rig, count)
        self.goal = None if goal is None else format_goal(parse_goals(goal, rig.links)[0])
        #: Each episode's goal, shaped `(links, count)`.
        self.goals = parse_goals(self.goal or "U" * rig.links, rig.links, count).T.copy()

    def begin(
        self, episodes: np.ndarray, states: np.ndarray | None, rng: np.random.Generator, goal: ArrayLike | None = None
    ) -> np.ndarray:
        origins, goals = 2.0 * rng.integers(2, size=(2, len(episodes), self.links)) - 1
        if goal is None:
            goal = self.goal
        if goal is not None:
            goals = parse_goals(goal, self.links, len(self.rigs))[episodes]
        self.goals[:, episodes] = goals.T
        if states is None:
            position_limits = np.broadcast_to(1 / self._position_scale, len(self.rigs))[episodes]
            states = sample_equilibrium_states(position_limits, origins, rng)
        return states

    def settings(self) -> dict[str, Any]:
        return {"goal": self.goal}

    def extra(self) -> np.ndarray:
        return self.goals

    def cos_from_goal(self, angles: np.ndarray) -> np.ndarray:
        return np.cos(angles) * self.goals
