import math
from collections.abc import Sequence

from pullback._graph.ops import composite
from pullback._graph.sizes import larger
from pullback._graph.types import Shape
from pullback._tensor.applying import apply
from pullback._tensor.creation import zeros_like
from pullback._tensor.elementwise import erf, exp, sqrt, where
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.rules.elementwise import chain, slopes
from pullback._transforms.autodiff.table import joint_vjp_of, vjp_of

slopes(composite.sigmoid, lambda y, x: y * (1 - y))
slopes(composite.safe_sqrt, lambda y, x: where(y == 0, 0, 0.5 / y))
slopes(composite.softplus, lambda y, x: apply(composite.sigmoid, x))


@vjp_of(composite.gelu)
def _gelu(seed: Tensor, y: Tensor, x: Tensor, *, approximate: bool) -> Tensor:
    # The gate's factors are in the other order, so it is made again, which beats keeping it.
    if approximate:
        linear, cubic = composite.GELU_LINEAR, composite.GELU_CUBIC * (x * x)
        gate = apply(composite.sigmoid, (linear + cubic) * x)
        density = chain(gate * (1 - gate), linear + 3 * cubic)
    else:
        gate = 0.5 + 0.5 * erf(math.sqrt(0.5) * x)
        density = exp(-0.5 * (x * x)) * (1 / math.sqrt(math.tau))
    return chain(seed, gate + x * density)


@joint_vjp_of(composite.normalize)
def _normalize(
    seeds: Sequence[Tensor | None],
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    *,
    axes: Shape,
    centred: bool,
    eps: float,
) -> dict[int, Tensor]:
    """At most two sums, and then one pass that writes the cotangent."""
    (seed, mean_seed, variance_seed), (y, mean, variance), (x,) = seeds, results, inputs
    share = 1 / larger(1, math.prod(x.shape[axis] for axis in axes))
    cotangent = zeros_like(x)
    if seed is not None:
        along = y * (chain(seed, y).sum(axes, keepdims=True) * share)
        if centred:
            along = along + seed.sum(axes, keepdims=True) * share
        cotangent = (seed - along) * (1 / sqrt(variance + eps))
    if mean_seed is not None and centred:
        cotangent = cotangent + mean_seed * share
    if variance_seed is not None:
        cotangent = cotangent + chain(variance_seed * (2 * share), x - mean)
    return {0: cotangent}
