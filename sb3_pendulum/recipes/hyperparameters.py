"""The values of the fast recipe's fields for each rig and phase. All were tuned on seeds from 100."""

from dataclasses import replace
from typing import Any

from sb3_pendulum.evaluation.disturbances import list_disturbances
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.modal_analysis import ModalAnalysis
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.recipes.domain_randomization import LONG_CHAIN_LINK_COUNT, compute_training_spread
from sb3_pendulum.recipes.progress import STEP_SECONDS
from sb3_pendulum.recipes.settings import FastSettings, compute_duration_scale

type Settings = dict[str, Any]

#: Features and noise are sized for the command that accelerates the rig with this many g.
_NOMINAL_ACCELERATION_G = 1.7
#: A training step lasts this many time constants of the fastest unstable mode, which about doubles in that time.
_PERIOD_TIME_CONSTANTS = 0.78
_MAX_PERIOD_SECONDS = 0.05
#: Above this `swingup_duration_factor`, a rig needs many swings, and learns sooner if some episodes start in any pose.
_WEAK_DRIVE_FACTOR = 1.1
_WEAK_DRIVE_POSE_FRACTION = 0.3
_RANDOMIZED_SCHEDULE_FACTOR = 2
_TRIAL_CHECK_COUNT = 4

_LONG_CHAIN: Settings = {
    "width": 64,
    "n_steps": 32,
    "batch_size": 1024,
    "rate_fall": 11,
    "noise": 0.42,
    "final_noise": 0.11,
    "quiet": 1.3,
    "horizon": 1.35,
    "trace": 0.3,
    "stay": 1.0,
    "capture_share": 0.4,
    "penalty": 0.06,
    "upright_starts": 0.2,
}
#: For each number of links. Longer chains get the last row.
BY_LINK_COUNT: dict[int, Settings] = {
    1: {"schedule": 150_000, "features": "swingup", "horizon": 1.8, "width": 32, "num_envs": 128},
    2: {"schedule": 400_000, "features": "swingup", "horizon": 1.7, "capture_share": 0.0},
    3: {"schedule": 700_000},
    4: _LONG_CHAIN
    | {"schedule": 2_200_000, "learning_rate": 4.5e-3, "episode": 5.0, "lost_return": 500, "upright_spread": 0.45},
    5: _LONG_CHAIN
    | {"schedule": 6_500_000, "learning_rate": 3.5e-3, "episode": 5.5, "lost_return": 550, "upright_spread": 0.12},
}

_FIXED_RIG_BASE: Settings = {"num_envs": 128, "sideways": True, "critic_pace": 2.0, "target_kl": 0.05, "rate_fall": 6}
_SHORT_CHAIN: Settings = _FIXED_RIG_BASE | {
    **{"width": 32, "n_epochs": 4, "batch_size": 1024, "learning_rate": 8e-3},
    **{"noise": 0.75, "final_noise": 0.08, "task_share": 0.35, "trace": 0.35, "upright_spread": 1.0},
}
#: In addition, where all episodes have the same rig. Fewer samples then make an update, and each is used more.
_FIXED_RIG: dict[int, Settings] = {
    1: _SHORT_CHAIN | {"schedule": 100_000},
    2: _SHORT_CHAIN | {"schedule": 200_000},
    3: _SHORT_CHAIN | {"schedule": 340_000, "finish": 0.25, "critic_share": 0.5},
    4: _FIXED_RIG_BASE
    | {"schedule": 850_000, "finish": 0.22, "width": 48, "n_epochs": 6, "batch_size": 2048, "learning_rate": 9e-3}
    | {"noise": 0.6, "final_noise": 0.07, "task_share": 0.2, "trace": 0.45, "evaluations": 24, "critic_share": 0.5},
    5: _FIXED_RIG_BASE
    | {"schedule": 2_600_000, "finish": 0.2, "width": 48, "n_epochs": 5, "n_steps": 48, "informed": True}
    | {"noise": 0.47, "final_noise": 0.1, "trace": 0.6, "evaluations": 24},
}

#: In addition, for a single link that swings up as quickly as the default one.
_SINGLE_LINK: Settings = {"n_steps": 8, "batch_size": 512, "learning_rate": 0.013, "horizon": 1.4, "noise": 0.6}

#: What refinement on one rig multiplies. It has longer episodes, so that the base learns to come to rest.
_REFINEMENT_FACTORS = {
    "episode": 1.2,
    "stay": 1.7,
    "noise": 1.4,
    "final_noise": 1.4,
    "learning_rate": 0.5,
    "upright_starts": 0.25,
}
_REFINEMENT_MINIMA = {"task_share": 0.55, "trace": 0.5}
_REFINEMENT_PERIOD_FACTOR = 0.75

#: What the optimization of a user's reward multiplies. A short horizon would favour a quick swing at any cost.
_OPTIMIZATION_FACTORS = {"horizon": 3.5, "episode": 1.3, "stay": 1.3, "final_noise": 0.6}
#: The least factor of its noise and learning rate, which is for a reward with a high cost of actions.
_MIN_OPTIMIZATION_NOISE_FACTOR = 0.2
_OPTIMIZATION: Settings = {"shaping": False, "finish": 0.0, "evaluations": 4}
#: With costs on actions, the advantages are noisier than in the search.
_OPTIMIZATION_MINIMA = {"n_steps": 32, "batch_size": 1024}

