"""Stochastic gradient descent, and its layer-wise form."""

from typing import Any

from pullback._graph.types import Shape
from pullback._tensor.creation import astype
from pullback._tensor.elementwise import where
from pullback._tensor.tensor import Tensor
from pullback.optim._norms import norm
from pullback.optim._optimizer import Optimizer
from pullback.optim._settings import Groups, Setting


class SGD(Optimizer):
    """`velocity = momentum * velocity + grad`, then `parameter -= lr * velocity`."""

    momentum: Setting
    _switches, _optional = ("nesterov",), ("momentum",)

    def __init__(
        self,
        lr: Setting = 1e-3,
        momentum: Setting = 0.0,
        *,
        weight_decay: Setting = 0.0,
        nesterov: bool = False,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            groups, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov
        )

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        return {} if settings.momentum is None else {"velocity": shape}

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Any:
        grad = grad + self._decay(settings, parameter)
        if settings.momentum is not None:
            state.velocity = settings.momentum * state.velocity + grad
            grad = (
                grad + settings.momentum * state.velocity if settings.nesterov else state.velocity
            )
        return -grad * settings.lr


class LARS(Optimizer):
    """SGD with each tensor's step in proportion to its norm (You, Gitman and Ginsburg, 2017).

    The rate of weights `w` is `lr * trust_coefficient * |w| / (|grad| + weight_decay * |w|)`. It is
    `lr` where either norm is zero, and in a group that sets `adapt` to False.
    """

    _switches = ("adapt",)

    def __init__(
        self,
        lr: Setting = 1.0,
        momentum: Setting = 0.9,
        *,
        weight_decay: Setting = 0.0,
        trust_coefficient: Setting = 1e-3,
        adapt: bool = True,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            groups,
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            trust_coefficient=trust_coefficient,
            adapt=adapt,
        )

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        return {"velocity": shape}

    def _mixes_rows(self, settings: Any) -> str | None:
        return "adapt" if settings.adapt else None

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Any:
        rate = settings.lr
        if settings.adapt:
            size, slope = (norm([x]) for x in (parameter, grad))
            trust = settings.trust_coefficient * size / (slope + settings.weight_decay * size)
            rate = rate * astype(where((size > 0) & (slope > 0), trust, 1), grad.dtype)
        step = (grad + self._decay(settings, parameter)) * rate
        state.velocity = velocity = step + settings.momentum * state.velocity
        return -velocity
