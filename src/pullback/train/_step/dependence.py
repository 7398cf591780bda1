"""How each value of a step depends on its batch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._base.thread_state import ThreadState, guard
from pullback._base.trees import joined
from pullback._graph import ops, sizes
from pullback._graph.graph import Graph
from pullback._graph.node import Node, next_serial
from pullback._graph.types import Dtype, Shape
from pullback._runtime.context import context, node_of
from pullback._tensor.applying import apply_several, call, wrap
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.train._batches import samples_in
from pullback.train._step.kinds import (
    CALLS,
    FIXED,
    POOLED,
    Kind,
    Spread,
    spread_of,
    spreads_in,
    states_of,
)

_DEEPEST_ORIGIN = 10


class _Recording(ThreadState):
    is_on = False


_recording = _Recording()
guard(_recording, "is_on")  # A metric reads its targets otherwise within a step.


class Value(NamedTuple):
    """A node of the step itself, or of a graph that it calls."""

    node: Node
    scope: "_Scope"

    @property
    def kind(self) -> Kind:
        return self.spread.kind

    @property
    def spread(self) -> Spread:
        return self.scope.spreads.get(self.node, FIXED)

    @property
    def inputs(self) -> list["Value"]:
        return [Value(node, self.scope) for node in self.scope.inputs_of(self.node)]

    def tensor(self) -> Tensor:
        return self.scope.tensor_of(self.node)

    def opened(self) -> "Value":
        """Return the same value as the op that makes it, inside any calls."""
        node, scope = self
        while True:
            if node in scope.outermost.aliases:
                return Value(node, scope)
            if node in scope.arguments:
                node, scope = scope.arguments[node]
            elif node.op is ops.result and (made := scope.inputs_of(node)) and made[0].op in CALLS:
                scope = scope.entered(made[0])
                node = made[0]["graph"].outputs[node["index"]]
            else:
                return Value(node, scope)

    def number(self) -> float | None:
        """Return the Python number or constant that this is. A tensor may change, so is none."""
        node, scope = made = self.opened()
        if node.op is ops.convert and made.inputs and not self.kind:
            return made.inputs[0].number()
        if node.op is ops.identity and made.inputs and made.inputs[0].node.op is ops.size:
            return made.inputs[0].number()
        if node.op is ops.size and not node.shape:
            varying: float = sizes.call(_rounded, node["value"], node.dtype)
            return varying
        if node.op is ops.constant and not node.shape:
            return float(np.frombuffer(node["bits"], node.dtype)[0])
        if node.op is not ops.parameter or node.shape or node.value is None or self.kind:
            return None
        return float(node.value.view()) if node.serial > scope.outermost.start else None

    def origin(self, sources: set[Any], depth: int = _DEEPEST_ORIGIN) -> Any:
        """Return a key that only equal values share. Add the parts of the batch to `sources`."""
        step = self.scope.outermost
        if self.node in step.paths:
            sources.add(step.paths[self.node])
            return step.paths[self.node]
        if self.node in step.aliases:
            return step.aliases[self.node].origin(sources, depth)
        if (number := self.number()) is not None:
            return number
        if (inner := self.opened()) != self:
            return inner.origin(sources, depth)
        node, inputs = self.node, self.inputs
        if node.op is ops.identity and inputs:
            return inputs[0].origin(sources, depth)
        if not (depth and inputs):
            return self
        is_part = node.op is ops.slice and self.kind is not Kind.ONE_SAMPLE
        if is_part and any(starts := tuple(sizes.decided(x.start) for x in node["ranges"])):
            sources.add(starts)
        return node.op, node.attributes, *[x.origin(sources, depth - 1) for x in inputs]


def _rounded(number: float, dtype: Dtype) -> float:
    return float(np.asarray(number, dtype))


class _Scope:
    """The nodes of one call of a graph."""

    outermost: "Dependence"
    spreads: dict[Node, Spread]
    arguments: dict[Node, Value]
    meaning: str | None = None  # What a loss has labelled this call with.

    def __init__(self, node: Node, caller: "_Scope") -> None:
        operands = Value(node, caller).inputs
        self._op, self._graph = node.op, node["graph"]
        self.outermost = caller.outermost
        self.meaning = (dict(node.attributes).get("label") or [None])[0]
        self.spreads = spreads_in(self._graph, tuple([x.spread for x in operands]))
        self.arguments = dict(zip(self._graph.parameters, operands, strict=True))
        self._entered: dict[Node, _Scope] = {}

    def inputs_of(self, node: Node) -> Sequence[Node]:
        return node.inputs

    def entered(self, node: Node) -> "_Scope":
        if node not in self._entered:
            self._entered[node] = _Scope(node, self)
        return self._entered[node]

    def close(self) -> None:
        """Let go of all nodes now. Held in a cycle, the old weights could not be overwritten."""
        for scope in self._entered.values():
            scope.close()
        vars(self).clear()

    def tensor_of(self, node: Node) -> Tensor:
        """Compute it by a second call, which merges with the first when the two are inlined."""
        if node in self.arguments:
            return self.arguments[node].tensor()
        if (key := ("part", node)) not in self._graph.derived:
            whole = Graph.between(self._graph.parameters, [node])
            used = {operand for each in whole.nodes for operand in each.inputs}
            pairs = zip(self._graph.parameters, whole.parameters, strict=True)
            needed = [ours for ours, theirs in pairs if theirs in used]
            self._graph.derived[key] = Graph.between(needed, [node]), needed
        part, needed = self._graph.derived[key]
        operands = [self.arguments[x].tensor() for x in needed]
        if self._op is ops.call:
            return call(part, list(map(node_of, operands)))[0]
        return apply_several(self._op, *operands, graph=part)[0]


class _Note(NamedTuple):
    apply: Callable[[Any, Sequence[Node], str], None]
    path: str = ""


class Dependence(_Scope):
    """Records a step's ops beside its tape. A node forgets its inputs when it is read."""

    tracked: frozenset[Node] = frozenset()  # It differentiates nothing.

    def __init__(self, samples: int) -> None:
        self.samples, self.start, self.outermost = samples, next_serial(), self
        self.spreads, self.arguments, self._entered = {}, {}, {}
        self.target_rows: int | None = None  # A batch of graphs has fewer than it has inputs.
        self.paths: dict[Node, str] = {}  # The batch's own tensors.
        self.aliases: dict[Node, Value] = {}  # Those in another order of samples.
        self.outputs: Sequence[Node] = ()
        self.outputs_made_at = self.start
        self.loss: Node | None = None
        self.uses: Any = None  # How the loss uses the outputs, once a metric has asked.
        self._loss_ends_at: int | None = None  # Later nodes are those of the metrics.
        self._inputs: dict[Node, Sequence[Node]] = {}
        # Each op or note, with its inputs and results. A replay never needs it analysed.
        self.log: list[tuple[Node | _Note, Sequence[Node], Sequence[Node]]] = []
        self._analysed = 0
        self.time_steps: int | None = None  # Only a batch that is found time-major has any.
        self._first: Shape = ()  # Of the batch's first array, until the model has returned.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self.entered_at = next_serial()
        with context.changed(tapes=(*context.tapes, self)), _recording.changed(is_on=True):
            yield

    def add_batch(self, inputs: Any, targets: Any) -> None:
        if self.time_steps is None:
            self.target_rows = samples_in(targets)
        for name, tree in (("inputs", inputs), ("targets", targets)):
            for path, tensor in () if tree is None else leaves(tree).items():
                self.log.append(
                    (
                        _Note(Dependence._of_batch, joined(name, path) if path else name),
                        (node_of(tensor),),
                        (),
                    )
                )

    def add_outputs(self, outputs: Any) -> None:
        nodes = list(map(node_of, leaves(outputs).values()))
        self.outputs, self.outputs_made_at = nodes, next_serial()
        self.log.append((_Note(Dependence._of_outputs), nodes, ()))

    def add_shuffled(self, shuffled: Tensor, original: Tensor) -> None:
        self.log.append((_Note(Dependence._of_shuffle), (node_of(shuffled), node_of(original)), ()))

    def end_loss(self, loss: Tensor) -> None:
        self.loss, self._loss_ends_at = node_of(loss), next_serial()

    def value_of(self, tensor: Tensor) -> Value:
        node = node_of(tensor)
        self._catch_up()
        return Value(node, self)

    def read(self) -> list[Value]:
        """Return the values from the batch that have been computed, and so Python may have read."""
        self._catch_up()
        return [Value(node, self) for node in self.spreads if node.value is not None]

    def unused(self) -> list[Value]:
        """Return the pooled numbers that only Python has read, as it does in `int(mask.sum())`."""
        numbers = [x for x in self.read() if x.kind is Kind.POOLED and not x.node.shape]
        used = {operand for inputs in self._inputs.values() for operand in inputs}
        return [x for x in numbers if x.node not in used]

    def labelled_calls(self, name: str) -> list[tuple[Any, Value]]:
        """Return the label and first operand of each such call that the model or the loss made."""
        self._catch_up()
        end = self._loss_ends_at or next_serial()
        calls = [x for x in self._inputs if x.op in CALLS and x.serial < end]
        return [(label, x) for label, x in _labelled(self, calls) if label[0] == name]

    def record(self, node: Node, results: Sequence[Node]) -> None:
        self.log.append((node, node.inputs, results))

    def _catch_up(self) -> None:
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
                if self._runs_through_time(node, inputs, given):
                    return self._start_again_time_major()
                for index, result in enumerate(results):
                    if (spread := spread_of(node, inputs, given, index, result)).kind:
                        known[result] = spread
                        if spread.kind is Kind.ONE_SAMPLE and self._starts_a_total(result):
                            known[result] = POOLED

    def _runs_through_time(self, node: Node, inputs: Sequence[Node], given: Any) -> bool:
        """Whether the model carries a state along the first axis, with a row for each column."""
        if self.time_steps is not None or len(self._first) < 2:
            return False
        return any(len(x) > 1 and x[0] == self._first[1] for x in states_of(node, inputs, given))

    def _start_again_time_major(self) -> None:
        self.time_steps, size = self._first[:2]
        self.samples, self.target_rows = size if self.samples else 0, size
        self._analysed = 0
        for found in (self.spreads, self.paths, self.aliases, self._entered):
            found.clear()
        self._catch_up()

    def _starts_a_total(self, node: Node) -> bool:
        """Whether this adds a loop's first sample to a penalty, or its only one to zero."""
        made = Value(node, self).opened()
        if made.node.op is not ops.add or node.shape or made.spread.sample:
            return False
        is_alone = made.spread.rows == 1
        starts = [x.number() for x in made.inputs[: 1 + is_alone] if not x.kind]
        return starts == [None] or (is_alone and starts == [0])

    def _of_batch(self, nodes: Sequence[Node], path: str) -> None:
        if not self.paths:
            self._first = nodes[0].shape
        if (node := nodes[0]) not in self.spreads:  # Unless made from the batch.
            self.spreads[node] = self._by_samples(node) if node.shape else POOLED
            self.paths[node] = path
            self._inputs.pop(node, None)

    def _of_outputs(self, nodes: Sequence[Node], path: str) -> None:
        """However a model scales its outputs, they are those of its samples."""
        self._first = ()
        for node in nodes:
            old = self.spreads.get(node, FIXED)
            if old.kind in (Kind.PER_SAMPLE, Kind.NORMALISED):
                found = self._by_samples(node) if old.axis is None else old
                self.spreads[node] = found._replace(kind=Kind.PER_SAMPLE)

    def _by_samples(self, node: Node) -> Spread:
        """A first axis of another length, as a graph's edges have, is not that of the samples."""
        if self.time_steps is not None and node.shape[1:2] == (self.target_rows,):
            return Spread(Kind.PER_SAMPLE, 1, node.shape[1])
        if node.shape[:1] in ((self.samples,), (self.target_rows,)):
            return Spread(Kind.PER_SAMPLE, 0, node.shape[0])
        return Spread(Kind.PER_SAMPLE)

    def _of_shuffle(self, nodes: Sequence[Node], path: str) -> None:
        self.aliases[nodes[0]] = value = Value(nodes[1], self)
        self.spreads[nodes[0]] = value.spread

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


def _labelled(scope: _Scope, calls: list[Node]) -> Iterator[tuple[Any, Value]]:
    for node in calls:
        if (label := dict(node.attributes).get("label")) and (inputs := Value(node, scope).inputs):
            yield label, inputs[0]
        if inner := _calls_in(node["graph"]):
            yield from _labelled(scope.entered(node), inner)


def _calls_in(graph: Graph) -> list[Node]:
    if (found := graph.derived.get("calls")) is None:
        found = graph.derived["calls"] = [x for x in graph.nodes if x.op in CALLS]
    return found
