"""Whether a controller tolerates the delay of a serial connection."""

import numpy as np

from sb3_pendulum.control.pipeline import ControlFunction
from sb3_pendulum.evaluation.metrics import EpisodeMetrics
from sb3_pendulum.evaluation.scenarios import Scenario, run_scenario
from sb3_pendulum.evaluation.trial import SWINGUP_SECONDS, TRIAL_HOLD_SECONDS, sample_trial_states
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.model.rig import LIMITS

#: Training varies the delay by more than this, so it needs no simulation.
_NEGLIGIBLE_DELAY_SECONDS = 0.001
_EPISODE_COUNT = 16
#: Of the swing-ups that hold without the added delay.
_MIN_HELD_FRACTION = 0.7


def require_tolerable_delay(controller: ControlFunction, connection_delay: float, goal: np.ndarray | None) -> None:
    """Simulate a `connection_delay` in seconds beyond the rig's, and raise `ValueError` if too few swings hold."""
    rig = controller.rig
    added_delay = connection_delay - (rig.connection_delay or 0)
    if added_delay < _NEGLIGIBLE_DELAY_SECONDS:
        return
    delays = [rig.action_delay, min(rig.action_delay + added_delay, LIMITS["action_delay"][1])]
    nominal_count, held_count = _count_held_episodes(controller, delays, goal)
    if held_count < _MIN_HELD_FRACTION * nominal_count:
        raise ValueError(
            f"the connection has a delay of {1000 * connection_delay:.1f} ms, which is {1000 * added_delay:.1f} ms "
            f"more than the rig's connection_delay. With that, the controller holds {held_count} of {_EPISODE_COUNT} "
            f"simulated swing-ups, and not {nominal_count}. Use a faster USB bridge, repeat the steps from check "
            "onwards over this connection, or put the controller on the board"
        )


def _count_held_episodes(controller: ControlFunction, delays: list[float], goal: np.ndarray | None) -> np.ndarray:
    """For each `action_delay` in `delays`, the swing-ups that hold without a fault."""
    rig = controller.rig
    rng = np.random.default_rng(0)
    count = len(delays) * _EPISODE_COUNT
    scenario = Scenario(
        rig,
        sample_trial_states(rig, count, 0, rng),
        SWINGUP_SECONDS,
        rng,
        goals=None if goal is None else np.tile(goal, count),
        simulated_rigs=[rig.updated(action_delay=delay) for delay in delays],
        imperfections=[get_standard_imperfections(rig)],
    )
    metrics = EpisodeMetrics(scenario)
    faults = run_scenario(controller, scenario, [metrics.record_step])
    return (metrics.is_successful(TRIAL_HOLD_SECONDS) & (faults == 0)).reshape(_EPISODE_COUNT, -1).sum(axis=0)
