"""The multilayer perceptrons in a graph, as C functions with a floating-point and a fixed-point implementation."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from sb3_pendulum.export.c_runtime import BLOCK_SIZE, FRACTION_BITS, format_table

#: A weight's fixed-point form has at most this many fractional bits.
_MAX_EXPONENT = 15


def _pad_length(length: int) -> int:
    return math.ceil(length / BLOCK_SIZE) * BLOCK_SIZE


class Layer(NamedTuple):
    """`weights @ inputs + biases`, with `biases` as a column."""

    weights: np.ndarray
    biases: np.ndarray

    def pad_rows(self) -> np.ndarray:
        """Return each output's bias and weights as one row, with zeros up to a whole number of blocks."""
        width = self.weights.shape[1]
        return np.pad(np.hstack([self.biases, self.weights]), [(0, 0), (0, _pad_length(width) - width)])

    def quantize_rows(self) -> tuple[np.ndarray, int]:
        """Return each output's weights and bias as int16, and the largest exponent at which no int32 sum overflows."""
        rows = np.hstack([self.weights, self.biases]).astype(float)
        for exponent in range(_MAX_EXPONENT, -1, -1):
            integers = np.rint(rows * 2**exponent)
            if abs(integers).max() < 2**15 and abs(integers).sum(1).max() < 2 ** (31 - FRACTION_BITS):
                return integers.astype(np.int16), exponent
        raise ValueError(f"a network's weights must be finite and fit in 16 bits, got {abs(rows).max():g}")


class Network(NamedTuple):
    """`layers` applied to the tensor `input_name`, with tanh after all but the last."""

    input_name: str
    layers: tuple[Layer, ...]

    @property
    def input_size(self) -> int:
        """The length of the C function's input, which is padded with zeros."""
        return _pad_length(self.layers[0].weights.shape[1])

    @property
    def buffer_size(self) -> int:
        """An upper bound on the number of floats in the C function's arrays."""
        return sum(_pad_length(layer.weights.shape[1]) for layer in self.layers)

    @property
    def weight_count(self) -> int:
        return sum(layer.pad_rows().size for layer in self.layers)

    def format_function(self, name: str) -> str:
        """Return the weights and the definition of `name(inputs, outputs)`."""
        float_tables, fixed_tables, float_lines, fixed_lines = [], [], [], []
        for number, layer in enumerate(self.layers):
            table = f"{name}_weights_{number}"
            height, width = layer.weights.shape
            integers, exponent = layer.quantize_rows()
            float_tables.append(format_table(table, layer.pad_rows()))
            fixed_tables.append(format_table(table, integers))
            inputs, outputs = f"x{number}", f"x{number + 1}"
            if number == 0:
                fixed_lines.append(f"int16_t x0[{width + 1}];")
                fixed_lines.append(f"const int shift = quantize_inputs(inputs, x0, {width}, {exponent});")
                float_lines.append("const float *x0 = inputs;")
            shift = "shift" if number == 0 else "0"
            float_sum = f"sum_row({table} + i * {1 + _pad_length(width)}, {inputs}, {_pad_length(width)})"
            fixed_sum = f"sum_row({table} + i * {1 + width}, {inputs}, {1 + width})"
            loop = f"for (int i = 0; i < {height}; i++)"
            if number == len(self.layers) - 1:
                float_lines.append(f"{loop} outputs[i] = {float_sum};")
                fixed_lines.append(f"{loop} outputs[i] = (float){fixed_sum} * {2.0 ** -(FRACTION_BITS + exponent)}f;")
            else:
                initializer = " = {0}" if height % BLOCK_SIZE else ""
                float_lines.append(f"float {outputs}[{_pad_length(height)}]{initializer};")
                float_lines.append(f"{loop} {outputs}[i] = compute_tanh({float_sum});")
                fixed_lines.append(f"int16_t {outputs}[{height + 1}];")
                fixed_lines.append(f"{outputs}[{height}] = FIXED_ONE;")
                fixed_lines.append(f"{loop} {outputs}[i] = compute_fixed_tanh({fixed_sum}, {exponent} - {shift});")
        fixed_source, float_source = (
            "".join(tables)
            + f"static void {name}(const float *inputs, float *outputs) {{\n"
            + "".join(f"    {line}\n" for line in lines)
            for tables, lines in ((fixed_tables, fixed_lines), (float_tables, float_lines))
        )
        return f"#if PENDULUM_FIXED_POINT\n{fixed_source}}}\n#else\n{float_source}}}\n#endif\n\n"


def find_networks(nodes: Iterable[onnx.NodeProto], constants: Mapping[str, np.ndarray]) -> dict[str, Network]:
    """Return the networks of at least two layers, by the name of their output."""
    producers = {node.output[0]: node for node in nodes}
    networks: dict[str, Network] = {}
    for name, node in producers.items():
        product = producers.get(node.input[0])
        if node.op_type != "Add" or product is None or product.op_type != "MatMul":
            continue
        weights, biases = constants.get(product.input[0]), constants.get(node.input[1])
        if weights is None or biases is None or weights.ndim != 2 or biases.size != len(weights):
            continue
        layer = Layer(weights, biases.reshape(-1, 1))
        activation = producers.get(product.input[1])
        previous = networks.get(activation.input[0]) if activation and activation.op_type == "Tanh" else None
        networks[name] = (
            Network(previous.input_name, (*previous.layers, layer)) if previous else Network(product.input[1], (layer,))
        )
    return {name: network for name, network in networks.items() if len(network.layers) > 1}
