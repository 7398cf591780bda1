"""Attention whose scores are made twice instead of kept, and that skips most of what is masked.

The steps of each pass then run chunk by chunk, so the scores of a whole batch never exist.
"""

import functools
import itertools
from typing import Any

from pullback._backends.cpu.rules.reduction import along
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.ops.attention import attention, attention_gradients

expansions = RuleTable()

# Each band of queries has kernels of its own to compile.
_MOST_BANDS, _LEAST_QUERIES = 4, 64


def _bands(q: Node, k: Node, causal: bool) -> list[tuple[range, range]]:
    """Return bands of queries, each with the keys that any of them sees."""
    queries, keys = q.shape[-2], k.shape[-2]
    count = min(_MOST_BANDS, queries // _LEAST_QUERIES)
    if not causal or count < 2 or not queries <= keys < 2 * queries:
        return [(range(queries), range(keys))]
    edges = [*range(0, queries // count // 16 * 16 * count, queries // count // 16 * 16), queries]
    return [(range(a, b), range(b + keys - queries)) for a, b in itertools.pairwise(edges)]


def _rows(x: Node, rows: range) -> Node:
    return along(x, len(x.shape) - 2, rows)


def _joined(parts: list[Node]) -> Node:
    return ops.concatenate(*parts, axis=len(parts[0].shape) - 2) if parts[1:] else parts[0]


@expansions.of(attention)
def _attention(q: Node, k: Node, v: Node, *masks: Node, **attributes: Any) -> Any:
    assert attention.decomposition
    if masks:
        return attention.decomposition(q, k, v, *masks, **attributes)
    return _joined([
        attention.decomposition(_rows(q, queries), _rows(k, keys), _rows(v, keys), **attributes)
        for queries, keys in _bands(q, k, attributes["causal"])
    ])  # fmt: skip


@expansions.of(attention_gradients)
def _gradients(seed: Node, y: Node, q: Node, k: Node, v: Node, **attributes: Any) -> list[Node]:
    assert attention_gradients.decomposition
    (q,), bands = ops.results(ops.opaque(q)), _bands(q, k, attributes["causal"])
    of_q, of_k, of_v = zip(*(
        attention_gradients.decomposition(
            *(_rows(x, queries) for x in (seed, y, q)), _rows(k, keys), _rows(v, keys), **attributes
        )
        for queries, keys in bands
    ), strict=True)  # fmt: skip

    def summed(parts: tuple[Node, ...]) -> Node:
        """Add up the cotangents of ever longer runs of keys."""
        edges = itertools.pairwise([0, *(len(keys) for _, keys in bands)])
        return _joined([
            functools.reduce(ops.add, [_rows(part, range(*edge)) for part in parts[first:]])
            for first, edge in enumerate(edges)
        ])  # fmt: skip

    return [_joined(list(of_q)), summed(of_k), summed(of_v)]
