"""Functions that rearrange elements."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from pullback._base.errors import ArgumentTypeError, ShapeError
from pullback._base.habits import checks_keywords
from pullback._graph import ops
from pullback._graph.ops.requirements import broadcast_shapes as joint_shape
from pullback._graph.ops.requirements import require_sizes
from pullback._graph.sizes import ceiling, counted, is_size, span
from pullback._graph.traced_sizes import TracedSize, at_least, at_most, coincide
from pullback._graph.types import Shape
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axes, as_axis, as_integer, as_integers, as_shape
from pullback._tensor.creation import as_tensor, promote, require_one_shape
from pullback._tensor.following import followed
from pullback._tensor.tensor import Axes, Operand, Tensor


@followed
def reshape(x: Operand, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """Return the same elements in another shape. One size may be -1, and is then inferred.

    `copy` has no effect, because the result is always an independent value.
    """
    x, shape = as_tensor(x), as_shape(shape)
    if -1 in shape:
        rest = -math.prod(shape)
        if shape.count(-1) > 1 or rest <= 0 or x.size % rest:
            raise ShapeError(f"Cannot reshape {x.shape}, which has {x.size} elements, to {shape}.")
        shape = tuple(x.size // rest if size == -1 else size for size in shape)
    return +x if coincide(shape, x.shape) else apply(ops.reshape, x, shape=shape)


@followed
def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    x = as_tensor(x)
    axes = as_axes(axes, x.shape)
    return +x if axes == tuple(range(x.ndim)) else apply(ops.transpose, x, axes=axes)


@followed
def moveaxis(
    x: Operand, source: int | Sequence[int], destination: int | Sequence[int], /
) -> Tensor:
    x = as_tensor(x)
    sources, destinations = as_axes(source, x.shape), as_axes(destination, x.shape)
    if len(sources) != len(destinations):
        raise ShapeError(f"Cannot move axes {source} of shape {x.shape} to {destination}.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


@followed
def swap_axes(x: Tensor, first: int, second: int) -> Tensor:
    first, second = as_axis(first, x.shape), as_axis(second, x.shape)
    return permute_dims(x, [{first: second, second: first}.get(n, n) for n in range(x.ndim)])


@followed
def matrix_transpose(x: Operand, /) -> Tensor:
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"Shape {x.shape} holds no matrices to transpose.")
    return swap_axes(x, -1, -2)


@followed
def broadcast_to(x: Operand, /, shape: Any) -> Tensor:
    x, shape = as_tensor(x), as_shape(shape)
    return +x if coincide(shape, x.shape) else apply(ops.broadcast, x, shape=shape)


def broadcast_shapes(*shapes: Any) -> Shape:
    sizes = [as_shape(shape) for shape in shapes]
    for each in sizes:
        require_sizes(each)
    return joint_shape("broadcast_shapes", *sizes)


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    tensors = [as_tensor(x) for x in arrays]
    shape = joint_shape("broadcast_arrays", *(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


@followed
def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Tensor:
    x = as_tensor(x)
    axes, sizes = as_axes(axis, x.shape, extra=len(as_shape(axis))), iter(x.shape)
    return reshape(x, [1 if place in axes else next(sizes) for place in range(x.ndim + len(axes))])


@followed
def squeeze(x: Operand, /, axis: Axes = None) -> Tensor:
    """Drop the given axes of size 1, or all of them."""
    x = as_tensor(x)
    axes = as_axes(axis, x.shape)
    if axis is not None and any(x.shape[each] != 1 for each in axes):
        raise ShapeError(f"Cannot squeeze axis {axis} of shape {x.shape}: its size is not 1.")
    return reshape(x, [n for place, n in enumerate(x.shape) if place not in axes or n != 1])


@followed
def flip(x: Operand, /, *, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    axes = as_axes(axis, x.shape)
    ranges = (counted(n - 1, n, -1) if at in axes else span(n) for at, n in enumerate(x.shape))
    return apply(ops.slice, x, ranges=tuple(ranges))


@followed
def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Tensor:
    """Join tensors along an axis that they have. With None they are flattened first."""
    parts = _parts(arrays)
    if axis is None:
        parts, axis = [reshape(part, part.size) for part in parts], 0
    return apply(ops.concatenate, *parts, axis=as_axis(axis, parts[0].shape))


@followed
def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _parts(arrays)
    require_one_shape(parts)
    return concat([expand_dims(part, axis) for part in parts], axis=axis)


@checks_keywords
def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return the slices along an axis, without that axis."""
    x = as_tensor(x)
    axis = as_axis(axis, x.shape)
    return tuple(squeeze(along(x, axis, slice(n, n + 1)), axis) for n in range(x.shape[axis]))


@checks_keywords
def split(x: Operand, sections: int | Sequence[int], /, axis: int = 0) -> tuple[Tensor, ...]:
    """Cut an axis into so many equal parts, or before each of some positions, as NumPy does."""
    x = as_tensor(x)
    size = x.shape[axis := as_axis(axis, x.shape)]
    if isinstance(sections, Iterable) and getattr(sections, "shape", None) != ():
        cuts = list(as_integers(sections, "A position to split at"))
        # PyTorch takes the parts' sizes, which make no sense as positions unless they ascend.
        if len(cuts) > 1 and sum(cuts) == size and min(cuts) > 0 and cuts != sorted(set(cuts)):
            raise ShapeError(
                f"split takes ascending positions, as in NumPy, but {cuts} looks like sizes.",
                hint=f"Pass {list(itertools.accumulate(cuts[:-1]))}.",
            )
    elif size % (count := as_integer(sections, "The number of parts", least=1)):
        raise ShapeError(
            f"Axis {axis} of shape {x.shape} does not split into {count} equal parts.",
            hint="For unequal parts, pass the positions to cut at.",
        )
    else:
        cuts = [n * size // count for n in range(1, count)]
    return tuple(along(x, axis, slice(*ends)) for ends in itertools.pairwise([0, *cuts, size]))


def along(x: Tensor, axis: int, part: slice) -> Tensor:
    """Slice one axis, which is counted from the start."""
    ranges = (sliced(n, part) if place == axis else span(n) for place, n in enumerate(x.shape))
    return apply(ops.slice, x, ranges=tuple(ranges))


def sliced(size: int, part: slice) -> range:
    """Return `range(size)[part]`, where any of the numbers may vary."""
    start, stop, step = part.start, part.stop, part.step
    if TracedSize not in (type(size), type(start), type(stop), type(step)):
        return range(size)[part]
    step = 1 if step is None else step
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if is_size(bound):  # As in `table[:length]`, which is meant to be long enough.
            return max(bound + size, lowest) if bound < 0 else min(bound, highest)
        return at_least(bound + size, lowest) if bound < 0 else at_most(bound, highest)

    first, last = (lowest, highest) if step > 0 else (highest, lowest)
    start, stop = clamped(start, first), clamped(stop, last)
    distance = at_least(stop - start if step > 0 else start - stop, 0)
    return counted(start, ceiling(distance, abs(step)), step)


def _parts(arrays: Sequence[Operand]) -> list[Tensor]:
    if not isinstance(arrays, Iterable):
        raise ArgumentTypeError(f"Expected a sequence of tensors to join, but got {arrays!r}.")
    if not (parts := list(arrays)):
        raise ShapeError("There are no tensors to join.")
    return promote(*parts)
