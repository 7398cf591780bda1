"""The activation that has a parameter."""

from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import as_float, constant, full
from pullback._tensor.elementwise import where
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import as_number, require_axes, require_channels
from pullback.nn._deferred import Deferred
from pullback.nn._module import Module


class PReLU(Module):
    """`leaky_relu` with a learnt slope: one for all, or one for each channel of the last axis."""

    def __init__(self, num_parameters: int | None = 1, init: float = 0.25) -> None:
        self.init = as_number(init, "init")
        self.weight: Tensor | Deferred = Deferred((None,))
        if num_parameters is not None:
            self._size(as_integer(num_parameters, "num_parameters", least=1))

    @property
    def num_parameters(self) -> int | None:
        return len(self.weight) if isinstance(self.weight, Tensor) else None

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_float(x)
        if self.num_parameters == 1:
            slope = self._size(1).reshape(())
        else:
            require_axes(self, x, 2)
            require_channels(self, x, self.num_parameters)
            slope = self._size(x.shape[-1])
        return where(x > constant(0, x.dtype), x, x * slope)

    def _size(self, count: int) -> Tensor:
        if isinstance(self.weight, Deferred):
            self.weight = self.weight.initialised(lambda: full(count, self.init))
        return self.weight
