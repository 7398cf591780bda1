from typing import Any

from pullback._graph import ops
from pullback._graph.sizes import counted
from pullback._graph.types import Shape
from pullback._tensor.applying import apply
from pullback._tensor.creation import constant, zeros_like
from pullback._tensor.shape import moveaxis, reshape
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import vjp_of, without_slope

without_slope(ops.constant, ops.size, ops.iota)


@vjp_of(ops.reshape)
def _reshape(seed: Tensor, y: Tensor, x: Tensor, *, shape: Shape) -> Tensor:
    return reshape(seed, x.shape)


@vjp_of(ops.transpose)
def _transpose(seed: Tensor, y: Tensor, x: Tensor, *, axes: Shape) -> Tensor:
    return moveaxis(seed, range(x.ndim), axes)


@vjp_of(ops.broadcast)
def _broadcast(seed: Tensor, y: Tensor, x: Tensor, *, shape: Shape) -> Tensor:
    return seed


@vjp_of(ops.slice)
def _slice(seed: Tensor, y: Tensor, x: Tensor, *, ranges: tuple[range, ...]) -> Tensor:
    return apply(ops.pad, seed, constant(0, x.dtype), ranges=ranges, shape=x.shape)


@vjp_of(ops.pad, 0)
def _padded(seed: Tensor, *values: Tensor, ranges: tuple[range, ...], shape: Shape) -> Tensor:
    return apply(ops.slice, seed, ranges=ranges)


@vjp_of(ops.pad, 1)
def _fill(seed: Tensor, y: Tensor, x: Tensor, fill: Tensor, **place: Any) -> Tensor:
    is_fill = apply(ops.pad, zeros_like(x), constant(1, x.dtype), **place)
    return apply(ops.chain, is_fill, seed)


@vjp_of(ops.concatenate, None)
def _concatenate(seed: Tensor, y: Tensor, *parts: Tensor, axis: int, input: int) -> Tensor:
    start = sum(part.shape[axis] for part in parts[:input])
    ranges = [counted(start if at == axis else 0, n) for at, n in enumerate(parts[input].shape)]
    return apply(ops.slice, seed, ranges=tuple(ranges))
