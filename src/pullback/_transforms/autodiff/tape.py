"""The tape: a record of the ops that depend on some inputs, and the walk back along it."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from pullback._base.thread_state import ThreadState
from pullback._capture.bodies import replay
from pullback._capture.tracer import capture
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, derived_from, new_node
from pullback._graph.ops.collective import all_reduce
from pullback._graph.sizes import same
from pullback._graph.types import DTYPES, is_inexact
from pullback._runtime.context import context, node_of
from pullback._tensor.applying import apply, call, wrap
from pullback._tensor.reduction import sum as sum_of
from pullback._tensor.shape import reshape
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.regions import (
    Entry,
    EntryRule,
    Region,
    hides_a_region,
    regions_in,
)
from pullback._transforms.autodiff.table import JOINT, LIMITS, RULES


class _Backward(NamedTuple):
    """A backward pass. It reads the tape's nodes, the seeds and `constants`, by their positions."""

    graph: Graph
    operands: list[int]
    constants: list[Node]
    inputs: list[int]  # Whose cotangents it gives.


# A longer tape is walked, so that its work can be cut into programs of a bounded size.
_LONGEST_TRACED, _MOST_BACKWARD_PASSES = 4096, 256
_FLOATS = frozenset(filter(is_inexact, DTYPES))
_backward_passes: dict[Hashable, _Backward] = {}


class _Walking(ThreadState):
    is_of_seeds = False  # Of the tape being walked. Those of its calls and loops inherit it.


_walking = _Walking()


