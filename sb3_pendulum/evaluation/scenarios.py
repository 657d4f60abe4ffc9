"""Scenarios as data, and running one in simulation."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from sb3_pendulum.control.pipeline import ControlFunction
from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.agents import ControllerAgent, PolicyAgent
from sb3_pendulum.evaluation.closed_loop import Observer, run_closed_loop
from sb3_pendulum.model.imperfections import Imperfections
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.state import State
from sb3_pendulum.sim.imperfect_plant import ImperfectPlant
from sb3_pendulum.sim.plant import SimulatedPlant, allocate_physics_threads, count_fine_substeps
from sb3_pendulum.tasks import create_simulator

#: What a scenario evaluates. A `Predictor` gets the task's observations, and a `ControlFunction` raw readings.
type Subject = Predictor | ControlFunction


@dataclass(frozen=True, eq=False)
class Scenario:
    """A batch of episodes that start together and are never restarted.

    Attributes:
        rig: The nominal rig.
        initial_states: One row `[x, θ…, v, ω…]` per episode.
        duration: In seconds.
        rng: The source of sensor noise.
        goals: For the equilibria task, one goal per column. An observer may change them in place.
        simulated_rigs: The episodes cycle through a list. A controller also takes a batch with one row per episode.
            By default, all simulate the nominal rig.
        physics_steps: The RK4 steps in each period. By default, they are at most 2 ms long.
        uses_threads: Whether a large batch may use several cores.
        imperfections: For a controller, the episodes cycle through these amounts.
    """

    rig: Rig
    initial_states: np.ndarray
    duration: float
    rng: np.random.Generator
    goals: np.ndarray | None = None
    simulated_rigs: list[Rig] | RigBatch | None = None
    physics_steps: int | None = None
    uses_threads: bool = False
    imperfections: Sequence[Imperfections] = (Imperfections(),)

    @property
    def episode_count(self) -> int:
        return len(self.initial_states)

    @property
    def substep_count(self) -> int:
        return self.physics_steps or count_fine_substeps(self.rig.period)


class TaskPlant:
    """A `Plant` that gives the task's observations in place of readings.

    Attributes:
        simulator: It runs the task.
        actions: Of the last step. `rewards` and `terminated` are the task's results for that step.
    """

    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray

    def __init__(self, scenario: Scenario, threads: int) -> None:
        count = scenario.episode_count
        self.simulator = create_simulator(
            "swingup" if scenario.goals is None else "equilibria",
            count,
            scenario.rig,
            actual=scenario.simulated_rigs,
            physics_steps=scenario.substep_count,
            threads=threads,
        )
        self.period = self.simulator.period
        self._rng = scenario.rng
        self.simulator.reset(np.arange(count), scenario.rng, scenario.initial_states)
        if scenario.goals is not None:
            self.simulator.task.goals = scenario.goals

    @property
    def state(self) -> State:
        return self.simulator.plant.state

    def read_sensors(self) -> np.ndarray:
        return self.simulator.observe()

    def apply_action(self, actions: np.ndarray) -> None:
        self.actions = actions
        self.rewards, self.terminated = self.simulator.step(actions, (self.simulator.count,), self._rng)

    def apply_external_forces(self, forces: np.ndarray) -> None:
        self.simulator.plant.apply_external_forces(forces)

    def close(self) -> None:
        self.simulator.close()


type ScenarioPlant = TaskPlant | SimulatedPlant


def _create_simulated_plant(scenario: Scenario, threads: int) -> SimulatedPlant:
    count = scenario.episode_count
    rigs = scenario.simulated_rigs or [scenario.rig]
    if isinstance(rigs, list):
        rigs = RigBatch.from_rigs(list(islice(cycle(rigs), count)))
    if any(scenario.imperfections) or scenario.rig.has_calibration:
        imperfections = list(islice(cycle(scenario.imperfections), count))
        plant: SimulatedPlant = ImperfectPlant(
            scenario.rig, rigs, imperfections, scenario.rng, scenario.substep_count, threads
        )
    else:
        plant = SimulatedPlant(rigs, scenario.rig.period, scenario.substep_count, threads=threads)
        plant.rng = scenario.rng
    plant.reset_states(np.arange(count), scenario.initial_states)
    return plant


def run_scenario(subject: Subject, scenario: Scenario, observers: Sequence[Observer[ScenarioPlant]]) -> np.ndarray:
    """Simulate `scenario`. The observers get a `TaskPlant` if `subject` is a `Predictor`, else a `SimulatedPlant`.

    Returns:
        The `Fault` code with which each episode ended. For a `Predictor`, all are 0.
    """
    count = scenario.episode_count
    with allocate_physics_threads(count) if scenario.uses_threads else nullcontext(1) as threads:
        plant: ScenarioPlant
        agent: PolicyAgent | ControllerAgent
        if isinstance(subject, Predictor):
            agent = PolicyAgent(subject, count)
            plant = TaskPlant(scenario, threads)
        else:
            agent = ControllerAgent(subject, count, scenario.goals)
            plant = _create_simulated_plant(scenario, threads)
        with closing(plant):
            run_closed_loop(agent, plant, observers, scenario.duration)
    return agent.faults.astype(int) if isinstance(agent, ControllerAgent) else np.zeros(count, dtype=int)
