"""Draws from `pb.random`. An op with a `seed` is refused: it asks for another generator's numbers.

Each rule names `frame`, which keeps it from being computed once and for all while tracing.
"""

from pullback import random
from pullback._graph.types import Dtype
from pullback._importing.values import Value
from pullback._tensor.shape import broadcast_to
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.interpreter import Frame
from pullback.onnx._import.table import Ints, imports
from pullback.onnx._types import dtype_of

_FLOAT32, _INT32 = 1, 6


def _dtype(code: int | None, like: Value) -> Dtype:
    return like.dtype if code is None else dtype_of(code)


@imports("RandomNormal")
def _normal(
    *, frame: Frame, shape: Ints, mean: float = 0, scale: float = 1, dtype: int = _FLOAT32
) -> Tensor:
    return random.normal(tuple(shape), mean, scale, dtype=dtype_of(dtype))


@imports("RandomNormalLike")
def _normal_like(
    x: Value, *, frame: Frame, mean: float = 0, scale: float = 1, dtype: int | None = None
) -> Tensor:
    return random.normal(x.shape, mean, scale, dtype=_dtype(dtype, x))


@imports("RandomUniform")
def _uniform(
    *, frame: Frame, shape: Ints, low: float = 0, high: float = 1, dtype: int = _FLOAT32
) -> Tensor:
    return random.uniform(tuple(shape), low, high, dtype=dtype_of(dtype))


@imports("RandomUniformLike")
def _uniform_like(
    x: Value, *, frame: Frame, low: float = 0, high: float = 1, dtype: int | None = None
) -> Tensor:
    return random.uniform(x.shape, low, high, dtype=_dtype(dtype, x))


@imports("Bernoulli")
def _bernoulli(p: Tensor, *, frame: Frame, dtype: int | None = None) -> Tensor:
    """The body that ONNX gives this op is true with probability `1 - p`, against its text."""
    return random.bernoulli(p).astype(_dtype(dtype, p))


@imports("Multinomial")
def _multinomial(
    logits: Tensor, *, frame: Frame, sample_size: int = 1, dtype: int = _INT32
) -> Tensor:
    batch, classes = logits.shape
    repeated = broadcast_to(logits[:, None], (batch, sample_size, classes))
    return random.categorical(repeated).astype(dtype_of(dtype))
