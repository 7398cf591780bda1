"""Reading and replacing parts of a tensor, by NumPy's rules."""

import math
import operator
from typing import Any

import numpy as np

from pullback._backends import devices
from pullback._base.errors import ArgumentError, DtypeError, IndexRangeError, ShapeError
from pullback._base.habits import checks_keywords
from pullback._graph import ops
from pullback._graph.ops.requirements import INTEGERS, broadcast_shapes, require_dtype
from pullback._graph.sizes import Span, counted, length_of, span
from pullback._graph.traced_sizes import TracedSize, coincide, shortcut
from pullback._graph.types import Shape, boolean, int64
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor.applying import apply, assign
from pullback._tensor.arguments import as_axis, as_integer
from pullback._tensor.conversions import is_symbolic
from pullback._tensor.creation import arange, as_tensor, asarray, astype, constant, stored_as
from pullback._tensor.elementwise import where
from pullback._tensor.following import followed
from pullback._tensor.shape import broadcast_to, moveaxis, reshape, sliced
from pullback._tensor.tensor import Operand, Tensor

_LARGE = 2**16
_BASIC = frozenset({int, np.int64, slice, type(...), type(None)})


class _KeyShapeError(ShapeError, IndexError):
    """Index arrays that do not broadcast together. NumPy's users catch an `IndexError`."""


class _KeyTypeError(DtypeError, IndexError):
    """Something that is no index at all."""


