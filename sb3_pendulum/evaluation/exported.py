"""Scoring exported ONNX files, with the float32 arithmetic of their own graphs."""

from pathlib import Path

from sb3_pendulum.control.predictor import PolicyPredictor
from sb3_pendulum.evaluation.dispatch import Result, evaluate_controller, evaluate_policy_on_task
from sb3_pendulum.export.interpreter import OnnxFunction
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import Array, State
from sb3_pendulum.tasks.policy_spec import PolicySpec

#: Episodes from any pose do not decide whether the moves are solved, so an export runs only a few per goal.
_POSE_COUNT = 10


class _ExportedController(OnnxFunction):
    """`controller.onnx` as a `ControlFunction`."""

    def __init__(self, path: Path, rig: Rig) -> None:
        super().__init__(path)
        self.rig = rig


class _ExportedPolicy:
    """`policy.onnx` as a `Policy`."""

    is_global = False
    swingup_seconds = 0.0

    def __init__(self, path: Path, spec: PolicySpec) -> None:
        self.spec = spec
        self._function = OnnxFunction(path)
        self.memory_size = self._function.inputs.get("memory", 0)

    def compute_action(self, state: State, goal: Array | None, memory: Array | None) -> tuple[Array, Array | None]:
        outputs = self._function(state.to_vectors(), memory, goal)
        return outputs[0] / self.spec.require_rig().max_command, outputs[1] if self.memory_size else None


def score_controller_file(path: Path, spec: PolicySpec) -> Result:
    """The result of the controller in the ONNX file `path`, whose policy has this `spec`."""
    return evaluate_controller(_ExportedController(path, spec.require_rig()), spec, _POSE_COUNT)


def score_policy_file(path: Path, spec: PolicySpec) -> Result:
    """The task's score of the policy in the ONNX file `path`. It must not be one for the trial."""
    return evaluate_policy_on_task(PolicyPredictor(_ExportedPolicy(path, spec)), _POSE_COUNT)
