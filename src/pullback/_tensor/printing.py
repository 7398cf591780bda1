"""Printing as an op, which happens when the program runs."""

import builtins
import io
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._graph import ops
from pullback._graph.ops import foreign
from pullback._graph.sizes import is_size
from pullback._runtime import pending
from pullback._runtime.context import context, rebind
from pullback._tensor.applying import apply, apply_several, from_array
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor

# Each print takes this tensor and gives it back. That keeps the prints in order, keeps them from
# being merged or dropped, and makes every branch and loop around one carry it.
token = from_array(np.zeros((), np.int32))
_MARK = "\0tensor\0"
_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}


class _Slot:
    """Stands for a tensor in the text, and notes when its place comes."""

    def __init__(self, tensor: Tensor, order: list[Tensor]) -> None:
        self._tensor, self._order = tensor, order

    def __repr__(self) -> str:
        self._order.append(self._tensor)
        return _MARK


def print(*values: Any, sep: str | None = " ", end: str | None = "\n") -> None:
    """Print from inside a compiled program, without splitting it.

    It prints at each iteration of a loop, and only in a branch that is taken. Tensors may be inside
    lists, tuples, dicts and structs. These prints keep their order among themselves.

    It takes `sep` and `end` as Python's `print` does. A derivative does not repeat it. Strings are
    part of the program, so pass a changing number as an argument and not in an f-string. A graph
    that prints cannot be exported to ONNX.
    """
    flat, tensors = trees.flatten(tuple(map(_as_operand, values)), _readers), list[Tensor]()
    parts = [asarray(x, dtype=_DTYPES[x.__class__]) if is_size(x) else x for x in flat.values]
    slots = {n: _Slot(x, tensors) for n, x in enumerate(parts) if isinstance(x, Tensor)}
    builtins.print(*flat.unflatten(slots), sep=sep, end=end, file=(text := io.StringIO()))
    texts = tuple(text.getvalue().split(_MARK))
    (following,) = apply_several(foreign.print, token, *tensors, texts=texts)
    rebind(token, following._node)
    flush()


def flush() -> None:
    """Run this thread's pending prints, unless a step or a graph is going to."""
    is_due = token._node.value is None and not context.in_step and context.trace is None
    if is_due and any(entry[0]() is token for entry in context.journal):
        pending.evaluate([token._node])


def after_prints(x: Tensor) -> Tensor:
    """Return `x`, as a value that needs the prints so far. A rule's graph cannot pass the token."""
    checked: Tensor = apply(ops.checked, x, token == 0, message="A print has lost its token.")
    return checked


def _as_operand(value: Any) -> Any:
    """A number that changes, such as a step's, would be a new program each time as text."""
    if type(value) in _DTYPES and not (type(value) is int and abs(value) >= 2**63):
        return from_array(np.array(value, _DTYPES[type(value)]))
    return value


def _is_module(value: Any) -> bool:
    """A module describes itself by the shapes of its tensors, so it keeps them."""
    return isinstance(value, trees.Struct) and hasattr(value, "training")


_readers = trees.stopping_at(_is_module)
