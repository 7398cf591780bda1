"""New tensors, and operators that rearrange elements."""

import itertools
import math
from typing import Any

from pullback._graph.types import Dtype, float64, int64, is_float
from pullback._importing.indexing import grid, resized, sliced
from pullback._importing.values import ChannelsLast, Value, image_of, tensor_of
from pullback._pytorch.rules.elementwise import as_dtype
from pullback._pytorch.table import Ints, Number, converts
from pullback._tensor import patterns
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import arange, eye, linspace
from pullback._tensor.indexing import replaced
from pullback._tensor.shape import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
    stack,
    swap_axes,
    unstack,
)
from pullback._tensor.tensor import Tensor
from pullback.linalg import diagonal

_PADDINGS = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@converts("full")
def _full(size: Any, fill_value: Number, *, dtype: Dtype) -> Tensor:
    return broadcast_to(as_dtype(fill_value, dtype), size)


def _fillers(names: str, fill: int) -> None:
    for name in names.split():
        converts(name)(lambda size, *, dtype: _full(size, fill, dtype=dtype))
        converts(f"new_{name.partition('.')[0]}")(
            lambda _, size, *, dtype: _full(size, fill, dtype=dtype)
        )
        converts(f"{name.partition('.')[0]}_like", "values")(
            lambda x, *, dtype: _full(x.shape, fill, dtype=dtype)
        )


_fillers("zeros empty.memory_format", 0)
_fillers("ones", 1)
converts("empty_strided empty_permuted")(lambda size, _, *, dtype: _full(size, 0, dtype=dtype))
converts("new_full")(lambda _, size, fill, *, dtype: _full(size, fill, dtype=dtype))
converts("scalar_tensor")(lambda value, *, dtype: _full((), value, dtype=dtype))


@converts("full_like fill.Scalar fill.Tensor", "elements")
def _full_like(x: Tensor, value: Number, *, dtype: Dtype) -> Tensor:
    return _full(x.shape, value, dtype=dtype)


@converts("arange arange.start arange.start_step")
def _arange(*bounds: float, step: float = 1) -> Tensor:
    bounds = (*(0, *bounds)[-2:], step) if len(bounds) < 3 else bounds
    is_whole = all(isinstance(bound, int) for bound in bounds)
    return arange(*bounds, dtype=int64 if is_whole else float64)


@converts("linspace")
def _linspace(start: float, end: float, steps: int) -> Tensor:
    return linspace(start, end, steps, dtype=float64)


@converts("eye eye.m")
def _eye(n: int, m: int | None = None, *, dtype: Dtype) -> Tensor:
    return eye(n, m, dtype=dtype)


converts("view reshape _unsafe_view view_copy")(lambda x, size: reshape(x, size))
converts("view_as reshape_as")(lambda x, other: reshape(x, other.shape))
converts("expand_as")(lambda x, other: broadcast_to(x, other.shape))
converts("permute permute_copy")(lambda x, dims: permute_dims(x, dims))
converts("transpose.int")(lambda x, first, second: swap_axes(x, first, second) if x.ndim else x)
converts("t numpy_T")(lambda x: permute_dims(x, range(x.ndim)[::-1]))
converts("mT")(lambda x: x.mT)
converts("movedim.int movedim.intlist")(lambda x, source, target: moveaxis(x, source, target))
converts("unsqueeze")(lambda x, dim: expand_dims(x, dim))
converts("flip")(lambda x, dims: flip(x, axis=dims) if x.ndim else x)
converts("roll")(lambda x, shifts, dims=(): patterns.roll(x, shifts, axis=dims or None))
converts("repeat tile")(lambda x, repeats: patterns.tile(x, repeats))
converts("tril")(lambda x, diagonal=0: patterns.tril(x, k=diagonal))
converts("triu")(lambda x, diagonal=0: patterns.triu(x, k=diagonal))
converts("stack")(lambda tensors, dim=0: stack(tensors, axis=dim))
converts("unbind.int")(lambda x, dim=0: list(unstack(x, axis=dim)))
converts("select.int")(lambda x, dim, index: sliced(x, [dim], [index]))


