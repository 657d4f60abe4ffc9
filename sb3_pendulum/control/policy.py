"""A policy as a function of the state in SI units. Arrays hold one rig per column, and all code can be traced."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.joint_coordinates import wrap_position
from sb3_pendulum.model.state import Array, State
from sb3_pendulum.tasks import observation
from sb3_pendulum.tasks.policy_spec import PolicySpec
from sb3_pendulum.tasks.swingup import compute_remaining_budget

#: The unclipped mean action for the task's observations.
type Actor = Callable[[Array], Array]
#: The chain hangs at rest if cos θ + (ω / sqrt(g / L))² is below this for every link.
_REST_LEVEL = -0.98
#: An input of `policy.onnx` is invalid from this magnitude.
_MAX_INPUT = 1e6


class Policy(Protocol):
    """What the controller, the scores and the export need of a policy.

    Attributes:
        spec: Its task, rig and method.
        memory_size: The rows of its memory, which starts as zeros. If it is 0, the memory is None.
        is_global: Whether it reaches its goal from any state, and not only from hanging rest.
        swingup_seconds: The duration of its swing-up if that is fixed, and otherwise 0.
    """

    spec: PolicySpec
    memory_size: int
    is_global: bool
    swingup_seconds: float

    def compute_action(self, state: State, goal: Array | None, memory: Array | None) -> tuple[Array, Array | None]:
        """The action from -1 to 1, and the memory for the next period."""


class NeuralPolicy:
    """A `Policy` that encodes the state as the task's observation, and passes that to `actor`.

    Args:
        spec: The policy's.
        actor: The network.
        max_rotations: For an actor that reads the rotation budget, each link's cumulative rotation in its usual
            swing-up. The memory integrates the rotation up to that, and is cleared at hanging rest, so that noise and
            disturbances never exhaust the budget.
        is_global: As in `Policy`.
    """

    swingup_seconds = 0.0

    def __init__(
        self, spec: PolicySpec, actor: Actor, max_rotations: np.ndarray | None = None, is_global: bool = False
    ) -> None:
        self.spec = spec
        self.is_global = is_global
        self._rig = spec.require_rig()
        self.memory_size = 0 if max_rotations is None else self._rig.links
        self._actor = actor
        self._max_rotations = max_rotations
        self._scale = observation.compute_scale(self._rig)

    def compute_action(self, state: State, goal: Array | None, memory: Array | None) -> tuple[Array, Array | None]:
        # An actor with neither a goal nor a memory ignores the observation's last field.
        extra = state.cos if goal is None else goal
        if memory is not None:
            extra = compute_remaining_budget(memory)
            memory = self._integrate_rotations(memory, state)
        return np.clip(self._actor(observation.encode_state(state, extra, self._scale)), -1.0, 1.0), memory

    def _integrate_rotations(self, rotations: Array, state: State) -> Array:
        assert self._max_rotations is not None
        scaled_rates = state.angular_velocities * observation.split_fields(self._scale).rates
        is_at_rest = (state.cos + scaled_rates**2).max(0)[None] < _REST_LEVEL
        rotations = rotations + abs(state.angular_velocities) * self._rig.period
        return np.where(is_at_rest, 0.0, np.minimum(rotations, self._max_rotations[:, None]))


class PolicyFunction:
    """The function in `policy.onnx`: the drive's command for `[x, θ…, v, ω…]`, or 0 if an input is not finite.

    Attributes:
        inputs: The name and width of each argument of a call.
        outputs: The name of each result.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.rig = policy.spec.require_rig()
        self._base = create_base_joint(self.rig)
        self.inputs = {"state": 2 + 2 * self.rig.links}
        self.outputs = ["force"]
        if policy.memory_size:
            self.inputs["memory"] = policy.memory_size
            self.outputs.append("next_memory")
        if policy.spec.has_goal:
            self.inputs["goal"] = self.rig.links

    def __call__(self, state: Array, memory: Array | None = None, goal: Array | None = None) -> tuple[Array, ...]:
        values = np.concatenate([value for value in (state, memory, goal) if value is not None])
        is_valid = (abs(values) < _MAX_INPUT).min(0)[None] > 0.5
        wrapped_state = State.from_vectors(state)
        wrapped_state.base_position = wrap_position(self._base, wrapped_state.base_position)
        action, next_memory = self._policy.compute_action(wrapped_state, goal, memory)
        command = np.where(is_valid, self.rig.max_command * action, 0.0)
        if memory is None or next_memory is None:
            return (command,)
        return command, np.where(is_valid, next_memory, memory)
