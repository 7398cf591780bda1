"""Checking a gradient against finite differences."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, GradientError
from pullback._base.tracebacks import with_short_tracebacks
from pullback._graph.types import Array, double_dtype, float64, is_complex, is_inexact
from pullback._runtime.context import eager
from pullback._tensor import dtypes, generator
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import asarray, astype, zeros
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import gradient, require_call
from pullback._transforms.autodiff.mirror import Mirror
from pullback._transforms.autodiff.moves import by_path, from_paths, move

# A tensor with more elements is checked along a few random directions, not element by element.
_MOST_ELEMENTS, _DIRECTIONS = 32, 4
_EPSILON = float(np.finfo(float64).eps)


@with_short_tracebacks
def check_gradient(
    function: Callable[..., Any],
    *arguments: Any,
    order: int = 1,
    step: float = 1e-6,
    tolerance: float = 1e-5,
) -> bool:
    """Raise an `AssertionError` unless the derivatives up to `order` match central differences.

    The function may return any tree. It runs eagerly on float64 copies of the arguments, with the
    same random numbers at every call. `tolerance` is relative. Returns True.

    A tensor of up to 32 elements is checked element by element, and a larger one along four random
    directions. A value that is not a scalar is reduced with random weights. If the function
    converts to float32, raise `step` and `tolerance` to about 1e-2.
    """
    require_call(function, arguments)
    if not (0 < step < np.inf and 0 < tolerance < np.inf):
        raise ArgumentError(f"step and tolerance must be positive, not {step} and {tolerance}.")
    orders, usual = range(1, as_integer(order, "order", least=1) + 1), dtypes.default_float()
    dtypes.set_default_float(float64)
    try:
        with eager(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This value does not depend")  # Zero may be right.
            point = map_leaves(_widened, Mirror(arguments).arguments)
            for current in orders:
                function = functools.partial(_projected, function)
                _compare(function, point, current, step, tolerance)
                function = functools.partial(gradient, function)
    finally:
        dtypes.set_default_float(usual)
    return True


def _widened(tensor: Tensor) -> Tensor:
    return astype(tensor, double_dtype(tensor.dtype) if is_inexact(tensor.dtype) else tensor.dtype)


def _projected(function: Callable[..., Any], *arguments: Any) -> Tensor:
    """Return a scalar value itself, and any other as a random weighted sum of its elements."""
    with generator.keyed(0):
        value = function(*arguments)
    if isinstance(value, Tensor) and not value.shape and not is_complex(value.dtype):
        return value
    parts = [x.real for x in leaves(value).values() if is_inexact(x.dtype)]
    parts += [x.imag for x in leaves(value).values() if is_complex(x.dtype)]
    if not parts:
        raise ArgumentError(
            f"The function returned a {type(value).__name__} without float tensors."
        )
    weights = np.random.default_rng(0)
    return sum(((x * asarray(weights.normal(size=x.shape))).sum() for x in parts), zeros(()))


def _compare(
    function: Callable[..., Tensor],
    point: tuple[Any, ...],
    order: int,
    step: float,
    tolerance: float,
) -> None:
    def value_at(path: str, change: Array) -> float:
        moved = _copy(point)
        move(moved, from_paths(moved, nothing | {path: asarray(change)}))
        return float(function(*moved))

    grads = gradient(lambda arguments: function(*arguments), _copy(point))
    parts = {path: np.asarray(x) for path, x in by_path(point, grads).items()}
    nothing = {path: zeros(part.shape, dtype=part.dtype) for path, part in parts.items()}
    if not parts:
        raise ArgumentError("The arguments hold no floats, so there is no gradient to check.")
    for path, part in parts.items():
        for place, direction in _directions(part):
            ahead, behind = (value_at(path, each * direction) for each in (step, -step))
            terms, expected = np.real(part.conj() * direction), (ahead - behind) / (2 * step)
            noise = 100 * _EPSILON * max(1, abs(ahead)) / step + 100 * step**2
            if not abs(terms.sum() - expected) <= tolerance * np.linalg.norm(terms) + noise:
                number, _, inner = path.partition(".")
                name = f"{inner!r} of " * bool(inner) + f"argument {number}"
                raise GradientError(
                    f"The derivative{f' of order {order}' * (order > 1)} for {name}{place} is "
                    f"{terms.sum():.7g}, but finite differences give {expected:.7g}.",
                    hint="Check the custom rules on the way, and that this point is not a kink.",
                )


def _copy(point: tuple[Any, ...]) -> tuple[Any, ...]:
    """The function may change its arguments, and a tensor that is passed twice is two inputs."""
    return Mirror(map_leaves(_widened, point)).arguments


def _directions(like: Array) -> Iterator[tuple[str, Array]]:
    for place, direction in _real_directions(like.shape):
        yield place, direction.astype(like.dtype)
        if is_complex(like.dtype):
            yield f"{place} (imaginary part)", np.asarray(1j * direction)


def _real_directions(shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    if np.prod(shape) > _MOST_ELEMENTS:
        for direction in np.random.default_rng(1).normal(size=(_DIRECTIONS, *shape)):
            yield ", along a random direction,", direction
        return
    for index in np.ndindex(shape):
        direction = np.zeros(shape)
        direction[index] = 1
        yield f" at {list(index)}" * bool(index), direction
