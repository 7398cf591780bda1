"""Ops that combine the elements along some axes. A reduced axis is dropped."""

from pullback._base.errors import ShapeError
from pullback._graph.node import Node, Op, op
from pullback._graph.ops import elementwise
from pullback._graph.ops.requirements import (
    ARITHMETIC,
    FLOATS,
    ORDERED,
    require_axes,
    require_dtype,
)
from pullback._graph.ops.shape import filled, iota, reshape
from pullback._graph.types import Shape, TensorType, int32, int64


def _reduction(name: str, kinds: str, needs_elements: bool) -> Op:
    def schema(x: TensorType, *, axes: Shape) -> TensorType:
        require_dtype(name, kinds, x)
        require_axes(name, x, axes)
        if needs_elements and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"{name} has no elements to compare on axes {axes} of {x.shape}.")
        return TensorType(tuple(n for axis, n in enumerate(x.shape) if axis not in axes), x.dtype)

    return Op(name, schema)


def _normalisation(name: str) -> Op:
    def schema(x: TensorType, *, axis: int) -> TensorType:
        require_dtype(name, FLOATS, x)
        max.schema(x, axes=(axis,))
        return x

    return Op(name, schema)


sum = _reduction("sum", ARITHMETIC, needs_elements=False)
max = _reduction("max", ORDERED, needs_elements=True)
min = _reduction("min", ORDERED, needs_elements=True)
softmax = _normalisation("softmax")
log_softmax = _normalisation("log_softmax")


@op
def argmax(x: TensorType, *, axis: int) -> TensorType:
    """The position of the first greatest element, or of the first NaN."""
    return TensorType(max.schema(x, axes=(axis,)).shape, int64)


def keeping_axes(reduction: Op, x: Node, axes: Shape) -> Node:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return reshape(reduction(x, axes=axes), shape=kept)


def first_peak(x: Node, axes: Shape) -> tuple[Node, Node]:
    """Number the places along `axes`. Return the numbers, and that of the first greatest."""
    places = iota(shape=tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape)))
    if places.type.size < 2**31:  # Twice as many fit in a vector.
        places = elementwise.convert(places, dtype=int32)
    is_peak = elementwise.bitwise_or(
        elementwise.equal(x, keeping_axes(max, x, axes)), elementwise.not_equal(x, x)
    )
    beyond = filled(places.type.size, places.dtype)
    return places, keeping_axes(min, elementwise.where(is_peak, places, beyond), axes)


@argmax.decomposes
def _argmax(x: Node, *, axis: int) -> Node:
    _, first = first_peak(x, (axis,))
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return elementwise.convert(reshape(first, shape=shape), dtype=int64)


@softmax.decomposes
def _softmax(x: Node, *, axis: int) -> Node:
    weights = elementwise.exp(elementwise.subtract(x, keeping_axes(max, x, (axis,))))
    return elementwise.divide(weights, keeping_axes(sum, weights, (axis,)))


@log_softmax.decomposes
def _log_softmax(x: Node, *, axis: int) -> Node:
    shifted = elementwise.subtract(x, keeping_axes(max, x, (axis,)))
    total = keeping_axes(sum, elementwise.exp(shifted), (axis,))
    return elementwise.subtract(shifted, elementwise.log(total))
