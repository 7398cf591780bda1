"""Parameters whose shapes may not be known until a layer's first input arrives."""

import math
from collections.abc import Callable

from pullback import random
from pullback._graph.types import Shape
from pullback._tensor import generator, pending
from pullback._tensor.context import context
from pullback._tensor.tensor import Tensor


class Deferred:
    """A parameter to be. Its key is drawn now, so its values do not depend on when it is sized."""

    def __init__(self) -> None:
        self.key = int(generator.current.generator.next_key())
        self.frozen = False

    def initialised(self, draw: Callable[[], Tensor]) -> Tensor:
        """Return `draw()`, computed at once and outside of every trace and derivative."""
        with context.changed(trace=None, tapes=()), generator.keyed(self.key):
            tensor = draw()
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
