"""Running an exported ONNX file in float32 with NumPy, so that scoring it needs no ONNX runtime.

Only the operators that `tracing.py` emits are implemented. ONNX's reference evaluator is too slow for a closed loop.
"""

from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter, methodcaller
from pathlib import Path

import numpy as np
import onnx

from sb3_pendulum.control.replay import ReplayedFunction
from sb3_pendulum.control.tracker import gather_columns
from sb3_pendulum.export.tracing import LOGIC_OPERATORS, NUMERIC_OPERATORS

type _Kernel = Callable[..., np.ndarray]
#: A compiled node: it computes its output from the tensors of the current call, which it reads by name.
type _Node = Callable[[Mapping[str, np.ndarray]], np.ndarray]

#: With a goal input, a product with a constant of at least this many elements is evaluated only if it is selected.
_LARGE_CONSTANT_SIZE = 4096
#: Operators whose inputs are all tensors, and whose attributes are keyword arguments of the kernel.
_KERNELS: dict[str, _Kernel] = {
    **{operator: ufunc for ufunc, operator in (NUMERIC_OPERATORS | LOGIC_OPERATORS).items()},
    "Cast": lambda data, to: data.astype(onnx.helper.tensor_dtype_to_np_dtype(to)),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Where": np.where,
    "Transpose": lambda data: data.T.copy(),
    "ArgMin": lambda data, axis, keepdims: data.argmin(axis, keepdims=bool(keepdims)),
    "Gather": lambda table, indices, axis: gather_columns(table, indices),
}
#: Operators whose inputs after the first are integer constants. A factory binds those and returns a unary kernel.
_KERNEL_FACTORIES: dict[str, Callable[..., _Kernel]] = {
    "Slice": lambda start, stop, axis: itemgetter((slice(None),) * axis + (slice(start, stop),)),
    "Squeeze": lambda axis: methodcaller("squeeze", axis),
    "Unsqueeze": lambda axis: itemgetter((slice(None),) * axis + (None,)),
    "ReduceSum": lambda axis, keepdims: partial(np.add.reduce, axis=axis, keepdims=bool(keepdims)),
    "ReduceMin": lambda axis, keepdims: partial(np.minimum.reduce, axis=axis, keepdims=bool(keepdims)),
    "ReduceMax": lambda axis, keepdims: partial(np.maximum.reduce, axis=axis, keepdims=bool(keepdims)),
}


class OnnxFunction:
    """The function in an ONNX file, called like the function that was traced: arrays are shaped `(width, batch)`.

    A planned policy for equilibria has large layers for each goal, and selects one goal's output with `Where`. The
    batch is therefore grouped by goal, and those layers are evaluated lazily. Any other graph is replayed. None of that
    changes the outputs.
    """

    def __init__(self, path: Path) -> None:
        graph = onnx.load_model_from_string(path.read_bytes()).graph
        #: The name and width of each argument of a call.
        self.inputs = {tensor.name: tensor.type.tensor_type.shape.dim[1].dim_value for tensor in graph.input}
        self._output_names = [tensor.name for tensor in graph.output]
        constants = {tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in graph.initializer}
        # The file stores scalars with shape (1,). NumPy broadcasts 0-d arrays faster, but MatMul does not accept them.
        matmul_inputs = {name for node in graph.node if node.op_type == "MatMul" for name in node.input}
        self._constants = {
            name: value.squeeze() if value.shape == (1,) and name not in matmul_inputs else value
            for name, value in constants.items()
        }
        self._eager_nodes: dict[str, _Node] = {}
        self._lazy_nodes: dict[str, _Node] = {}
        large_names = {
            name for name in matmul_inputs & constants.keys() if constants[name].size >= _LARGE_CONSTANT_SIZE
        }
        if "goal" not in self.inputs:
            large_names.clear()
        for node in graph.node:
            is_expensive = any(name in large_names or name in self._lazy_nodes for name in node.input)
            if node.op_type == "Where" and node.input[1] in self._lazy_nodes:
                self._eager_nodes[node.output[0]] = partial(_select_lazily, *node.input)
            elif is_expensive and node.op_type != "Where":
                self._lazy_nodes[node.output[0]] = self._compile_node(node)
            else:
                self._eager_nodes[node.output[0]] = self._compile_node(node)
        self._replay = ReplayedFunction(self._run_columns)

    def __call__(self, *arguments: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Return the outputs for `arguments`, which are in the order of `inputs`. None arguments are skipped."""
        columns = [argument.astype(np.float32) for argument in arguments if argument is not None]
        with np.errstate(all="ignore"):
            return self._run_goal_groups(columns) if self._lazy_nodes else self._replay(*columns)

    def _run_goal_groups(self, columns: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        goals = columns[list(self.inputs).index("goal")]
        goal_indices = 2 ** np.arange(len(goals)) @ (goals > 0)
        groups = [np.flatnonzero(goal_indices == index) for index in np.unique(goal_indices)]
        results = [self._run_columns(*(argument[:, group] for argument in columns)) for group in groups]
        order = np.argsort(np.concatenate(groups))
        return tuple(np.hstack(parts)[:, order] for parts in zip(*results, strict=True))

    def _compile_node(self, node: onnx.NodeProto) -> _Node:
        """Return a closure for `node`, with its attributes and constant indices already bound."""
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        first, *others = node.input
        if node.op_type in _KERNEL_FACTORIES:
            integers = [self._constants[name].item() for name in others]
            unary_kernel = _KERNEL_FACTORIES[node.op_type](*integers, **attributes)
            return lambda tensors: unary_kernel(tensors[first])
        kernel = partial(_KERNELS[node.op_type], **attributes) if attributes else _KERNELS[node.op_type]
        if not others:
            return lambda tensors: kernel(tensors[first])
        read_inputs = itemgetter(*node.input)
        return lambda tensors: kernel(*read_inputs(tensors))

    def _run_columns(self, *arguments: np.ndarray) -> list[np.ndarray]:
        tensors = self._constants | {name: value.T for name, value in zip(self.inputs, arguments, strict=True)}
        if self._lazy_nodes:  # A plain dict is faster to read.
            tensors = _LazyTensors(self._lazy_nodes, tensors)
        for output_name, compute_output in self._eager_nodes.items():
            tensors[output_name] = compute_output(tensors)
        return [tensors[name].T for name in self._output_names]


def _select_lazily(condition: str, if_true: str, if_false: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    """Evaluate `Where`, and read the tensor `if_true` only if `condition` selects one of its elements."""
    mask = tensors[condition]
    return np.where(mask, tensors[if_true] if mask.any() else np.float32(0), tensors[if_false])


class _LazyTensors(dict[str, np.ndarray]):
    """The tensors of one call. A lazy node is evaluated when its output is first read."""

    def __init__(self, lazy_nodes: dict[str, _Node], tensors: dict[str, np.ndarray]) -> None:
        super().__init__(tensors)
        self._lazy_nodes = lazy_nodes

    def __missing__(self, name: str) -> np.ndarray:
        self[name] = self._lazy_nodes[name](self)
        return self[name]
