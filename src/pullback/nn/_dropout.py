"""Layers that add noise in training."""

from typing import ClassVar

from pullback import random
from pullback._graph.types import Shape
from pullback._tensor.creation import as_float, constant
from pullback._tensor.elementwise import where
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._activations import SELU_ALPHA, SELU_SCALE
from pullback.nn._arguments import as_number
from pullback.nn._module import Module
from pullback.nn._windows import require_rank


class Dropout(Module):
    """In training, zero each element with probability `p`, and divide the rest by `1 - p`.

    Changing `p` compiles nothing, except to or from 0, where the layer is left out of the program.
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = as_number(p, "The probability p", 0, 1)

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_float(x)
        if not self.training or self.p == 0:
            return x
        return dropped(x, self.p, x.shape)


def dropped(x: Tensor, p: float, draws: Shape) -> Tensor:
    scale = 1 / (1 - p) if p < 1 else 0.0
    return where(random.bernoulli(1.0 - p, draws), x * scale, constant(0, x.dtype))


class _ChannelDropout(Dropout):
    _rank: ClassVar[int]

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_float(x)
        require_rank(x, type(self).__name__, self._rank)
        if not self.training or self.p == 0:
            return x
        return dropped(x, self.p, (x.shape[0], *[1] * self._rank, x.shape[-1]))


class Dropout1d(_ChannelDropout):
    """`Dropout2d` for `(batch, length, channels)`."""

    _rank = 1


class Dropout2d(_ChannelDropout):
    """`Dropout` of whole channels of each sample of `(batch, height, width, channels)`."""

    _rank = 2


class Dropout3d(_ChannelDropout):
    """`Dropout2d` for `(batch, depth, height, width, channels)`."""

    _rank = 3


class DropPath(Dropout):
    """`Dropout` of whole samples. On a residual branch it is stochastic depth."""

    def __init__(self, p: float = 0.0) -> None:
        super().__init__(p)

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_float(x)
        if not self.training or self.p == 0:
            return x
        return dropped(x, self.p, x.shape[:1] + (1,) * (x.ndim - 1))


class AlphaDropout(Module):
    """Dropout for `selu`: it keeps a mean of zero and a variance of one.

    A dropped element takes `selu`'s lowest value, and then all are scaled and shifted.
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = as_number(p, "The probability p", 0, 1)

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x, lowest = as_float(x), -SELU_ALPHA * SELU_SCALE
        if not self.training or self.p == 0:
            return x
        scale = ((1 - self.p) * (1 + self.p * lowest**2)) ** -0.5 if self.p < 1 else 0.0
        x = where(random.bernoulli(1.0 - self.p, x.shape), x, constant(lowest, x.dtype))
        return (x - self.p * lowest) * scale


class GaussianNoise(Module):
    """In training, add normal noise whose standard deviation is `std`."""

    def __init__(self, std: float) -> None:
        self.std = as_number(std, "std", least=0)

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_float(x)
        return x + random.normal(x.shape, std=self.std, dtype=x.dtype) if self.training else x
