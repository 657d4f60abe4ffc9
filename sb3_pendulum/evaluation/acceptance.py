"""The checks that decide whether training may stop. Their initial states are never those of the score."""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from sb3_pendulum.control.policy import Policy
from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.closed_loop import Plant
from sb3_pendulum.evaluation.control_policies import create_policy_pipeline, replace_policy_rig
from sb3_pendulum.evaluation.disturbances import apply_disturbance, list_disturbances, list_required_disturbances
from sb3_pendulum.evaluation.metrics import EpisodeMetrics, TaskMetrics
from sb3_pendulum.evaluation.scenarios import Scenario, Subject, run_scenario
from sb3_pendulum.evaluation.score import SCORE_HOLD_SECONDS, Score, SwingupEvaluation, create_swingup_scenario
from sb3_pendulum.evaluation.trial import RECOVERY_SECONDS, SWINGUP_SECONDS, TRIAL_HOLD_SECONDS, sample_trial_states
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.domain_randomization import Spread
from sb3_pendulum.model.imperfections import Imperfections, get_standard_imperfections
from sb3_pendulum.model.modal_analysis import ModalAnalysis
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.tasks.base import EPISODE_SECONDS, TERMINAL_POSITION_FRACTION
from sb3_pendulum.tasks.initial_states import sample_arbitrary_states, sample_equilibrium_states
from sb3_pendulum.tasks.swingup import ROTATION_BUDGET

CHECK_EPISODE_COUNT = 64
#: A marginal result is confirmed on this many further episodes.
_CONFIRMATION_EPISODE_COUNT = 192
#: A swing that uses this fraction of the rotation budget is marginal.
_MARGINAL_ROTATION_FRACTION = 0.97
#: A task check may stop early once it has run this many times the return that the policy may lose.
_EARLY_STOP_FACTOR = 1.5
#: The score of a policy that succeeds in all episodes but misses a further criterion.
_SUCCESS_SCORE = 0.9
#: The integrator step of the checks of controllers and of transitions.
_CHECK_STEP_SECONDS = 0.005
#: A controller is checked with no shorter period than that, unless its fastest fall needs one for this many steps.
_CHECK_STEPS_PER_TIME_CONSTANT = 12

_EPISODES_PER_DISTURBANCE = 32
_MAX_CONFIRMATION_FAILURES = 3

#: The closed-loop check has three groups of episodes: swing-ups on sampled rigs, swing-ups and recoveries. The trial
#: allows 2 failures in 50 swing-ups, so only a policy that fails about 1% or less passes it reliably.
_GROUP_SIZES = (32, 256, 64)
_MAX_GROUP_FAILURES = (3, 2, 1)
#: In its score, the failure rate on the nominal rig counts this many times as much as that on sampled rigs.
_NOMINAL_FAILURE_WEIGHT = 6
_DECISION_INTERVAL_STEPS = 20
#: An episode that has been at its goal for this long is assumed to stay there.
_STEADY_SECONDS = 3
#: When the check ends, an episode counts as a success if it has been at its goal for this long.
_MIN_SUCCESS_SECONDS = 0.5
#: The largest median position of a balancing base, as a fraction of its limit.
_MAX_DRIFT_FRACTION = 0.3

#: The transition check stops when all episodes have been at their goal for the first, and counts them by the second.
_TRANSITION_STOP_SECONDS = 1.5
_TRANSITION_SUCCESS_SECONDS = 1.4
#: Checks without rewards report this return for each of the first 15 seconds that is spent at the goal.
_RETURN_PER_SECOND = 100


class FailureKind(StrEnum):
    NOMINAL_EPISODES = "nominal_episodes"
    POSITION_LIMIT = "position_limit"
    DRIFT = "drift"
    LOW_RETURN = "low_return"
    PERTURBED_EPISODES = "perturbed_episodes"
    TRANSITIONS = "transitions"
    NO_TRAJECTORY = "no_trajectory"
    #: From a checkpoint that has only the message.
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Failure:
    """Why a policy is not accepted. Code reads `kind`. `message` is for the user, and follows "the best policy"."""

    kind: FailureKind
    message: str

    @property
    def is_nominal(self) -> bool:
        """Whether the policy is unreliable on its own rig, which shorter training steps may correct."""
        return self.kind in (FailureKind.NOMINAL_EPISODES, FailureKind.POSITION_LIMIT, FailureKind.DRIFT)

    @classmethod
    def from_json(cls, data: dict[str, str] | None) -> Failure | None:
        return None if data is None else cls(FailureKind(data["kind"]), data["message"])


