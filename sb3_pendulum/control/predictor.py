"""SB3's `predict` interface, without SB3."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from sb3_pendulum.control.policy import Policy
from sb3_pendulum.tasks import create_policy_space
from sb3_pendulum.tasks.observation import compute_scale, create_action_space, decode_state


@runtime_checkable
class Predictor(Protocol):
    """Anything with SB3's `predict`."""

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]: ...


class PolicyPredictor:
    """A `Predictor` that runs `control_policy` on the task's observations. The policy's memory is the `state`."""

    def __init__(self, control_policy: Policy) -> None:
        self.control_policy = control_policy
        self.observation_space = create_policy_space(control_policy.spec)
        self.action_space = create_action_space()
        self._scale = compute_scale(control_policy.spec.require_rig())

    def predict(
        self,
        observation: ArrayLike,
        state: tuple[np.ndarray] | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, tuple[np.ndarray] | None]:
        """The action for one observation or one per row, and the next `state`. `episode_start` resets the state."""
        policy = self.control_policy
        values = np.asarray(observation, dtype=float)
        if values.shape[-1:] != self.observation_space.shape or values.ndim > 2:
            shape = self.observation_space.shape
            raise ValueError(f"this policy takes observations of shape {shape}, got {values.shape}")
        columns = np.atleast_2d(values).T
        memory = None
        if policy.memory_size:
            memory = np.zeros((policy.memory_size, columns.shape[1])) if state is None else state[0]
            if episode_start is not None:
                memory = np.where(episode_start, 0, memory)
        decoded_state, extra = decode_state(columns, self._scale)
        actions, memory = policy.compute_action(decoded_state, extra if policy.spec.has_goal else None, memory)
        return actions.astype(np.float32).reshape(*values.shape[:-1], 1), None if memory is None else (memory,)
