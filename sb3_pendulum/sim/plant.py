"""Actuators, physics and sensors together: a batch of simulated rigs that takes actions and gives readings."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import threadpool_limits

from sb3_pendulum.model.actuator import count_steps
from sb3_pendulum.model.base_joint import compute_base_parameters, get_base_type
from sb3_pendulum.model.domain_randomization import Spread
from sb3_pendulum.model.inertial_parameters import compute_link_inertias
from sb3_pendulum.model.joint_coordinates import to_readings
from sb3_pendulum.model.rig import LIMITS
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.state import State
from sb3_pendulum.sim.actuator import Actuators
from sb3_pendulum.sim.physics import Physics
from sb3_pendulum.sim.sensors import Sensors
from sb3_pendulum.validation import validate_integer

MAX_SUBSTEPS = 1000
MAX_THREADS = 256
#: The longest integrator step of a score or a trial.
FINE_STEP_SECONDS = 0.002
#: The largest product of a damping rate and the integrator step. RK4 is unstable above 2.8.
MAX_DAMPING_PER_STEP = 2
_RIGS_PER_THREAD = 128
_MAX_AUTOMATIC_THREADS = 16
#: A point mass cannot turn without moving the base or another link, which acts like this fraction of m × com².
_MIN_INERTIA_FRACTION = 0.05


def count_fine_substeps(period: float) -> int:
    """The integrator steps in `period` that scores and trials use."""
    return count_steps(period, FINE_STEP_SECONDS)


@contextmanager
def allocate_physics_threads(rig_count: int) -> Iterator[int]:
    """Yield the thread count for `rig_count` rigs. If it exceeds 1, BLAS gets one thread: its idle threads spin."""
    if rig_count < _RIGS_PER_THREAD:
        yield 1
        return
    from joblib import cpu_count  # importing it would make `gym.make` a fifth slower

    with threadpool_limits(1, user_api="blas"):
        yield min(cpu_count(), 1 + rig_count // _RIGS_PER_THREAD, _MAX_AUTOMATIC_THREADS)


class SimulatedPlant:
    """A `Plant` that simulates each of `rigs`.

    Args:
        rigs: One row per rig.
        period: The seconds for which each action is held.
        physics_steps: The RK4 steps in a period. More are added if strong friction would make RK4 unstable.
        spread: If given, each reset samples a new rig around the one in `rigs`.
        threads: Threads for the physics.

    Attributes:
        rng: The source of sensor noise and of sampled rigs. The caller sets it before the first reset.
        sampled_rigs: The rigs that are being simulated.
        state: The true state. It is valid until the next step or reset, and must not be written to.
        actions: Of the last step.
        diverged: A mask of the rigs that diverged in the last step, or None if none did.
    """

    rng: np.random.Generator
    actions: np.ndarray

    def __init__(
        self, rigs: RigBatch, period: float, physics_steps: int = 1, spread: Spread | None = None, threads: int = 1
    ) -> None:
        self.count = len(rigs)
        self.period = period
        self._rigs = rigs
        self._spread = spread
        self.sampled_rigs = rigs.replace_values(rigs.values.copy()) if spread else rigs
        substeps = validate_integer("physics_steps", physics_steps, 1, MAX_SUBSTEPS)
        substeps = max(substeps, _count_stable_substeps(rigs, spread, period))
        self._physics = Physics(rigs, period, substeps, validate_integer("threads", threads, 1, MAX_THREADS))
        widths = spread or Spread()
        self._actuators = Actuators(rigs, period, substeps, rigs["action_delay"].max() + widths.max_added_delay)
        self._sensors = Sensors(rigs, period, has_offsets=widths.encoder_zero > 0)
        self._external_forces: np.ndarray | None = None
        self.diverged: np.ndarray | None = None
        self._update_state()

    @property
    def measured_state(self) -> State:
        """The state as the sensors last measured it."""
        return self.state if self._sensors.is_exact else State(self._sensors.measured[0], self._sensors.measured[1])

    def read_sensors(self) -> np.ndarray:
        """The readings `[x, q1…qn]`, one rig per column."""
        return to_readings(self._measured_coordinates[0])

    def apply_action(self, actions: np.ndarray) -> None:
        """Simulate one period with one action per rig, and measure."""
        self.actions = actions
        self._simulate_period(actions)
        if not self._sensors.is_exact:
            self._sensors.measure_coordinates(self._physics.coordinates, self.rng)
        self._update_state()

    def apply_external_forces(self, forces: np.ndarray) -> None:
        """For the next step only, add an effort on the base and a torque on each hinge, with one row per rig."""
        self._external_forces = np.broadcast_to(forces, (self.count, 1 + self._rigs.links))

    def reset_states(self, indices: np.ndarray, states: np.ndarray) -> None:
        """Set the rigs with these ascending `indices` to `states`, one row each, and reset their actuators."""
        if self._spread is not None:
            self._set_rigs(indices, self._spread.sample_rigs(self._rigs.select_rows(indices), self.rng))
        self._physics.reset_states(indices, states)
        self._actuators.reset_state(indices)
        if not self._sensors.is_exact:
            self._sensors.measure_coordinates(self._physics.coordinates, self.rng, indices)
        self._update_state()

    def fill_action_history(self, actions: np.ndarray) -> None:
        """Pass earlier `actions`, one row per period, through the delay and the lag, without stepping the physics."""
        for row in actions:
            self._actuators.compute_efforts(row, self._physics.coordinates[1, 0], self._physics.efforts)

    def copy_state_from(self, other: SimulatedPlant, unchanged_indices: np.ndarray) -> None:
        """Continue from the state of `other`. The rigs with `unchanged_indices` keep their sampled parameters."""
        if self._spread is not None and self._spread == other._spread and len(unchanged_indices):
            self._set_rigs(unchanged_indices, other.sampled_rigs.select_rows(unchanged_indices))
        self._physics.reset_states(np.arange(self.count), other.state.to_vectors().T)
        self._actuators.copy_state_from(other._actuators)
        self._sensors.measured[...] = other._measured_coordinates
        self._update_state()

    def close(self) -> None:
        self._physics.close()

    @property
    def _measured_coordinates(self) -> np.ndarray:
        return self._physics.coordinates if self._sensors.is_exact else self._sensors.measured

    def _simulate_period(self, actions: np.ndarray) -> None:
        physics = self._physics
        self._actuators.compute_efforts(actions, physics.coordinates[1, 0], physics.efforts)
        self.diverged = physics.step(self._external_forces)
        self._external_forces = None

    def _update_state(self) -> None:
        coordinates = self._physics.coordinates
        self.state = State(coordinates[0], coordinates[1])

    def _set_rigs(self, indices: np.ndarray, rigs: RigBatch) -> None:
        self.sampled_rigs.values[indices] = rigs.values
        for component in (self._physics, self._actuators, self._sensors):
            component.set_rigs(indices, rigs)


def _count_stable_substeps(rigs: RigBatch, spread: Spread | None, period: float) -> int:
    """The RK4 steps in `period` that are stable for an upper bound on the damping rate."""
    if spread is None and not (rigs["hinge_damping"].any() or compute_base_parameters(rigs).damping.any()):
        return 1
    base_type = get_base_type(rigs)
    if spread is not None:
        # The worst case has the smallest inertias and the strongest friction.
        quantiles = rigs.replace_values(np.zeros((1, rigs.values.shape[1])))
        for name in (base_type.damping_key, "hinge_damping", base_type.effort_key):
            quantiles[name][:] = 1
        rigs = spread.interpolate_parameters(rigs, quantiles.values)
    links, base = compute_link_inertias(rigs), compute_base_parameters(rigs)
    link_damping = rigs["hinge_damping"].copy()
    link_damping[:, :-1] += link_damping[:, 1:]
    link_inertia = np.maximum(links.inertia, _MIN_INERTIA_FRACTION * links.mass * links.com**2)
    rate = max((base.damping / base.inertia).max(), (2 * link_damping / link_inertia).max())
    substeps = math.ceil(rate * period / MAX_DAMPING_PER_STEP)
    if substeps > MAX_SUBSTEPS:
        keys = " or ".join(f"{name} ({LIMITS[name][2]})" for name in ("hinge_damping", base_type.damping_key))
        raise ValueError(
            f"a damping rate of {rate:.3g} 1/s requires {substeps} RK4 substeps for period={period:g} s, "
            f"and the maximum is {MAX_SUBSTEPS}: reduce {keys}"
        )
    return substeps
