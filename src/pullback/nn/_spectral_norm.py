"""Spectral normalisation (Miyato et al., 2018)."""

from typing import Any

from pullback import random
from pullback._base.errors import ArgumentError
from pullback._graph import ops
from pullback._tensor.applying import apply, beside
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import astype, widened
from pullback._tensor.elementwise import maximum
from pullback._tensor.following import followed
from pullback._tensor.tensor import Tensor
from pullback.nn._arguments import as_number
from pullback.nn._deferred import Deferred
from pullback.nn._module import Module
from pullback.nn._similarity import normalize

_FIRST_ITERATIONS = 15


class SpectralNorm(Module):
    """Call `layer` with its weight divided by that weight's largest singular value.

    The weight counts as a matrix of `(all the rest, out)`. Each call in training mode improves the
    estimate by `n_power_iterations`, whose vectors are the buffers `u` and `v`.

    The layer must know its input size, and the paths of its tensors gain the prefix `layer.`.
    """

    def __init__(
        self, layer: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12
    ) -> None:
        self.layer, self.name, self.eps = layer, name, as_number(eps, "eps", least=0)
        self.n_power_iterations = as_integer(n_power_iterations, "n_power_iterations", least=1)
        weight = vars(layer).get(name) if isinstance(layer, Module) else None
        if not isinstance(weight, Tensor) or weight.ndim < 2:
            raise ArgumentError(
                f"SpectralNorm needs a layer whose {name!r} is a matrix or a kernel, and this "
                f"{type(layer).__name__} has none.",
                hint="Give the layer its input size." * isinstance(weight, Deferred),
            )
        matrix = _matrix(weight)

        def draw() -> Tensor:
            v = beside(random.normal(len(matrix), dtype=matrix.dtype), matrix)
            return _iterated(matrix, v, _FIRST_ITERATIONS, self.eps)[1]

        self.v = Deferred(is_buffer=True).initialised(draw)
        self.u = Deferred(is_buffer=True).initialised(
            lambda: _iterated(matrix, self.v, 1, self.eps)[0]
        )

    @property
    def weight(self) -> Tensor:
        """The normalised weight, by the estimate so far."""
        return _divided(vars(self.layer)[self.name], self.u, self.v, self.eps)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            matrix = _matrix(vars(self.layer)[self.name])
            self.u, self.v = _iterated(matrix, self.v, self.n_power_iterations, self.eps)
        twin = self.layer._shallow_copy()
        vars(twin)[self.name] = self.weight
        return twin(*args, **kwargs)


def _matrix(weight: Tensor) -> Tensor:
    return widened(weight).reshape(-1, weight.shape[-1])


@followed
def _iterated(matrix: Tensor, v: Tensor, count: int, eps: float) -> tuple[Tensor, Tensor]:
    """The products are written as sums, which mixed precision does not narrow."""
    matrix = apply(ops.without_derivative, matrix)
    for _ in range(count):
        u = normalize((matrix * v[:, None]).sum(0), eps=eps)
        # A matrix of zeros must not leave a vector of zeros, from which no iteration recovers.
        v = normalize((matrix * u).sum(1) + v * (u == 0).all(), eps=eps)
    return u, v


@followed
def _divided(weight: Tensor, u: Tensor, v: Tensor, eps: float) -> Tensor:
    largest = ((_matrix(weight) * u).sum(1) * v).sum()
    return astype(widened(weight) / maximum(largest, eps), weight.dtype)