@dataclass(frozen=True)
class AcceptanceResult:
    """The result of a check.

    Attributes:
        success_count: Of `episode_count`, for the progress log.
        episode_count: The episodes on the nominal rig, or all episodes of a transition check.
        logged_return: The mean return. Checks without rewards estimate it from the settling times.
        score: Ranks the policies of one training. It is 1 for a pass.
        failure: None for a pass.
    """

    success_count: int
    episode_count: int
    logged_return: float
    score: float = 1.0
    failure: Failure | None = None

    def add_failure(self, score: float, kind: FailureKind, message: str) -> AcceptanceResult:
        return replace(self, score=float(score), failure=Failure(kind, message))


def check_task(
    model: Predictor, rig: Rig, seed: int, min_return: float, max_failures: int, physics_steps: int | None = 1
) -> AcceptanceResult:
    """The task, by default with coarse physics. At most `max_failures` episodes may fail."""
    max_loss = EPISODE_SECONDS / rig.period - min_return
    evaluation = SwingupEvaluation(create_swingup_scenario(rig, CHECK_EPISODE_COUNT, seed, None, physics_steps))
    metrics = evaluation.task

    # A pass never stops early, because a base that seems to be at rest may still drift to its limit.
    def is_failure_certain(time: float, plant: Plant) -> bool:
        step_count = round(time / plant.period)
        if step_count <= _EARLY_STOP_FACTOR * max_loss:
            return False
        loss = step_count - float(metrics.returns.sum()) / CHECK_EPISODE_COUNT
        return loss > max_loss or CHECK_EPISODE_COUNT - int(np.count_nonzero(metrics.is_alive)) > max_failures

    score = evaluation.compute_score(model, [is_failure_certain])
    result = AcceptanceResult(score.held, score.starts, score.mean_return)
    if score.starts - score.held > max_failures:
        return _add_episode_failure(result, score)
    if score.mean_return < min_return:
        message = f"has a mean return of {score.mean_return:.0f}, below {min_return:.0f}"
        rank = _SUCCESS_SCORE + (1 - _SUCCESS_SCORE) * score.mean_return / min_return
        return result.add_failure(rank, FailureKind.LOW_RETURN, message)
    if metrics.plant.simulator.task.rotations.max() > _MARGINAL_ROTATION_FRACTION * ROTATION_BUDGET:
        scenario = create_swingup_scenario(rig, _CONFIRMATION_EPISODE_COUNT, seed + 1, None, physics_steps)
        score = SwingupEvaluation(scenario).compute_score(model)
        if score.starts - score.held > 1 + max_failures * _CONFIRMATION_EPISODE_COUNT / CHECK_EPISODE_COUNT:
            return _add_episode_failure(result, score)
    return result


def _add_episode_failure(result: AcceptanceResult, score: Score) -> AcceptanceResult:
    message = f"fails {score.starts - score.held} of {score.starts} episodes"
    return result.add_failure(_SUCCESS_SCORE * score.held / score.starts, FailureKind.NOMINAL_EPISODES, message)


def check_disturbances(
    model: Predictor, rig: Rig, seed: int, has_rotation_budget: bool
) -> tuple[float, Failure | None]:
    """The success rate on the task under each required disturbance, and the failure. One episode in all may fail."""
    levels = list_required_disturbances(rig)
    rigs = [apply_disturbance(rig, *level) for level in levels]
    counts = count_failures(model, rig, rigs, _EPISODES_PER_DISTURBANCE, seed, has_rotation_budget)
    success_rate = float(1 - counts.sum() / (_EPISODES_PER_DISTURBANCE * len(levels)))
    worst_index = counts.argmax()
    failure_count = counts[worst_index]
    episode_count = _EPISODES_PER_DISTURBANCE
    has_passed = counts.sum() == 0
    if counts.sum() == 1:
        worst_rigs = [rigs[worst_index]]
        (further,) = count_failures(model, rig, worst_rigs, _CONFIRMATION_EPISODE_COUNT, seed + 1, has_rotation_budget)
        failure_count += further
        episode_count += _CONFIRMATION_EPISODE_COUNT
        has_passed = further <= _MAX_CONFIRMATION_FAILURES
    if has_passed:
        return success_rate, None
    name, amount = levels[worst_index]
    disturbance = f"{name} {amount:+.2g} {list_disturbances(rig)[name].unit}"
    message = f"fails {failure_count} of {episode_count} episodes with {disturbance}"
    return success_rate, Failure(FailureKind.PERTURBED_EPISODES, message)


