"""A user's reward function: what it receives, and the validation of what it returns."""

import inspect
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_pendulum.model.joint_coordinates import wrap_angles
from sb3_pendulum.sim.simulator import Simulator


@dataclass(frozen=True, slots=True)
class RewardState:
    """The true state of `n` envs after a step. The first axis of each array is the env, and all arrays are copies.

    Attributes:
        position: `(n,)`. Of the cart in m or of the arm in rad, 0 in the middle. A free arm's is wrapped to ±π.
        velocity: `(n,)`. In m/s or rad/s.
        angles: `(n, links)`. In rad from upright, wrapped to ±π. Column 0 is the link at the base.
        angular_velocities: `(n, links)`. In rad/s.
        goal: `(n, links)`. 1 for a link that must point up, and -1 for down. In the swing-up, all are 1.
        task_reward: `(n,)`. The task's own reward from 0 to 1, without its penalty for a termination.
        terminated: `(n,)`. Whether this step terminates the episode.
    """

    position: np.ndarray
    velocity: np.ndarray
    angles: np.ndarray
    angular_velocities: np.ndarray
    goal: np.ndarray
    task_reward: np.ndarray
    terminated: np.ndarray


#: `reward(state, action)`. The action is clipped to ±1. It and the result have the shape `(n,)`.
type RewardFunction = Callable[[RewardState, np.ndarray], ArrayLike]


def validate_reward_function(reward: RewardFunction) -> RewardFunction:
    """Return `reward` if it can be called with a state and an action."""
    try:
        inspect.signature(reward).bind("state", "action")
    except TypeError as error:
        raise TypeError(f"reward must be a function reward(state, action): {error}") from None
    except ValueError:
        pass  # A compiled function may have no signature.
    return reward


def compute_custom_rewards(
    reward: RewardFunction,
    simulator: Simulator[Any],
    actions: ArrayLike,
    terminated: np.ndarray,
    is_ignored: np.ndarray | bool = False,
) -> np.ndarray:
    """Return `reward` for the last step of `simulator`, as a new array. It is 0 for the episodes in `is_ignored`."""
    task, state = simulator.task, simulator.plant.state
    reward_state = RewardState(
        position=task.wrap_position(state.base_position[0]).copy(),
        velocity=state.base_velocity[0].copy(),
        angles=wrap_angles(state.angles).T,
        angular_velocities=state.angular_velocities.copy().T,
        # The cosine between upright and a link's goal is the sign of that goal.
        goal=task.cos_from_goal(np.zeros_like(state.angles)).T,
        task_reward=task.state_rewards.copy(),
        terminated=terminated.copy(),
    )
    clipped = np.minimum(np.maximum(np.asarray(actions, dtype=np.float64).ravel(), -1.0), 1.0)
    rewards = np.where(is_ignored, 0.0, _parse_rewards(reward(reward_state, clipped.copy()), simulator.count))
    if not (is_finite := np.isfinite(rewards)).all():
        index = is_finite.argmin()
        raise ValueError(
            f"reward(state, action) must be finite, got {rewards[index]} for action {clipped[index]:.4g} and "
            f"[position, angles…, velocity, angular_velocities…] = {simulator.states[index].round(4).tolist()}"
        )
    return rewards


def _parse_rewards(result: Any, count: int) -> np.ndarray:
    # A torch tensor that requires gradients or is on a GPU does not convert by itself.
    rewards = np.asarray(result.detach().cpu() if hasattr(result, "detach") else result)
    if rewards.dtype.kind not in "biuf":
        raise TypeError(f"reward(state, action) must return an array of real numbers, got {reprlib.repr(result)}")
    if rewards.shape != (count,):
        raise ValueError(
            f"reward(state, action) must return one value per env, shape ({count},), got shape {rewards.shape}. "
            "angles, angular_velocities and goal have the shape (envs, links): reduce them with axis=1"
        )
    return rewards.astype(np.float64, copy=False)
