"""Random numbers, which come from Pullback's generator."""

import math
from typing import Any

from pullback import random
from pullback._graph.types import Dtype
from pullback._pytorch.table import Ints, Number, converts
from pullback._tensor.creation import constant
from pullback._tensor.elementwise import log, log1p, where
from pullback._tensor.ordering import top_k
from pullback._tensor.shape import broadcast_to
from pullback._tensor.tensor import Tensor


def _shape(like: Tensor | Ints) -> Any:
    return like.shape if isinstance(like, Tensor) else like


@converts("native_dropout", "elements", is_random=True)
def _dropout_with_mask(x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    if train is False or not p:
        return [x, constant(1, x.dtype, x.shape)]
    kept, scale = random.bernoulli(1.0 - p, x.shape), 1 / (1 - p) if p < 1 else 0.0
    return [where(kept, x * scale, constant(0, x.dtype)), kept]


@converts("dropout", "elements", is_random=True)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _dropout_with_mask(x, p, train)[0]


@converts("rand rand_like uniform", is_random=True)
def _uniform(like: Tensor | Ints, low: float = 0.0, high: float = 1.0, *, dtype: Dtype) -> Tensor:
    return random.uniform(_shape(like), low, high, dtype=dtype)


@converts("randn randn_like normal_functional", is_random=True)
def _normal(like: Tensor | Ints, mean: float = 0.0, std: float = 1.0, *, dtype: Dtype) -> Tensor:
    return random.normal(_shape(like), mean, std, dtype=dtype)


@converts("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", is_random=True)
def _normal_around(mean: Number, std: Number = 1.0, *, dtype: Dtype) -> Tensor:
    both: Any = mean + std
    return mean + std * random.normal(both.shape, dtype=dtype)


@converts("normal.float_float", is_random=True)
def _normal_of_size(mean: float, std: float, size: Ints, *, dtype: Dtype) -> Tensor:
    return random.normal(size, mean, std, dtype=dtype)


@converts("bernoulli bernoulli.p bernoulli.Tensor", is_random=True)
def _bernoulli(x: Tensor, p: Number | None = None) -> Tensor:
    return random.bernoulli(x if p is None else p, x.shape)


@converts("exponential", is_random=True)
def _exponential(x: Tensor, lambd: float = 1.0) -> Tensor:
    # A Gumbel draw takes the logarithm of this, so it is never zero.
    return -log1p(-random.uniform(x.shape, 2.0**-24, 1.0)) / lambd


converts("_standard_gamma", is_random=True)(lambda alpha: random.gamma(alpha, alpha.shape))
converts("poisson", is_random=True)(lambda rate: random.poisson(rate, rate.shape))


@converts("randint", is_random=True)
def _integers_below(high: int, size: Ints) -> Tensor:
    return random.integers(0, high, size)


@converts("randint.low", is_random=True)
def _integers(low: int, high: int, size: Ints) -> Tensor:
    return random.integers(low, high, size)


@converts("randint_like randint_like.low_dtype", is_random=True)
def _integers_like(x: Tensor, *bounds: int) -> Tensor:
    return random.integers(bounds[0] if bounds[1:] else 0, bounds[-1], x.shape)


@converts("randperm", is_random=True)
def _permutation(n: int) -> Tensor:
    return random.permutation(n)


@converts("multinomial", is_random=True)
def _multinomial(x: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    if replacement:
        shape = (*x.shape[:-1], num_samples, x.shape[-1])
        return random.categorical(broadcast_to(log(x)[..., None, :], shape))
    return top_k(where(x > 0, x / _exponential(x), -math.inf), num_samples)[1]
