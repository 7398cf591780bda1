"""Adam (Kingma and Ba, 2015) and its variants."""

from typing import Any, ClassVar

from pullback._graph.types import Shape, float64
from pullback._tensor.creation import astype
from pullback._tensor.elementwise import abs, maximum, sqrt, where
from pullback._tensor.tensor import Tensor
from pullback.optim._optimizer import Optimizer
from pullback.optim._settings import Groups, Setting, named_betas, value_of

Betas = tuple[Setting, Setting]


class _Moments(Optimizer):
    """Steps along the gradient's running mean, divided by some measure of its size.

    Steps are counted for each parameter, so one that is unfrozen late starts afresh.
    """

    beta1: Setting
    beta2: Setting
    _decouples_decay: ClassVar[bool] = False

    @property
    def betas(self) -> Betas:
        return self.beta1, self.beta2

    @betas.setter
    def betas(self, betas: Betas) -> None:
        for name, beta in named_betas(betas).items():
            if isinstance(beta, int | float):
                value_of(name, beta, 0)
        self.beta1, self.beta2 = betas

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        return {"steps": (), "mean": shape, "mean_square": shape}

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Any:
        decay = self._decay(settings, parameter)
        grad = grad if self._decouples_decay else grad + decay
        state.steps = state.steps + 1
        state.mean = settings.beta1 * state.mean + (1 - settings.beta1) * grad
        rate = settings.lr / (settings.beta1**state.steps - 1)
        change = rate * state.mean / self._size(settings, state, grad)
        return change - decay * settings.lr if self._decouples_decay else change

    def _size(self, settings: Any, state: Any, grad: Tensor) -> Any:
        raise NotImplementedError


class Adam(_Moments):
    """Adam: divides the gradient's moving average by its moving root mean square.

    With `amsgrad` (Reddi, Kale and Kumar, 2018), it divides by the largest such value so far.
    """

    _switches: ClassVar[tuple[str, ...]] = ("amsgrad",)

    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        amsgrad: bool = False,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            groups, lr=lr, **named_betas(betas), eps=eps, weight_decay=weight_decay, amsgrad=amsgrad
        )

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        return super()._state_shapes(settings, shape) | (
            {"peak": shape} if settings.amsgrad else {}
        )

    def _size(self, settings: Any, state: Any, grad: Tensor) -> Any:
        beta2 = settings.beta2
        state.mean_square = square = beta2 * state.mean_square + (1 - beta2) * grad * grad
        if settings.amsgrad:
            state.peak = square = maximum(state.peak, square)
        return sqrt(1 / (1 - beta2**state.steps) * square) + settings.eps


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    _decouples_decay = True

    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.01,
        amsgrad: bool = False,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, groups=groups)


class Adamax(_Moments):
    """Adam with a decaying maximum of the gradient's magnitude in place of its root mean square."""

    def __init__(
        self,
        lr: Setting = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(groups, lr=lr, **named_betas(betas), eps=eps, weight_decay=weight_decay)

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        return {"steps": (), "mean": shape, "peak": shape}

    def _size(self, settings: Any, state: Any, grad: Tensor) -> Any:
        state.peak = maximum(settings.beta2 * state.peak, abs(grad) + settings.eps)
        return state.peak


class RAdam(_Moments):
    """Rectified Adam, which limits early steps, while its variance is high (Liu et al., 2020)."""

    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(groups, lr=lr, **named_betas(betas), eps=eps, weight_decay=weight_decay)

    def _size(self, settings: Any, state: Any, grad: Tensor) -> Any:
        state.mean_square = settings.beta2 * state.mean_square + (1 - settings.beta2) * grad * grad
        # `count` is a small difference of large numbers, which float32 would lose.
        beta2 = astype(settings.beta2, float64)
        faded, most = beta2**state.steps, 2 / (1 - beta2) - 1
        count = most - 2 * state.steps * faded / (1 - faded)
        trust = (count - 4) * (count - 2) * most / ((most - 4) * (most - 2) * count)
        scale = astype(1 / sqrt(trust * (1 - faded)), grad.dtype)
        return where(count > 5, scale * (sqrt(state.mean_square) + settings.eps), 1)
