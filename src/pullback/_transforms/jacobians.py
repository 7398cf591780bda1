"""Forward mode, Jacobians and Hessians.

A pullback is linear in its seed, so its own pullback is the function's derivative applied forwards.
That needs no second table of rules, and so it holds for custom rules and loops alike.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from pullback._base import trees
from pullback._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    DtypeError,
    PullbackError,
    ShapeError,
    TracingError,
)
from pullback._base.tracebacks import with_short_tracebacks
from pullback._graph import ops
from pullback._graph.sizes import same
from pullback._graph.traced_sizes import for_choice
from pullback._graph.types import is_complex, is_inexact
from pullback._tensor.applying import apply, wrap
from pullback._tensor.creation import asarray, astype, constant, promote, zeros_like
from pullback._tensor.elementwise import isnan
from pullback._tensor.leaves import aligned, leaves, map_leaves
from pullback._tensor.shape import moveaxis, stack
from pullback._tensor.sparse import dense
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import linearised, require_call
from pullback._transforms.autodiff.limits import generic
from pullback._transforms.autodiff.structs import INEXACT
from pullback._transforms.autodiff.tangent import tangent_of
from pullback._transforms.autodiff.tape import Tape
from pullback._transforms.batching.vmap import over_rows

_LinearMap = Callable[[Sequence[Tensor]], list[Tensor]]


@with_short_tracebacks
def jvp(
    function: Callable[..., Any], arguments: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """Return `function(*arguments)`, and its slope when the arguments move along `tangents`.

    Each tangent has the structure of its argument or of that argument's gradient, and None is zero.
    The slope has the structure of a gradient of the value.

    A tensor that one argument holds twice is one variable, with one tangent. Forward mode is
    computed as the pullback of the pullback, so it uses custom rules, and it stores the values of
    the forward pass. It is not available for a Python op, or for a rule that computes with its seed
    in NumPy or as a Python number. Their Jacobians are always computed in reverse mode.
    """
    if not all(isinstance(each, tuple | list) for each in (arguments, tangents)):
        raise ArgumentTypeError(
            "jvp takes a tuple of arguments and a tuple of tangents.",
            hint="For one argument, write pb.jvp(f, (x,), (dx,)).",
        )
    if len(arguments) != len(tangents):
        raise ArgumentError(f"jvp got {len(arguments)} arguments, but {len(tangents)} tangents.")
    derivative = _Derivative(function, tuple(arguments))
    gradients, forward = derivative.transposed()
    for number, (gradient, tangent) in enumerate(zip(gradients, tangents, strict=True)):
        if gradient is None and tangent is not None:
            raise DtypeError(
                f"Argument {number} of jvp has a tangent, but no derivative.",
                hint="Make it a float, or give None as its tangent.",
            )
    given = _tangents_by_leaf(gradients, tuple(tangents))
    slopes = forward([given.get(x, zeros_like(x)) for x in leaves(gradients).values()])
    return derivative.value, _holding(derivative.seed, slopes)


def _tangents_by_leaf(gradients: Any, tangents: Any) -> dict[Tensor, Tensor]:
    """A tensor that an argument holds twice is one variable, so it cannot move in two ways."""
    flat, given = trees.flatten(gradients, trees.own_readers), dict[Tensor, Tensor]()
    for n, (x, part) in enumerate(zip(flat.values, aligned(flat, tangents), strict=True)):
        if isinstance(x, Tensor) and part is not None:
            tangent, subject = (
                asarray(dense(part), dtype=x.dtype),
                f"Argument {flat.path(n)} of jvp",
            )
            if tangent.shape != x.shape:
                raise ShapeError(f"{subject} has shape {x.shape}, but its tangent {tangent.shape}.")
            if (first := given.get(x, tangent)) is not tangent:
                message = f"{subject} is tied to a tensor that has another tangent. Pass a copy."
                holds = (first == tangent) | isnan(first)
                tangent = apply(ops.checked, first, holds, message=message)
            given[x] = tangent
    return given


@with_short_tracebacks
def jacobian(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the derivative of every element of `function(*arguments)`.

    The result has the structure of the value, with a gradient in place of each tensor, or a tuple
    of gradients for several arguments. The axes of the output come first, and then those of the
    argument. The function runs once, followed by one batched pass, which is in forward mode if the
    arguments have fewer elements than the value and otherwise in reverse mode.

    Either the value or the arguments must be real, and `hessian` needs real arguments.
    """
    derivative = _Derivative(function, arguments)
    outputs = list(leaves(derivative.seed).values())
    gradients = derivative.pullback(derivative.seed)
    inputs = list(leaves(gradients).values())
    blocks = None
    takes_complex, gives_complex = (
        any(is_complex(x.dtype) for x in xs) for xs in (inputs, outputs)
    )
    if takes_complex and gives_complex:
        raise DtypeError(
            "A jacobian needs either the value or the arguments to be real.",
            hint="Return its real and imaginary parts apart, or use jvp.",
        )
    if gives_complex:  # A real seed serves only the real side.
        blocks = _by_columns(derivative.transposed()[1], inputs, outputs)
    elif not takes_complex and for_choice(_size(outputs) - _size(inputs)) > 0:
        try:
            blocks = _by_columns(derivative.transposed()[1], inputs, outputs)
        except PullbackError:  # A Python op, or a rule in NumPy, has no derivative of its own.
            blocks = None
    if blocks is None:
        blocks = _matrix(derivative.backward, outputs, inputs)
    rows = [
        _holding(gradients, [astype(x, promote(x, y)[0].dtype, copy=False) for x in row])
        for row, y in zip(blocks, outputs, strict=True)
    ]
    return _holding(derivative.seed, [row if len(arguments) > 1 else row[0] for row in rows])


