"""How each value of a step depends on its batch."""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pullback._base.source import library_files
from pullback._base.thread_state import ThreadState, guard
from pullback._base.trees import joined
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, next_serial
from pullback._runtime.context import context, node_of
from pullback._tensor.applying import wrap
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.train._batches import samples_in
from pullback.train._step.batch_axis import ModelPass
from pullback.train._step.hints import learner
from pullback.train._step.kinds import (
    CALLS,
    FIXED,
    POOLED,
    Kind,
    Spread,
    spread_of,
)
from pullback.train._step.numbers import Stack
from pullback.train._step.values import Scope, StepScope, Value

_SCALING, _MOST_CALLERS = (ops.multiply, ops.divide), 6


class _Recording(ThreadState):
    is_on = False


_recording = _Recording()
guard(_recording, "is_on")  # A metric reads its targets otherwise within a step.


class _Note(NamedTuple):
    """An item of the log that is no op: what some nodes are."""

    apply: Callable[[Any, Sequence[Node], str], None]
    path: str = ""


class Dependence(StepScope):
    """Logs a step's ops beside its tape, since a node forgets its inputs when it is read.

    The log is analysed only when someone asks, and a replay never does.
    """

    tracked: frozenset[Node] = frozenset()  # It differentiates nothing.

    def __init__(self, samples: int) -> None:
        self.samples, self.start = samples, next_serial()
        self.target_rows: int | None = None  # A batch of graphs has fewer than it has inputs.
        self.log: list[tuple[Node | _Note, Sequence[Node], Sequence[Node]]] = []
        self.outputs: Sequence[Node] = ()
        self.outputs_made_at = self.start
        self.loss: Node | None = None
        self.uses: Any = None  # How the loss uses the outputs, once a metric has asked.
        self.batch_axis = 0
        self.may_be_time_major = False
        self.loss_ends_at = math.inf  # Later nodes are those of the metrics.
        self._stacks: dict[Node, Stack] = {}  # Of the ops that scale by a number.
        self._forget()

    def _forget(self) -> None:
        self.outermost, self.arguments, self._entered = self, {}, {}
        self.spreads, self.paths, self.aliases = {}, {}, {}
        self._inputs: dict[Node, Sequence[Node]] = {}
        self._analysed = 0

    def __enter__(self) -> None:
        """Log the ops of the block."""
        self.entered_at, self._outer = next_serial(), (tapes := context.tapes, _recording.is_on)
        context.tapes, _recording.is_on = (*tapes, self), True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        context.tapes, _recording.is_on = self._outer

    def add_batch(self, inputs: Any, targets: Any) -> None:
        if not self.batch_axis:
            self.target_rows = samples_in(targets)
        for name, tree in (("inputs", inputs), ("targets", targets)):
            for path, tensor in () if tree is None else leaves(tree).items():
                note = _Note(Dependence._of_batch, joined(name, path) if path else name)
                self.log.append((note, (node_of(tensor),), ()))

    def add_outputs(self, outputs: Any) -> None:
        nodes = list(map(node_of, leaves(outputs).values()))
        self.outputs, self.outputs_made_at = nodes, next_serial()
        self.log.append((_Note(Dependence._of_outputs), nodes, ()))

    def add_shuffled(self, shuffled: Tensor, original: Tensor) -> None:
        self.log.append((_Note(Dependence._of_shuffle), (node_of(shuffled), node_of(original)), ()))

    def add_mask(self, mask: Tensor, outputs: Tensor) -> None:
        """Note that a mask has the samples where these outputs do, however it was made."""
        self.log.append((_Note(Dependence._of_mask), (node_of(mask), node_of(outputs)), ()))

    def end_loss(self, loss: Tensor) -> None:
        self.loss, self.loss_ends_at = node_of(loss), next_serial()

    @property
    def joins_gradients(self) -> bool:
        """Whether the weights depend on how the value at hand is split. A metric comes later."""
        return self.loss is None and learner.hints.joins_gradients

    def value_of(self, tensor: Tensor) -> Value:
        node = node_of(tensor)
        self._catch_up()
        return Value(node, self)

    def read(self) -> list[Value]:
        """Return the values from the batch that have been computed, and so Python may have read."""
        self._catch_up()
        return [Value(node, self) for node in self.spreads if node.value is not None]

    def unused(self) -> list[Value]:
        """Return the values from the batch that no op takes, as Python does `int(mask.sum())`."""
        self._catch_up()
        used = {operand for inputs in self._inputs.values() for operand in inputs}
        return [Value(x, self) for x in self.spreads if x not in used]

    def labelled_calls(self, name: str) -> list[tuple[Any, Value]]:
        """Return the label and first operand of each such call that the model or the loss made."""
        self._catch_up()
        calls = [x for x in self._inputs if x.op in CALLS and x.serial < self.loss_ends_at]
        return [(label, x) for label, x in _labelled(self, calls) if label[0] == name]

    def stack_of(self, x: Value) -> Stack:
        """Return where the user's code applied an op, and if known the calls that led there."""
        return self._stacks.get(x.node) or [x.node.source[:2]]

    def seen_by_the_loss(self) -> list[Value]:
        """Return the batch, the outputs and all made since. A model may be its own loss."""
        start = self.outputs_made_at if any(x.shape for x in self.outputs) else self.start
        nodes = [*self.paths, *self.outputs, *(x for x in self.spreads if x.serial > start)]
        return [Value(x, self) for x in nodes]

    def as_time_major(self) -> "Dependence":
        """Return another analysis of the same log. Close it after use."""
        other = copy.copy(self)
        other._forget()
        other._take_second_axis(self._model_pass())
        other._analyse()
        return other

    def record(self, node: Node, results: Sequence[Node]) -> None:
        self.log.append((node, inputs := node.inputs, results))
        is_scaled = node.op in _SCALING and not (inputs[0].shape and inputs[1].shape)
        if is_scaled and (self.outputs or not node.shape):
            self._stacks[node] = _stack_from(node)

    def _catch_up(self) -> None:
        if not self._analysed:
            axis = (model := self._model_pass()).batch_axis()
            self.may_be_time_major = axis is None
            if axis:
                self._take_second_axis(model)
        self._analyse()

    def _model_pass(self) -> ModelPass:
        batch, applied = list[Node](), []
        for node, inputs, results in self.log:
            if not isinstance(node, _Note):
                applied.append((node, inputs, results))
            elif node.apply is Dependence._of_outputs:
                break
            elif node.apply is Dependence._of_batch:
                batch += inputs
        return ModelPass(batch, applied, self.outputs)

    def _take_second_axis(self, model: ModelPass) -> None:
        self.batch_axis, self.target_rows = 1, (size := model.inputs[0].shape[1])
        self.samples = size if self.samples else 0

    def _analyse(self) -> None:
        known, start, self._analysed = self.spreads, self._analysed, len(self.log)
        for node, inputs, results in self.log[start:]:
            if isinstance(node, _Note):
                node.apply(self, inputs, node.path)
                continue
            self._inputs[node] = inputs
            if node.op in CALLS:
                self._inputs.update(dict.fromkeys(results, (node,)))
            if not known.keys().isdisjoint(inputs):
                given = tuple([known.get(x, FIXED) for x in inputs])
                for index, result in enumerate(results):
                    if (spread := spread_of(node, inputs, given, index, result)).kind:
                        known[result] = spread
                        if spread.kind is Kind.ONE_SAMPLE and self._starts_a_total(result):
                            known[result] = POOLED

    def _starts_a_total(self, node: Node) -> bool:
        """Whether this adds a loop's first sample to a penalty, or its only one to zero."""
        made = Value(node, self).opened()
        if made.node.op is not ops.add or node.shape or made.spread.sample:
            return False
        is_alone = made.spread.rows == 1
        starts = [x.number() for x in made.inputs[: 1 + is_alone] if not x.kind]
        return starts == [None] or (is_alone and starts == [0])

    def _of_batch(self, nodes: Sequence[Node], path: str) -> None:
        if (node := nodes[0]) not in self.spreads:  # Unless made from the batch.
            self.spreads[node] = self._by_samples(node) if node.shape else POOLED
            self.paths[node] = path
            self._inputs.pop(node, None)

    def _of_outputs(self, nodes: Sequence[Node], path: str) -> None:
        """However a model scales its outputs, they are those of its samples."""
        for node in nodes:
            old = self.spreads.get(node, FIXED)
            if old.kind in (Kind.PER_SAMPLE, Kind.NORMALISED):
                found = self._by_samples(node) if old.axis is None else old
                self.spreads[node] = found._replace(kind=Kind.PER_SAMPLE)

    def _by_samples(self, node: Node) -> Spread:
        """A first axis of another length, as a graph's edges have, is not that of the samples."""
        if self.batch_axis and node.shape[1:2] == (self.target_rows,):
            return Spread(Kind.PER_SAMPLE, 1, node.shape[1])
        if node.shape[:1] in ((self.samples,), (self.target_rows,)):
            return Spread(Kind.PER_SAMPLE, 0, node.shape[0])
        return Spread(Kind.PER_SAMPLE)

    def _of_shuffle(self, nodes: Sequence[Node], path: str) -> None:
        self.aliases[nodes[0]] = value = Value(nodes[1], self)
        self.spreads[nodes[0]] = value.spread

    def _of_mask(self, nodes: Sequence[Node], path: str) -> None:
        self.spreads[nodes[0]] = Value(nodes[1], self).spread

    def adopt(self, node: Node) -> None:
        pass

    def inputs_of(self, node: Node) -> Sequence[Node]:
        return self._inputs.get(node, ())

    def tensor_of(self, node: Node) -> Tensor:
        return wrap(node)


def current() -> Dependence | None:
    found = next((x for x in context.tapes if isinstance(x, Dependence)), None)
    if found and context.trace is not None and found.entered_at < context.trace.start:
        context.trace.refuse("looks at the rest of a learner's step")
    return found


def _stack_from(node: Node) -> Stack:
    frame: Any = sys._getframe(2)
    while frame and library_files[frame.f_code.co_filename]:
        frame = frame.f_back
    stack = [node.source[:2]]
    if frame and frame.f_code is node.source.code:
        while (frame := frame.f_back) and len(stack) <= _MOST_CALLERS:
            if library_files[frame.f_code.co_filename]:
                break
            stack.append((frame.f_code, frame.f_lasti))
    return stack


def _labelled(scope: Scope, calls: list[Node]) -> Iterator[tuple[Any, Value]]:
    for node in calls:
        if (label := dict(node.attributes).get("label")) and (inputs := Value(node, scope).inputs):
            yield label, inputs[0]
        if inner := _calls_in(node["graph"]):
            yield from _labelled(scope.entered(node), inner)


def _calls_in(graph: Graph) -> list[Node]:
    if (found := graph.derived.get("calls")) is None:
        found = graph.derived["calls"] = [x for x in graph.nodes if x.op in CALLS]
    return found
