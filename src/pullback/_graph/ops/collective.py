"""The op in which the processes of a job combine their values."""

from pullback._base.errors import ArgumentError
from pullback._graph.node import Op
from pullback._graph.types import TensorType


def _all_reduce(token: TensorType, *values: TensorType, kind: str) -> tuple[TensorType, ...]:
    if kind not in ("sum", "min", "max"):
        raise ArgumentError(f"all_reduce cannot take the {kind!r}.")
    return token, *values


# Each value's sum, minimum or maximum over the ranks. `token` passes through unchanged. Handing it
# from one such op to the next keeps them in order, and keeps any from being merged or dropped.
all_reduce = Op(
    "all_reduce", _all_reduce, on_host=True, has_several_results=True, takes_halves=True
)
