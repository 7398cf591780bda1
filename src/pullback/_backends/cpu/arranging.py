"""The passes that turn a lowered graph's steps into the ones that run."""

from collections.abc import Mapping

from pullback._backends.cpu import threads
from pullback._backends.cpu.chunking import in_chunks
from pullback._backends.cpu.copies import without_copies
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.merging import merge_loops
from pullback._backends.cpu.overwriting import Overwrites
from pullback._backends.cpu.regions import CommitPoint, Phase, Step, flattened
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, storages


def arranged(lowering: Lowering, carried: Mapping[Storage, Storage] | None = None) -> list[Phase]:
    """`carried` maps the inputs that may be overwritten to the outputs that they may become."""
    steps = _fused(lowering.steps, lowering.outputs, lowering.target, repeats=carried is not None)
    return flattened(without_copies(steps, lowering.outputs, carried or {}))


def around_commit_point(lowering: Lowering, overwrites: Overwrites) -> list[Phase]:
    """Each side is arranged alone, so that no pass moves a step across."""
    early, late = overwrites.split(lowering.steps)
    late = _fused(late, overwrites.outputs + overwrites.staged, lowering.target)
    late = overwrites.ordered(late)
    needed = overwrites.outputs + storages(term for step in late for term in step.terms)
    early = without_copies(_fused(early, needed, lowering.target), needed, {})
    return [*flattened(early), CommitPoint(), *flattened(late)]


def _fused(
    steps: list[Step], outputs: list[Storage], target: Target, repeats: bool = False
) -> list[Step]:
    return in_chunks(merge_loops(steps, outputs, repeats), outputs, target, threads.team().size)