@converts("flatten.using_ints")
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = x.shape or (1,)
    start, stop = as_axis(start_dim, shape), as_axis(end_dim, shape) + 1
    return reshape(x, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


@converts("unflatten.int")
def _unflatten(x: Tensor, dim: int, sizes: Ints) -> Tensor:
    axis = as_axis(dim, x.shape)
    return reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@converts("squeeze squeeze.dim squeeze.dims")
def _squeeze(x: Tensor, dim: int | Ints | None = None) -> Tensor:
    axes = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
    return squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@converts("expand broadcast_to")
def _expand(x: Tensor, size: Ints, *, implicit: bool = False) -> Tensor:
    return broadcast_to(x, [x.shape[n - len(size)] if m == -1 else m for n, m in enumerate(size)])


@converts("cat concat concatenate", "values")
def _concat(tensors: list[Value], dim: int = 0, *, dtype: Dtype) -> Value:
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]  # That shape fits any other.
    if any(isinstance(x, ChannelsLast) for x in parts):
        images = [image_of(x).astype(dtype) for x in parts]
        return ChannelsLast(concat(images, axis=held_axis(dim, images[0].ndim)))
    return concat([tensor_of(x).astype(dtype) for x in parts], axis=dim)


def held_axis(dim: int, rank: int) -> int:
    """Return where one of PyTorch's axes is when the channels are last."""
    return [0, rank - 1, *range(1, rank - 1)][dim]


@converts("slice.Tensor slice_copy.Tensor", "values")
def _slice(
    x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    part = [slice(start, end, step)]
    if isinstance(x, ChannelsLast):
        return ChannelsLast(sliced(x.tensor, [held_axis(dim, x.tensor.ndim)], part))
    return sliced(tensor_of(x), [dim], part)


@converts("narrow", "values")
def _narrow(x: Value, dim: int, start: int, length: int) -> Value:
    start += x.shape[dim] * (start < 0)
    return _slice(x, dim, start, start + length)


@converts("split_with_sizes split.sizes split.Tensor", "values")
def _split(x: Value, sizes: int | Ints, dim: int = 0) -> list[Value]:
    if isinstance(sizes, int):
        sizes = [sizes] * max(1, -(-x.shape[dim] // (sizes or 1)))
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_slice(x, dim, *each) for each in bounds]


@converts("chunk", "values")
def _chunk(x: Value, chunks: int, dim: int = 0) -> list[Value]:
    return _split(x, -(-x.shape[dim] // chunks) or [0] * chunks, dim)


@converts("select_scatter")
def _with_part(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    return replaced(x, (*[slice(None)] * as_axis(dim, x.shape), index), source.astype(x.dtype))


@converts("slice_scatter")
def _with_slice(
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    return _with_part(x, source, dim, slice(start, end, step))


@converts("diagonal diagonal_copy")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return diagonal(moveaxis(x, (dim1, dim2), (-2, -1)), offset=offset)


@converts("diagonal_scatter")
def _with_diagonal(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    places = arange(source.shape[-1])
    key = ..., places + max(-offset, 0), places + max(offset, 0)
    matrices = replaced(moveaxis(x, (dim1, dim2), (-2, -1)), key, source.astype(x.dtype))
    return moveaxis(matrices, (-2, -1), (dim1, dim2))


def _lies_in_order(x: Any, *others: Any) -> bool:
    """Strides count through PyTorch's memory, which must then be the tensor's own elements."""
    return bool(x.is_contiguous() and x.storage_offset() == 0)


@converts("as_strided as_strided_copy", only_if=_lies_in_order)
def _as_strided(x: Tensor, size: Ints, stride: Ints, storage_offset: int | None = None) -> Tensor:
    places = sum(axis * step for axis, step in zip(grid(tuple(size)), stride, strict=True))
    return reshape(x, x.size)[places + (storage_offset or 0)]


@converts("pad", "values")
def _pad(x: Value, pad: Ints, mode: str = "constant", value: float | None = None) -> Value:
    """`pad` has the widths before and after the last axis, then those of the one before it."""
    widths = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * len(x.shape)][: len(x.shape)][
        ::-1
    ]
    fill = value or 0 if is_float(x.dtype) else x.dtype.type(value or 0).item()
    if isinstance(x, ChannelsLast):
        widths.append(widths.pop(1))
        return ChannelsLast(resized(x.tensor, widths, _PADDINGS.get(mode, mode), fill))
    return resized(tensor_of(x), widths, _PADDINGS.get(mode, mode), fill)


converts("constant_pad_nd", "values")(lambda x, pad, value=0: _pad(x, pad, "constant", value))
for _rank in (1, 2, 3):
    converts(f"reflection_pad{_rank}d", "values")(lambda x, pad: _pad(x, pad, "reflect"))
    converts(f"replication_pad{_rank}d", "values")(lambda x, pad: _pad(x, pad, "replicate"))
