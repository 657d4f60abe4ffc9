"""Translation of a traced ONNX graph to one C function, for a batch of 1.

General translators emit a loop and a temporary array for each node. A controller has hundreds of nodes with a few
elements each, many of them structural zeros, so that overhead dominates on a microcontroller. Here a tensor is a
function from an index to a scalar. Small tensors are unrolled and simplified. Large ones are fused into the loop of the
reduction that consumes them, so a constant table is read in place.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import onnx

from sb3_pendulum.export.c_network import Network, find_networks
from sb3_pendulum.export.c_runtime import format_runtime, format_table
from sb3_pendulum.export.c_statements import FunctionBody, Scalar, format_scalar

#: One entry per axis: a constant, or a C expression that depends on a loop variable or a gathered index.
type _Index = tuple[int | str, ...]

#: The most scalar operations to which a node is unrolled.
_MAX_NODE_COST = 100
#: The same for one element of a reduction. GCC's time grows with the reads of a table times the table's size.
_MAX_REDUCTION_COST = 256
#: The same for a reduction over gathered columns, whose terms share much of their estimated cost.
_MAX_GATHERED_REDUCTION_COST = 1024
#: The most terms of a reduction that is unrolled.
_MAX_UNROLLED_TERMS = 32
#: The most elements of a reduction's result that are stored. A larger result is recomputed by each consumer.
_MAX_STORED_SIZE = 256
#: The elementwise operator and the initial value of each reduction.
_REDUCTIONS = {"ReduceSum": ("Add", 0.0), "ReduceMin": ("Min", math.inf), "ReduceMax": ("Max", -math.inf)}
#: The stack for return addresses, saved registers, the runtime's functions and the maths library.
_CALL_STACK_BYTES = 384
#: With optimization, the stack per scalar that is live at once, and per scalar in total. Both include a margin, because
#: a compiler reorders statements and keeps addresses. Without optimization, each scalar also has a slot of its own.
_BYTES_PER_LIVE_SCALAR = 8
_BYTES_PER_SCALAR = 1


class GeneratedFunction(NamedTuple):
    """A C function's definition, the length of each parameter, and upper bounds on its stack, with its callees'."""

    source: str
    inputs: dict[str, int]
    outputs: dict[str, int]
    optimized_stack_bytes: int
    unoptimized_stack_bytes: int


@dataclass(eq=False)
class _Tensor:
    """A tensor whose elements are computed on demand.

    Attributes:
        shape: With a batch of 1.
        read_element: Adds the statements that compute one element, and returns it.
        cost: An estimate of the number of those statements. It is 0 if the elements are already computed.
        needs_loop: Whether it depends on several gathered columns. Unrolled, all their addresses would be live at once.
    """

    shape: tuple[int, ...]
    read_element: Callable[[_Index], Scalar]
    cost: int = 0
    needs_loop: bool = False


def generate_function(model: onnx.ModelProto, name: str) -> GeneratedFunction:
    """Translate `model` to a static function `name`, with one pointer to floats for each input and then each output.

    An output may alias an input. The batch size in `model` is set to 1.
    """
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = 1
    return _Translator(onnx.shape_inference.infer_shapes(model, strict_mode=True).graph).translate_graph(name)


def _format_element(array: str, shape: Sequence[int], index: _Index) -> str:
    """Return the C expression for `index` into the row-major `array`."""
    terms = [(entry, math.prod(shape[axis + 1 :])) for axis, entry in enumerate(index)]
    offset = sum(entry * stride for entry, stride in terms if isinstance(entry, int))
    variable_terms = "".join(f"{entry} * {stride} + " for entry, stride in terms if isinstance(entry, str))
    return f"{array}[{variable_terms}{offset}]".replace(" * 1 +", " +").replace(" + 0]", "]")


def _replace_entry(index: _Index, axis: int, *entries: int | str) -> _Index:
    return (*index[:axis], *entries, *index[axis + 1 :])


def _shift_entry(index: _Index, axis: int, offset: int) -> _Index:
    entry = index[axis]
    if not offset:
        return index
    return _replace_entry(index, axis, entry + offset if isinstance(entry, int) else f"({entry} + {offset})")


class _Translator:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._body = FunctionBody()
        self._constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._shapes = {
            tensor.name: tuple(dimension.dim_value for dimension in tensor.type.tensor_type.shape.dim)
            for tensor in (*graph.input, *graph.value_info, *graph.output)
        }
        self._consumer_counts = Counter(name for node in graph.node for name in set(node.input))
        self._tables: dict[str, np.ndarray] = {}
        self._networks: dict[str, Network] = {}
        gathered_names = {node.input[0] for node in graph.node if node.op_type == "Gather"}
        self._tensors = {
            name: self._wrap_constant(values, name in gathered_names) for name, values in self._constants.items()
        }
        for name in (tensor.name for tensor in graph.input):
            self._tensors[name] = _Tensor(self._shapes[name], partial(_format_element, name, self._shapes[name]))

    def translate_graph(self, function_name: str) -> GeneratedFunction:
        graph, body = self._graph, self._body
        networks = find_networks(graph.node, self._constants)
        for node in graph.node:
            name = node.output[0]
            is_network = name in networks and self._shapes[name][1:] == (1,)
            tensor = self._call_network(networks[name]) if is_network else self._translate_node(node)
            self._tensors[name] = self._schedule_tensor(node, tensor)
        # Every input is read before the first output is written.
        results = {
            f"{output.name}[{offset}]": body.define_variable("f", format_scalar(value))
            for output in graph.output
            for offset, value in enumerate(self._list_elements(self._tensors[output.name]))
        }
        for element, variable in results.items():
            body.add_line(f"{element} = {variable};")
        return self._format_function(function_name, body.list_live_lines())

    def _schedule_tensor(self, node: onnx.NodeProto, tensor: _Tensor) -> _Tensor:
        """Unroll the output of `node`, store it in a loop, or leave it to be fused into its consumers."""
        if not tensor.cost:
            return tensor
        size = math.prod(tensor.shape)
        inputs = [self._tensors[name] for name in node.input]
        gathers_columns = node.op_type == "Gather" and math.prod(inputs[1].shape) > 1
        tensor.needs_loop = gathers_columns or any(each.needs_loop for each in inputs)
        if size == 1 or (size * tensor.cost <= _MAX_NODE_COST and not tensor.needs_loop):
            return self._unroll_tensor(tensor)
        is_reduction = node.op_type in ("MatMul", "ArgMin", *_REDUCTIONS)
        if is_reduction and (not tensor.needs_loop or self._consumer_counts[node.output[0]] > 1):
            return self._store_tensor(tensor)
        return tensor

    def _format_function(self, name: str, lines: list[str]) -> GeneratedFunction:
        inputs = {tensor.name: self._shapes[tensor.name][1] for tensor in self._graph.input}
        outputs = {tensor.name: self._shapes[tensor.name][1] for tensor in self._graph.output}
        parameters = [f"const float *{each}" for each in inputs] + [f"float *{each}" for each in outputs]
        identifiers = set(re.findall(r"\w+", "\n".join(lines)))
        statements = "".join(f"    {line}\n" for line in [f"(void){each};" for each in inputs] + lines)
        tables = {key: values for key, values in self._tables.items() if key in identifiers}
        networks = {key: network for key, network in self._networks.items() if key in identifiers}
        code = "".join(network.format_function(key) for key, network in networks.items())
        code += f"static void {name}({', '.join(parameters)}) {{\n{statements}}}\n"
        runtime = format_runtime(
            code, sum(4 * each.size for each in tables.values()), sum(each.weight_count for each in networks.values())
        )
        element_count, scalar_count, live_count = self._body.count_variables(lines)
        fixed_bytes = _CALL_STACK_BYTES + 4 * (element_count + sum(each.buffer_size for each in networks.values()))
        source = runtime + "".join(format_table(key, values) for key, values in tables.items()) + code
        optimized_bytes = fixed_bytes + _BYTES_PER_LIVE_SCALAR * live_count + _BYTES_PER_SCALAR * scalar_count
        return GeneratedFunction(source, inputs, outputs, optimized_bytes, optimized_bytes + 4 * scalar_count)

    def _translate_node(self, node: onnx.NodeProto) -> _Tensor:
        operator, shape = node.op_type, self._shapes[node.output[0]]
        attributes: dict[str, Any] = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        inputs = [self._tensors[name] for name in node.input]
        source = inputs[0]
        cost = max(tensor.cost for tensor in inputs)

        def create_view(map_index: Callable[[_Index], _Index]) -> _Tensor:
            return _Tensor(shape, lambda index: self._read_element(source, map_index(index)), cost)

        if operator in ("Slice", "Squeeze", "Unsqueeze", *_REDUCTIONS):
            attributes["axis"] = self._constants[node.input[-1]].item()
        axis = attributes.get("axis", 0) % (len(source.shape) + (operator == "Unsqueeze"))
        match operator:
            case "Transpose":
                return create_view(lambda index: index[::-1])
            case "Slice":
                start, _, _ = slice(self._constants[node.input[1]].item(), None).indices(source.shape[axis])
                return create_view(lambda index: _shift_entry(index, axis, start))
            case "Squeeze":
                return create_view(lambda index: (*index[:axis], 0, *index[axis:]))
            case "Unsqueeze":
                return create_view(lambda index: _replace_entry(index, axis))
            case "Cast" if attributes["to"] == onnx.TensorProto.BOOL:
                return _Tensor(
                    shape, lambda index: self._body.convert_to_boolean(self._read_element(source, index)), cost + 1
                )
            case "Cast":  # An index remains a float until Gather clamps it.
                return source
            case "Concat":
                return _Tensor(shape, partial(self._read_concatenation, inputs, axis), cost + 1)
            case "Gather":
                return _Tensor(shape, partial(self._read_column, source, inputs[1]), cost + 1)
            case "MatMul":
                return self._multiply_matrices(source, self._store_tensor(inputs[1]), shape)
            case "ArgMin" | "ReduceMin" | "ReduceMax" | "ReduceSum":
                return self._reduce_axis(operator, source, axis)
        return self._map_elements(operator, inputs, shape)

    def _read_element(self, tensor: _Tensor, index: _Index) -> Scalar:
        """Return the element of `tensor` at `index`, with broadcasting."""
        entries = zip(index[len(index) - len(tensor.shape) :], tensor.shape, strict=True)
        index = tuple(entry if length > 1 else 0 for entry, length in entries)
        return self._body.get_or_compute((tensor, index), partial(tensor.read_element, index))

    def _list_elements(self, tensor: _Tensor) -> list[Scalar]:
        return [self._read_element(tensor, index) for index in np.ndindex(tensor.shape)]

    def _wrap_constant(self, values: np.ndarray, is_column_major: bool) -> _Tensor:
        """A constant becomes a table only if it is read at a variable index."""
        name = self._body.create_name("t")
        table = self._tables[name] = values.T if is_column_major else values

        def read_element(index: _Index) -> Scalar:
            if all(isinstance(entry, int) for entry in index):
                return float(values.item(*map(int, index)))
            element = _format_element(name, table.shape, index[::-1] if is_column_major else index)
            return self._body.define_variable("f", f"READ_FLOAT({element})")

        return _Tensor(values.shape, read_element)

    def _unroll_tensor(self, tensor: _Tensor) -> _Tensor:
        """Compute each element now. They are copied to an array only if they are read at a variable index."""
        values = self._list_elements(tensor)
        elements: dict[_Index, Scalar] = dict(zip(np.ndindex(tensor.shape), values, strict=True))
        get_array = cache(lambda: self._body.define_array(len(values), values))
        return _Tensor(
            tensor.shape,
            lambda index: elements[index] if index in elements else _format_element(get_array(), tensor.shape, index),
        )

    def _store_tensor(self, tensor: _Tensor) -> _Tensor:
        """Compute `tensor` into an array in a loop, unless it is too large or already computed."""
        if not tensor.cost or math.prod(tensor.shape) > _MAX_STORED_SIZE:
            return tensor
        array = self._body.define_array(math.prod(tensor.shape))
        format_element = partial(_format_element, array, tensor.shape)
        with ExitStack() as loops:
            index = tuple(
                loops.enter_context(self._body.open_loop(length, array)) if length > 1 else 0 for length in tensor.shape
            )
            self._body.add_line(f"{format_element(index)} = {format_scalar(self._read_element(tensor, index))};", array)
        return _Tensor(tensor.shape, format_element)

    def _map_elements(self, operator: str, inputs: Sequence[_Tensor], shape: tuple[int, ...]) -> _Tensor:
        def read_element(index: _Index) -> Scalar:
            operands = [self._read_element(tensor, index) for tensor in inputs]
            if operator in ("And", "Or", "Not"):  # Arrays and tables hold booleans as floats.
                operands = [self._body.convert_to_boolean(operand) for operand in operands]
            return self._body.apply_operator(operator, *operands)

        return _Tensor(shape, read_element, 1 + max(tensor.cost for tensor in inputs))

    def _read_concatenation(self, parts: Sequence[_Tensor], axis: int, index: _Index) -> Scalar:
        first, *others = parts
        entry, length = index[axis], first.shape[axis]
        if not others or (isinstance(entry, int) and entry < length):
            return self._read_element(first, index)
        read_others = partial(self._read_concatenation, others, axis, _shift_entry(index, axis, -length))
        if isinstance(entry, int) or not length:
            return read_others()
        result = self._body.define_accumulator(0.0)
        for comparison, read_part in (("<", partial(self._read_element, first, index)), (">=", read_others)):
            with self._body.open_block(f"if ({entry} {comparison} {length})", result):
                self._body.add_line(f"{result} = {format_scalar(read_part())};", result)
        return result

    def _read_column(self, table: _Tensor, columns: _Tensor, index: _Index) -> Scalar:
        end = 1 + len(columns.shape)
        column = format_scalar(self._read_element(columns, index[1:end]))
        clamped_column = self._body.define_variable("i", f"clamp_index({column}, {table.shape[1]})")
        return self._read_element(table, (index[0], clamped_column, *index[end:]))

    def _multiply_matrices(self, left: _Tensor, right: _Tensor, shape: tuple[int, ...]) -> _Tensor:
        """Sum the products along an added last axis. As in NumPy, a vector operand adds no axis to `shape`."""

        def read_product(index: _Index) -> Scalar:
            outer, term = index[:-1], index[-1]
            column = outer[-1:] if len(right.shape) > 1 else ()
            row_index = outer[: len(outer) - len(column)]
            stack_index = row_index[:-1] if len(left.shape) > 1 else row_index
            factors = (
                self._read_element(left, (*row_index, term)),
                self._read_element(right, (*stack_index, term, *column)),
            )
            return self._body.apply_operator("Mul", *factors)

        products = _Tensor((*shape, left.shape[-1]), read_product, max(left.cost + right.cost, 1))
        return self._reduce_axis("ReduceSum", products, len(shape))

    def _reduce_axis(self, operator: str, source: _Tensor, axis: int) -> _Tensor:
        body, length = self._body, source.shape[axis]
        cost = length * max(source.cost, 1)
        shape = (*source.shape[:axis], *source.shape[axis + 1 :])
        needs_loop = operator == "ArgMin" or (source.needs_loop and math.prod(shape) == 1)
        max_cost = _MAX_GATHERED_REDUCTION_COST if source.needs_loop else _MAX_REDUCTION_COST
        is_unrolled = length <= _MAX_UNROLLED_TERMS and cost <= max_cost and not needs_loop
        combiner, initial_value = _REDUCTIONS["ReduceMin" if operator == "ArgMin" else operator]

        def read_term(index: _Index, term: int | str) -> Scalar:
            return self._read_element(source, (*index[:axis], term, *index[axis:]))

        def add_loop(index: _Index) -> tuple[str, str]:
            result, argmin = body.define_accumulator(initial_value), body.define_accumulator(0.0)
            with body.open_loop(length, result, argmin) as term:
                value = read_term(index, term)
                body.add_line(f"if ({format_scalar(value)} < {result}) {argmin} = (float){term};", argmin)
                body.add_line(f"{result} = {body.format_arithmetic(combiner, value, result)};", result)
            return result, argmin

        def read_element(index: _Index) -> Scalar:
            if is_unrolled:
                return reduce(
                    partial(body.apply_operator, combiner), (read_term(index, each) for each in range(length))
                )
            # ArgMin and ReduceMin of one tensor share a loop.
            result, argmin = body.get_or_compute((combiner, source, axis, index), partial(add_loop, index))
            return argmin if operator == "ArgMin" else result

        return _Tensor(shape, read_element, cost)

    def _call_network(self, network: Network) -> _Tensor:
        name = self._body.create_name("evaluate_network_")
        self._networks[name] = network
        values = self._list_elements(self._tensors[network.input_name])
        inputs = self._body.define_array(network.input_size, values + [0.0] * (network.input_size - len(values)))
        shape = (len(network.layers[-1].biases), 1)
        outputs = self._body.define_array(shape[0])
        self._body.add_line(f"{name}({inputs}, {outputs});", outputs)
        return _Tensor(shape, partial(_format_element, outputs, shape))
