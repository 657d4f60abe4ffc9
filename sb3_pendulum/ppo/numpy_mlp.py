"""A policy's two networks in NumPy, sharing memory with their torch parameters.

For networks this small torch spends its time on dispatch, on allocation and on `tanh`, which NumPy computes several
times faster. Arrays hold one sample per column, so that NumPy's inner loops are long. Leading axes are batch axes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pendulum.ppo.activations import Activation, create_activation
from sb3_pendulum.ppo.distributions import ActionDistribution
from sb3_pendulum.ppo.symlog import SymlogHead, invert_symlog
from sb3_pendulum.ppo.torch_internals import has_module_hooks

#: A function of an array. Exporters call it with a tracing array that implements the same operations.
type ArrayFunction = Callable[[np.ndarray], np.ndarray]
#: Maps one observation, or a batch of them along the first axis, to one float32 feature vector per column.
type FeatureFunction = Callable[[Any], np.ndarray]
#: The further methods of a policy that the NumPy path replaces. An instance that overrides one of them requires torch.
_REPLACED_METHODS = {
    "forward_actor",
    "forward_critic",
    "extract_features",
    "evaluate_actions",
    "predict_values",
    "get_distribution",
    "_predict",
    "_get_action_dist_from_latent",
}


class Network:
    """Linear layers with activations between them. It reads the last `in_features` rows of its input."""

    def __init__(self, layers: list[nn.Linear], weights: list[th.Tensor], activations: list[Activation]) -> None:
        """`weights` has each layer's own. The caller has looked them up, which is slow on a module."""
        self.layers = layers
        self.activations = activations
        self.weights = [
            (weight.data.numpy(), layer.bias.data.numpy()[:, None])
            for layer, weight in zip(layers, weights, strict=True)
        ]
        self.has_symlog_head = type(layers[-1]) is SymlogHead
        self._input_rows = slice(-layers[0].in_features, None)

    @classmethod
    def from_modules(cls, hidden: nn.Module, head: nn.Module, *parents: nn.Module) -> Network | None:
        """Return the equivalent of `head(hidden(x))`, or None if these modules or their `parents` require torch."""
        if type(hidden) is not nn.Sequential:
            return None
        modules = [*hidden, head]
        layers: list[Any] = modules[::2]
        activations: list[Any] = list(map(create_activation, modules[1::2]))
        if (
            list(map(type, layers[:-1])) != [nn.Linear] * len(activations)
            or None in activations
            or type(head) not in (nn.Linear, SymlogHead)
            or not is_unmodified(hidden, *modules, *parents)
            or not all(vars(parent).keys().isdisjoint(_REPLACED_METHODS) for parent in parents)
        ):
            return None
        # Autocast, a torch function mode and a tensor subclass each change what torch computes.
        weights = [layer.weight for layer in layers]
        if th.is_autocast_enabled("cpu") or th.overrides.has_torch_function(weights):
            return None
        try:
            network = cls(layers, weights, activations)
        except TypeError, AttributeError:  # A layer is not on the CPU, or has no bias.
            return None
        return network if network.weights[0][0].dtype == np.float32 else None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the outputs. With tanh, it uses only operations that the exporters can trace."""
        x = x[..., self._input_rows, :]
        for index, (weight, bias) in enumerate(self.weights):
            x = weight @ (self.activations[index - 1](x) if index > 0 else x) + bias
        return invert_symlog(x) if self.has_symlog_head else x

    def get_parameters(self) -> list[th.Tensor]:
        return [each for layer in self.layers for each in (layer.weight, layer.bias)]


def is_unmodified(*modules: nn.Module) -> bool:
    """Return whether `modules` have no hooks and no instance attribute that overrides `forward`."""
    return not (has_module_hooks(*modules) or any(["forward" in vars(module) for module in modules]))  # noqa: C419


@dataclass(eq=False)
class ActorCritic:
    """All parts of a policy."""

    extract_features: FeatureFunction
    actor: Network
    critic: Network
    distribution: ActionDistribution
