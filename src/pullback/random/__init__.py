"""Random tensors, from a counter-based generator.

Each draw is a pure function of a key and a count of the draws before it. Both are tensors, so
random code compiles and replays like any other, and gives the same integers on every back end.

`shape` is broadcast with the shapes of the parameters, and every element is an independent draw.
Until `seed` is called, each process draws its own numbers, even a forked one.

`gamma`, `beta` and `dirichlet` return the dtype of their parameters by default. They work with
logarithms in float64, so tiny concentrations keep their distribution, and a draw that would
underflow becomes the dtype's smallest normal number. Their gradients use the implicit
reparameterisation of Figurnov, Mohamed and Mnih (2018), and can be taken to any order. A
concentration that is not positive, or a negative rate, raises a `ValueError` when the draw is
computed. `poisson` returns int64, for rates up to `2**53`.

Counts and classes have no gradient. For a relaxed choice, use
`nn.softmax((logits + random.gumbel(logits.shape)) / temperature)`.
"""

from typing import TYPE_CHECKING, Any

from pullback._base import habits
from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._graph import ops
from pullback._graph.ops.requirements import broadcast_shapes
from pullback._graph.types import (
    HALVES,
    Dtype,
    Shape,
    float32,
    float64,
    int64,
    is_complex,
    is_float,
    real_dtype,
)
from pullback._tensor import dtypes, generator
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integer, as_shape
from pullback._tensor.creation import as_float, asarray, astype, constant, promote, widened
from pullback._tensor.elementwise import clip, complex, exp, log, where
from pullback._tensor.float_bits import nextafter
from pullback._tensor.following import followed
from pullback._tensor.inspection import finfo, iinfo
from pullback._tensor.ordering import argsort
from pullback._tensor.reduction import argmax
from pullback._tensor.shape import broadcast_to, stack
from pullback._tensor.tensor import Operand, Tensor
from pullback.random import _sampling as sampling

__all__ = [
    "bernoulli",
    "beta",
    "categorical",
    "dirichlet",
    "gamma",
    "gumbel",
    "integers",
    "normal",
    "permutation",
    "poisson",
    "seed",
    "uniform",
]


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
    """Return normally distributed floats. A complex one has half of the variance in each part."""
    _require_shape_first("normal", shape, mean, std)
    if dtype is not None and is_complex(dtype := dtypes.as_dtype(dtype)):
        mean, std = asarray(mean, dtype=dtype), asarray(std, dtype=real_dtype(dtype))
        parts = normal((2, *_joint_shape(shape, mean, std)), dtype=std.dtype) * (std * 0.5**0.5)
        return mean + complex(parts[0], parts[1])
    dtype = _float_dtype(dtype)
    if dtype in HALVES:
        return astype(normal(shape, mean, std, dtype=float32), dtype)
    mean, std = asarray(mean, dtype=dtype), asarray(std, dtype=dtype)
    shape = _joint_shape(shape, mean, std)
    return mean + std * sampling.normal(_fractions(shape, dtype), _fractions(shape, dtype))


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
    return astype(sampling.bits(_next_key(), as_shape(shape)) % (high - low), dtype) + first


@followed
def bernoulli(p: Operand = 0.5, shape: Any = None) -> Tensor:
    """Return booleans that are true with probability `p`, in its shape unless one is given."""
    p = widened(as_float(p))
    return _fractions(_joint_shape(() if shape is None else shape, p), p.dtype) < p


@followed
def categorical(logits: Operand, *, axis: int = -1) -> Tensor:
    """Draw a class along `axis`, with the probabilities `softmax(logits)`."""
    logits = widened(as_float(logits))
    return argmax(logits + gumbel(logits.shape, dtype=logits.dtype), axis=axis)


@followed
def gumbel(shape: Any = (), *, dtype: Any = None) -> Tensor:
    """Return draws from the standard Gumbel distribution. They are always finite."""
    dtype = _float_dtype(dtype)
    fractions = _fractions(as_shape(shape), float32 if dtype in HALVES else dtype)
    fractions = where(astype(fractions, bool), fractions, constant(2**-60, fractions.dtype))
    return astype(-log(-log(fractions)), dtype, copy=False)


