"""Random tensors, from a counter-based generator.

Each draw is a pure function of a key and a count of the draws before it. Both are tensors, so
random code compiles and replays like any other, and gives the same integers on every back end.
"""

import math
import typing as _typing
from typing import Any

from pullback._base import habits as _habits
from pullback._base.errors import ArgumentError, DtypeError
from pullback._graph import ops
from pullback._graph.ops.requirements import broadcast_shapes
from pullback._graph.types import HALVES, Dtype, Shape, float32, int32, int64, is_float, uint64
from pullback._tensor import dtypes, generator
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integer, as_shape
from pullback._tensor.creation import as_float, asarray, astype, constant, widened
from pullback._tensor.elementwise import cos, log, sqrt, where
from pullback._tensor.float_bits import nextafter
from pullback._tensor.following import followed
from pullback._tensor.ordering import argsort
from pullback._tensor.reduction import argmax
from pullback._tensor.tensor import Operand, Tensor

__all__ = ["bernoulli", "categorical", "integers", "normal", "permutation", "seed", "uniform"]


def seed(seed: int) -> None:
    """Restart the generator. It also decides new layers' weights and new loaders' order."""
    generator.seed(as_integer(seed, "A seed"))


@followed
def uniform(
    shape: Any = (), low: Operand = 0.0, high: Operand = 1.0, *, dtype: Any = None
) -> Tensor:
    """Return floats spread evenly from `low` up to `high`."""
    is_reversed = isinstance(low, int | float) and isinstance(high, float) and low > high == 1
    _require_shape_first("uniform", shape, low, high, is_reversed)
    dtype = _float_dtype(dtype)
    low, high = asarray(low, dtype=dtype), asarray(high, dtype=dtype)
    if dtype in HALVES:
        draws = astype(uniform(shape, low, high, dtype=float32), dtype)
        return where(draws == high, nextafter(high, low), draws)  # Rounding may reach `high`.
    return low + (high - low) * _fractions(_joint_shape(shape, low, high), dtype)


@followed
def normal(
    shape: Any = (), mean: Operand = 0.0, std: Operand = 1.0, *, dtype: Any = None
) -> Tensor:
    """Return normally distributed floats."""
    _require_shape_first("normal", shape, mean, std)
    dtype = _float_dtype(dtype)
    if dtype in HALVES:
        return astype(normal(shape, mean, std, dtype=float32), dtype)
    mean, std = asarray(mean, dtype=dtype), asarray(std, dtype=dtype)
    shape = _joint_shape(shape, mean, std)
    radius = sqrt(constant(-2, dtype) * log(constant(1, dtype) - _fractions(shape, dtype)))
    angle = constant(math.tau, dtype) * _fractions(shape, dtype)
    return mean + std * (radius * cos(angle))


@followed
def integers(low: int, high: int | None = None, shape: Any = (), *, dtype: Any = int64) -> Tensor:
    """Return integers from `low` up to but without `high`, or from 0 up to `low`."""
    low, high = (0, low) if high is None else (low, high)
    low, high, dtype = as_integer(low, "low"), as_integer(high, "high"), dtypes.as_dtype(dtype)
    if dtype.kind not in "iu":
        raise DtypeError(f"integers cannot make {dtype}.")
    if not 0 < high - low < 2**64:
        raise ArgumentError(f"Cannot draw integers from {low} up to {high}.")
    first, _ = asarray(low, dtype=dtype), asarray(high - 1, dtype=dtype)  # Both must fit the dtype.
    return astype(_bits(as_shape(shape)) % (high - low), dtype) + first


@followed
def bernoulli(p: Operand = 0.5, shape: Any = None) -> Tensor:
    """Return booleans that are true with probability `p`, in its shape unless one is given."""
    p = widened(as_float(p))
    return _fractions(_joint_shape(() if shape is None else shape, p), p.dtype) < p


@followed
def categorical(logits: Operand, *, axis: int = -1) -> Tensor:
    """Draw a class along `axis`, with the probabilities `softmax(logits)`."""
    logits = widened(as_float(logits))
    fractions = _fractions(logits.shape, logits.dtype)
    # A fraction of zero would make a possible class tie with the impossible ones.
    fractions = where(astype(fractions, bool), fractions, constant(2**-60, logits.dtype))
    return argmax(logits - log(-log(fractions)), axis=axis)


def permutation(n: int) -> Tensor:
    """Return the integers below `n` in a random order."""
    return argsort(_bits((as_integer(n, "n", least=0),)))


def _require_shape_first(
    name: str, shape: Any, second: Any, third: Any, is_reversed: bool = False
) -> None:
    """NumPy and PyTorch take the shape last, so `normal(0, 1)` is not meant to be empty."""
    if isinstance(shape, int | float) and (
        isinstance(shape, float)
        or (shape <= 0 and isinstance(second, int | float) and second != 0)
        or is_reversed
        or (isinstance(third, tuple) and all(type(size) is int for size in third))
    ):
        meant = third if type(third) in (tuple, int) else ()
        raise ArgumentError(
            f"{name} takes the shape first, but got {shape!r}.",
            hint=f"Write pb.random.{name}({meant}, {shape!r}, {second!r}).",
        )


def _joint_shape(shape: Any, *parameters: Tensor) -> Shape:
    """Every element gets a draw of its own, even where only a parameter has that axis."""
    return broadcast_shapes("A distribution", as_shape(shape), *(x.shape for x in parameters))


def _bits(shape: Shape) -> Tensor:
    counters = astype(apply(ops.iota, shape=shape), uint64)
    return apply(ops.threefry, generator.current.generator.next_key(), counters)


def _fractions(shape: Shape, dtype: Dtype) -> Tensor:
    """Return floats from 0 up to but without 1. They are exact, so equal on every back end."""
    digits, whole = (24, int32) if dtype == float32 else (53, int64)
    top = astype(_bits(shape) >> constant(64 - digits, uint64), whole)
    return astype(top, dtype) * constant(2.0**-digits, dtype)


def _float_dtype(dtype: Any) -> Dtype:
    chosen = dtypes.as_dtype(float if dtype is None else dtype)
    if not is_float(chosen):
        raise DtypeError(f"This distribution makes floats, not {chosen}.")
    return chosen


if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name as defined.
    __getattr__ = _habits.module_getattr(__name__, __all__)
