"""SB3's action distributions in NumPy, with their derivatives.

Arrays hold one sample per column, and leading axes are batch axes. `outputs` are those of the actor.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import numpy as np
import torch as th

_HALF_LOG_TAU = math.log(math.tau) / 2
#: The logit of a category that only pads a component to the common size. Its probability is exactly 0.
_PADDING_LOGIT = -1e30


class ActionDistribution(Protocol):
    """The distribution of the actions, given the actor's outputs and the features."""

    #: The trainable parameters that belong to neither network.
    parameters: tuple[th.Tensor, ...] = ()

    def compute_modes(self, outputs: np.ndarray) -> np.ndarray:
        """Return the most probable actions."""

    def draw_noise(self, step_count: int, env_count: int) -> np.ndarray:
        """Return a matrix for each step of a rollout, from the numbers that SB3 would draw from torch's generator."""

    def compute_actions(self, outputs: np.ndarray, features: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the actions that `noise` selects."""

    def compute_sampled_log_probs(self, outputs: np.ndarray, features: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the log probabilities of the actions that `noise` selects."""
        return self.forward(outputs, features, self.compute_actions(outputs, features, noise))[0]

    def forward(self, outputs: np.ndarray, features: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the log probabilities of `actions`, and the mean entropy."""

    def backward(self, d_log_probs: np.ndarray, d_entropy: float) -> np.ndarray:
        """Return the derivative with respect to the outputs of the latest `forward`, and write that of `parameters`."""


class Gaussian(ActionDistribution):
    """For Box actions. The outputs are the means, and the log std is `log_std + noise_slope × the last feature`."""

    def __init__(self, log_std: th.Tensor, noise_slope: float) -> None:
        self.parameters = (log_std,) if log_std.requires_grad else ()
        self._log_std = log_std.detach().numpy()[:, None]
        self._noise_slope = noise_slope

    def compute_modes(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def draw_noise(self, step_count: int, env_count: int) -> np.ndarray:
        return _draw_steps(th.Tensor.normal_, step_count, env_count, [len(self._log_std)])

    def compute_actions(self, outputs: np.ndarray, features: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return outputs + noise * np.exp(self._compute_log_std(features))

    def compute_sampled_log_probs(self, outputs: np.ndarray, features: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return self._compute_log_probs(noise, self._compute_log_std(features))

    def forward(self, outputs: np.ndarray, features: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, float]:
        log_std = self._compute_log_std(features)
        self._std = np.exp(log_std)
        self._noise = (actions - outputs) / self._std
        entropy = (float(log_std.sum()) / log_std.size + _HALF_LOG_TAU + 0.5) * len(log_std)
        return self._compute_log_probs(self._noise, log_std), entropy

    def backward(self, d_log_probs: np.ndarray, d_entropy: float) -> np.ndarray:
        for log_std in self.parameters:
            log_std.grad.numpy()[:] = (np.square(self._noise) - 1) @ d_log_probs + d_entropy  # type: ignore[union-attr]
        return d_log_probs * self._noise / self._std

    def _compute_log_std(self, features: np.ndarray) -> np.ndarray:
        return self._log_std + self._noise_slope * features[..., -1:, :] if self._noise_slope else self._log_std

    @staticmethod
    def _compute_log_probs(noise: np.ndarray, log_std: np.ndarray) -> np.ndarray:
        return (np.square(noise) * -0.5 - (log_std + _HALF_LOG_TAU)).sum(axis=-2)


class Categorical(ActionDistribution):
    """For Discrete and MultiDiscrete actions. The outputs are the logits of one component after another.

    Args:
        category_counts: The number of categories of each component of an action.
    """

    def __init__(self, category_counts: tuple[int, ...]) -> None:
        self._category_counts = category_counts
        self._categories, self._padded_rows = _create_category_layout(category_counts)

    def compute_modes(self, outputs: np.ndarray) -> np.ndarray:
        return self._split_components(outputs).argmax(axis=-2)

    def draw_noise(self, step_count: int, env_count: int) -> np.ndarray:
        # The Gumbel-max method: minus the log of exponential noise is Gumbel noise.
        return -np.log(_draw_steps(th.Tensor.exponential_, step_count, env_count, self._category_counts))

    def compute_actions(self, outputs: np.ndarray, features: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return self.compute_modes(outputs + noise)

    def forward(self, outputs: np.ndarray, features: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, float]:
        logits = self._split_components(outputs)
        logits = logits - logits.max(axis=-2, keepdims=True)
        weights = np.exp(logits)
        total_weights = weights.sum(axis=-2, keepdims=True)
        self._probs = weights / total_weights
        self._log_probs = logits - np.log(total_weights)
        self._is_selected = self._categories == actions[..., None, :]
        entropy = -float(np.vdot(self._probs, self._log_probs)) / outputs.shape[-1]
        return (self._log_probs * self._is_selected).sum(axis=(-3, -2)), entropy

    def backward(self, d_log_probs: np.ndarray, d_entropy: float) -> np.ndarray:
        sample_count = len(d_log_probs)
        delta = (self._is_selected - self._probs) * d_log_probs
        if d_entropy:
            terms = self._probs * self._log_probs
            delta += (self._probs * terms.sum(axis=-2, keepdims=True) - terms) * (d_entropy / sample_count)
        delta = delta.reshape(-1, sample_count)
        return delta if self._padded_rows is None else delta[self._padded_rows]

    def _split_components(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits with the axes component, category and sample."""
        *batch_shape, _, sample_count = logits.shape
        shape = (len(self._category_counts), len(self._categories))
        if self._padded_rows is not None:
            padded = np.full((*batch_shape, math.prod(shape), sample_count), _PADDING_LOGIT, np.float32)
            padded[..., self._padded_rows, :] = logits
            logits = padded
        return logits.reshape(*batch_shape, *shape, sample_count)


@cache
def _create_category_layout(category_counts: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the categories of the largest component as a column, and each logit's row after padding, if any."""
    categories = np.arange(max(category_counts), dtype=np.float32)
    is_category = categories < np.array(category_counts)[:, None]
    return categories[:, None], None if is_category.all() else np.flatnonzero(is_category)


class Bernoulli(ActionDistribution):
    """For MultiBinary actions. The outputs are the logits of the value 1."""

    def __init__(self, component_count: int) -> None:
        self._component_count = component_count

    def compute_modes(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs > 0).astype(np.float32)

    def draw_noise(self, step_count: int, env_count: int) -> np.ndarray:
        return _draw_steps(th.Tensor.uniform_, step_count, env_count, [self._component_count])

    def compute_actions(self, outputs: np.ndarray, features: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return (noise < _apply_sigmoid(outputs)).astype(np.float32)

    def forward(self, outputs: np.ndarray, features: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, float]:
        self._logits = outputs
        self._actions = actions
        self._probs = _apply_sigmoid(outputs)
        log_normalizers = np.maximum(outputs, 0) + np.log1p(np.exp(-np.abs(outputs)))
        entropy = float((log_normalizers - self._probs * outputs).sum()) / outputs.shape[-1]
        return (actions * outputs - log_normalizers).sum(axis=-2), entropy

    def backward(self, d_log_probs: np.ndarray, d_entropy: float) -> np.ndarray:
        entropy_slopes = self._logits * self._probs * (self._probs - 1)
        return (self._actions - self._probs) * d_log_probs + entropy_slopes * (d_entropy / len(d_log_probs))


def _draw_steps(
    fill: Callable[[th.Tensor], object], step_count: int, env_count: int, block_sizes: Sequence[int]
) -> np.ndarray:
    """Return noise with the axes step, row and env. Each step's rows consist of blocks of `block_sizes`."""
    blocks = [th.empty(step_count, env_count, size, dtype=th.float32) for size in block_sizes]
    # One call for each step and block, as in SB3, because torch's numbers depend on the size of the tensor.
    for step_blocks in zip(*blocks, strict=True):
        for block in step_blocks:
            fill(block)
    return th.cat(blocks, dim=2).mT.contiguous().numpy()


def _apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)
