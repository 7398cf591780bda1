"""Reductions over the ranks, which must run in one order on all of them, whoever reads what."""

from collections.abc import Sequence

import numpy as np

from pullback._graph.ops import collective
from pullback._runtime import pending
from pullback._runtime.context import context, rebind
from pullback._tensor.applying import apply_several, from_array
from pullback._tensor.tensor import Tensor

# Each reduction takes this tensor and gives it back, as a random draw does the count of draws.
_token = from_array(np.zeros((), np.int32))


def reduced_in_order(values: Sequence[Tensor], kind: str) -> list[Tensor]:
    token, *results = apply_several(collective.all_reduce, _token, *values, kind=kind)
    rebind(_token, token._node)
    if not context.in_step and context.trace is None:
        catch_up()  # The others must not wait until this rank happens to read it.
    return results


def is_token(tensor: Tensor) -> bool:
    return tensor is _token


def catch_up() -> None:
    """Run the reductions that are pending. Another rank may have read them already."""
    if _token._node.value is None:
        pending.evaluate([_token._node])
