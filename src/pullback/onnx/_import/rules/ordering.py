"""Running totals, and ops that sort."""

import functools
from collections.abc import Callable

import numpy as np

from pullback._graph.types import Array, int64
from pullback._importing.indexing import sliced
from pullback._importing.values import Value, tensor_of
from pullback._tensor.cumulative import cumulative_prod, cumulative_sum
from pullback._tensor.indexing import take
from pullback._tensor.ordering import top_k
from pullback._tensor.shape import flip
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.table import imports


def _running(
    total: Callable[..., Tensor], x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    x = flip(x, axis=axis) if reverse else x
    y = total(x, axis=axis, dtype=x.dtype, include_initial=bool(exclusive))
    y = sliced(y, [axis], [slice(x.shape[axis])])
    return flip(y, axis=axis) if reverse else y


imports("CumSum")(functools.partial(_running, cumulative_sum))
imports("CumProd")(functools.partial(_running, cumulative_prod))


@imports("TopK")
def _top(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    return list(top_k(x, k, axis=axis, mode="largest" if largest else "smallest"))


@imports("Unique")
def _unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    _, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    numbers = [first[order], np.argsort(order)[inverse.ravel()], counts[order]]
    return [take(tensor_of(x), first[order], axis=axis), *[n.astype(int64) for n in numbers]]
