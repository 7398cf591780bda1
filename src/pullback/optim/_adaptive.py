"""Optimizers that divide each gradient by a measure of the ones before it."""

from typing import Any

from pullback._graph.types import Shape
from pullback._tensor.elementwise import maximum, sqrt
from pullback._tensor.tensor import Tensor
from pullback.optim._optimizer import Optimizer
from pullback.optim._settings import Groups, Setting


class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square, or its deviation if `centered`."""

    _switches, _optional = ("centered",), ("momentum",)

    def __init__(
        self,
        lr: Setting = 1e-2,
        alpha: Setting = 0.99,
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        momentum: Setting = 0.0,
        centered: bool = False,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            groups,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        kept = {"mean": settings.centered, "velocity": settings.momentum is not None}
        return {"mean_square": shape} | {name: shape for name in kept if kept[name]}

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Any:
        alpha, grad = settings.alpha, grad + self._decay(settings, parameter)
        state.mean_square = spread = alpha * state.mean_square + (1 - alpha) * grad * grad
        if settings.centered:
            state.mean = alpha * state.mean + (1 - alpha) * grad
            spread = maximum(spread - state.mean * state.mean, 0)  # Rounding can make it negative.
        step = grad / (sqrt(spread) + settings.eps)
        if settings.momentum is not None:
            state.velocity = step = step + settings.momentum * state.velocity
        return -step * settings.lr


class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of all its squares (Duchi et al., 2011)."""

    def __init__(
        self,
        lr: Setting = 1e-2,
        lr_decay: Setting = 0.0,
        weight_decay: Setting = 0.0,
        initial_accumulator_value: Setting = 0.0,
        eps: Setting = 1e-10,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            groups,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        return {"steps": (), "squares": shape}

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Any:
        grad = grad + self._decay(settings, parameter)
        rate = -settings.lr / (1 + state.steps * settings.lr_decay)
        state.steps, state.squares = state.steps + 1, state.squares + grad * grad
        size = sqrt(state.squares + settings.initial_accumulator_value) + settings.eps
        return grad * rate / size


class Adadelta(Optimizer):
    """Scales the gradient by the ratio of recent steps to recent gradients (Zeiler, 2012)."""

    def __init__(
        self,
        lr: Setting = 1.0,
        rho: Setting = 0.9,
        eps: Setting = 1e-6,
        weight_decay: Setting = 0.0,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(groups, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        return {"mean_square": shape, "step_square": shape}

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Any:
        rho, eps, grad = settings.rho, settings.eps, grad + self._decay(settings, parameter)
        state.mean_square = rho * state.mean_square + (1 - rho) * grad * grad
        step = grad * sqrt((state.step_square + eps) / (state.mean_square + eps))
        state.step_square = rho * state.step_square + (1 - rho) * step * step
        return -step * settings.lr
