"""Giving a variable its tensor back, if the work of the call that assigned it fails."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from pullback._base import trees
from pullback._base.counters import totals
from pullback._capture.reach import Reach
from pullback._runtime.transaction import on_failure


class Assignments:
    """Where a function's calls assign tensors. A walk of all that it reaches is slow.

    So it looks only in a trace, and after a compilation, which may mean that it took a new branch.
    """

    def __init__(self) -> None:
        self._paths: dict[tuple[Any, ...], None] = {}  # From the roots, so that they hold no model.
        self._compilations = -1

    def undoably(self, roots: dict[str, Any], run: Callable[[], Any], is_traced: bool) -> Any:
        before, self._compilations = self._compilations, totals.compilations
        if not is_traced and before == totals.compilations:
            for *above, key in self._paths:
                owner = functools.reduce(_child, above, roots)
                if (old := _child(owner, key)) is not trees.MISSING:
                    on_failure(functools.partial(trees.set_child, owner, key, old))
            return run()
        reach = Reach(roots)
        try:
            return run()
        finally:
            for change in [each.change for each in reach.effects().replaced]:
                above = [key for _, key in reach.flat.above(change.owner)]
                self._paths[*reversed(above), change.key] = None
                on_failure(functools.partial(reach.assign, change, change.old))


def _child(owner: Any, key: Any) -> Any:
    if isinstance(owner, tuple) and type(key) is int:
        return owner[key] if key < len(owner) else trees.MISSING
    if isinstance(owner, FunctionType) and key in ("__defaults__", "__kwdefaults__", "__dict__"):
        return getattr(owner, key)
    try:
        return trees.get_child(owner, key)
    except TypeError:  # Something of another kind is there now.
        return trees.MISSING
