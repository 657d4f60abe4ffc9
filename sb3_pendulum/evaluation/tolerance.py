"""The diagnosis of a failed trial: which imperfections a controller does not tolerate, and how much of them it does."""

from collections.abc import Mapping

from sb3_pendulum.control.pipeline import ControlFunction
from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.evaluation.dispatch import Result
from sb3_pendulum.evaluation.trial import TrialConfig, TrialResult, run_trials
from sb3_pendulum.model.imperfections import Imperfections

#: The fractions of the amounts that are tested for each imperfection alone, and for all at once. Both ascend.
_SINGLE_FRACTIONS = (0.25, 0.5, 1)
_COMBINED_FRACTIONS = (0.25, 0.5, 0.75)
#: Each of those has a short trial, with this many swing-ups and as many recoveries.
_EPISODE_COUNT = 10


def diagnose_result(model: Predictor, result: Result) -> str:
    """`describe_tolerances` if `result`, which is that of `model`, has a failed trial with imperfections. Else ""."""
    if not isinstance(result, TrialResult):
        return ""
    if result.solved and result.standard_result is not None:
        result = result.standard_result
    if result.solved or not result.imperfections:
        return ""
    return describe_tolerances(create_pipeline(model), result.imperfections)


def describe_tolerances(controller: ControlFunction, imperfections: Imperfections) -> str:
    """A message on how much of `imperfections` a controller tolerates that has failed the trial with them."""
    singles = imperfections.split_amounts()
    levels = [single.scale_amounts(fraction) for single in singles.values() for fraction in _SINGLE_FRACTIONS]
    levels += map(imperfections.scale_amounts, _COMBINED_FRACTIONS)
    configs = [TrialConfig(level, _EPISODE_COUNT, _EPISODE_COUNT) for level in levels]
    baseline, *results = run_trials(controller, [TrialConfig(Imperfections()), *configs])
    if not baseline.solved:
        return "The controller also fails the trial without imperfections."
    is_tolerated = {result.imperfections: result.solved for result in results}

    findings = []
    for name, single in singles.items():
        fraction = _find_max_fraction(single, _SINGLE_FRACTIONS, is_tolerated)
        if fraction < 1:
            amount = single.scale_amounts(fraction or _SINGLE_FRACTIONS[0]).format_amount(name)
            bound = f"tolerates {amount}" if fraction else f"also fails at {amount}"
            findings.append(f"{name.replace('_', ' ')} {single.format_amount(name)} ({bound})")
    alone = f"does not tolerate {', '.join(findings)}" if findings else "tolerates each imperfection alone"
    fraction = _find_max_fraction(imperfections, _COMBINED_FRACTIONS, is_tolerated)
    combined = f"tolerates {fraction:.0%}" if fraction else f"fails even at {_COMBINED_FRACTIONS[0]:.0%}"
    return (
        f"Without imperfections, the controller holds {baseline.held + baseline.recovered} of "
        f"{baseline.starts + baseline.falls}. It {alone}. With all at once, it {combined} of the amounts."
    )


def _find_max_fraction(
    imperfections: Imperfections, fractions: tuple[float, ...], is_tolerated: Mapping[Imperfections, bool]
) -> float:
    """The largest of `fractions` that is tolerated, or 0. Its range includes the smaller ones, so they may fail."""
    return max((fraction for fraction in fractions if is_tolerated[imperfections.scale_amounts(fraction)]), default=0)
