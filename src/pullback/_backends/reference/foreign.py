"""Calls of Python ops. What they return is checked, since native code goes on to read it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._base.errors import DtypeError, PullbackError, ShapeError
from pullback._graph.node import RuleTable
from pullback._graph.ops import foreign as ops
from pullback._graph.types import Array, TensorType, bfloat16, float32, is_inexact, kind_of

rules = RuleTable({ops.named: lambda x, name: x})


class PythonOpError(PullbackError, RuntimeError):
    """A Python op that raised an exception, which is this one's cause."""


@rules.of(ops.python)
def _python(*inputs: Array, foreign: ops.Foreign, types: tuple[TensorType, ...]) -> list[Array]:
    subject = f"The Python op {foreign}"
    values = _called(subject, foreign.function, _copies(inputs), len(types))
    return [_checked(subject, value, type) for value, type in zip(values, types, strict=True)]


@rules.of(ops.python_gradient)
def _python_gradient(
    *operands: Array, foreign: ops.Foreign, results: int, wanted: tuple[int, ...]
) -> list[Array]:
    assert foreign.gradient
    subject, copies = f"The gradient of the Python op {foreign}", _copies(operands)
    seeds = tuple(seed if is_inexact(seed.dtype) else None for seed in copies[:results])
    outputs, inputs = tuple(copies[results : 2 * results]), copies[2 * results :]
    types = [TensorType(x.shape, x.dtype) for x in inputs]
    leading = (seeds, outputs) if results > 1 else (seeds[0], outputs[0])
    values = _called(subject, foreign.gradient, [*leading, *inputs], len(inputs))
    return [
        np.zeros(*types[n]) if values[n] is None else _checked(subject, values[n], types[n])
        for n in wanted
    ]


@rules.of(ops.print)
def _print(token: Array, *values: Array, texts: tuple[str, ...]) -> list[Array]:
    shown = [str(x.astype(float32) if x.dtype == bfloat16 else x) for x in values]
    print(*map(operator.add, texts, [*shown, ""]), sep="", end="", flush=True)
    return [token]


def _copies(arrays: Sequence[Array]) -> list[Array]:
    """The function may keep or change its arguments, and these are views of live memory."""
    return [np.array(array) for array in arrays]


def _called(
    subject: str, function: Callable[..., Any], arguments: Sequence[Any], count: int
) -> tuple[Any, ...]:
    try:
        returned = function(*arguments)
    except Exception as error:
        raise PythonOpError(f"{subject} raised {type(error).__name__}: {error}") from error
    values = returned if isinstance(returned, tuple) else (returned,)
    if len(values) != count:
        raise ShapeError(
            f"{subject} must return {count} value{'s' * (count != 1)}, not {len(values)}.",
            hint="Several are returned as a tuple.",
        )
    return values


def _checked(subject: str, value: Any, type: TensorType) -> Array:
    array = np.asarray(value)
    # A value may be rounded or widened to the declared dtype, but a float is no integer.
    if kind_of(array.dtype) not in {"b": "b", "f": "biuf", "c": "biufc"}.get(
        kind_of(type.dtype), "biu"
    ):
        found = "None" if value is None else array.dtype
        raise DtypeError(f"{subject} must return {type.dtype}, but returned {found}.")
    if array.shape != type.shape:
        raise ShapeError(
            f"{subject} must return shape {type.shape}, but returned {array.shape}.",
            hint="`like` declares the shapes and dtypes of a Python op's results.",
        )
    return array.astype(type.dtype, copy=False)
