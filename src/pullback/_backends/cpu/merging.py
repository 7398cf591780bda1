"""Merging loops over the same elements, so that one pass over memory stores several values."""

from collections import defaultdict
from typing import TypeGuard

from pullback._backends.cpu.lowering import MOST_FUSED
from pullback._backends.cpu.nests import Loop
from pullback._backends.cpu.regions import Step
from pullback._backends.cpu.terms import Storage, members, storages


def merge_loops(steps: list[Step], outputs: list[Storage]) -> list[Step]:
    """Move each plain loop into the one that makes its last input, and drop unread stores."""
    merged: list[Step | None] = []
    writers: defaultdict[Storage, list[int]] = defaultdict(list)
    for step in steps:
        position = len(merged)
        merged.append(None)
        while _is_plain(step):
            before = (
                n for storage in storages(step.terms) for n in writers[storage] if n < position
            )
            producer = max(before, default=-1)
            earlier = merged[producer] if producer >= 0 else None
            joined = _is_plain(earlier) and _joined(earlier, step)
            if not joined:
                break
            merged[producer], step, position = None, joined, producer
        merged[position] = step
        for storage in step.written:
            writers[storage].append(position)
    return _without_unread_stores([step for step in merged if step], outputs)


def _is_plain(step: Step | None) -> TypeGuard[Loop]:
    return isinstance(step, Loop) and step.serial is None and step.size > 1


def _joined(first: Loop, second: Loop) -> Loop | None:
    """Return one loop for both, if the second reads only the elements that the first just made."""
    written = {place.storage for place in first.stores}
    touched = [term for term in members(second.terms) if term.storage in written]
    if first.size != second.size or any(
        x not in first.stores or x in second.stores for x in touched
    ):
        return None
    stores = {x: term.rebuilt(lambda same: same, first.stores) for x, term in second.stores.items()}
    loop = Loop(first.size, first.stores | stores, origin=first.origin)
    return loop if len(members(loop.terms)) <= MOST_FUSED and loop.sizes() is not None else None


def _without_unread_stores(steps: list[Step], outputs: list[Storage]) -> list[Step]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if isinstance(step, Loop):
            step.stores = {x: term for x, term in step.stores.items() if x.storage in needed}
        if step.terms:
            needed.update(storages(step.terms))
            kept.append(step)
    return kept[::-1]
