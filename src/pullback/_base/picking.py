"""Taking the same positions from many sequences."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def picker(positions: Iterable[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `operator.itemgetter`, but it gives a sequence for one position or none too."""
    if len(chosen := list(positions)) > 1:
        return operator.itemgetter(*chosen)
    return lambda items: [items[n] for n in chosen]
