"""Backpropagation that computes the gradients of the policy loss and of the value loss separately."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_pendulum.ppo.loss import Loss, Outputs, Targets


class GradientNorms(NamedTuple):
    """The L2 norms of the gradients of the policy loss (including entropy), of the value loss, and of their sum."""

    policy: float
    value: float
    joint: float


def allocate_flat_gradient(parameters: list[th.Tensor]) -> th.Tensor:
    """Return a flat vector of zeros, and make each parameter's `grad` a view of it."""
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, gradient in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    return flat


class Backprop(Protocol):
    """Computes the gradients of one PPO update."""

    def iterate_minibatches(
        self, batch_size: int, critic_batch_size: int | None = None
    ) -> Iterator[tuple[Outputs, Targets]]:
        """Shuffle the rollout, and yield the result of the forward pass for each minibatch.

        The critic evaluates the first `critic_batch_size` samples of each minibatch.
        """

    def backward(self, loss: Loss) -> GradientNorms:
        """Compute both gradients for the most recent minibatch."""

    def combine_gradients(self, policy_scale: float, value_scale: float) -> None:
        """Set the parameters' `grad` to the weighted sum of the two gradients."""


class TorchBackprop(Backprop):
    """Uses autograd, for any actor-critic policy."""

    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer) -> None:
        self._policy = policy
        self._buffer = buffer
        policy.zero_grad()
        self._parameters: list[th.Tensor] = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self._flat_gradient = allocate_flat_gradient(self._parameters)
        self._gradient_views = [parameter.grad for parameter in self._parameters]

    def iterate_minibatches(
        self, batch_size: int, critic_batch_size: int | None = None
    ) -> Iterator[tuple[Outputs, Targets]]:
        is_discrete = isinstance(self._policy.action_space, spaces.Discrete)
        for batch in self._buffer.get(batch_size):
            actions = batch.actions.long().flatten() if is_discrete else batch.actions
            values, self._log_probs, entropy = self._policy.evaluate_actions(batch.observations, actions)
            self._values = values.flatten()[:critic_batch_size]
            # Without an analytic entropy, SB3 estimates it from the sampled actions.
            self._entropy = (-self._log_probs if entropy is None else entropy).mean()
            outputs = Outputs(self._values.numpy(force=True), self._log_probs.numpy(force=True), self._entropy.item())
            yield outputs, Targets._make(getattr(batch, name).numpy(force=True) for name in Targets._fields)

    def backward(self, loss: Loss) -> GradientNorms:
        to_tensor = self._values.new_tensor
        policy_objective = self._log_probs.dot(to_tensor(loss.d_log_probs)) + loss.d_entropy * self._entropy
        self._policy_gradient = self._compute_gradient(policy_objective)
        self._value_gradient = self._compute_gradient(self._values.dot(to_tensor(loss.d_values)))
        gradients = (self._policy_gradient, self._value_gradient, self._policy_gradient + self._value_gradient)
        return GradientNorms._make(float(gradient.norm()) for gradient in gradients)

    def combine_gradients(self, policy_scale: float, value_scale: float) -> None:
        th.mul(self._policy_gradient, policy_scale, out=self._flat_gradient).add_(
            self._value_gradient, alpha=value_scale
        )
        for parameter, view in zip(self._parameters, self._gradient_views, strict=True):
            parameter.grad = view

    def _compute_gradient(self, objective: th.Tensor) -> th.Tensor:
        if not objective.requires_grad:  # The network is frozen.
            return th.zeros_like(self._flat_gradient)
        for parameter in self._parameters:
            parameter.grad = None
        # Unlike `autograd.grad`, this also runs the post-accumulation hooks.
        objective.backward(retain_graph=True)
        gradients = [th.zeros_like(each) if each.grad is None else each.grad for each in self._parameters]
        return th.cat([gradient.flatten() for gradient in gradients])
