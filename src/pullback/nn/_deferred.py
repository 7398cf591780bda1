"""Parameters whose shapes may not be known until a layer's first input arrives."""

import math
from collections.abc import Callable
from typing import TypeAlias

from pullback import random
from pullback._graph.types import Shape
from pullback._tensor import generator, pending
from pullback._tensor.context import context
from pullback._tensor.tensor import Tensor

Pattern: TypeAlias = tuple[int | None, ...]


class Deferred:
    """A parameter to be. Its key is drawn now, so its values do not depend on when it is sized.

    `shape` is what is known already, with None for each size to come. Loading checks against it.
    """

    shape: Pattern | None = None
    is_buffer = False

    def __init__(self, shape: Pattern | None = None, *, is_buffer: bool = False) -> None:
        self.key = int(generator.current.generator.next_key())
        self.shape, self.is_buffer, self.frozen = shape, is_buffer, False

    def initialised(self, draw: Callable[[], Tensor]) -> Tensor:
        """Return `draw()`, computed at once and outside of every trace and derivative."""
        from pullback.nn._module import Buffer

        with context.changed(trace=None, tapes=()), generator.keyed(self.key):
            tensor = Buffer(draw()) if self.is_buffer else draw()
            pending.read(tensor)
        tensor._frozen = self.frozen
        return tensor

    def __repr__(self) -> str:
        return "<a parameter that is sized at first use>"


def sized(parameter: Tensor | Deferred, shape: Shape, fan_in: int) -> Tensor:
    """Return a parameter, first drawing it as PyTorch does if it is deferred."""
    if isinstance(parameter, Tensor):
        return parameter
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    return parameter.initialised(lambda: random.uniform(shape, -bound, bound))
