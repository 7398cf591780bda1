"""Which earlier values a new one was computed from, while a module is being called."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pullback._base.thread_state import ThreadState
from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.types import uint64

_MOST_REMEMBERED = 2**16


class _Origins(ThreadState):
    def __init__(self) -> None:
        self.start: int | None = None  # Every node that the call makes has a later serial.
        self.arguments: tuple[Any, ...] = ()  # Those of the outermost call.
        self.parameters: set[int] = set()  # Those that it has created.
        self.inputs: dict[int, list[int]] = {}  # Of nodes that it has computed.


call = _Origins()


def remember(nodes: Iterable[Node]) -> None:
    """Call this before nodes let go of their inputs."""
    if call.start is not None:
        if len(call.inputs) > _MOST_REMEMBERED:
            call.inputs.clear()
        for node in nodes:
            call.inputs |= {x.serial: [] for x in (node, *node.inputs) if _is_made(x)}
            if node.inputs:
                call.inputs[node.serial] = [x.serial for x in _inputs(node)]


def origins(node: Node) -> set[int]:
    """Return the serials of the parameters, and of the values from before the call, that it uses.

    A value that was made from nothing but numbers, arrays and random draws has none.
    """
    assert call.start is not None
    found, queue, nodes = set(), [node.serial], {node.serial: node}
    seen = set(queue)
    for serial in queue:
        inputs, known = call.inputs.get(serial), nodes.get(serial)
        if serial < call.start or serial in call.parameters:
            inputs = None
        elif known is not None and (known.inputs or _is_made(known)):
            nodes |= {x.serial: x for x in known.inputs}
            inputs = [x.serial for x in _inputs(known)]
        if inputs is None:
            found.add(serial)
        else:
            queue += set(inputs) - seen
            seen.update(inputs)
    return found


def _inputs(node: Node) -> list[Node]:
    """Leave out a generator's state, and the tensor that only lends its device."""
    inputs = node.inputs[:1] if node.op is ops.placement.beside else node.inputs
    return [x for x in inputs if x.type.dtype != uint64]


def _is_made(node: Node) -> bool:
    if node.op is ops.parameter:
        # With no value, it is an argument of a traced body.
        return node.value is not None and not any(_is_copy(node, x) for x in call.arguments)
    return node.op is ops.constant or node.op is ops.iota


def _is_copy(node: Node, argument: Any) -> bool:
    if not isinstance(argument, np.ndarray) or argument.shape != node.shape:
        return False
    return bool(argument.ndim) and np.array_equal(argument, node.value.view())
