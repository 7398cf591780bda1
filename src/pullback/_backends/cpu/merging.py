"""Merging loops over the same elements, so that one pass over memory stores several values."""

import dataclasses
from collections import defaultdict

from pullback._backends.cpu.lowering import MOST_FUSED
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.regions import Step
from pullback._backends.cpu.terms import Storage, layouts, members, storages
from pullback._graph.sizes import typical

# A loop that only reads the same data is worth joining if it is among the last few steps.
_NEAR, _MOST_STREAMS, _TINY = 12, 8, 64


def merge_loops(steps: list[Step], outputs: list[Storage], repeats: bool) -> list[Step]:
    """Join each loop to those that make or read its inputs, and drop unread stores.

    In a body that `repeats`, a call costs more than a tiny loop, so any two of those are joined.
    """
    order = _DefUse()
    for position, step in enumerate(steps):
        while isinstance(step, FusedLoop) and (found := order.partner(step, position, repeats)):
            step, position = found
        order.put(step, position)
    return _without_unread_stores([order.steps[n] for n in sorted(order.steps)], outputs)


class _DefUse:
    """Steps by position, and the positions of those that write and that use each storage."""

    def __init__(self) -> None:
        self.steps: dict[int, Step] = {}
        self._writers: defaultdict[Storage, set[int]] = defaultdict(set)
        self._users: defaultdict[Storage, set[int]] = defaultdict(set)

    def put(self, step: Step, position: int) -> None:
        self.steps[position] = step
        for storage in storages(step.terms):
            self._users[storage].add(position)
        for storage in step.written:
            self._writers[storage].add(position)

    def partner(
        self, loop: FusedLoop, position: int, repeats: bool
    ) -> tuple[FusedLoop, int] | None:
        """Take out an earlier loop that can join this one. Return the two as one, and its place."""
        used = storages(loop.terms)
        makers = {n for storage in used for n in self._writers[storage] if n < position}
        large = [storage for storage in used if 1 < typical(storage.size) >= typical(loop.size)]
        siblings = {
            n for x in large for n in range(position - _NEAR, position) if n in self._users[x]
        }
        if repeats and typical(loop.size) <= _TINY:
            siblings = self.steps.keys() & range(position - _NEAR, position)
        for earlier in sorted(makers | siblings, reverse=True)[:_NEAR]:
            other = self.steps[earlier]
            if not isinstance(other, FusedLoop) or other.size != loop.size:
                continue
            if earlier not in makers and len(other.stores) + len(loop.stores) > _MOST_STREAMS:
                continue
            can_rise = earlier >= max(makers, default=0)
            can_sink = not any(
                earlier < n < position for x in other.written for n in self._users[x]
            )
            if (can_rise or can_sink) and (joined := _joined(other, loop)):
                del self.steps[earlier]
                for storage in storages(other.terms):
                    self._users[storage].discard(earlier)
                    self._writers[storage].discard(earlier)
                return joined, earlier if can_rise else position
        return None


def _joined(first: FusedLoop, second: FusedLoop) -> FusedLoop | None:
    """Return one loop for both, if the second reads only the elements that the first just made."""
    summing = [loop for loop in (first, second) if loop.serial]
    if (
        not all(loop.totals for loop in summing)
        or len({(x.serial, x.combine) for x in summing}) > 1
    ):
        return None
    if len(summing) == 1 and (summing[0].partial_totals == 1 or _transposes(first, second)):
        return None  # The plain one would no longer walk through memory in order.
    written, ready = (
        set(first.written),
        {x: y for x, y in first.stores.items() if x not in first.totals},
    )
    read = members(second.stores.values())
    # What `opaque` has set apart stays apart. Stores to one storage are to different parts of it.
    if any(x.storage in written and x not in ready for x in read) or any(
        x.is_load and x.detail for x in read
    ):
        return None
    stores = {x: term.rebuilt(lambda same: same, ready) for x, term in second.stores.items()}
    loop = dataclasses.replace(
        (summing or [first])[0],
        stores=first.stores | stores,
        totals=first.totals | second.totals,
        origin=first.origin,
    )
    return loop if len(members(loop.terms)) <= MOST_FUSED and loop.sizes() is not None else None


def _transposes(*loops: FusedLoop) -> bool:
    """Whether a plain loop reads across memory. Beside a reduction it could not transpose."""
    plain, summed = (layouts(x.terms) for x in sorted(loops, key=lambda x: bool(x.serial)))
    return any(x.is_across and x not in summed for x in plain)


def _without_unread_stores(steps: list[Step], outputs: list[Storage]) -> list[Step]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if isinstance(step, FusedLoop):
            step.stores = {x: term for x, term in step.stores.items() if x.storage in needed}
        if step.terms:
            needed.update(storages(step.terms))
            kept.append(step)
    return kept[::-1]
