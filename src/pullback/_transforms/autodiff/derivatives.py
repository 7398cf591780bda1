"""The differential operators."""

import operator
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
from pullback._graph.node import Node
from pullback._graph.types import is_float
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor.applying import apply, beside
from pullback._tensor.creation import asarray, ones_like, zeros
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.mirror import Mirror
from pullback._transforms.autodiff.structs import parameters_of
from pullback._transforms.autodiff.tangent import cotangents_in, tangent_of
from pullback._transforms.autodiff.tape import Tape
from pullback._transforms.autodiff.unreached import Unreached

Tree = TypeVar("Tree")


@with_short_tracebacks
def value_with_pullback(
    function: Callable[..., Any], *arguments: Any
) -> tuple[Any, Callable[[Any], Any]]:
    """Return `function(*arguments)` and its pullback.

    The pullback takes a seed in the shape of the value, and returns the gradient: one for one
    argument, or a tuple for several. It may be called any number of times.
    """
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
        value, pullback = differentiate(lambda: mirror.call(function), mirror.as_passed())
    finally:
        mirror.write_back()
    return value, pullback if len(arguments) > 1 else lambda seed: pullback(seed)[0]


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
    """Return the gradient of the scalar `function(*arguments)`. It nests to any order."""
    return value_with_gradient(function, *arguments)[1]


def without_derivative(tree: Tree) -> Tree:
    """Return the same values, as constants for every derivative. `tree` itself is unchanged."""
    if is_discarded("without_derivative"):
        warn("This does nothing: without_derivative returns its result, which is thrown away here.")
    return map_leaves(lambda tensor: apply(ops.without_derivative, tensor), tree)


def as_objective(value: Any) -> Tensor:
    """Check that a value is a scalar that can have a gradient."""
    if not isinstance(value, Tensor | float | int | np.number):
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
        raise DtypeError(f"A gradient needs a float value, but got {tensor.dtype}.")
    return tensor


def differentiate(function: Callable[[], Any], tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return `function()` and its pullback to the parameters of `tree`, however it reaches them."""
    tape = Tape()
    parameters = parameters_of(tree)
    watched = [(tensor, tensor._node, tape.watch(tensor)) for tensor in parameters.values()]
    inputs = {tensor: node for tensor, _, node in watched}
    try:
        for tensor, _, node in watched:
            tensor._node = node
        with tape.recording():
            value = function()
        # Copies, since the caller may change the value before it calls the pullback.
        outputs = map_leaves(operator.pos, value)
    finally:
        for tensor, original, node in watched:
            if tensor._node is node:
                tensor._node = original
    # A tensor that has taken a parameter's place gets its gradient, if the value depends on it.
    heirs: dict[Tensor, Node] = {}
    for path, x in parameters_of(tree).items():
        if x not in inputs:
            if x._node in tape.adopted:
                inputs[x] = x._node
            elif path in parameters and inputs[parameters[path]].type == x._node.type:
                heirs[x] = inputs[parameters[path]]

    @with_short_tracebacks
    def pullback(seed: Any, may_be_zero: bool = False) -> Any:
        cotangents = tape.backward([(x._node, dx) for x, dx in cotangents_in(outputs, seed)])
        if inputs and not may_be_zero and not any(node in cotangents for node in inputs.values()):
            warn("This value does not depend on the arguments, so its gradient is zero.")
        gradients = {
            x: cotangents[node] if node in cotangents else zeros(node.shape, dtype=node.dtype)
            for x, node in inputs.items()
        }
        gradients |= {x: +cotangents[node] for x, node in heirs.items() if node in cotangents}
        placed = {id(x): beside(gradient, x) for x, gradient in gradients.items()}
        placed |= {id(x): Unreached(placed[id(x)]) for x in inputs if inputs[x] not in cotangents}
        return tangent_of(tree, placed, at=inputs | heirs)

    return value, pullback


def require_call(function: Any, arguments: tuple[Any, ...]) -> None:
    if not arguments or not callable(function):
        raise ArgumentTypeError("Pass a function and then its arguments, as in gradient(f, x).")


def _hides_parameters(value: Any) -> bool:
    """Is this a holder of parameters that trees do not enter, such as a plain class's object?"""
    if trees.readers[type(value)] or isinstance(value, Tensor | type | ModuleType):
        return False
    inside = list(value) if isinstance(value, deque) else getattr(value, "__dict__", None)
    return any(tensor._is_parameter for tensor in leaves(inside).values())
