"""Where the samples of a batch are in the result of an op, given where they are in its inputs.

With `x` of shape `(samples, 4)`, `x.T` is `PER_SAMPLE` on axis 1, `x[2]` is `ONE_SAMPLE`,
`x.sum()` is `POOLED`, and a weight is `FIXED`.
"""

import enum
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.sizes import length_of
from pullback._graph.types import Shape

CALLS = ops.call, ops.checkpoint
REDUCTIONS = ops.sum, ops.max, ops.min
REARRANGING = ops.reshape, ops.slice, ops.transpose


class Kind(enum.IntEnum):
    """An op's result has the highest kind of its inputs, unless `spread_of` knows better."""

    FIXED = 0  # It does not depend on the batch.
    POOLED = 1  # It combines the samples, as their sum does.
    ONE_SAMPLE = 2  # It comes from `x[i]`, as in a loop over the samples.
    PER_SAMPLE = 3
    SELECTED = 4  # It has values for some samples, as `losses[mask]` does.
    NORMALISED = 5  # It has values for each sample, which depend on a pooled number.


class Spread(NamedTuple):
    """A value's kind, and the `axis` that runs `repeats` times through the batch's `rows`."""

    kind: Kind
    axis: int | None = None  # Where it is not known, it is taken for the first.
    rows: int = 0
    repeats: int = 1
    sample: int = 0  # For `ONE_SAMPLE`, which.


FIXED, POOLED = Spread(Kind.FIXED), Spread(Kind.POOLED)


def spread_of(
    node: Node, inputs: Sequence[Node], given: tuple[Spread, ...], index: int, result: Node
) -> Spread:
    """Return the spread of a node's result number `index`."""
    if (op := node.op) in CALLS:
        return spreads_in(graph := node["graph"], given)[graph.outputs[index]]
    kinds = [x.kind for x in given]
    if (kind := max(kinds, default=Kind.FIXED)) <= Kind.POOLED:
        return Spread(kind)
    if kind is Kind.ONE_SAMPLE:
        return _of_single_samples(node, given, result)
    if op in REDUCTIONS and (given[0].axis or 0) in node["axes"]:
        return POOLED
    if not result.shape and (op in REDUCTIONS or op.has_several_results):
        return POOLED
    if op is ops.matmul and min(kinds) > Kind.POOLED and len(result.shape) == 2:
        return POOLED  # It sums over the samples, or pairs them.
    if op is ops.slice and (sample := _picked(node, inputs[0].shape, given[0])) is not None:
        return Spread(Kind.ONE_SAMPLE, rows=given[0].rows, sample=sample)
    if op is ops.gather and not kinds[1] and inputs[1].shape and not given[0].axis:
        kind = max(kind, Kind.SELECTED)
    elif Kind.POOLED in kinds and not op.has_several_results:
        kind = Kind.NORMALISED if inputs[kinds.index(Kind.POOLED)].type.size == 1 else kind
    moved = (
        _moved(node, n, inputs, x, x.axis, result.shape)
        for n, x in enumerate(given)
        if x.axis is not None
    )
    known = [x for x in moved if x.axis is not None]
    return min(known, key=lambda x: x.axis or 0, default=FIXED)._replace(kind=kind)


def spreads_in(graph: Graph, given: tuple[Spread, ...]) -> dict[Node, Spread]:
    if (found := graph.derived.get(key := ("spreads", given))) is None:
        found = graph.derived[key] = dict(zip(graph.parameters, given, strict=True))
        for node in graph.nodes:
            if node.op.has_several_results:
                continue
            is_result = node.op is ops.result
            maker, index = (node.inputs[0], node["index"]) if is_result else (node, 0)
            theirs = tuple([found[x] for x in maker.inputs])
            found[node] = spread_of(maker, maker.inputs, theirs, index, node)
    return found


def _picked(node: Node, shape: Shape, x: Spread) -> int | None:
    """Return the one sample that a slice takes. Of a batch of one, `x[0]` takes everything."""
    if x.kind is not Kind.PER_SAMPLE or x.axis is None or shape[x.axis] != x.rows:
        return None
    taken = node["ranges"][x.axis]
    is_pick = length_of(taken) == 1 and (x.rows > 1 or (node.shape == shape and not x.axis))
    return taken[0] if is_pick else None


def _of_single_samples(node: Node, given: tuple[Spread, ...], result: Node) -> Spread:
    varying = [x for x in given if x.kind]
    first, distinct = varying[0], set(varying)
    if POOLED in distinct:
        return POOLED
    if node.op is ops.concatenate and len(distinct) == len(given):
        kind = Kind.PER_SAMPLE if len(given) == first.rows else Kind.SELECTED
        return Spread(kind, node["axis"], len(given))
    if len(distinct) == 1:
        return first
    return Spread(Kind.PER_SAMPLE) if result.shape and node.op is not ops.add else POOLED


def _moved(
    node: Node, position: int, inputs: Sequence[Node], x: Spread, axis: int, new: Shape
) -> Spread:
    """Follow the axis of the samples from one input to the result."""
    op, old = node.op, inputs[position].shape
    to: int | None
    if op is ops.reshape:
        return _reshaped(x, math.prod(old[:axis]) * x.repeats, new)
    if op is ops.transpose:
        to = node["axes"].index(axis)
    elif op in REDUCTIONS or op is ops.argmax:
        dropped = (node["axis"],) if op is ops.argmax else node["axes"]
        to = None if axis in dropped else axis - sum(each < axis for each in dropped)
    elif op is ops.gather:
        to = axis if position else axis + len(inputs[1].shape) - 1 if axis else None
    elif op is ops.matmul:
        to = None if axis == len(old) - 1 - position else axis
    elif op is ops.concatenate and axis == node["axis"] and x.rows == 1 and new[axis + 1 :]:
        to = axis + 1 if new[axis + 1] == 1 else axis  # A stack's new axis had size 1 too.
    elif len(old) < len(new) and all(
        size in (1, other) for size, other in zip(old[::-1], new[::-1], strict=False)
    ):
        to = axis + len(new) - len(old)  # It is broadcast.
    else:
        to = axis if new[axis : axis + 1] == old[axis : axis + 1] else None
    return x._replace(axis=to)


def _reshaped(x: Spread, outer: int, shape: Shape) -> Spread:
    """A reshape keeps how many times the elements run through the samples, which is `outer`."""
    before = list(itertools.accumulate(shape, operator.mul, initial=1))
    lone = (n for n, size in enumerate(shape) if size == x.rows == 1 and before[n] == outer)
    holding = (n for n in range(len(shape)) if before[n + 1] >= outer + (x.rows > 1))
    axis = next(itertools.chain(lone, holding), None)
    return x._replace(axis=axis, repeats=1 if axis is None else outer // before[axis])
