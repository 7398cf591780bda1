"""Layers that only change a shape."""

import math

from pullback._errors import ShapeError
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import as_tensor
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._module import Module


class Flatten(Module):
    """Join the axes from `start_dim` to `end_dim` into one: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        start, stop = as_axis(self.start_dim, x.shape), as_axis(self.end_dim, x.shape) + 1
        if start >= stop:
            raise ShapeError(
                f"Cannot flatten axes {self.start_dim} to {self.end_dim} of {x.shape}."
            )
        return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))
