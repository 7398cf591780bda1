"""The NumPy interpreter: the debugger's mode, and the oracle for the other back ends."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._backends.buffer import Buffer
from pullback._backends.reference import (
    attention,
    collective,
    composite,
    contraction,
    control,
    elementwise,
    foreign,
    fourier,
    indexing,
    linalg,
    ordering,
    placement,
    reduction,
    shape,
    window,
)
from pullback._base.thread_state import ThreadState
from pullback._graph import ops, pairs
from pullback._graph.graph import Graph
from pullback._graph.halves import computes_in_float32
from pullback._graph.node import Node, Op, derived_from
from pullback._graph.types import HALVES, Array, TensorType, float32, float64

RULES = {
    op: rule
    for family in (
        attention,
        collective,
        composite,
        contraction,
        control,
        elementwise,
        foreign,
        fourier,
        indexing,
        linalg,
        ordering,
        placement,
        reduction,
        shape,
        window,
    )
    for op, rule in family.rules.items()
}


_UNCHANGED = contextlib.nullcontext()
_Observer = Callable[[Node, Sequence[Array], Any], None]


class _Observing(ThreadState):
    observer: _Observer | None = None


_running = _Observing()


def observed_by(observer: _Observer) -> contextlib.AbstractContextManager[None]:
    """Inside this block, pass each computed node, its inputs and its value to `observer`."""
    return _running.changed(observer=observer)


def compute(node: Node, inputs: Sequence[Array]) -> Any:
    """Return a node's value, or a list if it has several."""
    # An op on the host may raise, and then speaks of its own line.
    with np.errstate(all="ignore"), derived_from(node) if node.op.on_host else _UNCHANGED:
        if computes_in_float32(node):
            inputs = [x.astype(float32) if x.dtype in HALVES else x for x in inputs]
        value = RULES[node.op](*inputs, **dict(node.attributes))
        if node.op.has_several_results:
            value = [
                np.asarray(x, type.dtype) for x, type in zip(value, node.result_types, strict=True)
            ]
        else:
            value = np.asarray(value, node.dtype)
    if _running.observer is not None:
        _running.observer(node, inputs, value)
    return value


def _run(graph: Graph, operands: Sequence[Array]) -> list[Array]:
    return graph.evaluate(operands, compute)


def _on_complex(*inputs: Array, **wrapped: Any) -> list[Array]:
    of = pairs.wrapped_node([x.shape for x in inputs], **wrapped)
    arrays = [pairs.unpacked_array(x, y.dtype) for x, y in zip(inputs, of.inputs, strict=True)]
    value = compute(of, arrays)
    return list(map(pairs.packed_array, value if of.op.has_several_results else [value]))


@functools.lru_cache(maxsize=64)
def _decomposed(op: Op, **attributes: Any) -> Graph:
    """NumPy's rules for single elements broadcast, so one graph serves every shape."""
    assert op.decomposition
    x = ops.parameter(type=TensorType((), float64))
    return Graph.between([x], [op.decomposition(x, **attributes)])


def _by_formula(op: Op, x: Array, **attributes: Any) -> Array:
    """NumPy has no special functions."""
    with _running.changed(observer=None):
        return _run(_decomposed(op, **attributes), [x.astype(float64)])[0]


RULES |= {op: functools.partial(rule, _run) for op, rule in control.nested.items()}
RULES |= {op: functools.partial(_by_formula, op) for op in ops.special.FUNCTIONS}
RULES[pairs.on_complex] = _on_complex


def prepare(graph: Graph) -> Callable[[Sequence[Buffer]], list[Buffer]]:
    def run(inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = graph.evaluate([buffer.view() for buffer in inputs], compute)
        return [Buffer.copy_of(output) for output in outputs]

    return run
