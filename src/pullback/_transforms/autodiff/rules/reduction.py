from pullback._graph import ops
from pullback._graph.types import Shape
from pullback._tensor.creation import astype, widened
from pullback._tensor.elementwise import exp, isnan, where
from pullback._tensor.reduction import sum
from pullback._tensor.shape import broadcast_to, expand_dims
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.rules.elementwise import chain
from pullback._transforms.autodiff.table import vjp_of, without_slope

without_slope(ops.argmax)


@vjp_of(ops.sum)
def _sum(seed: Tensor, y: Tensor, x: Tensor, *, axes: Shape) -> Tensor:
    return broadcast_to(expand_dims(seed, axes), x.shape)


@vjp_of(ops.max)
@vjp_of(ops.min)
def _extreme(seed: Tensor, y: Tensor, x: Tensor, *, axes: Shape) -> Tensor:
    ties = (x == expand_dims(y, axes)) | isnan(x)
    seed = widened(seed)  # float16 cannot count many ties.
    share = astype(seed / sum(ties, axis=axes, dtype=seed.dtype), x.dtype, copy=False)
    return where(ties, expand_dims(share, axes), 0)


@vjp_of(ops.softmax)
def _softmax(seed: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return chain(seed - sum(chain(seed, y), axis=axis, keepdims=True), y)


@vjp_of(ops.log_softmax)
def _log_softmax(seed: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return seed - chain(sum(seed, axis=axis, keepdims=True), exp(y))
