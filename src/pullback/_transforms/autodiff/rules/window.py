from typing import Any

from pullback._graph import ops
from pullback._graph.ops import Window
from pullback._tensor.applying import apply
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import vjp_of


@vjp_of(ops.windows)
def _windows(seed: Tensor, y: Tensor, x: Tensor, *, axis: int, window: Window) -> Tensor:
    return apply(ops.overlap_add, seed, axis=axis, window=window, length=x.shape[axis])


@vjp_of(ops.overlap_add)
def _overlap_add(seed: Tensor, *values: Tensor, axis: int, window: Window, length: int) -> Tensor:
    return apply(ops.windows, seed, axis=axis, window=window)


@vjp_of(ops.max_pool)
@vjp_of(ops.max_pool_pick)
def _picked(seed: Tensor, *values: Tensor, windows: Any) -> Tensor:
    return apply(ops.max_pool_spread, seed, values[-1], windows=windows)


@vjp_of(ops.max_pool_spread)
def _spread(seed: Tensor, y: Tensor, values: Tensor, x: Tensor, *, windows: Any) -> Tensor:
    return apply(ops.max_pool_pick, seed, x, windows=windows)
