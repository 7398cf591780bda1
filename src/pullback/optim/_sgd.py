"""Stochastic gradient descent."""

from typing import Any

from pullback._graph.types import Shape
from pullback._tensor.tensor import Tensor
from pullback.optim._optimizer import Optimizer, Setting


class SGD(Optimizer):
    """`velocity = momentum * velocity + grad`, then `parameter -= lr * velocity`."""

    momentum: Setting

    def __init__(
        self,
        lr: Setting = 1e-3,
        momentum: Setting = 0.0,
        *,
        weight_decay: Setting = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(lr=lr, momentum=momentum, weight_decay=weight_decay)
        self.nesterov = nesterov

    @property
    def _has_momentum(self) -> bool:
        return not isinstance(self.momentum, int | float) or self.momentum != 0

    def _switches(self) -> tuple[Any, ...]:
        return self._has_momentum, self.nesterov

    def _state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"velocity": shape} if self._has_momentum else {}

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Tensor:
        grad = self._with_decay(settings, parameter, grad)
        if self._has_momentum:
            state.velocity = settings.momentum * state.velocity + grad
            grad = grad + settings.momentum * state.velocity if self.nesterov else state.velocity
        change: Tensor = -settings.lr * grad
        return change
