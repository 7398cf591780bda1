"""Muon (Jordan et al., 2024)."""

import math
from collections.abc import Callable
from typing import Any

from pullback._base.errors import ArgumentError
from pullback._graph.types import Shape, is_complex
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import astype
from pullback._tensor.elementwise import maximum
from pullback._tensor.tensor import Tensor
from pullback.optim._adam import AdamW, Betas
from pullback.optim._norms import norm
from pullback.optim._optimizer import Optimizer
from pullback.optim._settings import Groups, Setting, named_betas

# By the name that PyTorch gives it, a factor for the rate of a matrix of `(inputs, outputs)`.
_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda inputs, outputs: math.sqrt(max(1, outputs / inputs)),
    "match_rms_adamw": lambda inputs, outputs: 0.2 * math.sqrt(max(inputs, outputs)),
}


class Muon(AdamW):
    """Momentum in which each matrix's update is orthogonalised by Newton-Schulz iteration.

    Give it the whole model. A convolution's weight is treated as a matrix of shape
    `(all other axes, out)`. Vectors and scalars are updated by AdamW, with `betas` and `eps`. So is
    a group that sets `orthogonalize` to False, which suits embeddings and output heads.

    With `adjust_lr_fn="match_rms_adamw"`, one rate suits both kinds of parameter. Orthogonalisation
    uses at least float32, where PyTorch uses bfloat16.
    """

    _switches = ("amsgrad", "nesterov", "ns_steps", "adjust_lr_fn", "orthogonalize")

    def __init__(
        self,
        lr: Setting = 1e-3,
        weight_decay: Setting = 0.1,
        momentum: Setting = 0.95,
        nesterov: bool = True,
        *,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        orthogonalize: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        groups: Groups | None = None,
    ) -> None:
        Optimizer.__init__(
            self,
            groups,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            orthogonalize=orthogonalize,
            **named_betas(betas),
            eps=eps,
            amsgrad=False,
        )
        self._state_shapes(self, ())  # It checks the switches.

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        as_integer(settings.ns_steps, "ns_steps", least=0)
        _adjustment(settings)
        is_matrix = _is_matrix(settings, shape)
        return {"velocity": shape} if is_matrix else super()._state_shapes(settings, shape)

    def _mixes_rows(self, settings: Any) -> str | None:
        return "orthogonalize" if settings.orthogonalize else None

    def _prepare(self, path: str, parameter: Tensor, settings: Any) -> None:
        if is_complex(parameter.dtype) and settings.orthogonalize:
            raise ArgumentError(
                f"Muon does not orthogonalize complex parameters, such as {path!r}.",
                hint=f"Pass groups={{{path!r}: {{'orthogonalize': False}}}}.",
            )
        super()._prepare(path, parameter, settings)

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Any:
        if not _is_matrix(settings, parameter.shape):
            return super()._advance(settings, state, parameter, grad)
        momentum, fresh = settings.momentum, (1 - settings.momentum) * grad
        state.velocity = momentum * state.velocity + fresh
        direction = momentum * state.velocity + fresh if settings.nesterov else state.velocity
        matrix = _orthogonalized(direction.reshape(-1, grad.shape[-1]), settings.ns_steps)
        step = matrix.reshape(grad.shape) * _adjustment(settings)(*matrix.shape)
        return -(step + self._decay(settings, parameter)) * settings.lr


def _adjustment(settings: Any) -> Callable[[int, int], float]:
    if (name := settings.adjust_lr_fn or "original") not in _ADJUSTMENTS:
        raise ArgumentError(f"adjust_lr_fn must be one of {[*_ADJUSTMENTS]}, not {name!r}.")
    return _ADJUSTMENTS[name]


def _is_matrix(settings: Any, shape: Shape) -> bool:
    return bool(settings.orthogonalize) and len(shape) > 1 and 0 not in shape


def _orthogonalized(x: Tensor, steps: int) -> Tensor:
    """Newton-Schulz steps, with the authors' quintic: it rises steeply, and stays near 1."""
    if x.shape[0] > x.shape[1]:  # The Gram matrix of the shorter side is the cheaper.
        return _orthogonalized(x.T, steps).T
    x = x / astype(maximum(norm([x]), 1e-7), x.dtype)
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * (gram @ gram) - 4.775 * gram) @ x
    return x
