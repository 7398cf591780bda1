"""Whether a batch has its samples on its first axis, or is time-major and has them on its second.

A model keeps its samples apart, so an axis along which it works cannot be theirs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.ops import attention, ordering
from pullback._graph.sizes import hint_of
from pullback._graph.types import is_float
from pullback.train._step.hints import learner
from pullback.train._step.kinds import CALLS, FIXED, Kind, Spread, spread_of, spreads_in

Applied = tuple[Node, Sequence[Node], Sequence[Node]]  # An op, its inputs and its results.

_WINDOWED = ops.convolution, ops.convolution_input_gradient, ops.max_pool
_ALONG_AN_AXIS = ops.softmax, ops.log_softmax, ops.windows, ordering.cumulative_sum


class ModelPass(NamedTuple):
    inputs: Sequence[Node]
    applied: Sequence[Applied]
    outputs: Sequence[Node]

    def batch_axis(self) -> int | None:
        """Return None if nothing tells the two apart."""
        hints = learner.hints
        if not self.inputs or len((first := self.inputs[0]).shape) < 2:
            return 0
        if hints.batch_axis is not None:
            return hints.batch_axis
        by_second = self._output_axes(1)
        if by_second is None or by_second == {None}:
            return 0
        by_first = self._output_axes(0)
        if by_first is None or (by_first == {None} and 0 in by_second):
            return 1  # It works along the first axis, or pools it.
        if hints.is_stacked or (len(first.shape) == 2 and is_float(first.dtype)):
            return 0
        # A vector, as of labels or lengths, has an item for each sample.
        lengths = {hint_of(x.shape[0]) for x in self.inputs if len(x.shape) == 1}
        if not (sizes := hints.possible_sizes() or lengths):
            return None
        fits = [hint_of(size) in sizes for size in first.shape[:2]]
        if not all(fits):  # A batch may be square by chance.
            hints.shown_axis = int(fits[1])
        return hints.shown_axis

    def _output_axes(self, axis: int) -> set[int | None] | None:
        """Follow an axis of the batch to the outputs. Return None if an op works along it."""
        size = hint_of(self.inputs[0].shape[axis])
        known = {
            x: Spread(Kind.PER_SAMPLE, n, x.shape[n])
            for x in self.inputs
            for n in {0: [0], 1: [0, 1]}[axis]
            if n < len(x.shape) and hint_of(x.shape[n]) == size
        }
        for node, inputs, results in self.applied:
            if not known.keys().isdisjoint(inputs):
                given = tuple([known.get(x, FIXED) for x in inputs])
                if _works_along(node, inputs, given):
                    return None
                for index, result in enumerate(results):
                    known[result] = spread_of(node, inputs, given, index, result)
        return {known.get(x, FIXED).axis for x in self.outputs if x.shape}


def _works_along(node: Node, inputs: Sequence[Node], given: tuple[Spread, ...]) -> bool:
    """Whether an op carries values between the places of the axis that `given` follows.

    Sums and statistics do not count, since a loss or a batch norm takes those over samples.
    """
    op, axes = node.op, [x.axis for x in given]
    if op in CALLS:
        graph = node["graph"]
        if (found := graph.derived.get(key := ("works along", given))) is None:
            known = spreads_in(graph, given)
            found = graph.derived[key] = any(
                _works_along(x, x.inputs, tuple([known.get(y, FIXED) for y in x.inputs]))
                for x in graph.nodes
            )
        return bool(found)
    if op is ops.scan:
        return 0 in axes[node["carries"] :][: node["sliced"]] and any(
            len(x.shape) > 1 for x in inputs[: node["carries"]]
        )
    if op is ops.matmul and any(x == len(inputs[n].shape) - 1 - n for n, x in enumerate(axes)):
        return True
    if op in (attention.attention, attention.attention_weights):
        return axes[1] is not None and axes[1] >= len(inputs[1].shape) - 2
    if op in _WINDOWED:
        return bool(axes[0])
    if op in _ALONG_AN_AXIS:
        return bool(axes[0] == node["axis"])
    # A loop that combines two places into a state, and does not just stack them.
    places = {x.sample for x in given if x.kind is Kind.ONE_SAMPLE}
    is_stack = op is ops.concatenate and node["axis"] < len(node.shape) - 1
    return len(places) == 2 and not op.has_several_results and len(node.shape) > 1 and not is_stack
