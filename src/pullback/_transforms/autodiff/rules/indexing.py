from pullback._graph import ops
from pullback._graph.types import int64
from pullback._tensor.applying import apply
from pullback._tensor.creation import zeros, zeros_like
from pullback._tensor.elementwise import where
from pullback._tensor.shape import reshape
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import vjp_of, without_slope

without_slope(ops.checked_index)


@vjp_of(ops.gather)
def _gather(seed: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return apply(ops.scatter_add, zeros_like(x), indices, seed)


@vjp_of(ops.scatter_add, 0)
def _added_to(seed: Tensor, *values: Tensor) -> Tensor:
    return seed


@vjp_of(ops.scatter_add, 2)
def _added(seed: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return apply(ops.gather, seed, indices)


@vjp_of(ops.scatter, 0)
def _overwritten(seed: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return apply(ops.scatter, seed, indices, zeros_like(updates))


@vjp_of(ops.scatter, 2)
def _written(seed: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    # Of the updates to one row, only the last has any effect.
    order = apply(ops.iota, shape=indices.shape)
    last = apply(ops.scatter, zeros(x.shape[:1], dtype=int64), indices, order)
    wins = reshape(apply(ops.gather, last, indices) == order, indices.shape + (1,) * (x.ndim - 1))
    return where(wins, apply(ops.gather, seed, indices), 0)
