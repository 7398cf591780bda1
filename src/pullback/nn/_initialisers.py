"""Random starting values for weights of shape `(*kernel, inputs, outputs)`."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from pullback import random
from pullback._base.errors import ShapeError
from pullback._graph.types import Shape
from pullback._tensor.arguments import as_shape
from pullback._tensor.creation import asarray
from pullback._tensor.elementwise import where
from pullback._tensor.tensor import Tensor
from pullback.nn._arguments import as_number

Initialiser: TypeAlias = Callable[[Shape], Tensor]


def glorot_uniform(shape: Any, gain: float = 1.0) -> Tensor:
    """Uniform, with a variance of `gain ** 2 * 2 / (fan_in + fan_out)`. Also called Xavier's."""
    return _uniform(shape, _std(gain, 2, sum(_fans(shape))))


def glorot_normal(shape: Any, gain: float = 1.0) -> Tensor:
    """Normal, with a variance of `gain ** 2 * 2 / (fan_in + fan_out)`."""
    return random.normal(shape, std=_std(gain, 2, sum(_fans(shape))))


def he_uniform(shape: Any, gain: float = 1.0) -> Tensor:
    """Uniform, with a variance of `gain ** 2 * 2 / fan_in`. Also called Kaiming's."""
    return _uniform(shape, _std(gain, 2, _fans(shape)[0]))


def he_normal(shape: Any, gain: float = 1.0) -> Tensor:
    """Normal, with a variance of `gain ** 2 * 2 / fan_in`."""
    return random.normal(shape, std=_std(gain, 2, _fans(shape)[0]))


def lecun_uniform(shape: Any, gain: float = 1.0) -> Tensor:
    """Uniform, with a variance of `gain ** 2 / fan_in`."""
    return _uniform(shape, _std(gain, 1, _fans(shape)[0]))


def lecun_normal(shape: Any, gain: float = 1.0) -> Tensor:
    """Normal, with a variance of `gain ** 2 / fan_in`."""
    return random.normal(shape, std=_std(gain, 1, _fans(shape)[0]))


def orthogonal(shape: Any, gain: float = 1.0) -> Tensor:
    """`gain` times a `(fan_in, outputs)` matrix whose columns, or fewer rows, are orthonormal."""
    shape, gain = _weight_shape(shape), as_number(gain, "gain", least=0)
    draws = random.normal((math.prod(shape[:-1]), shape[-1]))
    is_wide = draws.shape[0] < draws.shape[1]
    q, r = np.linalg.qr(np.asarray(draws.mT if is_wide else draws, np.float64))
    q = q * np.copysign(gain, np.diag(r))  # Without these signs it would not be uniform.
    return asarray((q.T if is_wide else q).reshape(shape), dtype=draws.dtype)


def truncated_normal(shape: Any, std: float = 1.0, mean: float = 0.0) -> Tensor:
    """Normal draws, each drawn again until it lies within `2 * std` of `mean`."""
    x, std = random.normal(shape), as_number(std, "std", least=0)
    while (is_outside := abs(x) > 2).any():
        x = where(is_outside, random.normal(shape), x)
    return mean + std * x


def _std(gain: float, scale: int, fan: int) -> float:
    return as_number(gain, "gain", least=0) * math.sqrt(scale / fan)


def _uniform(shape: Any, std: float) -> Tensor:
    return random.uniform(shape, -math.sqrt(3) * std, math.sqrt(3) * std)


def _fans(shape: Any) -> tuple[int, int]:
    *kernel, inputs, outputs = _weight_shape(shape)
    return max(1, math.prod(kernel) * inputs), max(1, math.prod(kernel) * outputs)


def _weight_shape(shape: Any) -> Shape:
    if len(sizes := as_shape(shape)) < 2 or min(sizes) < 0:
        raise ShapeError(f"A weight's shape is (*kernel, inputs, outputs), not {sizes}.")
    return sizes
