"""Converting a NumPy function to an ONNX graph, by calling it with arrays that record each operation.

The controller is written once, in NumPy, and the same code is simulated and exported.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

NUMERIC_OPERATORS: dict[np.ufunc, str] = {
    **{np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.negative: "Neg", np.power: "Pow"},
    **{np.sin: "Sin", np.cos: "Cos", np.tanh: "Tanh", np.arcsinh: "Asinh", np.absolute: "Abs", np.sqrt: "Sqrt"},
    **{np.rint: "Round", np.minimum: "Min", np.maximum: "Max", np.matmul: "MatMul"},
    **{np.less: "Less", np.greater: "Greater", np.less_equal: "LessOrEqual", np.greater_equal: "GreaterOrEqual"},
}
LOGIC_OPERATORS: dict[np.ufunc, str] = {np.bitwise_and: "And", np.bitwise_or: "Or", np.invert: "Not"}
#: The batch size during tracing. It is not 1, which would broadcast and hide a wrong shape.
_TRACE_BATCH_SIZE = 2
#: The end of a `Slice` that extends to the end of its axis.
_OPEN_SLICE_END = 2**31 - 1
_OPSET_VERSION = 18
_IR_VERSION = 8

type Operand = TracedArray | np.ndarray | float
type Index = int | slice | EllipsisType | None


class Graph:
    """The recorded nodes and constants. Equal constants and equal operations are recorded once."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[object, ...], NodeProto] = {}
        self.constants: dict[tuple[object, ...], TensorProto] = {}

    def convert_operand(self, operand: Operand, dtype: type = np.float32) -> TracedArray:
        """Return `operand` as a tensor of `dtype`. A constant is added to the graph, and a traced array is cast."""
        if isinstance(operand, TracedArray):
            if operand.example.dtype == dtype:
                return operand
            element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return self.add_node("Cast", [operand], operand.example.astype(dtype), to=element_type)
        array: np.ndarray = np.array(operand, dtype, ndmin=1)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"c{len(self.constants)}")
        return TracedArray(self, self.constants[key].name, array)

    def add_node(
        self, operator: str, inputs: Sequence[TracedArray], example: np.ndarray, **attributes: Any
    ) -> TracedArray:
        """Record `operator` on `inputs` and return its output, which has the shape and dtype of `example`."""
        input_names = [array.name for array in inputs]
        key = (operator, *input_names, *attributes.items())
        if key not in self.nodes:
            self.nodes[key] = helper.make_node(operator, input_names, [f"t{len(self.nodes)}"], **attributes)
        return TracedArray(self, self.nodes[key].output[0], example)


