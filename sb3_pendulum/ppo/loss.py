"""PPO's loss on one minibatch, and its derivatives with respect to the network outputs."""

from typing import NamedTuple

import numpy as np

from sb3_pendulum.ppo.symlog import apply_symlog

#: SB3's guard against division by zero in advantage normalization.
_ADVANTAGE_EPSILON = 1e-8


class Targets(NamedTuple):
    """The rollout data of a minibatch."""

    old_values: np.ndarray
    old_log_prob: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


class Outputs(NamedTuple):
    """The network outputs for a minibatch."""

    #: The values of the first `critic_batch_size` samples.
    values: np.ndarray
    log_probs: np.ndarray
    #: The mean entropy.
    entropy: float


class Loss(NamedTuple):
    """The metrics under SB3's log keys, and the derivatives of the loss with respect to each field of `Outputs`."""

    metrics: dict[str, float]
    d_values: np.ndarray
    d_log_probs: np.ndarray
    d_entropy: float


def compute_ppo_loss(
    outputs: Outputs,
    targets: Targets,
    clip_range: float,
    clip_range_vf: float | None,
    ent_coef: float,
    vf_coef: float,
    normalize_advantage: bool,
    symlog_values: bool = False,
) -> Loss:
    """Return the loss of SB3's PPO. It uses NumPy, because torch's dispatch overhead dominates at these sizes.

    With `symlog_values`, the value loss compares the symlog of the values with that of the returns.
    """
    sample_count = len(outputs.log_probs)
    advantages = targets.advantages
    if normalize_advantage and sample_count > 1:
        advantages = advantages - advantages.sum() / sample_count
        advantages /= np.sqrt(advantages.dot(advantages) / (sample_count - 1)) + _ADVANTAGE_EPSILON

    log_ratio = outputs.log_probs - targets.old_log_prob
    ratio = np.exp(log_ratio)
    clipped_ratio = np.minimum(np.maximum(ratio, 1 - clip_range), 1 + clip_range)
    surrogate = advantages * ratio
    clipped_surrogate = advantages * clipped_ratio
    policy_loss = -float(np.minimum(surrogate, clipped_surrogate).sum()) / sample_count
    d_log_probs = surrogate * (surrogate <= clipped_surrogate) / -sample_count

    values = outputs.values
    d_errors: float | np.ndarray = 1.0
    returns = targets.returns[: len(values)]
    if clip_range_vf is not None:
        old_values = targets.old_values[: len(values)]
        d_errors = np.abs(values - old_values) <= clip_range_vf
        values = old_values + np.clip(values - old_values, -clip_range_vf, clip_range_vf)
    if symlog_values:
        errors = apply_symlog(values) - apply_symlog(returns)
        d_errors = d_errors / (1 + np.abs(values))
    else:
        errors = values - returns
    value_loss = float(errors.dot(errors)) / len(values)
    d_values = errors * d_errors * (2 * vf_coef / len(values))

    metrics = {
        "policy_gradient_loss": policy_loss,
        "value_loss": value_loss,
        "entropy_loss": -outputs.entropy,
        "loss": policy_loss - ent_coef * outputs.entropy + vf_coef * value_loss,
        "approx_kl": float((ratio - 1 - log_ratio).sum()) / sample_count,
        "clip_fraction": np.count_nonzero(ratio != clipped_ratio) / sample_count,
    }
    return Loss(metrics, d_values, d_log_probs, -ent_coef)
