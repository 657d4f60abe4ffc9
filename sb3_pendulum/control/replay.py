"""Running traceable NumPy code faster, by recording its NumPy calls once and replaying them on the same buffers.

A step of the controller makes about a thousand calls on small arrays. A replay skips the Python code between them, all
slicing, the allocation of results, repeated operations and the conversion of constants. It runs the same NumPy kernels
on arrays with the same memory layout, so its results are equal to those of a direct call. For one rig,
`scalar_code.py` also replaces most of the calls.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sb3_pendulum.control.scalar_code import Step, unroll_steps
from sb3_pendulum.model.state import Array

#: A replay has one buffer per operation. For a larger batch they overflow the CPU cache, and a direct call is faster.
MAX_BATCH_SIZE = 512
_MAX_RECORDING_COUNT = 4
#: The ufuncs that NumPy's `**` uses for these exponents.
_POWER_UFUNCS: dict[float, np.ufunc] = {2: np.square, 0.5: np.sqrt}


class ReplayedFunction:
    """`function`, recorded at the first call with each layout of its arguments and replayed at the later ones.

    `function` takes arrays shaped `(width, batch)` and returns a sequence of arrays. It must have no side effects, and
    neither its control flow nor its shapes may depend on the arguments' values. Its constants are read when it is
    recorded, except those that share memory with another library's object, such as a torch parameter.
    """

    def __init__(self, function: Callable[..., Sequence[Array]]) -> None:
        self._function = function
        self._recordings: dict[Hashable, list[_Recording]] = {}

    def __getstate__(self) -> dict[str, object]:
        # A copy of a view would not share memory with the copy of its buffer.
        return vars(self) | {"_recordings": {}}

    def __call__(self, *arguments: np.ndarray) -> tuple[np.ndarray, ...]:
        if arguments[0].shape[-1] > MAX_BATCH_SIZE:
            return tuple(self._function(*arguments))
        key = tuple([(each.shape, each.dtype, each.flags.c_contiguous) for each in arguments])
        if key not in self._recordings and len(self._recordings) >= _MAX_RECORDING_COUNT:
            self._recordings.clear()
        # A recording leaves its pool while it is in use, so that concurrent threads do not share buffers.
        pool = self._recordings.setdefault(key, [])
        try:
            recording = pool.pop()
        except IndexError:
            recording = _Recording(self._function, arguments)
        else:
            recording.replay_steps(arguments)
        outputs = tuple([output.copy("K") for output in recording.outputs])
        pool.append(recording)
        return outputs


class _Recording:
    """The NumPy calls that `function` makes for `arguments`. `outputs` are the buffers of its latest results."""

    def __init__(self, function: Callable[..., Sequence[Array]], arguments: Sequence[np.ndarray]) -> None:
        self._steps: list[Step] = []
        self._results: dict[Hashable, _RecordedArray] = {}
        self._inputs = [argument.copy("K") for argument in arguments]
        results = function(*(_RecordedArray(self, buffer) for buffer in self._inputs))
        self.outputs = [np.asarray(_unwrap_operand(result)) for result in results]
        self._results.clear()
        if arguments[0].shape[-1] == 1 and arguments[0].dtype == float:
            self._calls = [unroll_steps(self._inputs, self._steps, self.outputs)]
        else:
            self._calls = [call for step in self._steps for call in step.calls]

    def replay_steps(self, arguments: Sequence[np.ndarray]) -> None:
        for buffer, argument in zip(self._inputs, arguments, strict=True):
            buffer[...] = argument
        for call in self._calls:
            call()

    def record_call(self, function: Callable[..., Any], *operands: Any, **options: Any) -> _RecordedArray:
        """Return the result of this call, and record the call unless an equal one has been recorded."""
        key = (function, _create_key(operands), _create_key(tuple(options.items())))
        if key not in self._results:
            buffer = np.array(function(*_unwrap_operand(operands), **options))
            self._steps.append(self._create_step(function, operands, options, buffer))
            self._results[key] = _RecordedArray(self, buffer)
        return self._results[key]

    def _create_step(
        self, function: Callable[..., Any], operands: Sequence[Any], options: Mapping[str, Any], buffer: np.ndarray
    ) -> Step:
        """Return the fastest calls that write the result of `function` to `buffer`. Preparing them may add steps."""
        values = _unwrap_operand(operands)
        inputs = _list_arrays(values)
        output = buffer.squeeze()
        calls: list[Callable[[], object]]
        if isinstance(function, np.ufunc) and function.signature is None:
            # A Python number adopts the precision of the other operand, and `resolve_dtypes` takes its type for that.
            types = [type(value) if type(value) in (int, float) else np.asarray(value).dtype for value in values]
            dtypes = function.resolve_dtypes((*types, None))[:-1]
            inputs = [self._prepare_operand(each, buffer, dtype) for each, dtype in zip(operands, dtypes, strict=True)]
            # A keyword doubles the time of a call, but these two deprecate a positional `out`.
            needs_keyword = function in (np.minimum, np.maximum)
            calls = [partial(function, *inputs, out=output) if needs_keyword else partial(function, *inputs, output)]
        elif function is np.where:
            dtypes = (np.dtype(bool), buffer.dtype, buffer.dtype)
            inputs = [self._prepare_operand(each, buffer, dtype) for each, dtype in zip(operands, dtypes, strict=True)]
            mask = np.broadcast_to(inputs[0], output.shape)
            calls = [partial(output.__setitem__, ..., inputs[2]), partial(np.putmask, output, mask, inputs[1])]
        elif function in (np.ndarray.astype, np.ndarray.copy):
            calls = [partial(buffer.__setitem__, ..., values[0])]
        elif function is np.matmul:
            calls = [partial(np.matmul, *values, buffer)]
        elif function is np.concatenate or isinstance(getattr(function, "__self__", None), np.ufunc):
            calls = [partial(function, *values, **options, out=buffer)]
        else:
            calls = [lambda: np.copyto(buffer, function(*values, **options))]
        # Only a concatenation of arrays along the first axis keeps their elements in row-major order.
        is_other_concatenation = function is np.concatenate and (options or values[1:] or len(inputs) != len(values[0]))
        can_unroll = not is_other_concatenation and not any(map(_has_external_memory, inputs))
        return Step(function if can_unroll else None, inputs, buffer, calls)

    def _prepare_operand(self, operand: Any, buffer: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return `operand` with `dtype`, as a 0-d array or shaped like `buffer.squeeze()`. Those need no iterator."""
        if isinstance(operand, _RecordedArray):
            operand = operand.astype(dtype).value
        elif not _has_external_memory(operand):
            operand = np.array(operand, dtype) if np.size(operand) == 1 else np.full_like(buffer, operand, dtype)
        if operand.size != 1 and operand.shape != buffer.shape:
            operand = np.broadcast_to(operand, buffer.shape)
        return operand.squeeze()