class Tape:
    """One that `is_of_seeds` records a backward pass, which forward mode then transposes.

    That needs the pass as the linear map that it is, so `without_derivative` does not stop it.
    """

    def __init__(self, is_of_seeds: bool = False) -> None:
        self.is_of_seeds = is_of_seeds
        self.tracked: set[Node] = set()
        self.adopted: set[Node] = set()
        self._entries: list[Entry] = []
        self._has_only_graph_rules = True  # The others run Python, or take a collective's turn.

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return context.changed(tapes=(*context.tapes, self))

    def watch(self, tensor: Tensor) -> Node:
        """Return a fresh node with the tensor's value, which no other use of it is mistaken for."""
        state = context.__dict__
        if state["trace"] is None and not state["eager"]:  # A step does this for each parameter.
            old = tensor._node
            node = new_node(ops.identity, (old,), (), old.type, old.source, None, "identity")
            for tape in state["tapes"]:
                tape.record(node, [node])
        else:
            node = apply(ops.identity, tensor)._node
        self.tracked.add(node)
        return node

    def adopt(self, node: Node) -> None:
        """Track a parameter that was created while this tape was recording."""
        if node not in self.tracked:
            self.tracked.add(node)
            self.adopted.add(node)

    def record(self, node: Node, results: Sequence[Node]) -> None:
        if not self.tracked.isdisjoint(node.inputs) and (
            node.op is ops.call or RULES[node.op] or self._passes(node)
        ):
            is_differentiable = False
            for result in results:
                if result.type.dtype in _FLOATS:
                    self.tracked.add(result)
                    is_differentiable = True
            if node.op is all_reduce:
                self._has_only_graph_rules = False
            if is_differentiable:
                self._entries.append(tuple.__new__(Entry, (node, node.inputs, results, None)))

    def _passes(self, node: Node) -> bool:
        return self.is_of_seeds and node.op is ops.without_derivative

    def record_rule(self, inputs: Sequence[Node], results: Sequence[Node], rule: EntryRule) -> None:
        """Record that `results` depend on `inputs` in a way that only `rule` knows."""
        self.tracked.update(results)
        self._has_only_graph_rules = False
        self._entries.append(Entry(results[0], tuple(inputs), results, rule))

    def backward(self, seeds: Sequence[tuple[Node, Tensor]]) -> dict[Node, Tensor]:
        """Return a new tensor for the cotangent of each input that the seeded nodes depend on.

        The backward pass is a function of the tape's structure, so it is traced once for each.
        """
        seeds = [(node, seed) for node, seed in seeds if node in self.tracked]
        described = None if context.eager or context.trace else self._described(seeds)
        if described is None:
            return {node: +x for node, x in self._walk(seeds).items()}
        key, nodes = described
        given = nodes + [seed._node for _, seed in seeds]
        if (known := _backward_passes.get(key)) is None:
            if len(_backward_passes) >= _MOST_BACKWARD_PASSES:
                _backward_passes.clear()
            known = _backward_passes[key] = self._traced(given, [node for node, _ in seeds])
        given += known.constants
        cotangents = call(known.graph, [given[n] for n in known.operands]) if known.inputs else []
        return {nodes[n]: x for n, x in zip(known.inputs, cotangents, strict=True)}

    def used(self, nodes: Collection[Node]) -> list[Node]:
        """Return those of some tracked nodes that a recorded op reads, in the order of use."""
        return list({x: None for entry in self._entries for x in entry.inputs if x in nodes})

    def is_regular(self) -> bool:
        """Whether the backward pass follows from the structure alone, and is worth keeping."""
        return self._has_only_graph_rules and len(self._entries) <= _LONGEST_TRACED

    def _described(self, seeds: list[tuple[Node, Tensor]]) -> tuple[Hashable, list[Node]] | None:
        """Return the structure, and its nodes in order."""
        if not self.is_regular():
            return None
        tracked, numbers, key = self.tracked, dict[Node, int](), list[Any]()
        for node, inputs, results, _ in self._entries:
            key.append(node.form or (node.op, node.attributes, node.device, id(node.source.code)))
            for x in inputs:
                if x in numbers:
                    key.append(numbers[x])
                else:
                    numbers[x] = len(numbers)
                    key += x.type, x in tracked
            for x in results:
                numbers[x] = len(numbers)
        key += [(numbers.setdefault(x, len(numbers)), x.type) for x, _ in seeds]
        return (self.is_of_seeds, *key), list(numbers)

    def _traced(self, given: list[Node], seeded: list[Node]) -> _Backward:
        count = len(given) - len(seeded)

        def walk(*symbols: Tensor) -> dict[int, Tensor]:
            twins = {node: x._node for node, x in zip(given[:count], symbols, strict=False)}
            twin = Tape(self.is_of_seeds)
            twin.tracked = {twins[node] for node in self.tracked if node in twins}
            twin._entries = [
                Entry(node, tuple(map(twins.__getitem__, inputs)), [twins[x] for x in results])
                for node, inputs, results, _ in self._entries
            ]
            found = twin._walk(
                [(twins[x], dx) for x, dx in zip(seeded, symbols[count:], strict=True)]
            )
            return {n: +found[node] for n, node in enumerate(twins.values()) if node in found}

        body = capture(walk, list(map(unlisted, given)), "A derivative rule")
        graph = body.graph
        read = {*graph.outputs, *[x for node in graph.nodes for x in node.inputs]}
        operands = [n for n, node in enumerate(graph.parameters) if node in read]
        graph = Graph.between([graph.parameters[n] for n in operands], graph.outputs)
        return _Backward(graph, operands, [x._node for x in body.inputs], list(body.result))

    def _walk(self, seeds: Sequence[tuple[Node, Tensor]]) -> dict[Node, Tensor]:
        cotangents, regions_of = dict[Node, Tensor](), dict[Node, list[Region]]()

        def add(node: Node, cotangent: Tensor, place: int | None = None) -> None:
            cotangents[node] = cotangents[node] + cotangent if node in cotangents else cotangent
            for region in regions_of.get(node, ()):
                region.receive(node, cotangent, place)

        with (
            context.changed(numbers_are_constants=True),
            _walking.changed(is_of_seeds=self.is_of_seeds),
        ):
            entries, tracked = self._inlined()
            regions = regions_in(entries)
            for region in regions.values():
                for node in region.nodes:
                    regions_of.setdefault(node, []).append(region)
            for node, seed in seeds:
                add(node, seed)
            for place, entry in reversed(list(enumerate(entries))):
                found = [cotangents.pop(result, None) for result in entry.results]
                if any(seed is not None for seed in found):
                    wanted = [n for n, node in enumerate(entry.inputs) if node in tracked]
                    with derived_from(entry.node):
                        for n, x in _through(entry, regions.get(place), found, wanted).items():
                            add(entry.inputs[n], x, place)
        return cotangents

    def _inlined(self) -> tuple[list[Entry], set[Node]]:
        """Return the entries and the tracked nodes, with the ops of calls that hide a region."""
        entries, inner = list[Entry](), set[Node]()
        for entry in self._entries:
            if (
                entry.rule
                or entry.node.op is not ops.call
                or not hides_a_region(entry.node["graph"])
            ):
                entries.append(entry)
                continue
            tape, inputs = Tape(self.is_of_seeds), list(map(unlisted, entry.inputs))
            for n, node in enumerate(entry.inputs):
                if node in self.tracked:
                    inputs[n] = unlisted(watched := tape.watch(inputs[n]))
                    entries.append(Entry(watched, (node,), [watched]))
            with tape.recording():
                outputs = replay(entry.node["graph"], inputs)
            theirs, tracked = tape._inlined()
            entries += theirs
            inner |= tracked
            for y, result in zip(outputs, entry.results, strict=True):
                entries.append(Entry(ops.identity(y._node), (y._node,), [result]))
        return entries, self.tracked | inner if inner else self.tracked


