"""Unrolling the recorded steps of one rig into Python's scalar arithmetic, which is far cheaper than a NumPy call.

Only operations that IEEE 754 defines exactly are unrolled, so the results do not change. Products of matrices, sums
and transcendental functions remain NumPy calls. An array's element is identified by its address, which also resolves
every view.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

#: A step with more elements than this is faster in NumPy.
_MAX_UNROLLED_SIZE = 24
#: The expression for one element. Like NumPy, each propagates NaN and raises no exception.
_TEMPLATES: dict[object, str] = {
    **{np.add: "{} + {}", np.subtract: "{} - {}", np.multiply: "{} * {}", np.square: "{0} * {0}"},
    **{np.less: "{} < {}", np.greater: "{} > {}", np.less_equal: "{} <= {}", np.greater_equal: "{} >= {}"},
    np.negative: "-{}",
    np.absolute: "abs({})",
    np.divide: "{0} / {1} if {1} else {0} * copysign(inf, {1})",
    np.sqrt: "sqrt({0}) if {0} >= 0 else nan",
    np.minimum: "{0} if {0} <= {1} or {0} != {0} else {1}",
    np.maximum: "{0} if {0} >= {1} or {0} != {0} else {1}",
}
#: The same for steps whose operands may be booleans.
_LOGIC_TEMPLATES: dict[object, str] = {
    **{np.bitwise_and: "{} and {}", np.bitwise_or: "{} or {}", np.invert: "not {}"},
    np.where: "{1} if {0} else {2}",
}


class Step(NamedTuple):
    """One recorded operation.

    Attributes:
        function: Its NumPy function, or None if it must not be unrolled.
        inputs: The arrays that it reads. For an elementwise function, they broadcast to `output.squeeze()`.
        output: Its buffer.
        calls: They write `output`.
    """

    function: object
    inputs: Sequence[np.ndarray]
    output: np.ndarray
    calls: Sequence[Callable[[], object]]


def unroll_steps(
    inputs: Sequence[np.ndarray], steps: Sequence[Step], outputs: Sequence[np.ndarray]
) -> Callable[[], object]:
    """Return a function that updates the buffers `outputs` from the buffers `inputs`, as the calls of `steps` do."""
    generator = _Generator()
    for buffer in inputs:
        generator.register_buffer(buffer)
    for step in steps:
        generator.translate_step(step)
    for output in outputs:
        generator.store_elements(output)
    return generator.compile_function()


def _list_addresses(array: np.ndarray) -> list[int]:
    """Return the address of each element, in row-major order."""
    addresses = [array.ctypes.data]
    for length, stride in zip(array.shape, array.strides, strict=True):
        addresses = [address + index * stride for address in addresses for index in range(length)]
    return addresses


def _select_template(step: Step) -> str | None:
    if step.function is np.ndarray.astype:
        return "{} != 0" if step.output.dtype == bool else "1.0 if {} else 0.0"
    if step.function in _TEMPLATES and step.inputs[0].dtype == float:
        return _TEMPLATES[step.function]
    return _LOGIC_TEMPLATES.get(step.function)


class _Generator:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._namespace: dict[str, Any] = {name: getattr(math, name) for name in ("copysign", "sqrt", "inf", "nan")}
        #: By address: the expression for each element of a buffer, and the variable or literal with its value.
        self._elements: dict[int, str] = {}
        self._values: dict[int, str] = {}
        self._unstored_addresses: set[int] = set()

    def register_buffer(self, buffer: np.ndarray) -> None:
        flat = buffer.ravel("K")
        name = self._add_global(flat.data)
        self._elements.update({address: f"{name}[{index}]" for index, address in enumerate(_list_addresses(flat))})

    def translate_step(self, step: Step) -> None:
        self.register_buffer(step.output)
        values = self._unroll_step(step)
        if values is None:
            for array in step.inputs:
                self.store_elements(array)
            self._lines += [f"{self._add_global(call)}()" for call in step.calls]
        else:
            addresses = _list_addresses(step.output)
            self._values.update(zip(addresses, values, strict=True))
            self._unstored_addresses.update(addresses)

    def store_elements(self, array: np.ndarray) -> None:
        """Write those elements of `array` to their buffer that are only in variables."""
        if not array.size or array.ctypes.data not in self._elements:
            return
        for address in _list_addresses(array):
            if address in self._unstored_addresses:
                self._unstored_addresses.remove(address)
                self._lines.append(f"{self._elements[address]} = {self._values[address]}")

    def compile_function(self) -> Callable[[], object]:
        exec("\n    ".join(["def run_steps():", *self._lines, "return"]), self._namespace)
        return self._namespace["run_steps"]

    def _unroll_step(self, step: Step) -> list[str] | None:
        """Return the value of each element of the output in row-major order, or None if the step needs NumPy."""
        if any(array.dtype not in (float, bool) for array in (*step.inputs, step.output)):
            return None
        if step.function is np.concatenate:
            return [value for array in step.inputs for value in self._load_elements(array)]
        template = _select_template(step)
        if template is None or step.output.size > _MAX_UNROLLED_SIZE:
            return None
        columns = [self._load_elements(array) * (1 if array.ndim else step.output.size) for array in step.inputs]
        return [self._define_variable(template.format(*operands)) for operands in zip(*columns, strict=True)]

    def _load_elements(self, array: np.ndarray) -> list[str]:
        addresses = _list_addresses(array)
        if addresses and addresses[0] not in self._elements:
            return [f"({constant!r})" for constant in array.ravel().tolist()]
        for address in addresses:
            if address not in self._values:
                self._values[address] = self._define_variable(self._elements[address])
        return [self._values[address] for address in addresses]

    def _define_variable(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def _add_global(self, value: object) -> str:
        name = f"g{len(self._namespace)}"
        self._namespace[name] = value
        return name
