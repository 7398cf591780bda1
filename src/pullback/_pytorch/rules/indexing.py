"""Operators whose positions are data. A mask or a count that sets a shape is read."""

from typing import Any

from pullback._graph import ops
from pullback._graph.types import boolean, extremes, int64, is_float, uint8
from pullback._importing.indexing import scattered, with_other_axes
from pullback._pytorch.rules.elementwise import as_dtype
from pullback._pytorch.table import Number, converts, layer_with
from pullback._tensor.applying import apply
from pullback._tensor.creation import arange, constant, ones, zeros
from pullback._tensor.cumulative import cumulative_sum
from pullback._tensor.elementwise import clip, floor, where
from pullback._tensor.indexing import checked, nonzero, replaced, take
from pullback._tensor.ordering import isin, searchsorted
from pullback._tensor.patterns import repeat
from pullback._tensor.shape import broadcast_arrays, broadcast_to, moveaxis, reshape, stack
from pullback._tensor.tensor import Tensor
from pullback.nn._embedding import Embedding

_COMBINATIONS: dict[str, Any] = {
    "sum": "add",
    "add": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
    "mean": "mean",
}


@converts("embedding", only_if=lambda *args: not any(args[3:4]))
def _embedding(weight: Tensor, indices: Tensor, padding_idx: int = -1, *others: bool) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return layer_with(Embedding, weight=weight, padding_idx=padding)(indices)


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if x is None else x.astype(boolean) if x.dtype == uint8 else x for x in indices
    )


converts("index.Tensor _unsafe_index.Tensor")(lambda x, indices: x[_key(indices)])
converts("masked_select")(lambda x, mask: Tensor.__getitem__(*broadcast_arrays(x, mask)))
converts("nonzero")(lambda x: stack(nonzero(x), axis=1))
converts("take")(lambda x, index: take(x, index))
converts("one_hot", only_if=lambda x, count=-1: not isinstance(count, int) or count > 0)(
    lambda x, count: checked(x, count, "class")[..., None] == arange(count)
)


@converts("isin.Tensor_Tensor isin.Tensor_Scalar")
def _isin(
    x: Tensor, values: Number, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    return isin(x, values, invert=invert)


@converts("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return take(x, reshape(index, index.size), axis=dim) if x.ndim else x


@converts("gather")
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    places = reshape(index, index.shape or (1,))
    return reshape(reshape(x, x.shape or (1,))[tuple(with_other_axes(places, dim))], index.shape)


@converts("index_put _unsafe_index_put")
def _index_put(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    values = values.astype(x.dtype)
    if not accumulate:
        return replaced(x, _key(indices), values)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if axes == list(range(len(indices))) and all(x.dtype.kind == "i" for x in _key(indices)):
        key = broadcast_arrays(*_key(indices))  # Whole rows.
        return scattered(x, key, broadcast_to(values, key[0].shape + x.shape[len(key) :]), "add")
    places = reshape(arange(x.size), x.shape)[_key(indices)]
    updates = broadcast_to(values, places.shape)
    return reshape(scattered(reshape(x, x.size), [places], updates, "add"), x.shape)


@converts("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    rows = moveaxis(source if alpha == 1 else source * alpha, dim, 0)
    return moveaxis(scattered(moveaxis(x, dim, 0), [reshape(index, -1)], rows, "add"), 0, dim)


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Number, *, reduce: str = "") -> Tensor:
    source = as_dtype(source, x.dtype)
    updates = source[tuple(map(slice, index.shape[: source.ndim]))]
    how = _COMBINATIONS.get(reduce, "none")
    return scattered(x, with_other_axes(index, dim), broadcast_to(updates, index.shape), how)


converts("scatter_add")(lambda x, dim, index, source: _scatter(x, dim, index, source, reduce="add"))


@converts("scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if include_self:
        return _scatter(x, dim, index, source, reduce=reduce)
    counts = _scatter(zeros(x.shape, dtype=int64), dim, index, 1, reduce="add")
    lowest, highest = extremes(x.dtype)
    start = constant({"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0), x.dtype, x.shape)
    y = _scatter(start, dim, index, source, reduce="sum" if reduce == "mean" else reduce)
    if reduce == "mean":
        y = y / clip(counts, 1) if is_float(x.dtype) else y // clip(counts, 1)
    return where(counts > 0, y, x)


@converts("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = broadcast_arrays(x, mask)
    places = clip(cumulative_sum(reshape(mask, x.size).astype(int64)) - 1, 0)
    return where(mask, reshape(take(source, places), x.shape), x) if source.size else x


@converts("repeat_interleave.self_int repeat_interleave.self_Tensor")
def _repeat(x: Tensor, repeats: Any, dim: int | None = None, *, output_size: Any = None) -> Tensor:
    return repeat(x, repeats, axis=dim)


@converts("repeat_interleave.Tensor")
def _repeated_places(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        return repeat(arange(len(repeats)), repeats)
    return searchsorted(cumulative_sum(repeats), arange(output_size), side="right")


@converts("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    sequence: Tensor,
    x: Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    sequence = sequence if sorter is None else _gather(sequence, -1, sorter)
    right = right or side == "right"
    if sequence.ndim == 1 or not isinstance(x, Tensor):
        return searchsorted(sequence, x, side="right" if right else "left")
    bounds, x = sequence[..., None, :], x[..., None]
    return (bounds <= x if right else bounds < x).sum(-1)


converts("bucketize.Tensor")(lambda x, bounds, **options: _searchsorted(bounds, x, **options))


@converts("histc")
def _histogram(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    x = reshape(apply(ops.without_derivative, x), x.size)
    if min == max:
        is_flat = x.min() == x.max()
        min, max = where(is_flat, x.min() - 1, x.min()), where(is_flat, x.max() + 1, x.max())
    places = clip(floor((x - min) * bins / (max - min)), 0, bins - 1).astype(int64)
    is_inside = (x >= min) & (x <= max)
    return scattered(zeros(bins, dtype=int64), [places], is_inside.astype(int64), "add")


@converts("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    weights = ones(x.shape, dtype=int64) if weights is None else weights
    size = max(minlength, int(x.max()) + 1 if x.size else 0)
    return scattered(zeros(size, dtype=weights.dtype), [x], weights, "add")


def _is_plain_bag(
    weight: Any, indices: Any, offsets: Any, by_frequency: bool = False, *_: Any
) -> bool:
    return not by_frequency


@converts("_embedding_bag _embedding_bag_forward_only", only_if=_is_plain_bag)
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Tensor | None]:
    """The other results serve only PyTorch's backward pass."""
    count, rows = offsets.shape[0] - include_last_offset, _embedding(weight, indices)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    bags = searchsorted(offsets.astype(int64), arange(indices.shape[0]), side="right") - 1
    bags = where(indices == padding_idx, count, bags)  # An extra bag takes what is left out.
    totals = zeros((count + 1, weight.shape[1]), dtype=weight.dtype)
    places = broadcast_to(bags[:, None], rows.shape)
    y = _scatter_reduce(totals, 0, places, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return [y[:count], None, None, None]