def select(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`."""
    is_copy = x._node.value is not None and not isinstance(key, Tensor)
    return _selected(x, key) if is_copy else _followed(x, key)


def _selected(x: Tensor, key: Any) -> Tensor:
    selection = _Selection(x.shape, key)
    region = selection.region_of(x)
    if not selection.arrays:
        return region
    rows = apply(ops.gather, selection.as_rows(region), selection.row_numbers())
    return moveaxis(rows, range(len(selection.array_shape)), selection.result_axes)


_followed = followed(_selected)


def store(x: Tensor, key: Any, value: Operand) -> None:
    """Do `x[key] = value`. A few rows of a large tensor cost only those rows."""
    items = key if type(key) is tuple else (key,)
    size = x._node.type.size
    if type(size) is int and size >= _LARGE and _BASIC.issuperset(map(type, items)):
        if context.is_outermost and not devices.in_use and context.inspector is None:
            region = _Selection(x.shape, key).result_shape()
            value = stored_as(value, x.dtype)
            pending.overwrite(
                x, key, value if value.shape in (region, ()) else _fitted(value, region)
            )
            return
        key = _with_index_as_input(items, x.shape)
    assign(x, replaced(x, key, value))


def _with_index_as_input(items: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    """Make a tensor of a key's one index or short slice, so that another needs no new program."""
    chosen = [n for n, item in enumerate(items) if item != slice(None)]
    if len(chosen) != 1 or (item := _item(items[chosen[0]])) in (None, ...):
        return items
    if (axis := chosen[0]) >= len(shape):
        return items
    rows = _positions(item, shape[axis], shape)
    if type(rows) is not range or 4 * len(rows) > shape[axis]:
        return items
    index = asarray(rows[0] if type(item) is int else np.array(rows, int64))
    return (*items[:axis], index, *items[axis + 1 :])


def replaced(x: Tensor, key: Any, value: Operand) -> Tensor:
    """Return what `x` becomes after `x[key] = value`."""
    value = stored_as(value, x.dtype)
    key = tuple(map(_item, key if isinstance(key, tuple) else (key,)))
    if (mask := _mask_for_where(key, x.shape, value.ndim)) is not None:
        return where(mask, _fitted(value, x.shape), x)
    selection = _Selection(x.shape, key)
    region = _fitted(value, selection.result_shape())
    if selection.arrays:
        updates = moveaxis(region, selection.result_axes, range(len(selection.array_shape)))
        old = selection.as_rows(selection.region_of(x))
        region = selection.from_rows(apply(ops.scatter, old, selection.row_numbers(), updates))
    region = reshape(region, tuple(map(length_of, selection.ranges)))
    if selection.is_whole:
        return region
    place = {"ranges": selection.ranges, "shape": x.shape}
    inside = apply(ops.pad, constant(1, boolean, region.shape), constant(0, boolean), **place)
    return where(inside, apply(ops.pad, region, constant(0, x.dtype), **place), x)


@checks_keywords
def take(x: Operand, indices: Operand, /, *, axis: int | None = None) -> Tensor:
    """Return the elements at `indices` along an axis. With None, `x` is flattened first."""
    x = as_tensor(x)
    if axis is None:
        x, axis = reshape(x, x.size), 0
    return x[*[slice(None)] * as_axis(axis, x.shape), _integers("take", indices)]


@checks_keywords
def take_along_axis(x: Operand, indices: Operand, /, *, axis: int = -1) -> Tensor:
    """Like `take`, but with indices of its own for each place on the other axes."""
    x, indices = as_tensor(x), _integers("take_along_axis", indices)
    if x.ndim != indices.ndim:
        raise ShapeError(f"Indices of shape {indices.shape} need as many axes as {x.shape} has.")
    key = [
        reshape(arange(size), [size if other == place else 1 for other in range(x.ndim)])
        for place, size in enumerate(x.shape)
    ]
    key[as_axis(axis, x.shape)] = indices
    return x[tuple(key)]


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """Return the positions of the elements that are not zero, as one tensor for each axis.

    This reads `x`, since the result's shape depends on it.
    """
    x = as_tensor(x)
    if not x.ndim:
        raise ShapeError("A tensor of shape () has no positions.")
    return tuple(map(asarray, np.nonzero(np.asarray(astype(x, boolean, copy=False)))))


def checked(indices: Tensor, size: int, noun: str = "index") -> Tensor:
    """Return int64 indices, counted from the start, that raise when computed if out of range."""
    return apply(ops.checked_index, indices, size=size, noun=noun)


class _Selection:
    """A key, as a plain slice that leaves a region, and index arrays on some axes of that."""

    def __init__(self, shape: Shape, key: Any) -> None:
        self.arrays: dict[int, Tensor] = {}
        self.region_shape: list[int] = []
        ranges: list[range] = []
        items, adjacent = _expanded(key, shape)
        # In a loop, `x[i, 0]` must reach one element, and not pass over a whole column.
        indices = [x.ndim for x in items if isinstance(x, Tensor)]
        is_element = bool(indices) and not any(indices) and is_symbolic()
        first_array = None
        for item in items:
            if first_array is None and not isinstance(item, slice | None):
                first_array = len(self.region_shape)
            if item is None or isinstance(item, bool):
                if item is not None:  # A new axis, indexed by [0] if true and by [] if false.
                    self.arrays[len(self.region_shape)] = constant(0, int64, (int(item),))
                self.region_shape.append(1)
                continue
            size = shape[len(ranges)]
            if is_element and isinstance(item, int):
                item = constant(_positions(item, size, shape)[0], int64)
            if isinstance(item, Tensor):
                self.arrays[len(self.region_shape)] = checked(item, size)
            ranges.append(_positions(item, size, shape))
            if not isinstance(item, int):
                self.region_shape.append(length_of(ranges[-1]))
        self.ranges = tuple(ranges)
        self.is_whole = coincide(list(map(length_of, ranges)), shape) and all(
            each.step == 1 or shortcut(operator.lt, length_of(each), 2) for each in ranges
        )
        self.picks_the_only_row = coincide(shape[:1], (1,)) and (
            type(items[0]) is int or (type(items[0]) is slice and items[0] == slice(0, 1))
        )
        self.array_shape = _joint_shape([x.shape for x in self.arrays.values()])
        self.rest = [n for axis, n in enumerate(self.region_shape) if axis not in self.arrays]
        # The arrays' axes stand where the arrays did if those were together, and otherwise first.
        start = first_array if adjacent and first_array else 0
        self.result_axes = range(start, start + len(self.array_shape))

    def result_shape(self) -> Shape:
        start = self.result_axes.start
        return (*self.rest[:start], *self.array_shape, *self.rest[start:])

    def region_of(self, x: Tensor) -> Tensor:
        if self.picks_the_only_row:  # By this op a learner knows a loop over a batch of one.
            x = apply(ops.slice, x, ranges=tuple(map(_whole, x.shape)))
        if not self.is_whole:
            x = apply(ops.slice, x, ranges=self.ranges)
            # Left pending, `x[i : i + 32]` would make a new program of a step for each `i`.
            if Span not in map(type, self.ranges):
                pending.copy_if_ready(x._node)
        return reshape(x, self.region_shape)

    def as_rows(self, region: Tensor) -> Tensor:
        """Bring the indexed axes to the front, as one."""
        rows = math.prod(self.region_shape[axis] for axis in self.arrays)
        moved = moveaxis(region, list(self.arrays), range(len(self.arrays)))
        return reshape(moved, (rows, *self.rest))

    def from_rows(self, rows: Tensor) -> Tensor:
        moved = reshape(rows, [self.region_shape[axis] for axis in self.arrays] + self.rest)
        return moveaxis(moved, range(len(self.arrays)), list(self.arrays))

    def row_numbers(self) -> Tensor:
        (_, numbers), *others = self.arrays.items()
        for axis, indices in others:
            numbers = numbers * constant(self.region_shape[axis], int64) + indices
        return numbers


def _integers(name: str, indices: Operand) -> Tensor:
    tensor = as_tensor(_item(indices) if isinstance(indices, list) else indices)
    require_dtype(name, INTEGERS, tensor._node.type)
    return tensor


def _joint_shape(shapes: list[Shape]) -> Shape:
    try:
        return broadcast_shapes("Indexing", *shapes)
    except ShapeError as error:
        raise _KeyShapeError(error.args[0]) from None


def _expanded(key: Any, shape: Shape) -> tuple[list[Any], bool]:
    """Return one item for each axis, old or new, and whether arrays and integers are together."""
    items = [_item(each) for each in (key if isinstance(key, tuple) else (key,))]
    places = [place for place, item in enumerate(items) if isinstance(item, int | Tensor)]
    used = sum(
        item.ndim if _is_mask(item) else item is not None and item is not ... for item in items
    )
    ellipses = sum(item is ... for item in items)
    if used > len(shape) or ellipses > 1:
        problem = "more than one ellipsis" if ellipses > 1 else f"{used} axes"
        raise IndexRangeError(f"This index has {problem}, but the shape is {shape}.")
    expanded: list[Any] = []
    for item in items if ellipses else [*items, ...]:
        if item is ...:
            expanded += [slice(None)] * (len(shape) - used)
        elif _is_mask(item):
            axis = sum(not isinstance(each, bool | None) for each in expanded)
            if any(n not in (0, size) for n, size in zip(item.shape, shape[axis:], strict=False)):
                raise IndexRangeError(f"A mask of shape {item.shape} does not fit shape {shape}.")
            expanded += nonzero(item) if item.ndim else [bool(item)]
        else:
            expanded.append(item)
    return expanded, not places or places[-1] - places[0] == len(places) - 1


def _mask_for_where(key: tuple[Any, ...], shape: Shape, value_axes: int) -> Tensor | None:
    """Return the key's one mask, aligned with `shape`, if writing through it needs no read.

    The rest of the key must select everything, and the value must not span the mask's axes.
    """
    masks = [place for place, item in enumerate(key) if _is_mask(item)]
    ellipses = [place for place, item in enumerate(key) if item is ...]
    colons = [item for item in key if isinstance(item, slice) and item == slice(None)]
    if len(masks) != 1 or len(ellipses) > 1 or len(colons) + len(ellipses) + 1 < len(key):
        return None
    place, mask = masks[0], key[masks[0]]
    unnamed = len(shape) - len(colons) - mask.ndim
    start = place - 1 + unnamed if ellipses and ellipses[0] < place else place
    after = len(shape) - start - mask.ndim
    if unnamed < 0 or mask.shape != shape[start : start + mask.ndim] or value_axes > after:
        return None
    return reshape(mask, mask.shape + (1,) * after)


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return item if isinstance(item, TracedSize) else int(item)
    if isinstance(item, list | tuple | range) and not item:
        return asarray(item, dtype=int64)
    if isinstance(item, bool | list | tuple | range) or hasattr(item, "ndim"):
        return as_tensor(item)
    if hasattr(item, "__index__"):
        return as_integer(item, "An index")
    raise _KeyTypeError(f"A tensor cannot be indexed by {item!r}.")


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == boolean


def _whole(size: int) -> range:
    return range(size) if type(size) is int else span(size)


def _positions(item: Any, size: int, shape: Shape) -> range:
    if isinstance(item, Tensor):
        return _whole(size)
    if isinstance(item, int):
        if not -size <= item < size:
            raise IndexRangeError(
                f"Index {item} is out of range for an axis of size {size} in shape {shape}."
            )
        return counted(item + size if item < 0 else item, 1)
    bounds = [item.start, item.stop, item.step]
    start, stop, step = (n if n is None else as_integer(n, "A slice's bound") for n in bounds)
    if step == 0:
        raise ArgumentError("A slice's step cannot be zero.")
    positions = sliced(size, slice(start, stop, step))
    if type(positions) is not range or len(positions) > 1:
        return positions
    # The step no longer matters, and may be too large for a machine word.
    return range(positions[0], positions[0] + 1) if positions else range(0)


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    extra = value.shape[: max(0, value.ndim - len(shape))]
    if extra and math.prod(extra) == 1:
        value = reshape(value, value.shape[len(extra) :])
    return broadcast_to(value, shape)
