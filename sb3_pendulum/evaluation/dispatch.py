"""The one result by which a policy counts as solved or not."""

from dataclasses import asdict, replace
from typing import Any

from sb3_pendulum.control.pipeline import ControlFunction
from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.evaluation.model_inspection import require_policy_spec
from sb3_pendulum.evaluation.moves import POSES_PER_GOAL, Moves, evaluate_equilibria, evaluate_transitions
from sb3_pendulum.evaluation.score import Score, evaluate_swingup
from sb3_pendulum.evaluation.trial import TrialConfig, TrialResult, run_trial, run_trials
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.tasks.policy_spec import PolicySpec

type Result = Score | TrialResult | Moves


def evaluate_controller(
    controller: ControlFunction, spec: PolicySpec, pose_count: int = POSES_PER_GOAL
) -> TrialResult | Moves:
    """The trial that the policy with this `spec` was trained for, with a `standard_result` if that is another one.

    For equilibria, the result is that of every move and of `pose_count` episodes from any pose per goal.
    """
    if "goal" in controller.inputs:
        return evaluate_transitions(controller, controller.rig, pose_count=pose_count)
    standard_imperfections = get_standard_imperfections(controller.rig)
    imperfections = spec.get_trial_imperfections()
    if imperfections == standard_imperfections:
        return run_trial(controller)
    result, standard_result = run_trials(controller, [TrialConfig(imperfections), TrialConfig(standard_imperfections)])
    return replace(result, standard_result=standard_result)


def evaluate_policy_on_task(model: Predictor, pose_count: int = POSES_PER_GOAL) -> Result:
    """The result of the controller if `model` was trained for the trial, and otherwise the score of its task."""
    spec = require_policy_spec(model)
    if spec.trial:
        return evaluate_controller(create_pipeline(model), spec, pose_count)
    return evaluate_equilibria(model, poses=pose_count) if spec.has_goal else evaluate_swingup(model)


def serialize_result(result: Result) -> dict[str, Any]:
    """The result as JSON data, always with `held`, `starts`, `solved` and `summary`. For `Moves`, they count moves."""
    if isinstance(result, Moves):
        figures = {
            "held": result.moves_solved,
            "starts": result.moves,
            "from_any_pose": float(result.from_any_pose.mean()),
            "table": result.held.tolist(),
        }
    else:
        figures = {name: value for name, value in asdict(result).items() if name not in ("rig", "standard_result")}
    return {**figures, "solved": bool(result.solved), "summary": result.summary()}
