"""Examples with free axes, and tracing a call on them."""

import builtins
import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._base.source import Source, is_library
from pullback._graph import ops
from pullback._graph.types import TensorType
from pullback._tensor.arguments import as_axes
from pullback._tensor.tensor import Operand, Tensor
from pullback.graph._sizes import FreeSizes

# The name of each free axis of each input.
Axes: TypeAlias = dict[str, dict[int, str]]

_PYTHONS = sys.stdlib_module_names
_replacing_len = threading.RLock()


class Example(Tensor):
    """A tensor that knows which of its axes a trace is to leave free."""

    __slots__ = ("_axes",)

    def __init__(self, value: Operand, axes: Mapping[int, str] | None = None) -> None:
        super().__init__(value)
        self._axes = dict(axes or {})

    def __copy__(self) -> Self:
        return type(self)(self, self._axes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._array(), self._axes)


def free(example: Any, /, **axes: int | Sequence[int]) -> Any:
    """Return an example whose named axes may have any size: `free(x, batch=0, time=1)`.

    Pass it to `trace` or to `pb.onnx.export`. Axes of one name have one size, in this example and
    in the others. In a dict, a tuple or any other tree, every tensor and array is marked.
    """
    if not axes or not all(name.isidentifier() for name in axes):
        raise ArgumentError(
            "free needs a name for each axis that may have any size.",
            hint="Write free(x, batch=0, time=1).",
        )

    def marked(x: Any) -> Any:
        if not isinstance(x, Tensor | np.ndarray):
            return x
        names = dict(x._axes) if isinstance(x, Example) else {}
        for name, places in axes.items():
            for axis in as_axes([places] if places is None else places, x.shape):
                if names.setdefault(axis, name) != name:
                    raise ArgumentError(f"Axis {axis} cannot be both {names[axis]} and {name}.")
        return Example(x, names)

    result = trees.transform(example, marked)
    if not any(isinstance(x, Example) for x in trees.flatten(result, whole=True).values):
        raise ArgumentTypeError(
            f"free takes a tensor, an array or a tree of them, not {example!r:.100}."
        )
    return result


def axes_of(inputs: Mapping[str, Tensor]) -> Axes:
    return {name: x._axes for name, x in inputs.items() if isinstance(x, Example) and x._axes}


@contextlib.contextmanager
def varying(inputs: Mapping[str, Tensor], axes: Axes, sizes: FreeSizes) -> Iterator[None]:
    """Inside this block the inputs have no values, and their free axes are variables of `sizes`."""
    types = _types(inputs, axes, sizes)
    before = {name: inputs[name]._node for name in types}
    try:
        for name in types:
            inputs[name]._node = ops.parameter(type=types[name])
        yield
    except Exception as error:
        sizes.require_free()
        # The same call has just worked on the example itself.
        cause = "".join(map(str, error.args[:1])).rstrip(".") or type(error).__name__
        reason = f"this fails unless it is a plain integer ({cause})"
        raise sizes.error(reason, _line(error)) from error
    finally:
        for name, node in before.items():
            inputs[name]._node = node


@contextlib.contextmanager
def keeping_lengths_free() -> Iterator[None]:
    """Python's `len` makes a plain integer of what `__len__` gives, so another stands in for it."""
    with _replacing_len:
        plain = builtins.len

        def len(x: Any, /) -> int:
            return x.__len__() if isinstance(x, Tensor) else plain(x)

        builtins.len = len
        try:
            yield
        finally:
            builtins.len = plain


def _types(inputs: Mapping[str, Tensor], axes: Axes, sizes: FreeSizes) -> dict[str, TensorType]:
    types, first, variables = {}, dict[str, tuple[str, int]](), {}
    for input, names in axes.items():
        shape = list(inputs[input].shape)
        for axis, name in sorted(names.items()):
            other, size = first.setdefault(name, (input, shape[axis]))
            if size != shape[axis]:
                raise ShapeError(
                    f"The axis {name} has size {size} in {other}, but {shape[axis]} in {input}.",
                    hint="Give axes that may differ names of their own.",
                )
            if name not in variables:
                variables[name] = sizes.variable(max(size, 1), name)
            shape[axis] = variables[name]
        types[input] = TensorType(tuple(shape), inputs[input].dtype)
    return types


def _line(error: Exception) -> Source | None:
    """Return the user's innermost line on an error's way here."""
    found, step = None, error.__traceback__
    while step is not None:
        code = step.tb_frame.f_code
        is_pythons = step.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _PYTHONS
        found = found if is_library(code) or is_pythons else Source(code, step.tb_lasti)
        step = step.tb_next
    return found
