"""The differential operators."""

from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError, DtypeError, ShapeError, warn
from pullback._base.source import is_discarded
from pullback._base.tracebacks import with_short_tracebacks
from pullback._graph import ops
from pullback._graph.types import is_float
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor.applying import apply
from pullback._tensor.creation import asarray, ones_like
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.differentiation import Differentiation, copy_of
from pullback._transforms.autodiff.mirror import Mirror

Tree = TypeVar("Tree")


@with_short_tracebacks
def value_with_pullback(
    function: Callable[..., Any], *arguments: Any
) -> tuple[Any, Callable[[Any], Any]]:
    """Return `function(*arguments)` and its pullback, which computes vector-Jacobian products.

    The pullback takes a seed, which is a gradient with the structure of the value. It returns the
    gradient of the argument, or a tuple if there are several. You can call it any number of times.
    """
    value, pullback = linearised(function, arguments)
    return value, lambda seed: pullback(seed) if len(arguments) > 1 else pullback(seed)[0]


def linearised(
    function: Callable[..., Any], arguments: tuple[Any, ...]
) -> tuple[Any, Callable[..., Any]]:
    """Return the value, and `Differentiation`'s pullback, which gives a tuple."""
    require_call(function, arguments)
    for argument in arguments:
        if _hides_parameters(argument):
            warn(
                f"A {type(argument).__name__} is not a tree, so its tensors get no gradient. Use a "
                "list, a dict, an nn.Module or a @pb.differentiable struct, or else capture it."
            )
    if context.is_outermost:
        # In a hand-written loop one step ends here, and each step is then the same program.
        pending.evaluate([tensor._node for tensor in leaves(arguments).values()])
    mirror = Mirror(arguments)
    try:
        with Differentiation(mirror.as_passed()) as differentiation:
            value = mirror.call(function)
            kept = copy_of(value)
        pullback = differentiation.pullback_of(kept)
    finally:
        mirror.write_back()
    return value, pullback


@with_short_tracebacks
def value_with_gradient(
    function: Callable[..., Any], *arguments: Any, has_aux: bool = False
) -> tuple[Any, Any]:
    """Return the scalar `function(*arguments)` and its gradient.

    A gradient has the structure of its argument, with None for integers, buffers and frozen
    parameters. With `has_aux`, the function and so the value is `(scalar, anything)`.
    """
    require_call(function, arguments)
    extra = []

    def scalar(*values: Any) -> Tensor:
        value = function(*values)
        if has_aux:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise ArgumentTypeError("With has_aux=True the function must return a pair.")
            extra.append(value[1])
            value = value[0]
        return as_objective(value)

    value, pullback = value_with_pullback(scalar, *arguments)
    return (value, extra[0]) if has_aux else value, pullback(ones_like(value))


@with_short_tracebacks
def gradient(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the gradient of the scalar `function(*arguments)`. It nests to any order.

    An argument may be a tensor, a float, an array, a module, a struct, or a nesting of those up to
    256 levels deep. The Python floats in a module are settings, and have no gradient. An object of
    any other class has none either, and gives a warning if it holds float tensors.

    A Python float that any transform turns into a tensor is weakly typed. It keeps double precision
    in arithmetic with other numbers, and takes the dtype of a tensor that it meets. Its gradient is
    float64 if the value is, and otherwise the default float.

    A value that depends on no argument gives zeros and a warning. The gradient of `0 ** y` with
    respect to `y` is zero.
    """
    return value_with_gradient(function, *arguments)[1]


def without_derivative(tree: Tree) -> Tree:
    """Return the same values, as constants for every derivative. `tree` itself is unchanged.

    Calling it without using the result gives a warning.
    """
    if is_discarded("without_derivative"):
        warn("This does nothing: without_derivative returns its result, which is thrown away here.")
    return map_leaves(lambda tensor: apply(ops.without_derivative, tensor), tree)


def as_objective(value: Any) -> Tensor:
    """Check that a value is a scalar that can have a gradient."""
    if not isinstance(value, (Tensor, float, int, np.number)):
        raise ArgumentTypeError(
            f"A gradient needs a scalar tensor, but got a {type(value).__name__}.",
            hint="To return more beside it, use value_with_gradient(..., has_aux=True).",
        )
    tensor = value if isinstance(value, Tensor) else asarray(float(value))
    if tensor.shape:
        raise ShapeError(
            f"A gradient needs a value of shape (), but got {tensor.shape}.",
            hint="Take its sum or mean, or use value_with_pullback.",
        )
    if not is_float(tensor.dtype):
        raise DtypeError(
            f"A gradient needs a float value, but got {tensor.dtype}.",
            hint="Take its pb.real or pb.abs." if tensor.dtype.kind == "c" else "",
        )
    return tensor


def require_call(function: Any, arguments: tuple[Any, ...]) -> None:
    if not arguments or not callable(function):
        raise ArgumentTypeError("Pass a function and then its arguments, as in gradient(f, x).")


def _hides_parameters(value: Any) -> bool:
    """Is this a holder of parameters that trees do not enter, such as a plain class's object?"""
    if trees.readers[type(value)] or isinstance(value, Tensor | type | ModuleType):
        return False
    inside = list(value) if isinstance(value, deque) else getattr(value, "__dict__", None)
    return any(tensor._is_parameter for tensor in leaves(inside).values())
