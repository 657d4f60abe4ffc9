"""Mapping a user's reward, of any scale and sign, to the range that the fast recipe is tuned for."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from gymnasium.vector import VectorEnv

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.recipes.aids import SimulatorWrapper, StepResult
from sb3_pendulum.tasks import create_simulator
from sb3_pendulum.tasks.custom_reward import RewardFunction, compute_custom_rewards
from sb3_pendulum.tasks.initial_states import sample_arbitrary_states

#: The probes are this many states in any pose with random actions, and at the same positions upright and at rest.
_PROBE_COUNT = 128
#: The low end of the range is a quantile, so that a rare, large penalty does not hide the remainder of the reward.
_LOW_QUANTILE = 0.1
#: The rounding error, relative to the rewards, by which the results for two batch sizes may differ.
_BATCH_TOLERANCE = 1e-5
#: Normalized rewards are clipped to this magnitude, as by SB3's `VecNormalize`.
_MAX_NORMALIZED_REWARD = 10.0
_MAX_GAIN = 50.0


@dataclass(frozen=True)
class RewardRange:
    """The values of a reward function on probe states.

    Attributes:
        reward: The function.
        hanging: At hanging rest in the middle, without an action.
        low: A low quantile.
        width: From `low` to the maximum, or 1 if they are equal.
        gain: Multiplies the normalized rewards.
    """

    reward: RewardFunction
    hanging: float
    low: float
    width: float
    gain: float = 1.0

    @classmethod
    def from_reward(cls, reward: RewardFunction, rig: Rig) -> Self:
        """Probe `reward` on `rig`. It raises for a function that returns invalid values or mixes the envs."""
        rng = np.random.default_rng(0)
        arbitrary = sample_arbitrary_states(rig, _PROBE_COUNT, rng)
        # Velocities are of the order of those in a swing.
        rate = math.sqrt(rig.gravity / rig.mean_length)
        max_velocities = rate * np.r_[create_base_joint(rig).length_scale, np.full(rig.links, 2.0)]
        arbitrary[:, 1 + rig.links :] = rng.uniform(-max_velocities, max_velocities, (_PROBE_COUNT, 1 + rig.links))
        hanging, upright = np.zeros_like(arbitrary[:1]), np.zeros_like(arbitrary)
        hanging[:, 1 : 1 + rig.links] = np.pi
        upright[1:, 0] = arbitrary[1:, 0]
        states = np.vstack([arbitrary, upright, hanging])
        actions = np.r_[rng.uniform(-1, 1, _PROBE_COUNT), np.zeros(_PROBE_COUNT + 1)]
        rewards = _probe_reward(reward, rig, states, actions)
        low = float(np.quantile(rewards[:_PROBE_COUNT], _LOW_QUANTILE))
        width = float(rewards.max()) - low or 1.0
        # A function with noise differs between equal batches, so only a deterministic one can be tested.
        if np.array_equal(rewards, _probe_reward(reward, rig, states, actions)):
            subset = slice(_PROBE_COUNT // 2)
            errors = rewards[subset] - _probe_reward(reward, rig, states[subset], actions[subset])
            if np.abs(errors).max() > _BATCH_TOLERANCE * (width + np.abs(rewards).max()):
                raise ValueError(
                    "reward(state, action) gives an env a value that depends on the other envs of the batch: "
                    "action has the shape (envs,) and needs no sum, and a sum or mean over links needs axis=1"
                )
        return cls(reward, float(rewards[-1]), low, width)

    def fit_gain(self, rewards: np.ndarray) -> Self:
        """This range with the gain that gives a policy's `rewards` a mean magnitude of 1.

        A large cost of actions widens the range, but a trained policy meets little of it.
        """
        magnitude = float(np.abs(self.normalize_rewards(rewards)).mean())
        return replace(self, gain=self.gain / max(magnitude, 1 / _MAX_GAIN))

    def normalize_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """0 for the reward at hanging rest, and `gain` for one that is higher by `width`."""
        rewards = (rewards - self.hanging) / self.width
        return self.gain * np.minimum(np.maximum(rewards, -_MAX_NORMALIZED_REWARD), _MAX_NORMALIZED_REWARD)


def _probe_reward(reward: RewardFunction, rig: Rig, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """The rewards of one step with `actions` from `states`."""
    rng = np.random.default_rng(0)
    with closing(create_simulator("swingup", len(states), rig)) as simulator:
        simulator.reset(np.arange(len(states)), rng, states)
        _, terminated = simulator.step(actions, actions.shape, rng)
        return compute_custom_rewards(reward, simulator, actions, terminated)


class NormalizedReward(SimulatorWrapper):
    """Mixes the normalized user's reward, with the weight `share`, into the task's own.

    A terminated episode has the value 0, which negative rewards would make attractive. So it is charged for
    `horizon` seconds of its previous reward or of the batch's mean, whichever is lower, if that is negative.
    """

    def __init__(self, env: VectorEnv, reward_range: RewardRange, share: float, horizon: float) -> None:
        super().__init__(env)
        self._range = reward_range
        self._share = share
        self._horizon_steps = horizon / self.simulator.period
        self._previous_rewards = np.zeros(self.num_envs)

    def step(self, actions: np.ndarray) -> StepResult:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        rewards = self._range.normalize_rewards(rewards)
        previous_rewards, self._previous_rewards = self._previous_rewards, rewards
        if terminated.any():
            costs = np.minimum(previous_rewards, min(previous_rewards.mean(), 0))
            rewards = rewards + self._horizon_steps * costs * terminated
        if self._share < 1:
            rewards = self._share * rewards + (1 - self._share) * (self.simulator.task.state_rewards - terminated)
        return observations, rewards, terminated, truncated, infos
