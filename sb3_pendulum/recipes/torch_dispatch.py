"""Running NumPy code on torch tensors, so that a network written once in NumPy is also an ordinary torch module."""

import numpy as np
import torch as th
from numpy.lib.mixins import NDArrayOperatorsMixin

from sb3_pendulum.model.state import Array

_TORCH_NAMES = {"power": "pow", "subtract": "sub", "multiply": "mul", "divide": "div", "absolute": "abs", "less": "lt"}


class TorchArray(NDArrayOperatorsMixin):
    """A tensor that dispatches NumPy's functions to torch. Constants become tensors on its device."""

    def __init__(self, tensor: th.Tensor) -> None:
        self.tensor = tensor
        self.shape = tensor.shape

    def _to_tensor(self, value: Array) -> th.Tensor:
        if isinstance(value, TorchArray):
            return value.tensor
        return th.as_tensor(np.asarray(value, dtype=np.float32), device=self.tensor.device)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Array) -> TorchArray:
        name = _TORCH_NAMES.get(ufunc.__name__, ufunc.__name__)
        return TorchArray(getattr(th, name)(*map(self._to_tensor, inputs)))

    def __array_function__(self, function: object, types: object, args: tuple[Array, ...], kwargs: object) -> Array:
        if function is np.concatenate:
            return TorchArray(th.cat(list(map(self._to_tensor, args[0]))))
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        if function is np.where:
            return TorchArray(th.where(args[0].tensor, self._to_tensor(args[1]), self._to_tensor(args[2])))
        return NotImplemented

    def __getitem__(self, index: slice | tuple[slice | None, ...] | None) -> TorchArray:
        return TorchArray(self.tensor[index])

    def sum(self, axis: int) -> TorchArray:
        return TorchArray(self.tensor.sum(axis))

    def min(self, axis: int) -> TorchArray:
        return TorchArray(self.tensor.amin(axis))

    def argmin(self, axis: int) -> TorchArray:
        return TorchArray(self.tensor.argmin(axis))

    def gather_columns(self, table: TorchArray) -> TorchArray:
        return TorchArray(table.tensor.index_select(1, self.tensor))
