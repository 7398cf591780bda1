from collections.abc import Sequence

from pullback._base.errors import ArgumentError
from pullback._capture.tracer import is_symbolic
from pullback._graph.ops import collective as ops
from pullback._tensor.applying import apply_several
from pullback._tensor.collective import reduced_in_order
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import joint_vjp_of


@joint_vjp_of(ops.all_reduce)
def _all_reduce(
    seeds: Sequence[Tensor | None],
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    *,
    kind: str,
) -> dict[int, Tensor]:
    """Every rank's value reaches every rank's result, so the seeds add up too."""
    if kind != "sum":
        raise ArgumentError(f"The {kind} over the ranks has no gradient.")
    seeded = {n: seed for n in wanted if (seed := seeds[n]) is not None}
    if not is_symbolic():
        sums = reduced_in_order(list(seeded.values()), kind)
    else:  # The derivative of a whole graph changes no state, so it follows the forward op's token.
        _, *sums = apply_several(ops.all_reduce, results[0], *seeded.values(), kind=kind)
    return dict(zip(seeded, sums, strict=True))
