"""The activation functions of the NumPy networks, with their derivatives."""

from typing import NamedTuple, Protocol, Self

import numpy as np
import torch as th
from torch import nn

from sb3_pendulum.ppo.torch_internals import backpropagate_last_operation

#: Elementwise modules without parameters whose forward pass is a single torch operation.
_SINGLE_OPERATION_MODULES = frozenset(
    {nn.CELU, nn.ELU, nn.GELU, nn.Hardswish, nn.Hardtanh, nn.LeakyReLU}
    | {nn.Mish, nn.ReLU6, nn.SELU, nn.SiLU, nn.Sigmoid, nn.Softplus}
)
_tanh_backward = th.ops.aten.tanh_backward.grad_input
_threshold_backward = th.ops.aten.threshold_backward.grad_input


class SharedBuffer(NamedTuple):
    """An array and a tensor on the same memory."""

    array: np.ndarray
    tensor: th.Tensor

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        return cls(array, th.from_numpy(array))


class Activation(Protocol):
    """The activation function of one layer."""

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the outputs as a new array."""

    def forward(self, hidden: SharedBuffer) -> None:
        """Replace the inputs in `hidden` by the outputs."""

    def backward(self, d_outputs: SharedBuffer, hidden: SharedBuffer) -> None:
        """Replace the outputs of the latest `forward` in `hidden` by the derivative with respect to its inputs."""


class Tanh(Activation):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)

    def forward(self, hidden: SharedBuffer) -> None:
        np.tanh(hidden.array, out=hidden.array)

    def backward(self, d_outputs: SharedBuffer, hidden: SharedBuffer) -> None:
        _tanh_backward(d_outputs.tensor, hidden.tensor, grad_input=hidden.tensor)


class Relu(Activation):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    def forward(self, hidden: SharedBuffer) -> None:
        hidden.tensor.relu_()

    def backward(self, d_outputs: SharedBuffer, hidden: SharedBuffer) -> None:
        _threshold_backward(d_outputs.tensor, hidden.tensor, 0, grad_input=hidden.tensor)


class ModuleActivation(Activation):
    """Calls torch's kernels for one of `_SINGLE_OPERATION_MODULES`, which are faster than a formula in NumPy."""

    def __init__(self, module: nn.Module) -> None:
        self._function = module.forward

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._function(th.from_numpy(x)).numpy()

    def forward(self, hidden: SharedBuffer) -> None:
        self._outputs = self._function(hidden.tensor.clone().requires_grad_())
        hidden.tensor.copy_(self._outputs.detach())

    def backward(self, d_outputs: SharedBuffer, hidden: SharedBuffer) -> None:
        hidden.tensor.copy_(backpropagate_last_operation(self._outputs, d_outputs.tensor))


def create_activation(module: nn.Module) -> Activation | None:
    """Return the equivalent of `module`, or None if it requires autograd."""
    if type(module) is nn.Tanh:
        return Tanh()
    if type(module) is nn.ReLU:
        return Relu()
    is_supported = type(module) in _SINGLE_OPERATION_MODULES and not vars(module).get("inplace")
    return ModuleActivation(module) if is_supported else None
