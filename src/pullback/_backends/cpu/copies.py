"""Dropping the copy with which a scatter or a loop starts, where nothing needs the original."""

from collections.abc import Mapping, Sequence

from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.regions import Step
from pullback._backends.cpu.terms import Storage, storages


def without_copies(
    steps: list[Step], outputs: Sequence[Storage], carried: Mapping[Storage, Storage]
) -> list[Step]:
    """Let each copy share the memory of an original that is dead.

    The inputs that may be overwritten are the keys of `carried`. Each may become only the output
    that it maps to, and then is that output's home.
    """
    last_use = {x: number for number, step in enumerate(steps) for x in storages(step.terms)}
    results, made, kept = set(outputs), set[Storage](), []
    for number, step in enumerate(steps):
        copy, original = copied(step) or (None, None)
        if (
            copy
            and original
            and copy not in made
            and (original in made or original in carried)
            and last_use[original] == number
            and original not in results
            and (copy not in results or carried.get(original.home, copy) is copy)
        ):
            if copy in results and original.home not in carried:
                original.home.shares = copy
            else:
                copy.shares = original.home
        else:
            kept.append(step)
        made.update(step.written)
    return kept


def copied(step: Step) -> tuple[Storage, Storage] | None:
    """Return the copy and the original, if the step only copies a whole storage."""
    if isinstance(step, FusedLoop) and len(step.stores) == 1 and step.serial is None:
        ((place, term),) = step.stores.items()
        if all(
            x.storage and x is x.storage.whole() and x.storage.size == step.size
            for x in (place, term)
        ):
            return place.place[0], term.place[0]
    return None
