"""Layers that add noise in training."""

from pullback import random
from pullback._errors import ArgumentError
from pullback._tensor.creation import as_float, constant
from pullback._tensor.elementwise import where
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._module import Module


class Dropout(Module):
    """In training, zero each element with probability `p`, and divide the rest by `1 - p`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ArgumentError(f"A probability must be from 0 to 1, not {p}.")
        self.p = p

    def __call__(self, x: Operand) -> Tensor:
        x = as_float(x)
        if not self.training:
            return x
        scale = 1 / (1 - self.p) if self.p < 1 else 0.0
        return where(random.bernoulli(1.0 - self.p, x.shape), x * scale, constant(0, x.dtype))

    def _settings(self) -> str:
        return str(self.p)
