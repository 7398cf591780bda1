"""Joining graphs into one graph whose parts are not connected."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph.types import Array
from pullback.data._collate import Collate, as_array, require_alike, stack
from pullback.data._errors import DataError
from pullback.data._fields import with_fields

_ADDED = ("graph_ids", "node_counts")


def join_graphs(
    nodes: str = "nodes", edges: str = "edges", per_graph: str | Sequence[str] = ()
) -> Collate:
    """Return a `collate` function for samples that are graphs, or tuples that hold graphs.

    A graph is a dict. Its field `nodes` has a row for each node, and `edges` a row
    `(source, target)` for each edge. In the batch, edges refer to the joined nodes, and other
    arrays are joined along their first axis. Numbers, and the fields named in `per_graph`, are
    stacked. The batch gains `graph_ids`, each node's graph, and `node_counts`, each graph's size.

    An edge that refers to a node that its graph lacks is an error.
    """
    return _GraphJoiner(nodes, edges, (per_graph,) if isinstance(per_graph, str) else (*per_graph,))


@dataclasses.dataclass(eq=False)
class _GraphJoiner:
    nodes: str
    edges: str
    per_graph: tuple[str, ...]

    def __call__(self, samples: list[Any]) -> Any:
        require_alike(samples, "the sample")
        first = samples[0]
        if not (isinstance(first, tuple) and any(map(self._is_graph, first))):
            return self._joined(samples)
        fields = map(list, zip(*samples, strict=True))
        return with_fields(
            first, [self._joined(x) if self._is_graph(x[0]) else stack(x) for x in fields]
        )

    def _is_graph(self, value: Any) -> bool:
        return isinstance(value, Mapping) and self.edges in value

    def _joined(self, graphs: list[Any]) -> dict[str, Any]:
        require_alike(graphs, "the graph")
        names = list(graphs[0]) if isinstance(graphs[0], Mapping) else []
        if not set(needed := [self.nodes, self.edges, *self.per_graph]) <= set(names):
            raise ArgumentError(
                f"A graph is a dict with the fields {needed}, but this sample is "
                f"{f'a dict of {names}' if names else f'a {type(graphs[0]).__name__}'}.",
                hint="For other names, use data.join_graphs(nodes=..., edges=...).",
            )
        if taken := [name for name in _ADDED if name in names]:
            raise ArgumentError(
                f"join_graphs adds the field {taken[0]!r}, so a graph cannot have it."
            )
        counts = np.array([len(graph[self.nodes]) for graph in graphs])
        starts = np.cumsum(counts) - counts
        parts = {name: [graph[name] for graph in graphs] for name in names}
        parts[self.edges] = list(map(_moved, parts[self.edges], counts, starts))
        batch = {
            name: stack(x) if name in self.per_graph or not np.ndim(x[0]) else _rows(x, name)
            for name, x in parts.items()
        }
        return batch | dict(
            zip(_ADDED, (np.repeat(np.arange(len(graphs)), counts), counts), strict=True)
        )


def _moved(edges: Any, count: int, start: int) -> Array:
    """Out of range, an edge would lead into the next graph."""
    pairs = as_array(edges, "the edges")
    if not pairs.size:
        return np.zeros((0, 2), np.int64)
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu":
        raise ShapeError(
            f"Edges are integers of shape (edges, 2), not {pairs.dtype} of shape {pairs.shape}.",
            hint="Transpose an edge_index of shape (2, edges)." * (pairs.shape[:1] == (2,)),
        )
    if (outside := pairs[(pairs < 0) | (pairs >= count)]).size:
        raise DataError(f"An edge names node {outside[0]}, but its graph has {count} nodes.")
    return pairs.astype(np.int64) + start


def _rows(parts: list[Any], name: str) -> Array:
    arrays = [as_array(part, f"field {name!r}") for part in parts]
    # An empty list has neither the shape nor the dtype of its field.
    arrays = [x for x in arrays if x.shape != (0,)] or arrays
    if len(shapes := {x.shape[1:] if x.ndim else None for x in arrays}) > 1:
        raise ShapeError(f"The graphs of one batch differ: the rows of {name!r} are {shapes}.")
    return np.concatenate(arrays)
