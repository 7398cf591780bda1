from pullback._graph import ops
from pullback._graph.sizes import same
from pullback._graph.traced_sizes import for_choice
from pullback._graph.types import int64
from pullback._tensor.applying import apply
from pullback._tensor.creation import zeros, zeros_like
from pullback._tensor.elementwise import clip, where
from pullback._tensor.shape import reshape
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import joint_vjp_of, vjp_of, without_slope

without_slope(ops.checked_index)


@vjp_of(ops.gather)
def _gather(seed: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return apply(ops.scatter_add, zeros_like(x), indices, seed)


@vjp_of(ops.scatter_add, 0)
def _added_to(seed: Tensor, *values: Tensor) -> Tensor:
    return seed


@vjp_of(ops.scatter_add, 2)
def _added(seed: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return apply(ops.gather, seed, indices)


@joint_vjp_of(ops.scatter)
def _scatter(
    seeds: list[Tensor], results: list[Tensor], inputs: list[Tensor], wanted: list[int]
) -> dict[int, Tensor]:
    """The seed's rows are read before they are cleared, so that a loop can clear them in place."""
    (seed,), (x, indices, updates), found = seeds, inputs, {}
    if 2 in wanted:
        found[2] = apply(ops.gather, seed, indices)
        if not same(indices.size, 1):
            wins = reshape(_is_last(indices, x.shape[0]), indices.shape + (1,) * (x.ndim - 1))
            found[2] = where(wins, found[2], 0)
    if 0 in wanted:
        found[0] = apply(ops.scatter, seed, indices, zeros_like(updates))
    return found


def _is_last(indices: Tensor, rows: int) -> Tensor:
    """Of the updates to one row, only the last has any effect."""
    indices = reshape(indices, -1)
    order = apply(ops.iota, shape=indices.shape)
    if for_choice(indices.size**2 - rows) <= 0:  # A few need no table of all the rows.
        indices = clip(indices, 0, rows - 1)
        return ~((indices[:, None] == indices) & (order[:, None] < order)).any(axis=1)
    last = apply(ops.scatter, zeros(rows, dtype=int64), indices, order)
    return apply(ops.gather, last, indices) == order