class _RecordedArray(NDArrayOperatorsMixin):
    """An array that depends on the arguments. `value` is a buffer of `recording`, or a view of one."""

    def __init__(self, recording: _Recording, value: np.ndarray) -> None:
        self._recording = recording
        self.value = value
        self.shape = value.shape

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if "out" in options or (method == "__call__" and options):
            return NotImplemented
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._recording.record_call(function, *operands, **options)

    def __array_function__(
        self, function: Callable[..., Any], types: Iterable[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        return self._recording.record_call(function, *args, **kwargs)

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise TypeError("a recorded array cannot be converted to a NumPy array, because a replay changes its values")

    def __bool__(self) -> bool:
        raise TypeError("a replayed function cannot branch on its arguments' values")

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int | float) and exponent in _POWER_UFUNCS:
            return _POWER_UFUNCS[exponent](self)
        return np.power(self, exponent)

    def __getitem__(self, index: Any) -> _RecordedArray:
        result = self.value[index]
        if result.size and not np.may_share_memory(result, self.value):
            raise TypeError(f"a recorded array takes only indices that give a view, got {index!r}")
        return _RecordedArray(self._recording, result)

    @property
    def T(self) -> _RecordedArray:
        return _RecordedArray(self._recording, self.value.T)

    def squeeze(self, axis: int) -> _RecordedArray:
        return _RecordedArray(self._recording, self.value.squeeze(axis))

    def copy(self) -> _RecordedArray:
        return self._recording.record_call(np.ndarray.copy, self)

    def astype(self, dtype: Any) -> _RecordedArray:
        return self if self.value.dtype == dtype else self._recording.record_call(np.ndarray.astype, self, dtype)

    def sum(self, axis: int) -> Array:
        return np.add.reduce(self, axis)

    def min(self, axis: int) -> Array:
        return np.minimum.reduce(self, axis)

    def max(self, axis: int) -> Array:
        return np.maximum.reduce(self, axis)

    def argmin(self, axis: int, keepdims: bool = False) -> _RecordedArray:
        return self._recording.record_call(np.ndarray.argmin, self, axis, keepdims=keepdims)

    def gather_columns(self, table: Array) -> _RecordedArray:
        """Return `table[:, self]`."""
        return self._recording.record_call(np.ndarray.take, table, self.astype(int), 1)


def _unwrap_operand(operand: Any) -> Any:
    """Return `operand` with each recorded array replaced by its value, also within lists and tuples."""
    if isinstance(operand, list | tuple):
        return tuple(map(_unwrap_operand, operand))
    return operand.value if isinstance(operand, _RecordedArray) else operand


def _list_arrays(operand: Any) -> list[np.ndarray]:
    if isinstance(operand, tuple):
        return [array for each in operand for array in _list_arrays(each)]
    return [operand] if isinstance(operand, np.ndarray) else []


def _has_external_memory(operand: object) -> bool:
    """Return whether `operand` is an array whose memory belongs to an object that is no NumPy array."""
    while isinstance(operand, np.ndarray):
        operand = operand.base
        if not isinstance(operand, np.ndarray | None):
            return True
    return False


def _create_key(operand: Any) -> Hashable:
    """Return a key that two operands share only if they are equal in every replay."""
    if isinstance(operand, list | tuple):
        return tuple(map(_create_key, operand))
    value = _unwrap_operand(operand)
    if not isinstance(value, np.ndarray):
        return repr(value)
    is_variable = value is not operand or _has_external_memory(value)
    return value.dtype, value.shape, value.strides, value.ctypes.data if is_variable else value.tobytes()
