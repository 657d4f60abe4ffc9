"""A critic that predicts sign(v) log(1 + |v|) of the value v, so that small and large values get equal precision."""

import numpy as np
import torch as th
from torch import nn


def apply_symlog(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


def invert_symlog(outputs: np.ndarray) -> np.ndarray:
    """Return the values whose symlog is `outputs`. The derivative of this function is 1 + |value|."""
    return np.copysign(np.expm1(np.abs(outputs)), outputs)


class SymlogHead(nn.Linear):
    """The critic's output layer. It shares the parameters of `layer` and inverts the symlog of its output."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias
        # This key makes `load_state_dict` reject weights of a linear critic, and the reverse.
        self.register_buffer("symlog_values", layer.bias.new_ones(()))

    def forward(self, latent: th.Tensor) -> th.Tensor:
        outputs = super().forward(latent)
        # sign() and abs() would give a gradient of 0 at 0, and ONNX has no expm1.
        return th.where(outputs >= 0, outputs.exp() - 1, 1 - (-outputs).exp())
