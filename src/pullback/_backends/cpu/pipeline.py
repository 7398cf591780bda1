"""The passes that turn a lowered graph's steps into the ones that run."""

import itertools
from collections.abc import Mapping

from pullback._backends.cpu import threads
from pullback._backends.cpu.chunking import in_chunks
from pullback._backends.cpu.copies import copied, without_copies
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.merging import merge_loops
from pullback._backends.cpu.overwriting import Overwrites
from pullback._backends.cpu.regions import CommitStep, Phase, Step, flattened
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, storages

# Copying fewer elements at each iteration costs less than the fusion that a cut loses.
_BUFFER = 1024


def arranged(lowering: Lowering, carried: Mapping[Storage, Storage] | None = None) -> list[Phase]:
    """`carried` maps the inputs that may be overwritten to the outputs that they may become."""
    if carried is None:
        steps = _fused(lowering.steps, lowering.outputs, lowering.target)
    else:
        steps = _fused_between_copies(lowering.steps, lowering.outputs, lowering.target)
    return flattened(without_copies(steps, lowering.outputs, carried or {}))


def _fused_between_copies(steps: list[Step], outputs: list[Storage], target: Target) -> list[Step]:
    """A buffer's copy is dropped only if no read of the original has been moved past it."""
    cuts = [n for n, x in enumerate(steps) if (pair := copied(x)) and pair[0].size >= _BUFFER]
    fused: list[Step] = []
    for start, stop in itertools.pairwise([0, *(n + k for n in cuts for k in (0, 1)), len(steps)]):
        others = storages(term for step in (*steps[:start], *steps[stop:]) for term in step.terms)
        fused += _fused(steps[start:stop], outputs + others, target, repeats=True)
    return fused


def around_commit_point(lowering: Lowering, overwrites: Overwrites) -> list[Phase]:
    """Each side is arranged alone, so that no pass moves a step across."""
    early, late = overwrites.split(lowering.steps)
    late = _fused(late, overwrites.outputs + overwrites.staged, lowering.target)
    late = overwrites.ordered(late)
    needed = overwrites.outputs + storages(term for step in late for term in step.terms)
    early = without_copies(_fused(early, needed, lowering.target), needed, {})
    return [*flattened(early), CommitStep(), *flattened(late)]


def _fused(
    steps: list[Step], outputs: list[Storage], target: Target, repeats: bool = False
) -> list[Step]:
    return in_chunks(merge_loops(steps, outputs, repeats), outputs, target, threads.team().size)
