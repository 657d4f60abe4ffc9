"""The rewards that a policy earns under a user's reward function."""

import numpy as np

from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.scenarios import ScenarioPlant, TaskPlant, run_scenario
from sb3_pendulum.evaluation.score import create_swingup_scenario
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.tasks.custom_reward import RewardFunction, compute_custom_rewards

_EPISODE_COUNT = 16


def collect_custom_rewards(
    model: Predictor, rig: Rig, reward: RewardFunction, terminal_reward: float, seed: int
) -> np.ndarray:
    """The values of `reward` in the task's episodes from hanging, shaped `(steps, episodes)`.

    Each step after a termination gets `terminal_reward`. With 0, a termination would avoid negative rewards.
    """
    rows = []
    has_terminated = np.zeros(_EPISODE_COUNT, dtype=bool)

    def record_rewards(time: float, plant: ScenarioPlant) -> None:
        assert isinstance(plant, TaskPlant)
        rewards = compute_custom_rewards(reward, plant.simulator, plant.actions, plant.terminated, has_terminated)
        rows.append(rewards + terminal_reward * has_terminated)
        has_terminated[:] |= plant.terminated

    run_scenario(model, create_swingup_scenario(rig, _EPISODE_COUNT, seed, physics_steps=1), [record_rewards])
    return np.array(rows)
