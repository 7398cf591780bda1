"""Combining tensors over the ranks, inside a step's program."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback import _cluster
from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph import ops
from pullback._graph.types import HALVES, boolean, float32, float64, int64, is_inexact, uint8
from pullback._runtime.context import context
from pullback._tensor.applying import apply, from_array
from pullback._tensor.collective import reduced_in_order
from pullback._tensor.creation import as_tensor, asarray, astype, constant
from pullback._tensor.elementwise import where
from pullback._tensor.leaves import leaves
from pullback._tensor.shape import concat
from pullback._tensor.sparse import SparseGradient, distinct, placed, whole_in
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.unreached import Unreached
from pullback.distributed import _messages

_readers = whole_in(trees.readers)


def rank() -> int:
    """Return this process's number, from 0 up to `world_size()`."""
    return _cluster.rank


def world_size() -> int:
    """Return how many processes the job has."""
    return _cluster.size


def all_reduce(tree: Any, op: str = "sum", *, weight: Any = None) -> Any:
    """Return a tree with each tensor's "sum", "mean", "min" or "max" over all ranks.

    Every rank must call it, with a tree of the same shapes. Numbers and arrays in the tree become
    tensors. With `weight`, such as the length of this rank's part of a batch, the mean is weighted,
    and a rank of weight 0 adds nothing, not even a NaN. Sums and means are differentiable.
    """
    if op not in ("sum", "mean", "min", "max"):
        raise ArgumentError(f'op must be "sum", "mean", "min" or "max", not {op!r}.')
    if weight is not None and op != "mean":
        raise ArgumentError(f'Only op="mean" takes a weight, and this is {op!r}.')
    flat = trees.flatten(tree, _readers, whole=True)
    tree = flat.unflatten({n: _as_leaf(flat.values[n]) for n in flat.leaves()})
    if not leaves(tree):
        raise ArgumentTypeError(f"There are no tensors or numbers in this {type(tree).__name__}.")

    def combined(values: list[Tensor]) -> list[Tensor]:
        if op == "mean":
            return _means(values, 1 if weight is None else weight)
        return reduced([_countable(x) if op == "sum" else x for x in values], op)

    return combined_tree(tree, combined)


def combined_tree(tree: Any, combine: Callable[[list[Tensor]], list[Tensor]]) -> Any:
    """Combine a tree's tensors over the ranks. A gradient stays `Unreached` if it is so on all."""
    if _cluster.size > 1 and (tables := list(trees.walk(tree, SparseGradient).values())):
        tree = trees.replaced(
            tree, dict(zip(map(id, tables), _on_common_rows(tables), strict=True))
        )
    values = list(leaves(tree).values())
    marks = [isinstance(x, Unreached) for x in values]
    if _cluster.size > 1:
        (shared,) = reduced([asarray(marks)], "min")
        if any(marks):  # Only such a rank has anything to learn, and pays for the read.
            marks = shared.tolist()
    results = combine(values)
    found = {
        id(x): Unreached(y) if mark else _like(x, y)
        for x, y, mark in zip(values, results, marks, strict=True)
    }
    return trees.replaced(tree, found)


def _on_common_rows(gradients: list[SparseGradient]) -> list[SparseGradient]:
    """Give each gradient the rows of all ranks, so that its values combine like any tensor."""
    if context.trace is not None:
        context.trace.refuse("asks the other ranks for the sizes of their sparse gradients")
    messages = _messages.gather("sparse gradients", [len(x.rows) for x in gradients])
    sizes = list(zip(*(message.content for message in messages), strict=True))
    own = []
    for x, each in zip(gradients, sizes, strict=True):
        before, after = sum(each[: _cluster.rank]), sum(each[_cluster.rank + 1 :])
        own.append(concat([constant(0, int64, (before,)), x.rows, constant(0, int64, (after,))]))
    found = []
    for x, each, every in zip(gradients, sizes, reduced(own), strict=True):
        (rows, slots), start = distinct(every, x.count), sum(each[: _cluster.rank])
        values = placed(x.values, slots[start : start + len(x.rows)], len(rows))
        found.append(SparseGradient(rows, values, x.count))
    return found


def _like(old: Tensor, new: Tensor) -> Tensor:
    result = Tensor(new) if isinstance(old, Unreached) else type(old)(new)
    result._frozen = old._frozen
    return result


def all_gather(x: Tensor) -> Tensor:
    """Return every rank's `x`, along a new first axis."""
    is_own = np.arange(_cluster.size).reshape(-1, *[1] * x.ndim) == _cluster.rank
    return reduced([apply(ops.chain, from_array(is_own, x.dtype), x)])[0]


def reduced(values: Sequence[Tensor], kind: str = "sum") -> list[Tensor]:
    """Combine tensors in one op, which sends them in a few large buckets."""
    if _cluster.size == 1:
        return [astype(x, x.dtype) for x in values]
    carriers = {boolean: uint8} | dict.fromkeys(HALVES, float32)
    wide = [astype(x, carriers.get(x.dtype, x.dtype), copy=False) for x in values]
    results = reduced_in_order(wide, kind)
    return [astype(y, x.dtype, copy=False) for x, y in zip(values, results, strict=True)]


def _means(values: list[Tensor], weight: Any) -> list[Tensor]:
    weight = apply(ops.without_derivative, asarray(weight, dtype=float64))
    if weight.shape:
        raise ShapeError(f"A rank's weight is one number, but this has shape {weight.shape}.")
    values = [x if is_inexact(x.dtype) else astype(x, float) for x in values]
    if _cluster.size == 1:
        return reduced(values)
    wide = [astype(x, float32) if x.dtype in HALVES else x for x in values]
    total, *sums = reduced([weight, *(apply(ops.chain, astype(weight, x.dtype), x) for x in wide)])
    total = where(total == constant(0, float64), constant(1, float64), total)
    return [astype(y / astype(total, y.dtype), x.dtype) for x, y in zip(values, sums, strict=True)]


def _as_leaf(value: Any) -> Any:
    is_numeric = isinstance(value, numbers.Complex | np.ndarray | np.generic)
    return as_tensor(value) if is_numeric else value


def _countable(x: Tensor) -> Tensor:
    return astype(x, int64) if x.dtype == boolean else x