@with_short_tracebacks
def hessian(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the second derivatives of `function(*arguments)`: the `jacobian` of its `jacobian`."""
    require_call(function, arguments)
    return jacobian(functools.partial(jacobian, function), *arguments)


class _Derivative:
    """A function's `value`, and its derivative there. `seed` is a zero tangent of the value."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.value, pullback = linearised(lambda *xs: _with_tensors(function(*xs)), arguments)
        self.pullback = functools.partial(pullback, may_be_zero=True, is_dense=True)
        floats = [y for y in leaves(self.value).values() if _has_slope(y)]
        tangent = tangent_of(self.value, {id(y): zeros_like(y) for y in floats})
        # A tensor that the value holds twice has a seed in each place.
        flat = trees.flatten(tangent, ties_in=())
        tensors = [n for n, x in enumerate(flat.values) if isinstance(x, Tensor)]
        self.seed = flat.unflatten({n: zeros_like(flat.values[n]) for n in tensors})

    def backward(self, seeds: Sequence[Tensor]) -> list[Tensor]:
        return list(leaves(self.pullback(_holding(self.seed, seeds))).values())

    def transposed(self) -> tuple[Any, _LinearMap]:
        """Return a tangent of the arguments, and the map from the leaves of such to the value's."""
        tape, zeros = Tape(is_of_seeds=True), list(leaves(self.seed).values())
        # A few rules are not quite linear: that of `eigh` tells by its seed whether a tie matters,
        # and a custom one may clip it.
        seeds = [tape.watch(generic(x, n)) for n, x in enumerate(zeros)]
        with tape.recording():
            gradients = self.pullback(_holding(self.seed, list(map(wrap, seeds))))
        nodes = [x._node for x in leaves(gradients).values()]

        def forward(tangents: Sequence[Tensor]) -> list[Tensor]:
            found = tape.backward(list(zip(nodes, tangents, strict=True)))
            return [+found.get(node, zero) for node, zero in zip(seeds, zeros, strict=True)]

        return map_leaves(zeros_like, gradients), forward


def _by_columns(
    forward: _LinearMap, inputs: list[Tensor], outputs: list[Tensor]
) -> list[list[Tensor]]:
    columns = _matrix(forward, inputs, outputs)
    return [
        [
            moveaxis(column[n], range(x.ndim), range(-x.ndim, 0))
            for column, x in zip(columns, inputs, strict=True)
        ]
        for n in range(len(outputs))
    ]


def _matrix(
    function: _LinearMap, sources: list[Tensor], targets: list[Tensor]
) -> list[list[Tensor]]:
    """Return for each source and target a block of a linear map, with the source's axes first."""
    *starts, total = itertools.accumulate([0, *(x.size for x in sources)])
    if same(total, 0) or not targets:
        return [[constant(0, y.dtype, x.shape + y.shape) for y in targets] for x in sources]
    numbers = apply(ops.iota, shape=(total,))

    def of_unit(number: Tensor) -> list[Tensor]:
        units = [
            astype(apply(ops.iota, shape=x.shape) == number - start, x.dtype)
            for x, start in zip(sources, starts, strict=True)
        ]
        return [+y for y in function(units)]

    try:
        stacks = over_rows(of_unit, [numbers])[1] if not same(total, 1) else None
    except TracingError:  # A custom rule reads its seed, as one in NumPy does.
        stacks = None
    if stacks is None:
        stacks = [stack(rows) for rows in zip(*map(of_unit, numbers), strict=True)]
    return [
        [y[start : start + x.size].reshape(x.shape + y.shape[1:]) for y in stacks]
        for x, start in zip(sources, starts, strict=True)
    ]


def _size(tensors: list[Tensor]) -> int:
    return sum(x.size for x in tensors)


def _has_slope(x: Tensor) -> bool:
    return is_inexact(x.dtype)


def _with_tensors(value: Any) -> Any:
    """A function may give a plain float for a part that is constant."""
    flat = trees.flatten(value, trees.shallow_readers)
    floats = [n for n, x in enumerate(flat.values) if isinstance(x, INEXACT)]
    bare = [n for n in floats if all(isinstance(x, tuple | list | dict) for x, _ in flat.above(n))]
    new = {n: asarray(flat.values[n]) for n in bare}
    return flat.copies(new, flat.holders(new)).get(0, value)


def _holding(tree: Any, parts: Sequence[Any]) -> Any:
    """Return a copy of a tree with these in the places of its leaves."""
    return trees.replaced(tree, dict(zip(map(id, leaves(tree).values()), parts, strict=True)))
