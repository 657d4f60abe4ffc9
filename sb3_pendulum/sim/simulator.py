"""The batched simulator: a simulated plant that runs episodes of a task."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike

from sb3_pendulum.model.domain_randomization import Spread
from sb3_pendulum.model.rig import Rig, RigLike
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.state import State
from sb3_pendulum.sim.plant import SimulatedPlant
from sb3_pendulum.validation import validate_float

_PERIOD_LIMITS = (0.0001, 0.1, "s")


class TaskProtocol(Protocol):
    """What the simulator needs of a task. `tasks.base.Task` documents each member."""

    rigs: list[Rig]

    def fit(self, rigs: Sequence[Rig], actual: Sequence[Rig]) -> None: ...
    def begin(self, episodes: np.ndarray, states: np.ndarray | None, rng: np.random.Generator) -> np.ndarray: ...
    def judge(self, state: State, diverged: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]: ...
    def observe(self, measured: State) -> np.ndarray: ...


class Simulator[TaskT: TaskProtocol]:
    """Runs the episodes of `task` in parallel.

    Args:
        task: Defines observations, rewards and termination. It holds the nominal rigs.
        physics_steps: The RK4 steps for each action.
        period: The seconds for which each action is held. By default, it follows the rig's `control_rate`.
        spread: Domain randomization: sample the simulated rig for each episode, within this `Spread`.
        actual: The rig to simulate, if it is not the nominal one. The episodes cycle through the rigs of a list.
        threads: Threads for the physics.
    """

    def __init__(
        self,
        task: TaskT,
        *,
        physics_steps: int = 1,
        period: float | None = None,
        spread: Spread | Mapping[str, float] | None = None,
        actual: RigLike | list[RigLike] = None,
        threads: int = 1,
    ) -> None:
        self.task = task
        self.count = len(task.rigs)
        self.settings = _parse_settings(physics_steps=physics_steps, period=period, spread=spread, threads=threads)
        sources = (actual or [None]) if isinstance(actual, list) else [actual]
        rigs = [Rig.of(source or self.rig, self.rig.links) for source in sources]
        #: The rig that each episode simulates, before domain randomization.
        self.actual = (rigs * math.ceil(self.count / len(rigs)))[: self.count]
        self.plant = _create_plant(task.rigs, self.actual, self.settings)
        task.fit(task.rigs, self.actual)
        self._has_reset = False

    @property
    def rig(self) -> Rig:
        """The first episode's nominal rig."""
        return self.task.rigs[0]

    @property
    def period(self) -> float:
        return self.plant.period

    @property
    def states(self) -> np.ndarray:
        """A copy of the true states, one row `[x, θ…, v, ω…]` per episode."""
        self._require_reset()
        return np.ascontiguousarray(self.plant.state.to_vectors().T)

    def reset(
        self, episodes: np.ndarray, rng: np.random.Generator, state: ArrayLike | None = None, **options: Any
    ) -> None:
        """Restart the `episodes` with these indices: from random states, or from one `state` or one per episode."""
        if len(episodes) < self.count:
            self._require_reset()
        states = None if state is None else self._parse_states(state)[episodes]
        self.plant.rng = rng
        self.plant.reset_states(episodes, self.task.begin(episodes, states, rng, **options))
        self._has_reset = True

    def step(
        self, actions: ArrayLike, shape: tuple[int, ...], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Apply `actions`, which must have this `shape`. Return the rewards, and which episodes terminated."""
        self._require_reset()
        values = np.asarray(actions, dtype=np.float64)
        if values.shape != shape:
            raise ValueError(f"the action must have shape {shape}, got {values.shape}")
        values = values.ravel()
        if not math.isfinite(values.dot(values)) and not np.isfinite(values).all():
            raise ValueError("the action contains NaN or infinity: it must be a finite number, normally from -1 to 1")
        plant = self.plant
        plant.rng = rng
        plant.apply_action(values)
        return self.task.judge(plant.state, plant.diverged)

    def observe(self) -> np.ndarray:
        """The observations of the latest measurement, one per row."""
        return self.task.observe(self.plant.measured_state)

    def change_rigs(self, episodes: list[int], change: Callable[[Rig], Rig], nominal: bool = True) -> None:
        """Apply `change` to the simulated and the `nominal` rigs of these `episodes`, which keep their states."""
        change = cache(change)
        rigs, actual = list(self.task.rigs), list(self.actual)
        for index in episodes:
            actual[index] = change(actual[index])
            if nominal:
                rigs[index] = change(rigs[index])
        self._replace_plant(rigs, actual, self.settings, np.delete(np.arange(self.count), episodes))

    def change_settings(self, **changes: Any) -> None:
        """Continue with other values for the constructor's `physics_steps`, `period`, `spread` or `threads`."""
        settings = _parse_settings(**{**self.settings, **changes})
        self._replace_plant(self.task.rigs, self.actual, settings, np.arange(self.count))

    def close(self) -> None:
        self.plant.close()

    def _replace_plant(
        self, rigs: list[Rig], actual: list[Rig], settings: dict[str, Any], unchanged_indices: np.ndarray
    ) -> None:
        plant = _create_plant(rigs, actual, settings)
        plant.copy_state_from(self.plant, unchanged_indices)
        self.plant.close()
        self.plant = plant
        self.actual = actual
        self.settings = settings
        self.task.fit(rigs, actual)

    def _require_reset(self) -> None:
        if not self._has_reset:
            raise ResetNeeded("call env.reset() first: no episode has started")

    def _parse_states(self, state: ArrayLike) -> np.ndarray:
        states = np.asarray(state, dtype=np.float64)
        size = 2 + 2 * self.rig.links
        if states.shape not in ((size,), (self.count, size)):
            raise ValueError(
                f"a state of {self.rig.links} links is {size} numbers, [x, θ…, v, ω…]: give one state, "
                f"or one for each env, not shape {states.shape}"
            )
        if not np.isfinite(states).all():
            raise ValueError("the state contains NaN or infinity")
        return np.broadcast_to(states, (self.count, size))


def _parse_settings(period: float | None, spread: Spread | Mapping[str, float] | None, **others: int) -> dict[str, Any]:
    if period is not None:
        period = validate_float("period", period, *_PERIOD_LIMITS)
    return {**others, "period": period, "spread": Spread.of(spread)}


def _create_plant(nominal: list[Rig], actual: list[Rig], settings: dict[str, Any]) -> SimulatedPlant:
    if len({rig.control_rate for rig in nominal}) > 1:
        raise ValueError("the envs of a batch step together: set control_rate for all of them")
    if len({rig.base for rig in (*nominal, *actual)}) > 1:
        raise ValueError("the nominal and the simulated rigs of an env must have the same base")
    return SimulatedPlant(RigBatch.from_rigs(actual), **{**settings, "period": settings["period"] or nominal[0].period})