def gamma(alpha: Operand, shape: Any = (), *, dtype: Any = None) -> Tensor:
    """Return draws from the gamma distribution of scale 1. They are differentiable in `alpha`.

    `shape` broadcasts with that of `alpha`. A draw is never zero, so its logarithm is finite.
    """
    dtype, (alpha,) = _concentrations("gamma", dtype, alpha)
    return _above_zero(exp(_log_gammas(broadcast_to(alpha, _joint_shape(shape, alpha)))), dtype)


def beta(a: Operand, b: Operand, shape: Any = (), *, dtype: Any = None) -> Tensor:
    """Return draws from the beta distribution, strictly between 0 and 1. They have gradients."""
    dtype, both = _concentrations("beta", dtype, a, b)
    shape = _joint_shape(shape, *both)
    first, second = _log_gammas(stack([broadcast_to(x, shape) for x in both]))
    share = apply(ops.composite.sigmoid, first - second)
    return _above_zero(clip(share, max=1 - finfo(dtype).eps / 2), dtype)


def dirichlet(alpha: Operand, shape: Any = (), *, dtype: Any = None) -> Tensor:
    """Return positive shares that sum to 1 along the last axis. They are differentiable.

    `alpha` is `(..., k)`, and `shape` broadcasts with its other axes.
    """
    dtype, (alpha,) = _concentrations("dirichlet", dtype, alpha)
    if not alpha.ndim or not alpha.shape[-1]:
        raise ShapeError(f"dirichlet needs alpha to have a last axis, but got shape {alpha.shape}.")
    logarithms = _log_gammas(broadcast_to(alpha, _joint_shape((*as_shape(shape), 1), alpha)))
    return _above_zero(apply(ops.softmax, logarithms, axis=logarithms.ndim - 1), dtype)


@followed
def poisson(rate: Operand, shape: Any = (), *, dtype: Any = int64) -> Tensor:
    """Return counts from the Poisson distribution. `shape` broadcasts with that of `rate`."""
    rate = apply(ops.without_derivative, asarray(rate, dtype=float64))
    is_valid = (rate >= 0) & (rate <= 2.0**53)
    rate = where(is_valid, rate, 0)
    counts = sampling.poisson(_next_key(), broadcast_to(rate, _joint_shape(shape, rate)))
    message = "poisson needs a rate from 0 to 2**53."
    counts = apply(ops.checked, counts, is_valid, message=message)
    if (dtype := dtypes.as_dtype(dtype)).kind in "iu":
        fits = counts <= float(iinfo(dtype).max)
        counts = apply(
            ops.checked, counts, fits, message=f"A Poisson count is too large for {dtype}."
        )
    return astype(counts, dtype)


def permutation(n: int) -> Tensor:
    """Return the integers below `n` in a random order."""
    return argsort(sampling.bits(_next_key(), (as_integer(n, "n", least=0),)))


def _concentrations(name: str, dtype: Any, *given: Operand) -> tuple[Dtype, list[Tensor]]:
    """Return the dtype of the draws, and the parameters as float64. NaN passes through."""
    dtype = _float_dtype(as_float(promote(*given)[0]).dtype if dtype is None else dtype)
    wide, message = [asarray(x, dtype=float64) for x in given], f"{name} needs positive parameters."
    return dtype, [apply(ops.checked, x, ~(x <= 0), message=message) for x in wide]


def _log_gammas(alpha: Tensor) -> Tensor:
    return sampling.log_gamma(_next_key(), alpha)


def _above_zero(x: Tensor, dtype: Dtype) -> Tensor:
    return astype(clip(x, min=finfo(dtype).smallest_normal), dtype)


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


def _next_key() -> Tensor:
    return generator.current.generator.next_key()


def _fractions(shape: Shape, dtype: Dtype) -> Tensor:
    return sampling.fractions(_next_key(), shape, dtype)


def _float_dtype(dtype: Any) -> Dtype:
    chosen = dtypes.as_dtype(float if dtype is None else dtype)
    if not is_float(chosen):
        raise DtypeError(f"This distribution makes floats, not {chosen}.")
    return chosen


if not TYPE_CHECKING:  # A type checker would take any misspelt name as defined.
    __getattr__ = habits.module_getattr(__name__, __all__)
