"""The two kinds of `Agent`: a policy on the task's observations, and a controller on raw readings."""

import numpy as np

from sb3_pendulum.control.pipeline import ControlFunction
from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.wrappers import WrappedPredictor


class PolicyAgent:
    """The deterministic action of `model` behind the wrappers of its env, for `count` episodes that start together."""

    def __init__(self, model: Predictor, count: int) -> None:
        self._predict = (model if isinstance(model, WrappedPredictor) else WrappedPredictor(model)).predict
        self._recurrent_state = None
        self._episode_starts = np.ones(count, dtype=bool)

    def compute_action(self, inputs: np.ndarray) -> np.ndarray:
        actions, self._recurrent_state = self._predict(
            inputs, state=self._recurrent_state, episode_start=self._episode_starts, deterministic=True
        )
        self._episode_starts = np.zeros(len(inputs), dtype=bool)
        return np.asarray(actions).ravel()


class ControllerAgent:
    """`controller` on `count` rigs. `goals` has one goal per column, and may be changed in place between steps.

    Attributes:
        memory: The controller's, with one rig per column.
        faults: The controller's latest `fault` output for each rig.
    """

    def __init__(self, controller: ControlFunction, count: int, goals: np.ndarray | None = None) -> None:
        self._controller = controller
        self._goals = goals
        self.memory = np.zeros((controller.inputs["memory"], count))
        self.faults = np.zeros(count)

    def compute_action(self, inputs: np.ndarray) -> np.ndarray:
        commands, (self.faults,), self.memory = self._controller(inputs, self.memory, self._goals)
        return commands[0] / self._controller.rig.max_command
