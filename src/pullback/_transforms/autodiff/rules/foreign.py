from collections.abc import Sequence
from typing import Any

from pullback._base.errors import ArgumentTypeError
from pullback._graph.ops import foreign as ops
from pullback._tensor.applying import apply_several
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import joint_vjp_of, vjp_of, with_zeros, without_slope

without_slope(ops.print)


@vjp_of(ops.named)
def _named(seed: Tensor, y: Tensor, x: Tensor, *, name: str) -> Tensor:
    return seed


@joint_vjp_of(ops.python)
def _python(
    seeds: Sequence[Tensor | None],
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    *,
    foreign: ops.Foreign,
    types: Any,
) -> dict[int, Tensor]:
    if foreign.gradient is None:
        raise ArgumentTypeError(
            f"The Python op {foreign} has no gradient.",
            hint="Give it one with `gradient=`, or pass its inputs through pb.without_derivative.",
        )
    cotangents = apply_several(
        ops.python_gradient,
        *[*with_zeros(seeds, results), *results, *inputs],
        foreign=foreign,
        results=len(results),
        wanted=tuple(wanted),
    )
    return dict(zip(wanted, cotangents, strict=True))


@joint_vjp_of(ops.python_gradient)
def _python_gradient(*values: Any, foreign: ops.Foreign, **attributes: Any) -> dict[int, Tensor]:
    raise ArgumentTypeError(f"The Python op {foreign} has no second derivative.")