def count_failures(
    model: Predictor, rig: Rig, simulated_rigs: list[Rig], episode_count: int, seed: int, has_rotation_budget: bool
) -> np.ndarray:
    """The failures among `episode_count` episodes on each of `simulated_rigs`."""
    scenario = create_swingup_scenario(rig, episode_count * len(simulated_rigs), seed, simulated_rigs, physics_steps=1)
    episodes, task = EpisodeMetrics(scenario), TaskMetrics(scenario)
    run_scenario(model, scenario, [episodes.record_step, task.record_step])
    has_failed = ~episodes.is_successful(SCORE_HOLD_SECONDS)
    if has_rotation_budget:
        has_failed |= ~task.is_alive
    return has_failed.reshape(episode_count, -1).sum(axis=0)


def check_closed_loop(policy: Policy, spread: Spread, seed: int, max_failures: int) -> AcceptanceResult:
    """A trial of the controller of `policy`, which stops once its outcome is decided.

    The swing-ups on rigs from `spread` have no imperfections. The other episodes are on the nominal rig, with the
    standard ones. In each group, `max_failures` episodes may fail in addition to `_MAX_GROUP_FAILURES`.
    """
    rig, standard_imperfections = _limit_control_rate(policy.spec.require_rig())
    controller = create_policy_pipeline(replace_policy_rig(policy, rig))
    rng = np.random.default_rng(seed)
    sampled_count, swingup_count, recovery_count = _GROUP_SIZES
    nominal_count = swingup_count + recovery_count
    sampled, nominal = slice(sampled_count), slice(sampled_count, None)
    rigs = RigBatch.from_rigs([rig] * sum(_GROUP_SIZES))
    rigs.values[sampled] = spread.sample_rigs(rigs.select_rows(sampled), rng).values
    states = sample_trial_states(rig, sampled_count + swingup_count, recovery_count, rng)
    imperfections = [Imperfections()] * sampled_count + [standard_imperfections] * nominal_count
    substep_count = _count_check_substeps(rig)
    scenario = Scenario(rig, states, RECOVERY_SECONDS, rng, None, rigs, substep_count, imperfections=imperfections)
    metrics = EpisodeMetrics(scenario)
    groups = np.repeat(range(len(_GROUP_SIZES)), _GROUP_SIZES)
    deadlines = np.array([SWINGUP_SECONDS, SWINGUP_SECONDS, RECOVERY_SECONDS])[groups] - TRIAL_HOLD_SECONDS
    failure_limits = np.add(_MAX_GROUP_FAILURES, max_failures)
    final_positions = np.zeros(scenario.episode_count)

    def count_group_failures(hold_duration: float) -> np.ndarray:
        """With a `hold_duration` of 0, only the failures that are already certain."""
        has_failed = (metrics.settling_times > deadlines) | ~metrics.is_successful(hold_duration)
        return np.bincount(groups[has_failed], minlength=len(_GROUP_SIZES))

    def is_acceptable(hold_duration: float) -> bool:
        is_within_limits = (count_group_failures(hold_duration) <= failure_limits).all()
        return bool(is_within_limits and not metrics.has_reached_limit[nominal].any())

    def is_decided(time: float, plant: Plant) -> bool:
        final_positions[:] = plant.state.base_position[0]
        if round(time / plant.period) % _DECISION_INTERVAL_STEPS != 1:
            return False
        return is_acceptable(_STEADY_SECONDS) or not is_acceptable(0)

    run_scenario(controller, scenario, [metrics.record_step, is_decided])
    failure_counts = count_group_failures(_MIN_SUCCESS_SECONDS)
    sampled_failures, swingup_failures, recovery_failures = failure_counts.tolist()
    nominal_failures = swingup_failures + recovery_failures
    result = AcceptanceResult(nominal_count - nominal_failures, nominal_count, _estimate_return(metrics))
    if metrics.has_reached_limit[nominal].any():
        return result.add_failure(0, FailureKind.POSITION_LIMIT, "lets the base reach its position limit")
    if is_acceptable(_STEADY_SECONDS):
        # A slow drift would reach the position limit only after this check has ended.
        drift = np.median(np.abs(final_positions[nominal][:swingup_count])) / metrics.position_limit
        if drift > _MAX_DRIFT_FRACTION:
            message = f"drifts to {drift:.0%} of the position limit while it balances"
            return result.add_failure(_SUCCESS_SCORE, FailureKind.DRIFT, message)
        return result
    failure_rates = [nominal_failures / nominal_count, sampled_failures / sampled_count]
    is_nominal_failure = (failure_counts > failure_limits)[1:].any()
    return result.add_failure(
        1 - np.average(failure_rates, weights=[_NOMINAL_FAILURE_WEIGHT, 1]),
        FailureKind.NOMINAL_EPISODES if is_nominal_failure else FailureKind.PERTURBED_EPISODES,
        f"fails {swingup_failures} of {swingup_count} swing-ups and {recovery_failures} of {recovery_count} recoveries "
        f"in its controller, and {sampled_failures} of {sampled_count} swing-ups on perturbed rigs",
    )


