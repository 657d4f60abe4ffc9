"""Manual backpropagation through the networks of `numpy_mlp`. The tests compare it with autograd."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_pendulum.ppo.activations import SharedBuffer
from sb3_pendulum.ppo.backprop import Backprop, GradientNorms, allocate_flat_gradient
from sb3_pendulum.ppo.loss import Loss, Outputs, Targets
from sb3_pendulum.ppo.numpy_features import map_observations
from sb3_pendulum.ppo.numpy_mlp import ActorCritic, Network
from sb3_pendulum.ppo.symlog import invert_symlog

#: BLAS is up to twice as fast on a narrow matrix whose width is a multiple of this.
_SIMD_WIDTH = 8
_TARGET_COUNT = len(Targets._fields)


class NetworkPasses:
    """The forward and backward passes of a `Network`. Buffers are reused, so that they fit the CPU cache.

    The input of each layer ends in a row of ones, and its augmented weight matrix ends in the bias column.

    Args:
        network: `backward` writes to the `grad` tensors of its parameters, which must exist.
        input_size: The number of input rows, including the row of ones.
    """

    #: A vector of ones whose length is the batch size of the allocated buffers.
    _ones = np.ones(0, np.float32)

    def __init__(self, network: Network, input_size: int) -> None:
        self._network = network
        self._gradients = [(layer.weight.grad.numpy(), layer.bias.grad.numpy()) for layer in network.layers]  # type: ignore[union-attr]
        widths = [input_size] + [len(bias) + 1 for _, bias in network.weights]
        self._augmented_weights = [np.zeros((rows - 1, columns), np.float32) for columns, rows in pairwise(widths)]

    def _allocate_buffers(self, batch_size: int) -> None:
        self._ones = np.ones(batch_size, np.float32)
        self._layer_inputs = [np.ones((len(each) + 1, batch_size), np.float32) for each in self._augmented_weights[:-1]]
        scratch = np.empty((max(map(len, self._augmented_weights)), batch_size), np.float32)
        self._hidden = [SharedBuffer.from_array(each[:-1]) for each in self._layer_inputs]
        self._scratch = [SharedBuffer.from_array(scratch[: len(each.array)]) for each in self._hidden]

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        if inputs.shape[1] != len(self._ones):
            self._allocate_buffers(inputs.shape[1])
        for augmented, (weight, bias) in zip(self._augmented_weights, self._network.weights, strict=True):
            augmented[:, -1 - weight.shape[1] : -1] = weight
            augmented[:, -1:] = bias
        self._inputs = inputs
        for index, hidden in enumerate(self._hidden):
            np.matmul(self._augmented_weights[index], inputs, out=hidden.array)
            self._network.activations[index].forward(hidden)
            inputs = self._layer_inputs[index]
        self._outputs = self._augmented_weights[-1] @ inputs
        if self._network.has_symlog_head:
            self._outputs = invert_symlog(self._outputs)
        return self._outputs

    def backward(self, delta: np.ndarray) -> None:
        """Propagate `delta`, the derivative with respect to the outputs. It overwrites the activations."""
        if self._network.has_symlog_head:
            delta = delta * (1 + np.abs(self._outputs))
        for index in reversed(range(len(self._hidden))):
            hidden = self._hidden[index]
            scratch = self._scratch[index]
            np.matmul(delta, hidden.array.T, out=self._gradients[index + 1][0])
            np.matmul(delta, self._ones, out=self._gradients[index + 1][1])
            # With a single output this is an outer product, for which only `dot` calls BLAS.
            multiply = np.dot if len(delta) == 1 else np.matmul
            multiply(self._network.weights[index + 1][0].T, delta, out=scratch.array)
            self._network.activations[index].backward(scratch, hidden)
            delta = hidden.array
        augmented_gradient = delta @ self._inputs.T
        weight_gradient, bias_gradient = self._gradients[0]
        weight_gradient[...] = augmented_gradient[:, -1 - weight_gradient.shape[1] : -1]
        bias_gradient[...] = augmented_gradient[:, -1]


class NumpyBackprop(Backprop):
    """For an `ActorCritic` with a parameter-free features extractor and no parameter in both networks."""

    def __init__(self, buffer: RolloutBuffer, networks: ActorCritic) -> None:
        self._distribution = networks.distribution
        policy_parameters = [*networks.distribution.parameters, *networks.actor.get_parameters()]
        self._policy_gradient = allocate_flat_gradient(policy_parameters).numpy()
        self._value_gradient = allocate_flat_gradient(networks.critic.get_parameters()).numpy()

        def flatten_steps(array: np.ndarray) -> np.ndarray:
            """Return one row per step, in SB3's order."""
            return array if buffer.generator_ready else buffer.swap_and_flatten(array)

        arrays = buffer.actions, buffer.values, buffer.log_probs, buffer.advantages, buffer.returns
        self._actions_and_targets = np.hstack(list(map(flatten_steps, arrays)), dtype=np.float32)
        # The features are constant during an update.
        features = networks.extract_features(map_observations(flatten_steps, buffer.observations))
        padded_width = _SIMD_WIDTH * (len(features) // _SIMD_WIDTH + 1)
        self._features = np.ones((features.shape[1], padded_width), np.float32)
        self._features[:, -1 - len(features) : -1] = features.T
        self._actor = NetworkPasses(networks.actor, padded_width)
        self._critic = NetworkPasses(networks.critic, padded_width)

    def iterate_minibatches(
        self, batch_size: int, critic_batch_size: int | None = None
    ) -> Iterator[tuple[Outputs, Targets]]:
        permutation = np.random.permutation(len(self._features))
        shuffled = self._actions_and_targets.take(permutation, axis=0).T.copy()
        for start in range(0, len(permutation), batch_size):
            batch = slice(start, start + batch_size)
            features = self._features.take(permutation[batch], axis=0).T
            actions = shuffled[:-_TARGET_COUNT, batch]
            log_probs, entropy = self._distribution.forward(self._actor.forward(features), features[:-1], actions)
            values = self._critic.forward(features[:, :critic_batch_size])[0]
            yield Outputs(values, log_probs, entropy), Targets._make(shuffled[-_TARGET_COUNT:, batch])

    def backward(self, loss: Loss) -> GradientNorms:
        self._critic.backward(loss.d_values[None])
        self._actor.backward(self._distribution.backward(loss.d_log_probs, loss.d_entropy))
        policy_norm = math.sqrt(self._policy_gradient.dot(self._policy_gradient))
        value_norm = math.sqrt(self._value_gradient.dot(self._value_gradient))
        return GradientNorms(policy_norm, value_norm, math.hypot(policy_norm, value_norm))

    def combine_gradients(self, policy_scale: float, value_scale: float) -> None:
        self._policy_gradient *= policy_scale
        self._value_gradient *= value_scale
