"""Adam (Kingma and Ba, 2015)."""

from typing import Any

from pullback._errors import ArgumentError
from pullback._graph.types import Shape
from pullback._tensor.elementwise import sqrt
from pullback._tensor.tensor import Tensor
from pullback.optim._optimizer import Optimizer, Setting


class Adam(Optimizer):
    """Steps along the gradient's running mean, divided by its running root mean square.

    Steps are counted for each parameter, so one that is unfrozen late starts afresh.
    """

    beta1: Setting
    beta2: Setting

    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: tuple[Setting, Setting] = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.0,
    ) -> None:
        self.betas = betas
        super().__init__(lr=lr, beta1=betas[0], beta2=betas[1], eps=eps, weight_decay=weight_decay)

    @property
    def betas(self) -> tuple[Setting, Setting]:
        return self.beta1, self.beta2

    @betas.setter
    def betas(self, betas: tuple[Setting, Setting]) -> None:
        is_pair = isinstance(betas, tuple | list) and len(betas) == 2
        if not is_pair or any(isinstance(beta, int | float) and beta >= 1 for beta in betas):
            raise ArgumentError(f"betas must be two numbers below 1, not {betas}.")
        self.beta1, self.beta2 = betas

    def _state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"steps": (), "mean": shape, "mean_square": shape}

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Tensor:
        beta1, beta2 = settings.beta1, settings.beta2
        state.steps = state.steps + 1
        rate, scale = settings.lr / (beta1**state.steps - 1), 1 / (1 - beta2**state.steps)
        grad = self._with_decay(settings, parameter, grad)
        state.mean = beta1 * state.mean + (1 - beta1) * grad
        state.mean_square = beta2 * state.mean_square + (1 - beta2) * grad * grad
        change: Tensor = rate * state.mean / (sqrt(scale * state.mean_square) + settings.eps)
        return change
