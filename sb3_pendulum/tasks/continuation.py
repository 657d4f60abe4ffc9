"""The PPO settings with which a finished policy continues to learn on the plain task.

The fast recipe's own settings would destroy it there: they are for long steps, shaped rewards and an untrained policy.
"""

import math

from sb3_pendulum.model.rig import Rig

#: The value of staying at the goal indefinitely, in the shaped rewards that the critic has learned.
GOAL_VALUE = 7
#: The time constants of γ and of GAE's λ on the default rig.
_HORIZON_SECONDS = 1.5
_TRACE_SECONDS = 0.3
#: The learning rate for up to three links. Each further link halves it.
_LEARNING_RATE = 2e-5


def compute_continuation_settings(rig: Rig) -> dict[str, float | None]:
    """Small steps on large rollouts, with the task's rewards scaled to the values that the critic has learned."""
    horizon = _HORIZON_SECONDS * rig.time_scale
    return {
        "learning_rate": _LEARNING_RATE / 2 ** max(rig.links - 3, 0),
        "n_steps": None,
        "batch_size": 2048,
        "critic_batch_size": None,
        "n_epochs": 3,
        "target_kl": 0.003,
        "gamma": math.exp(-rig.period / horizon),
        "gae_lambda": math.exp(-rig.period / (_TRACE_SECONDS * rig.time_scale)),
        "reward_scale": GOAL_VALUE * rig.period / horizon,
    }
