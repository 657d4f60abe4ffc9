"""The effects of a rig's imperfections that reach a policy through the controller."""

import math
from typing import Any

import numpy as np

from sb3_pendulum.control.estimator import Estimator
from sb3_pendulum.control.supervisor import NEAR_GOAL_COS
from sb3_pendulum.model.calibration import compute_eccentric_fraction
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.model.joint_coordinates import to_readings
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.recipes.aids import Practice, SimulatorWrapper, StepResult
from sb3_pendulum.tasks.observation import split_fields

#: The fraction of a zero's error that remains after the calibration at hanging rest.
_ZERO_FRACTION = 0.15
#: The rate at which the controller removes an eccentricity near upright, in units of the fundamental frequency.
_CALIBRATION_RATE = 0.5


class ResidualErrors(SimulatorWrapper):
    """Adds what remains of the standard imperfections of `rig` at the controller's first swing.

    By then the controller has calibrated most of each zero, but no eccentricity and little of the dead band. An error
    in the period is a relative error in all estimated velocities: constant for the mean period, and noise for jitter.

    All errors scale with the success rate, because at full size they can keep the policy from finding a swing.
    """

    def __init__(self, env: Practice, rig: Rig) -> None:
        super().__init__(env)
        self._practice = env
        self._amounts = get_standard_imperfections(rig)
        self._max_action = 1 - rig.dead_band / rig.max_command
        dynamics = PendulumDynamics(rig)
        bandwidth = Estimator(dynamics).bandwidth[1:].mean()
        self._jitter_factor = math.sqrt(min(bandwidth * rig.period, 1) / 3)
        self._calibration_gain = _CALIBRATION_RATE * dynamics.fundamental_frequency * self.simulator.period
        self._period_errors, self._dead_bands = np.zeros((2, self.num_envs))
        self._zeros, self._eccentricities = np.zeros((2, rig.links, self.num_envs))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        observations, infos = self.env.reset(seed=seed, options=options)
        mask = (options or {}).get("reset_mask", slice(None))
        amounts = self._amounts.scale_amounts(self._practice.caught)
        self._jitter_std = amounts.jitter * self._jitter_factor
        for errors, low, high in (
            (self._period_errors, -amounts.period, amounts.period),
            (self._dead_bands, 0, amounts.dead_band),
            (self._zeros, -_ZERO_FRACTION * amounts.zero, _ZERO_FRACTION * amounts.zero),
            (self._eccentricities, -amounts.eccentricity, amounts.eccentricity),
        ):
            errors[..., mask] = self.np_random.uniform(low, high, errors[..., mask].shape)
        return self._add_errors(observations), infos

    def step(self, actions: np.ndarray) -> StepResult:
        if self._amounts.dead_band:
            # The controller compensates the rig's dead band and the sampled one, which leaves a lower limit.
            max_actions = self._max_action - self._dead_bands[:, None]
            actions = np.clip(actions, -max_actions, max_actions)
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._eccentricities *= 1 - self._calibration_gain * (self.simulator.task.min_goal_cos > NEAR_GOAL_COS)
        return self._add_errors(observations), rewards, terminated, truncated, infos

    def _add_errors(self, observations: np.ndarray) -> np.ndarray:
        fields = split_fields(observations.T)
        factors = 1 + self._period_errors + self._jitter_std * self.np_random.standard_normal(self.num_envs)
        fields.v[:] *= factors
        fields.rates[:] *= factors
        joint_angles = to_readings(self.simulator.plant.state.positions)[1:]
        errors = (self._zeros + self._eccentricities * compute_eccentric_fraction(joint_angles)).cumsum(axis=0)
        fields.cos[:], fields.sin[:] = fields.cos - errors * fields.sin, fields.sin + errors * fields.cos
        return observations
