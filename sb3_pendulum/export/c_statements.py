"""The body of a C function, as scalar statements that are simplified while they are added."""

import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np

from sb3_pendulum.export.tracing import LOGIC_OPERATORS, NUMERIC_OPERATORS

#: A constant, or a C expression without side effects that binds as tightly as a variable.
type Scalar = float | str

_UFUNCS = {operator: ufunc for ufunc, operator in (NUMERIC_OPERATORS | LOGIC_OPERATORS).items()}
_COMPARISONS = {"Less": "{} < {}", "Greater": "{} > {}", "LessOrEqual": "{} <= {}", "GreaterOrEqual": "{} >= {}"}
#: The forms for a second operand that is constant.
_CONSTANT_FORMS = {
    **{"Less": "IS_LESS({}, {})", "Greater": "IS_GREATER({}, {})"},
    **{"Min": "IS_LESS({0}, {1}) ? {0} : {1}", "Max": "IS_GREATER({0}, {1}) ? {0} : {1}"},
}
_LOGIC = {"And": "{} && {}", "Or": "{} || {}", "Not": "!{}"}
_ARITHMETIC = {
    **{"Add": "{} + {}", "Sub": "{} - {}", "Mul": "{} * {}", "Div": "{} / {}", "Neg": "-{}", "Abs": "fabsf({})"},
    **{"Min": "{0} < {1} ? {0} : {1}", "Max": "{0} > {1} ? {0} : {1}", "Sqrt": "sqrtf({})", "Pow": "powf({}, {})"},
    **{"Sin": "compute_sin({})", "Cos": "compute_cos({})", "Tanh": "compute_tanh({})", "Asinh": "compute_asinh({})"},
    "Round": "round_to_even({})",
}
#: The prefix of a generated name gives its type: a float, a boolean, an index, a local array or a constant table.
_NAME_PATTERN = re.compile(r"\b[fbiat]\d+\b")
_SCALAR_TYPES = {"f": "float", "b": "char", "i": "int"}


class _Line(NamedTuple):
    """A line of C. It is dead code if it has `targets`, and no output depends on any of them."""

    targets: tuple[str, ...]
    text: str


def format_float(value: float) -> str:
    """Return the shortest C literal that equals `value` as a float32."""
    text = str(np.float32(value))
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text, f"{text}f")


def format_scalar(value: Scalar) -> str:
    """Return `value` as a C expression of type float."""
    if not isinstance(value, str):
        return format_float(value)
    return f"({value} ? 1.0f : 0.0f)" if _is_boolean(value) else value


def _is_boolean(value: Scalar) -> bool:
    return isinstance(value, str) and value[0] == "b" and value[1:].isdigit()


