"""The passes that turn a lowered graph's steps into the ones that run."""

from collections.abc import Mapping

from pullback._backends.cpu import threads
from pullback._backends.cpu.chunking import in_chunks
from pullback._backends.cpu.copies import without_copies
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.merging import merge_loops
from pullback._backends.cpu.regions import Phase, flattened
from pullback._backends.cpu.terms import Storage


def arranged(lowering: Lowering, carried: Mapping[Storage, Storage] | None = None) -> list[Phase]:
    """`carried` maps the inputs that may be overwritten to the outputs that they may become."""
    steps = merge_loops(lowering.steps, lowering.outputs, repeats=carried is not None)
    steps = in_chunks(steps, lowering.outputs, lowering.target, threads.team().size)
    return flattened(without_copies(steps, lowering.outputs, carried or {}))
