"""Letting a step on a device write its new weights over the old ones.

The step's tensors first take their new values, which are still empty, and everything of ours that
refers to the old ones is dropped. An old value that is then still alive is somebody's, and is kept.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator

from pullback._graph import ops
from pullback._graph.graph import Outline
from pullback._graph.node import Node
from pullback._runtime.context import Rebinding, context


class LateInterrupt(KeyboardInterrupt):
    """A Ctrl-C that came when a step could no longer be undone, so all of that step stands."""


def replaced(work: Outline) -> tuple[int, ...]:
    """Return the positions of the inputs that were the values of tensors which `work` changes."""
    running = set(work.nodes)
    old = {entry.before for entry in context.journal if entry.after in running}
    return tuple([position for position, node in enumerate(work.inputs) if node in old])


def release(work: Outline) -> None:
    """Leave the journal able to undo `work`, but holding none of its nodes."""
    running, entries = set(work.nodes), []
    for entry in context.journal:
        if (handle := entry.handle()) is None:
            continue
        if handle._node not in running:
            entries.append(entry)
        elif entry.before.value is not None and entry.before not in running:
            twin = Node(
                ops.parameter, (), (), entry.before.type, entry.before.source, entry.before.device
            )
            twin.value = entry.before.value.twin()
            entries.append(Rebinding(entry.handle, twin, twin))
    context.journal[:] = entries


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C. In the middle of a launch it would lose the old values and the new."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    try:
        for arguments in caught:
            handler(*arguments)
    except KeyboardInterrupt:
        raise LateInterrupt from None