class TracedArray(NDArrayOperatorsMixin):
    """A tensor in `graph`, with the NumPy operations that controllers use. `example` has its shape and dtype."""

    def __init__(self, graph: Graph, name: str, example: np.ndarray) -> None:
        self.graph = graph
        self.name = name
        self.example = example
        self.shape = example.shape

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Operand) -> Any:
        if ufunc is np.power and operands[1] in (2, 0.5):  # Pow is slow on a microcontroller.
            return self * self if operands[1] == 2 else np.sqrt(self)
        dtype = bool if ufunc in LOGIC_OPERATORS else np.float32
        inputs = [self.graph.convert_operand(operand, dtype) for operand in operands]
        example = ufunc(*(array.example for array in inputs))
        return self.graph.add_node((NUMERIC_OPERATORS | LOGIC_OPERATORS)[ufunc], inputs, example)

    def __array_function__(
        self, function: Callable[..., object], types: Iterable[type], args: Sequence[Any], kwargs: Mapping[str, int]
    ) -> Any:
        graph = self.graph
        if function is np.concatenate:
            inputs = [graph.convert_operand(operand) for operand in args[0]]
            axis = kwargs.get("axis", 0)
            return graph.add_node("Concat", inputs, np.concatenate([each.example for each in inputs], axis), axis=axis)
        if function is np.where:
            inputs = [graph.convert_operand(args[0], bool), *map(graph.convert_operand, args[1:])]
            return graph.add_node("Where", inputs, np.where(*(array.example for array in inputs)))
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        return self.min(*args[1:]) if function is np.amin else NotImplemented

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> TracedArray:
        indices = indices if isinstance(indices, tuple) else (indices,)
        result = self
        axis = 0
        for index in indices:
            if isinstance(index, int | np.integer):
                result = result._slice_axis(slice(index, index + 1 or None), axis)
                result = result._apply_operator("Squeeze", result.example.squeeze(axis), axis)
            elif index is Ellipsis:
                axis += self.example.ndim - sum(other is not None for other in indices) + 1
            elif index is None:
                result = result._apply_operator("Unsqueeze", np.expand_dims(result.example, axis), axis)
                axis += 1
            else:
                result = result._slice_axis(index, axis)
                axis += 1
        return result

    @property
    def T(self) -> TracedArray:
        return self._apply_operator("Transpose", self.example.T)

    def sum(self, axis: int) -> TracedArray:
        return self._reduce_axis("ReduceSum", axis)

    def min(self, axis: int) -> TracedArray:
        return self._reduce_axis("ReduceMin", axis)

    def max(self, axis: int) -> TracedArray:
        return self._reduce_axis("ReduceMax", axis)

    def argmin(self, axis: int) -> TracedArray:
        example = self.example.argmin(axis).astype(np.int64)
        return self._apply_operator("ArgMin", example, axis=axis, keepdims=0)

    def gather_columns(self, table: Operand) -> TracedArray:
        """Return `table[:, self]`, for which NumPy has no dispatch on the index.

        The indices may be floats with integer values. They must be in range, and not negative: generated C clamps them.
        """
        source = self.graph.convert_operand(table)
        example = source.example[:, np.zeros(self.shape, np.int64)]
        return self.graph.add_node("Gather", [source, self.graph.convert_operand(self, np.int64)], example, axis=1)

    def _slice_axis(self, span: slice, axis: int) -> TracedArray:
        if span == slice(None):
            return self
        example = self.example[(slice(None),) * axis + (span,)]
        stop = _OPEN_SLICE_END if span.stop is None else span.stop
        return self._apply_operator("Slice", example, span.start or 0, stop, axis)

    def _reduce_axis(self, operator: str, axis: int) -> TracedArray:
        array = self.graph.convert_operand(self)
        return array._apply_operator(operator, array.example.sum(axis), axis, keepdims=0)

    def _apply_operator(self, operator: str, example: np.ndarray, *integers: int, **attributes: int) -> TracedArray:
        """Record `operator` with this array and the int64 constants `integers` as its inputs."""
        constants = [self.graph.convert_operand(integer, np.int64) for integer in integers]
        return self.graph.add_node(operator, [self, *constants], example, **attributes)


def to_onnx(
    function: Callable[..., Sequence[Operand]], inputs: Mapping[str, int], outputs: Sequence[str]
) -> ModelProto:
    """Trace `function`, whose arrays are shaped `(width, batch)`. The model's tensors are shaped `(batch, width)`.

    Args:
        function: Takes the inputs as keyword arguments and returns the outputs.
        inputs: The name and width of each input.
        outputs: The name of each output.
    """
    graph = Graph()
    arguments = {
        name: TracedArray(graph, name, np.ones((_TRACE_BATCH_SIZE, width), np.float32)).T
        for name, width in inputs.items()
    }
    with np.errstate(all="ignore"):
        results = dict(zip(outputs, map(graph.convert_operand, function(**arguments)), strict=True))
    output_nodes = [helper.make_node("Transpose", [result.name], [name]) for name, result in results.items()]
    # Keep only the nodes and constants that an output depends on.
    used_names = set(outputs)
    nodes = [*graph.nodes.values(), *output_nodes]
    for node in reversed(nodes):
        if node.output[0] in used_names:
            used_names.update(node.input)
    onnx_graph = helper.make_graph(
        [node for node in nodes if node.output[0] in used_names],
        "sb3_pendulum",
        [_describe_tensor(name, width) for name, width in inputs.items()],
        [_describe_tensor(name, result.shape[0]) for name, result in results.items()],
        [constant for constant in graph.constants.values() if constant.name in used_names],
    )
    opset = helper.make_opsetid("", _OPSET_VERSION)
    return helper.make_model(onnx_graph, opset_imports=[opset], ir_version=_IR_VERSION)


def _describe_tensor(name: str, width: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])
