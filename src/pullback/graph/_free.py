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

    For a square mask, write `free(mask, time=(0, 1))`. A free axis accepts any size from 1 up for
    which the ops are valid. For example, a convolution's window must fit. A call that breaks such a
    condition raises a `ShapeError` that names the condition and the line that caused it.

    The function is called once on the example, and once with a symbol for each free size. With
    `n = x.shape[1]` or `n = len(x)`, it can do the following:

    - Compute other sizes with arithmetic, `round`, `math.floor`, `math.ceil` and `math.prod`.
    - Use `n` in a shape, a slice, an index or an operand, as in `pb.arange(n)` or `x / n`.
    - Make a test that holds at every size, such as `n > 0` or `x.shape == mask.shape`.

    Anything that needs the actual number is an error:

    - For `if n > 4`, `assert n <= 512` or `max(n, 4)`, use `pb.cond(pb.asarray(n) > 4, ...)`, or a
      slice such as `x[:, -512:]`.
    - For `range(n)`, `for row in x` or `unroll=True`, use `pb.scan`.
    - For `int(n)`, `math.sqrt(n)`, `np.ones(n)` or `np.prod(x.shape)`, use `n ** 0.5`, `pb.ones(n)`
      and `x.size`. A list or a dict cannot be indexed by `n`.
    - Before `Flatten` and `Linear` on a free height, pool to a fixed size.

    A `PythonOp` with `like`, and a tensor of counts in `pb.repeat`, need fixed sizes. A matrix that
    is factorised must stay wide or stay tall. `x.squeeze()` requires every free size to differ from
    1, so name the axis. State keeps its shape, so a value with a free axis that a module only
    stores is left out of the graph.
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
