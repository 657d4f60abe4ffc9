"""A simulated plant as a controller meets it: with raw readings, and with the errors of a real rig."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from sb3_pendulum.model.calibration import Calibration, apply_dead_band, compute_eccentric_fraction
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import Imperfections
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sim.plant import SimulatedPlant


class ImperfectPlant(SimulatedPlant):
    """Adds the calibration keys of `rig`, and errors that are sampled once from `imperfections`, to `rigs`.

    MuJoCo simulates the motor's side of the backlash, in the frame of the tilted base. A pack has one gravity vector
    and one time step. So the slope acts through external forces, backlash through impulses, and each rig's step is
    scaled to its own period by second-order interpolation. That scales the drive's delay and lag with the period too.

    Args:
        rig: The nominal rig.
        rigs: The simulated ones.
        imperfections: The amounts for each of `rigs`.
        rng: The source of all random values.
        physics_steps: As in `SimulatedPlant`.
        threads: As in `SimulatedPlant`.
    """

    def __init__(
        self,
        rig: Rig,
        rigs: RigBatch,
        imperfections: Sequence[Imperfections],
        rng: np.random.Generator,
        physics_steps: int = 1,
        threads: int = 1,
    ) -> None:
        super().__init__(rigs, rig.period, physics_steps, threads=threads)
        self.rng = rng
        self._dynamics = PendulumDynamics(rig)
        self._calibration = Calibration(rig)
        amounts = np.array([astuple(item) for item in imperfections])
        zero, eccentricity, slope, period, self._jitter, backlash, dead_band = amounts.T
        self._zeros = zero * rng.uniform(-1, 1, (rig.links, self.count))
        self._eccentricities = eccentricity * rng.uniform(-1, 1, (rig.links, self.count))
        self._slope_accelerations = rig.gravity * np.sin(slope * rng.uniform(-1, 1, self.count))
        self._mean_period_factors = 1 + period * rng.uniform(-1, 1, self.count)
        self._half_backlash = (rig.backlash + backlash * rng.random(self.count)) / self._dynamics.base.lever_arm / 2
        self._backlash_indices = np.flatnonzero(self._half_backlash)
        self._dead_band = self._calibration.dead_band + (rig.drive == "voltage") * dead_band * rng.random(self.count)
        self._slope_directions = self._dynamics.base.sample_slope_directions(self.count, rng)
        # The first hinge's position minus the motor's, and the mean rate of that offset in the last period.
        self._hinge_offsets, self._offset_rates = np.zeros((2, self.count))

    def read_sensors(self) -> np.ndarray:
        """The raw readings `[x, q1…qn]`, one rig per column."""
        readings = super().read_sensors()
        angle_errors = self._zeros + self._eccentricities * compute_eccentric_fraction(readings[1:])
        return self._calibration.to_raw_readings(readings, angle_errors)

    def reset_states(self, indices: np.ndarray, states: np.ndarray) -> None:
        """Also put the motor in the middle of the backlash. The sampled errors stay."""
        super().reset_states(indices, states)
        self._hinge_offsets[indices] = self._offset_rates[indices] = 0

    def _simulate_period(self, actions: np.ndarray) -> None:
        actions = np.clip(self._dynamics.rig.motor_sign * actions, -1, 1)
        self._add_static_forces()
        start = self._physics.coordinates.copy()
        super()._simulate_period(apply_dead_band(actions, self._dead_band))

        factors = self._mean_period_factors * (1 + self._jitter * self.rng.uniform(-1, 1, self.count))
        end = self._scale_step(start, self._physics.coordinates, factors)
        if len(self._backlash_indices):
            self._advance_backlash(start, end, factors * self.period)
        # A rig that diverged has been reset, so its two states are not on one trajectory.
        indices = np.arange(self.count) if self.diverged is None else np.flatnonzero(~self.diverged)
        if len(indices):
            self._physics.reset_states(indices, end.reshape(-1, self.count).T[indices])

    def _add_static_forces(self) -> None:
        """Add `force_bias` and gravity's component along the base to the external forces of the next period."""
        dynamics = self._dynamics
        positions, velocities = self._physics.coordinates
        midpoints = positions + self.period / 2 * velocities
        midpoints[0] -= self._slope_directions
        slope_efforts, link_torques = dynamics.base.compute_slope_forces(
            dynamics.inertia, dynamics.moments[:, None], midpoints, self._slope_accelerations
        )
        # The generalized force of a hinge is the torque on all the links that it carries.
        hinge_torques = link_torques[::-1].cumsum(axis=0)[::-1]
        if dynamics.rig.drive == "acceleration":
            base_efforts = np.zeros(self.count)
        else:
            base_efforts = slope_efforts + dynamics.rig.force_bias
        forces = np.vstack([base_efforts, hinge_torques]).T
        self._external_forces = forces if self._external_forces is None else forces + self._external_forces

    def _scale_step(self, start: np.ndarray, end: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """The coordinates after `factors` times the period from `start` to `end`, at a constant acceleration."""
        linear_travel = self.period * start[1]
        positions = start[0] + factors * linear_travel + factors**2 * (end[0] - start[0] - linear_travel)
        return np.array([positions, start[1] + factors * (end[1] - start[1])])

    def _advance_backlash(self, start: np.ndarray, end: np.ndarray, periods: np.ndarray) -> None:
        """Update the hinge's offset for a step between these coordinates, and add its effect to `end`.

        The hinge rests while the motor crosses the gap. The offset's rate is taken as constant within a period, so its
        change is an impulse at the period's start, which conserves the generalized momenta.
        """
        dynamics, indices = self._dynamics, self._backlash_indices
        travel = end[0, 0] - start[0, 0]
        offsets = np.clip(self._hinge_offsets - travel, -self._half_backlash, self._half_backlash)
        rates = (offsets - self._hinge_offsets) / periods
        rate_changes = (rates - self._offset_rates)[indices]
        self._hinge_offsets, self._offset_rates = offsets, rates
        midpoints = ((start[0] + end[0]) / 2).take(indices, axis=1)
        mobilities = dynamics.compute_action_gains(midpoints) / dynamics.max_effort
        velocity_changes = dynamics.base_inertia * rate_changes * mobilities
        # That is the change at the hinge, and the coordinates hold the motor's velocity.
        velocity_changes[0] -= rate_changes
        end[..., indices] += np.array([periods[indices] * velocity_changes, velocity_changes])
