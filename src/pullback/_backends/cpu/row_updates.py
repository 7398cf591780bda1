"""Rewriting a loop's body so that an iteration which touches a few rows of a buffer costs only
those.

The gradient of such a loop both reads and clears rows of the buffer's cotangent, and adds to it
arrays that are zero but for a row. As written, each would pass over the whole buffer.
"""

import numpy as np

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, derived_from

_VIEWS, _SCATTERS = (ops.reshape, ops.transpose), (ops.scatter, ops.scatter_add)
_FEW = 4  # So many rows for each that is updated.


def with_rows_in_place(body: Graph) -> Graph:
    if not any(node.op in _SCATTERS for node in body.nodes):
        return body
    body = body.rewrite(_without_dense_sum)
    written = {_viewed(node.inputs[0]) for node in body.nodes if node.op in _SCATTERS}

    def read_at_once(node: Node, inputs: list[Node]) -> Node:
        """Fused into a later step, a gather would need the old buffer after the scatter."""
        same = node.with_inputs(tuple(inputs))
        if node.op is not ops.gather or _viewed(node.inputs[0]) not in written:
            return same
        with derived_from(node):
            return ops.results(ops.opaque(same))[0]

    return body.rewrite(read_at_once)


def _viewed(x: Node) -> Node:
    while x.op in _VIEWS:
        x = x.inputs[0]
    return x


def _without_dense_sum(node: Node, inputs: list[Node]) -> Node:
    if node.op is ops.add and inputs[0].shape == inputs[1].shape:
        for dense, sparse in (inputs, inputs[::-1]):
            if _is_few_rows(sparse):
                with derived_from(node):
                    return _added(dense, sparse)
    return node.with_inputs(tuple(inputs))


def _is_few_rows(x: Node) -> bool:
    """Whether this is zeros, with a few rows added."""
    x = _viewed(x)
    if x.op is not ops.scatter_add or x.inputs[1].type.size * _FEW > x.shape[0]:
        return False
    base = _viewed(x.inputs[0])
    return not any(base["bits"]) if base.op is ops.constant else _is_few_rows(base)


def _added(dense: Node, sparse: Node) -> Node:
    """Do to `dense` what made `sparse` from zeros."""
    if sparse.op is ops.constant:
        return dense
    inner, *others = sparse.inputs
    if sparse.op is ops.reshape:
        dense = ops.reshape(dense, shape=inner.shape)
    elif sparse.op is ops.transpose:
        dense = ops.transpose(dense, axes=tuple(np.argsort(sparse["axes"]).tolist()))
    return sparse.with_inputs((_added(dense, inner), *others))