#: The phases of a robust policy for a long chain.
_ROBUST_SEARCH: Settings = {"schedule": 10_000_000, "finish": 1.0, "task_share": 0.3, "informed": True}
_ROBUST_REFINEMENT: Settings = {
    **{"n_steps": 64, "batch_size": 2048, "learning_rate": 1e-3, "rate_fall": 3, "noise": 0.18, "final_noise": 0.08},
    **{"task_share": 0.5, "horizon": 2.5, "trace": 0.4, "penalty": 0.1, "episode": 6.0},
}
_ROBUST_FINE_TUNING: Settings = {
    "num_envs": 384,
    "n_steps": 128,
    "learning_rate": 2e-4,
    "rate_fall": 1,
    "final_noise": 0.1,
}
_ROBUST_REFINEMENT_PERIOD_FACTOR = 2 / 3
#: Only if all episodes have up to this much delay does the balance find the few gains that tolerate it.
_ROBUST_REFINEMENT_DELAY_SECONDS = 0.009


def select_search_settings(rig: Rig, is_robust: bool, is_for_trial: bool, has_own_spread: bool) -> Settings:
    """The fields for the first phase. `has_own_spread` says whether the user sets `spread`."""
    dynamics = PendulumDynamics(rig)
    row = min(rig.links, max(BY_LINK_COUNT))
    nominal_action = _NOMINAL_ACCELERATION_G * dynamics.base.gravity * dynamics.total_inertia / dynamics.max_effort
    force = rig.max_command * min(1.0, nominal_action)
    period = round(_PERIOD_TIME_CONSTANTS / float(ModalAnalysis(rig).growth_rates[0]), 2)
    period = max(min(period, _MAX_PERIOD_SECONDS), STEP_SECONDS, rig.period)
    settings = {"period": period, "force": force, **BY_LINK_COUNT[row]}
    if is_robust or is_for_trial:
        settings["spread"] = compute_training_spread(rig, is_wide=is_robust)
        schedule = _RANDOMIZED_SCHEDULE_FACTOR * settings["schedule"] * dynamics.swingup_duration_factor**2
        settings["schedule"] = round(schedule)
    elif not has_own_spread:
        settings |= _FIXED_RIG[row]
        if rig.links == 1 and compute_duration_scale(rig) <= _WEAK_DRIVE_FACTOR:
            settings |= _SINGLE_LINK
        # A strong drive has small actions and small noise, for which updates at the full rate are too large.
        settings["learning_rate"] *= min(1, 2 * force / rig.max_command)
    if is_robust and rig.links >= LONG_CHAIN_LINK_COUNT:
        settings |= _ROBUST_SEARCH
    if is_for_trial:
        settings["evaluations"] = _TRIAL_CHECK_COUNT
        if dynamics.swingup_duration_factor > _WEAK_DRIVE_FACTOR:
            settings["any_pose_starts"] = _WEAK_DRIVE_POSE_FRACTION
    return settings


def select_refinement_changes(search: FastSettings) -> Settings:
    """The changes that make a swing reliable at the control rate, and quick to settle."""
    if search.robust:
        spread = compute_training_spread(search.rig, is_wide=False)
        return {
            "period": _scale_period(search, _ROBUST_REFINEMENT_PERIOD_FACTOR),
            "spread": replace(spread, action_delay=spread.action_delay + _ROBUST_REFINEMENT_DELAY_SECONDS),
            "one_at_a_time": tuple(name for name in list_disturbances(search.rig) if name != "action_delay"),
            **_ROBUST_REFINEMENT,
        }
    return {
        "period": _scale_period(search, _REFINEMENT_PERIOD_FACTOR),
        **{name: factor * getattr(search, name) for name, factor in _REFINEMENT_FACTORS.items()},
        **{name: max(minimum, getattr(search, name)) for name, minimum in _REFINEMENT_MINIMA.items()},
    }


def select_fine_tuning_changes(previous: FastSettings, period_factor: float) -> Settings:
    """The changes that bring training closer to the control rate.

    A short step says little about its action. Without longer rollouts and a lower learning rate, the noise in the
    updates would destroy the swing.
    """
    if previous.one_at_a_time:
        return {
            "period": _scale_period(previous, 0),
            "spread": compute_training_spread(previous.rig, is_wide=False),
            "one_at_a_time": tuple(list_disturbances(previous.rig)),
            **_ROBUST_FINE_TUNING,
        }
    return {
        "period": _scale_period(previous, period_factor),
        "trace": 2 * previous.trace,
        "n_steps": 4 * previous.n_steps,
        "batch_size": 2 * previous.batch_size,
        "learning_rate": previous.learning_rate / 12,
        "rate_fall": 1,
    }


def select_optimization_changes(search: FastSettings, schedule_count: float, reward_gain: float) -> Settings:
    """The changes with which a swing is optimized for the user's reward alone, whose gain is `reward_gain`."""
    # A quadratic cost of the noise is then the same at any gain.
    noise_factor = max(_MIN_OPTIMIZATION_NOISE_FACTOR, max(reward_gain, 1) ** -0.5)
    return {
        "noise": noise_factor * search.noise,
        "learning_rate": noise_factor * search.learning_rate,
        "schedule": max(1, round(schedule_count * search.schedule)),
        **{name: factor * getattr(search, name) for name, factor in _OPTIMIZATION_FACTORS.items()},
        **{name: max(minimum, getattr(search, name)) for name, minimum in _OPTIMIZATION_MINIMA.items()},
        **_OPTIMIZATION,
    }


def _scale_period(settings: FastSettings, factor: float) -> float:
    """`factor` times the period, as a whole number of 10 ms steps, and at least the control period."""
    return max(max(1, round(factor * round(settings.step_ratio))) * STEP_SECONDS, settings.rig.period)
