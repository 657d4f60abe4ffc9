"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each layer's gradient statistics."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch as th

from sb3_pendulum.ppo.torch_internals import get_optimizer_state, load_optimizer_state

#: A weight, optionally followed by its bias.
type Layer = list[th.Tensor]
#: Optimizer steps between two updates of the gradient covariances.
_COVARIANCE_INTERVAL = 4


class Soap(th.optim.Optimizer):
    """An optimizer for small networks on the CPU, to pass as a policy's `optimizer_class`.

    A matrix and the bias that follows it are treated as one layer. Layers of one shape are updated together.
    A parameter group may have `"paces"`: for each of its parameters, a learning-rate multiplier.

    Args:
        betas: The decay rates of Adam's two moment estimates.
        memory: The decay rate of the gradient covariances that define the basis. They include every fourth gradient.
        refresh: The number of steps between two refinements of the basis.
    """

    #: The memory addresses of the parameters and gradients that `_stacks` has views of.
    _addresses: list[tuple[int, int]] | None = None
    # torch's `state_dict`, `load_state_dict` and `add_param_group` import its compiler, so all three are overridden.
    state_dict = get_optimizer_state

    def __init__(
        self,
        params: Iterable[th.Tensor] | Iterable[dict[str, Any]],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.85, 0.99),
        memory: float = 0.95,
        refresh: int = 40,
        eps: float = 1e-7,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "memory": memory, "refresh": refresh, "eps": eps})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append({**self.defaults, **param_group, "params": list(param_group["params"])})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not all("refresh" in group for group in state_dict["param_groups"]):
            raise ValueError(
                'the stored optimizer is not Soap: use `load`, or create the model with recipe="reference" for Adam'
            )
        load_optimizer_state(self, state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Invalidate the cached views. `load_state_dict` also calls this."""
        super().__setstate__(state)
        self._addresses = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.create_step_function()()

    def create_step_function(self) -> Callable[[], None]:
        """Return a function equivalent to `step`, valid while the parameters and their `grad` keep their addresses."""
        # Creating the NumPy views costs more than a step, so they are cached.
        parameters = [each for group in self.param_groups for each in group["params"] if each.grad is not None]
        addresses = [(each.data_ptr(), each.grad.data_ptr()) for each in parameters]
        if addresses != self._addresses:
            if not all(parameter.is_cpu for parameter in parameters):
                raise ValueError('Soap requires CPU parameters: pass device="cpu", or use another optimizer_class')
            self._addresses = addresses
            self._stacks = [
                _LayerStack(layers, shape, self.state[layers[0][0]], group)
                for group in self.param_groups
                for shape, layers in _group_layers_by_shape(group["params"]).items()
            ]
        return self._step_stacks

    def _step_stacks(self) -> None:
        for stack in self._stacks:
            stack.step()


class _LayerStack:
    """Layers of one shape as a stack of matrices. Each matrix is a weight with its bias as the last column.

    The state is stored in tensors, so that SB3 can save it: Adam's moments `mean` and `square`, the gradient
    covariances `left` and `right`, and their approximate eigenvectors `left_basis` and `right_basis`.
    """

    def __init__(
        self, layers: list[Layer], shape: tuple[int, int], state: dict[str, Any], group: dict[str, Any]
    ) -> None:
        self._state = state
        self._group = group
        multipliers = dict(zip(group["params"], group.get("paces", ()), strict=False))
        self._lr_multipliers = np.array([multipliers.get(layer[0], 1) for layer in layers], np.float32)[:, None, None]
        self._gradient, self._update = np.empty((2, len(layers), *shape), np.float32)
        # Freezing or unfreezing a layer changes the shape of the stack, which resets its state.
        if not state or state["mean"].shape != self._gradient.shape:
            state.update(step=0, mean=th.zeros(self._gradient.shape), square=th.zeros(self._gradient.shape))
            for side, size in zip(("left", "right"), shape, strict=True):
                state[side] = th.zeros(len(layers), size, size)
                state[f"{side}_basis"] = th.eye(size).repeat(len(layers), 1, 1)
        self._arrays = [state[key].numpy() for key in ("mean", "square", "left", "right", "left_basis", "right_basis")]
        #: For each parameter: its values, its gradient, and its views of `_gradient` and `_update`.
        self._views: list[tuple[np.ndarray, ...]] = []
        for index, layer in enumerate(layers):
            column_slices = (slice(layer[0].numel() // shape[0]), slice(-1, None))
            for parameter, columns in zip(layer, column_slices, strict=False):
                views = (array[index, :, columns].reshape(parameter.shape) for array in (self._gradient, self._update))
                self._views.append((parameter.detach().numpy(), parameter.grad.numpy(), *views))  # type: ignore[union-attr]

    def step(self) -> None:
        gradient = self._gradient
        group = self._group
        mean, square, left, right, left_basis, right_basis = self._arrays
        for _, parameter_gradient, gradient_view, _ in self._views:
            gradient_view[...] = parameter_gradient
        if self._state["step"] % _COVARIANCE_INTERVAL == 0:
            # A copy, because NumPy's special case for a matrix times its own transpose is slower at these sizes.
            transposed = gradient.mT.copy()
            left *= group["memory"]
            left += gradient @ transposed
            right *= group["memory"]
            right += transposed @ gradient
        if self._state["step"] % group["refresh"] == 0:
            _refine_basis(left, left_basis, square)
            _refine_basis(right, right_basis, square.mT)
        self._state["step"] += 1

        beta1, beta2 = group["betas"]
        mean += (1 - beta1) * (gradient - mean)
        square += (1 - beta2) * (np.square(left_basis.mT @ gradient @ right_basis) - square)
        step_size = group["lr"] * (1 - beta2 ** self._state["step"]) ** 0.5 / (1 - beta1 ** self._state["step"])
        direction = (left_basis.mT @ mean @ right_basis) / (np.sqrt(square) + group["eps"])
        np.matmul(left_basis @ (step_size * self._lr_multipliers * direction), right_basis.mT, out=self._update)
        for values, _, _, update_view in self._views:
            values -= update_view


def _group_layers_by_shape(parameters: list[th.Tensor]) -> dict[tuple[int, int], list[Layer]]:
    """Pair each weight that has a gradient with its bias, and group the layers by the shape of their matrix."""
    layers: list[Layer] = []
    for parameter in (each for each in parameters if each.grad is not None):
        follows_weight = layers and len(layers[-1]) == 1 and layers[-1][0].ndim > 1
        if follows_weight and parameter.shape == layers[-1][0].shape[:1]:
            layers[-1].append(parameter)
        else:
            layers.append([parameter])
    layers_by_shape: dict[tuple[int, int], list[Layer]] = {}
    for weight, *bias in layers:
        row_count = weight.shape[0] if weight.ndim > 1 else 1
        layers_by_shape.setdefault((row_count, weight.numel() // row_count + len(bias)), []).append([weight, *bias])
    return layers_by_shape


def _refine_basis(covariance: np.ndarray, basis: np.ndarray, second_moment: np.ndarray) -> None:
    """Apply one orthogonal iteration to `basis` in place, and reorder the rows of `second_moment` to match it."""
    product = covariance @ basis
    order = np.argsort(-(product * basis).sum(axis=1))
    second_moment[:] = np.take_along_axis(second_moment, order[:, :, None], axis=1)
    basis[:] = np.linalg.qr(np.take_along_axis(product, order[:, None, :], axis=2))[0]