def check_transitions(
    subject: Subject,
    rig: Rig,
    origins: np.ndarray,
    goal: np.ndarray,
    *,
    pose_count: int,
    deadline: float,
    seed: int,
    is_robust: bool,
) -> AcceptanceResult:
    """The transitions to `goal` from each row of `origins`, and from `pose_count` poses, of which one may fail.

    All must settle by `deadline` seconds. If `is_robust`, the episodes cycle through the required disturbances.
    """
    rng = np.random.default_rng(seed)
    origin_states = sample_equilibrium_states(create_base_joint(rig).position_limit, origins, rng)
    states = np.vstack([origin_states, sample_arbitrary_states(rig, pose_count, rng)])
    rigs = [apply_disturbance(rig, *level) for level in list_required_disturbances(rig)] if is_robust else None
    goals = np.tile(goal[:, None], len(states))
    scenario = Scenario(rig, states, deadline + _TRANSITION_STOP_SECONDS, rng, goals, rigs, _count_check_substeps(rig))
    metrics = EpisodeMetrics(scenario, TERMINAL_POSITION_FRACTION)
    run_scenario(
        subject, scenario, [metrics.record_step, lambda *_: bool(metrics.is_successful(_TRANSITION_STOP_SECONDS).all())]
    )
    has_failed = ~metrics.is_successful(_TRANSITION_SUCCESS_SECONDS)
    transition_failures, pose_failures = int(has_failed[: len(origins)].sum()), int(has_failed[len(origins) :].sum())
    score = 1 - (2 * transition_failures + pose_failures) / (2 * len(states))
    result = AcceptanceResult(len(states) - int(has_failed.sum()), len(states), _estimate_return(metrics), score)
    if not transition_failures and pose_failures <= 1:
        return result
    message = f"fails {transition_failures} of {len(origins)} moves and {pose_failures} of {pose_count} from any pose"
    return result.add_failure(score, FailureKind.TRANSITIONS, message)


def _limit_control_rate(rig: Rig) -> tuple[Rig, Imperfections]:
    """A rig that is quicker to simulate, and its imperfections. The latency and the clock's random walk are kept."""
    imperfections = get_standard_imperfections(rig)
    max_rate = max(1 / _CHECK_STEP_SECONDS, _CHECK_STEPS_PER_TIME_CONSTANT * ModalAnalysis(rig).growth_rates.item(0))
    if rig.control_rate <= max_rate:
        return rig, imperfections
    delay = max(rig.action_delay - (1 / max_rate - rig.period) / 2, 0)
    jitter = imperfections.jitter * (max_rate / rig.control_rate) ** 0.5
    return rig.updated(control_rate=max_rate, action_delay=delay), replace(imperfections, jitter=jitter)


def _count_check_substeps(rig: Rig) -> int:
    return max(1, round(rig.period / _CHECK_STEP_SECONDS))


def _estimate_return(metrics: EpisodeMetrics) -> float:
    return float(np.mean(EPISODE_SECONDS - metrics.settling_times.clip(max=EPISODE_SECONDS))) * _RETURN_PER_SECOND