class FunctionBody:
    """Statements in static single assignment form, apart from accumulators and arrays.

    Constants are folded, equal expressions are computed once, and dead code is removed. `0 * x` becomes 0 even if x is
    NaN, and Min and Max may discard NaN, so a traced function must detect NaN by comparing its inputs.
    """

    def __init__(self) -> None:
        #: The lines of each open block, outermost first.
        self._blocks: list[list[_Line]] = [[]]
        self._cache: ChainMap[Hashable, Any] = ChainMap()
        self._factors: dict[Scalar, tuple[str, ...]] = {}
        #: The variable operand of each Max, by its result and its constant.
        self._clipped_values: dict[tuple[Scalar, float], str] = {}
        self._array_sizes: dict[str, int] = {}
        self._counter = count()

    def create_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def add_line(self, text: str, *targets: str) -> None:
        self._blocks[-1].append(_Line(targets, text))

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which is called only if no open block has a result for `key`."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def define_variable(self, prefix: str, expression: str) -> str:
        def add_definition() -> str:
            name = self.create_name(prefix)
            self.add_line(f"const {_SCALAR_TYPES[prefix]} {name} = {expression};", name)
            return name

        return self.get_or_compute(expression, add_definition)

    def define_accumulator(self, initial_value: float) -> str:
        name = self.create_name("f")
        self.add_line(f"float {name} = {format_float(initial_value)};", name)
        return name

    def define_array(self, size: int, values: list[Scalar] | None = None) -> str:
        """Declare a float array in the outermost block, where `values` must be in scope."""
        name = self.create_name("a")
        initializer = "" if values is None else f" = {{{', '.join(map(format_scalar, values))}}}"
        self._blocks[0].append(_Line((name,), f"float {name}[{size}]{initializer};"))
        self._array_sizes[name] = size
        return name

    @contextmanager
    def open_block(self, header: str, *targets: str) -> Iterator[None]:
        """Add a compound statement, which assigns to the outer variables `targets`."""
        self._blocks.append([])
        self._cache = self._cache.new_child()
        yield
        self._cache = self._cache.parents
        lines = [line._replace(text=f"    {line.text}") for line in self._blocks.pop()]
        self._blocks[-1] += [_Line(targets, f"{header} {{"), *lines, _Line(targets, "}")]

    @contextmanager
    def open_loop(self, length: int, *targets: str) -> Iterator[str]:
        index = self.create_name("i")
        with self.open_block(f"for (int {index} = 0; {index} < {length}; {index}++)", *targets):
            yield index

    def apply_operator(self, operator: str, *operands: Scalar) -> Scalar:
        """Return the result of an elementwise ONNX operator. A boolean also serves as the float 0 or 1."""
        if operator == "Where":
            return self._select_value(*operands)
        if not any(isinstance(operand, str) for operand in operands):
            with np.errstate(all="ignore"):
                return float(_UFUNCS[operator](*np.array(operands, "bool" if operator in _LOGIC else "float32")))
        if operator in ("Add", "Mul", "And", "Or", "Min", "Max"):
            # A constant goes last, where it is also the result of Min and Max for NaN.
            operands = tuple(sorted(operands, key=lambda operand: (not isinstance(operand, str), str(operand))))
        simplified = self._simplify_operation(operator, operands)
        if simplified is not None:
            return simplified
        if operator in _LOGIC:
            return self.define_variable("b", _LOGIC[operator].format(*operands))
        texts = tuple(map(format_scalar, operands))
        if operator in _CONSTANT_FORMS and not isinstance(operands[1], str):
            return self._compare_with_constant(operator, operands[0], operands[1])
        if operator in _COMPARISONS:
            return self.define_variable("b", _COMPARISONS[operator].format(*texts))
        result = self.define_variable("f", self.format_arithmetic(operator, *operands))
        if operator == "Mul":
            self._factors[result] = texts
        return result

    def convert_to_boolean(self, value: Scalar) -> Scalar:
        if not isinstance(value, str):
            return float(value != 0)
        return value if _is_boolean(value) else self.define_variable("b", f"{value} != 0.0f")

    def _compare_with_constant(self, operator: str, value: Scalar, constant: float) -> str:
        """Return a comparison, Min or Max. A symmetric clip needs only one comparison while it does not saturate."""
        text, bound = format_scalar(value), format_float(constant)
        if operator == "Min" and constant > 0 and (inner := self._clipped_values.get((value, -constant))):
            saturated = f"IS_GREATER({inner}, 0.0f) ? {bound} : -{bound}"
            return self.define_variable("f", f"IS_LESS(fabsf({inner}), {bound}) ? {inner} : {saturated}")
        prefix = "b" if operator in _COMPARISONS else "f"
        result = self.define_variable(prefix, _CONSTANT_FORMS[operator].format(text, bound))
        if operator == "Max":
            self._clipped_values[result, constant] = text
        return result

    def _simplify_operation(self, operator: str, operands: tuple[Scalar, ...]) -> Scalar | None:
        match operator, *operands:
            case ("Add" | "Sub" | "Or", value, 0) | ("Mul" | "Div" | "And", value, 1):
                return value
            case ("Mul" | "And", _, 0) | ("Or", _, 1):
                return operands[1]
            case "Div", value, float(divisor) if divisor:
                return self.apply_operator("Mul", value, 1 / divisor)
            case ("Sub", 0, value) | ("Mul", value, -1):
                return self.apply_operator("Neg", value)
            case "Mul", left, right if _is_boolean(left) or _is_boolean(right):
                return self._select_value(*((left, right) if _is_boolean(left) else (right, left)), 0.0)
            case "Min" | "Max", left, right if _is_boolean(left) and _is_boolean(right):
                return self.apply_operator("And" if operator == "Min" else "Or", left, right)
            case _, left, float(right) if operator in _COMPARISONS and _is_boolean(left):
                return self._select_value(left, *(self.apply_operator(operator, value, right) for value in (1.0, 0.0)))
        return None

    def _select_value(self, condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
        condition = self.convert_to_boolean(condition)
        if not isinstance(condition, str) or if_true == if_false:
            return if_true if condition else if_false
        if {if_true, if_false} == {0, 1}:
            return condition if if_true else self.apply_operator("Not", condition)
        return self.define_variable("f", f"{condition} ? {format_scalar(if_true)} : {format_scalar(if_false)}")

    def format_arithmetic(self, operator: str, *operands: Scalar) -> str:
        """Return a C expression. A product is fused into a sum explicitly, because GCC's ISO C modes never fuse."""
        texts = tuple(map(format_scalar, operands))
        if operator in ("Add", "Sub") and texts[1] in self._factors:
            left, right = self._factors[texts[1]]
            return f"MULTIPLY_{operator.upper()}({left}, {right}, {texts[0]})"
        if operator == "Add" and texts[0] in self._factors:
            return self.format_arithmetic(operator, *operands[::-1])
        return _ARITHMETIC[operator].format(*texts)

    def list_live_lines(self) -> list[str]:
        """Return the lines without targets, and all lines that those depend on."""
        dependencies: dict[str, list[str]] = defaultdict(list)
        for line in self._blocks[0]:
            for target in line.targets or ("",):
                dependencies[target] += _NAME_PATTERN.findall(line.text)
        live_names: set[str] = set()
        pending_names = [""]
        while pending_names:
            live_names.add(name := pending_names.pop())
            pending_names += dependencies.pop(name, [])
        return [line.text for line in self._blocks[0] if live_names.intersection(line.targets or ("",))]

    def count_variables(self, lines: list[str]) -> tuple[int, int, int]:
        """Return the number of array elements in `lines`, of scalars, and of scalars that are live at once."""
        ranges: dict[str, tuple[int, int]] = {}
        for number, line in enumerate(lines):
            for name in _NAME_PATTERN.findall(line):
                ranges[name] = ranges.get(name, (number,))[0], number
        scalar_ranges = [span for name, span in ranges.items() if name[0] in _SCALAR_TYPES]
        changes = Counter(start for start, _ in scalar_ranges)
        changes.subtract(end for _, end in scalar_ranges)
        live_count = max(accumulate(changes[number] for number in range(len(lines))))
        return sum(self._array_sizes.get(name, 0) for name in ranges), len(scalar_ranges), live_count