def pulled_back(
    graph: Graph,
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    wanted: Collection[int],
    values: dict[Node, Any] | None = None,
) -> dict[int, Tensor]:
    """Apply a graph, and return the cotangent of each wanted input. Zeros are absent."""
    tape = Tape(_walking.is_of_seeds)
    inputs = [wrap(tape.watch(x)) if n in wanted else x for n, x in enumerate(inputs)]
    with tape.recording():
        outputs = replay(graph, inputs, values)
    pairs = zip(outputs, seeds, strict=True)
    found = tape.backward([(y._node, seed) for y, seed in pairs if seed is not None])
    return {n: found[inputs[n]._node] for n in wanted if inputs[n]._node in found}


def by_position(seeds: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {position: seed for position, seed in enumerate(seeds) if seed is not None}


def _through(
    entry: Entry, region: Region | None, seeds: list[Any], wanted: list[int]
) -> dict[int, Tensor]:
    if entry.rule is not None:
        rule: EntryRule = entry.rule
    elif region is not None:
        rule = functools.partial(_through_limit, entry, region)
    else:
        rule = functools.partial(_through_call if entry.node.op is ops.call else _through_op, entry)
    if context.inspector is None:
        return rule(seeds, wanted)
    subject = "a custom rule" if entry.rule else f"the gradient of `{entry.node.op.name}`"
    found: dict[int, Tensor] = context.inspector.derive(subject, lambda: rule(seeds, wanted))
    return found


def _through_limit(
    entry: Entry, region: Region, seeds: list[Any], wanted: list[int]
) -> dict[int, Tensor]:
    results, inputs = (list(map(unlisted, nodes)) for nodes in (entry.results, entry.inputs))
    plain, limit = functools.partial(_through_op, entry, wanted=wanted), LIMITS[entry.node.op]
    return limit(region, seeds, results, inputs, plain, **dict(entry.node.attributes))


def _through_op(entry: Entry, seeds: list[Any], wanted: list[int]) -> dict[int, Tensor]:
    if entry.node.op is ops.without_derivative:  # Only a tape of seeds has it.
        return {0: seeds[0]}
    rules, attributes = RULES[entry.node.op], dict(entry.node.attributes)
    if JOINT in rules:
        results, inputs = (list(map(unlisted, nodes)) for nodes in (entry.results, entry.inputs))
        found = rules[JOINT](seeds, results, inputs, wanted, **attributes)
        return {n: summed_to(found[n], inputs[n].shape) for n in wanted if n in found}
    values = [seeds[0], *map(unlisted, (entry.results[0], *entry.inputs))]
    cotangents = {}
    for position in wanted:
        if None in rules:
            cotangent = rules[None](*values, **attributes, input=position)
        elif position in rules:
            cotangent = rules[position](*values, **attributes)
        else:
            continue
        cotangents[position] = summed_to(cotangent, entry.inputs[position].shape)
    return cotangents


def _through_call(entry: Entry, seeds: list[Any], wanted: list[int]) -> dict[int, Tensor]:
    """The VJP of a call is another call.

    It repeats the forward pass, and that copy goes when the two are inlined into one program.
    """
    graph: Graph = entry.node["graph"]
    given = by_position(seeds)
    operands = [*map(unlisted, entry.inputs), *given.values()]

    def cotangents(*tensors: Tensor) -> dict[int, Tensor]:
        inputs = tensors[: len(entry.inputs)]
        symbols = dict(zip(given, tensors[len(inputs) :], strict=True))
        found = pulled_back(graph, inputs, list(map(symbols.get, range(len(seeds)))), set(wanted))
        return {position: +found[position] for position in sorted(found)}

    if (key := ("vjp", tuple(given), tuple(wanted), _walking.is_of_seeds)) not in graph.derived:
        body = capture(cotangents, operands, "A derivative rule")
        graph.derived[key] = body.graph, body.inputs, list(body.result)
    backward, captured, reached = graph.derived[key]
    return dict(zip(reached, call(backward, [*map(node_of, operands + captured)]), strict=True))


def unlisted(node: Node) -> Tensor:
    """Wrap a recorded node without asking the next barrier to keep its value."""
    tensor = Tensor.__new__(Tensor)
    tensor._node, tensor._frozen = node, False
    return tensor


def summed_to(cotangent: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo broadcasting."""
    if same(cotangent.shape, shape):
        return cotangent
    aligned = (1,) * (cotangent.ndim - len(shape)) + shape
    axes = [
        axis
        for axis, (size, whole) in enumerate(zip(aligned, cotangent.shape, strict=True))
        if not same(size, whole) and (same(size, 1) or size != whole)
    ]
    return reshape(sum_of(cotangent, axis=axes) if axes else cotangent, shape)
