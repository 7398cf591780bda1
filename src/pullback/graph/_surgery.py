"""New programs from old ones: a part of one, other names, and two in a row."""

import collections
import difflib
from collections.abc import Callable, Collection, Sequence

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph import loops, ops, passes
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.ops import foreign
from pullback._graph.sizes import is_size, same
from pullback._graph.types import TensorType
from pullback.graph._forms import Form, by_name
from pullback.graph._program import AMBIENT, Program, edited, every_node, numbered
from pullback.graph._resizing import Renaming, UnknownSizeError

Nodes = dict[str, Node]
_CALLS = (ops.call, ops.checkpoint)


def value_names(program: Program) -> list[str]:
    marks = [node["name"] for node in every_node(program.body) if node.op is foreign.named]
    return list(dict.fromkeys([*program.inputs, *marks, *program.outputs]))


def cut(program: Program, inputs: Sequence[str], outputs: Sequence[str] | None) -> Program:
    """An input also stays if the part needs only the size of one of its free axes."""
    measured: set[str] = set()
    while True:
        try:
            return on_new_sizes(_part(program, inputs, outputs, measured))
        except UnknownSizeError as unknown:
            shapes = {name: program.types[name].shape for name in program.inputs}
            measured.add(next(x for x in shapes if id(unknown.variable) in map(id, shapes[x])))


def on_new_sizes(program: Program) -> Program:
    """Return a program with sizes of its own: a variable for each free axis of its inputs."""
    if program.sizes is None:
        return program
    renaming = Renaming()
    reads = _parameters(program, renaming)
    values = renaming.applied(program.body, program.sizes, list(reads.values()))
    forms = program.arguments, program.result
    return Program.between(reads, *program.named(values), *forms, renaming.finished())


def _part(
    program: Program, inputs: Sequence[str], outputs: Sequence[str] | None, measured: set[str]
) -> Program:
    chosen = {*inputs, *(outputs or ())}
    reads = _parameters(program)
    marks: Nodes = {}
    printed = {node: f"v{number}" for node, number in numbered(program.body).items()}
    fed: Nodes = {}

    def note(name: str, node: Node) -> Node:
        if name in chosen and name not in marks and name not in reads:
            if name in inputs:
                node = fed[name] = ops.parameter(type=node.type)
            marks[name] = node
        return node

    @passes.selecting
    def copy(node: Node, operands: list[Node]) -> Node | list[Node]:
        if node.op in _CALLS and _marks_any(node["graph"], chosen):
            inlined: list[Node] = node["graph"].evaluate(operands, noting)
            return inlined
        return node.with_inputs(tuple(operands))

    def noting(node: Node, operands: list[Node]) -> Node | list[Node]:
        new: Node | list[Node] = copy(node, operands)
        if isinstance(new, list) or node.op.has_several_results:
            return new
        if node.op is foreign.named:
            new = note(node["name"], new)
        return note(printed[node], new) if node in printed else new

    results, changes = program.named(program.body.evaluate(list(reads.values()), noting))
    starts, ends = reads | fed, reads | marks | results
    for name in inputs:
        _require_value(name, starts, program)
    for name in outputs or ():
        _require_value(name, ends, program)
    result = program.result
    if outputs is not None:
        result = Form("tensor", outputs[0]) if len(outputs) == 1 else by_name(outputs)
    results = {name: ends[name] for name in result.names()}

    # A change stays if its tensor is read by what stays. It may then need more in turn.
    kept: Nodes = {}
    while True:
        body = _pruned(Graph.between(list(starts.values()), [*results.values(), *kept.values()]))
        used = {operand for node in body.nodes for operand in node.inputs} | set(body.outputs)
        parameters = dict(zip(starts, body.parameters, strict=True))
        needed = {name for name, node in parameters.items() if node in used}
        if (more := {name: node for name, node in changes.items() if name in needed}) == kept:
            break
        kept = more

    def if_needed(name: str) -> Form:
        is_kept = name in needed | measured and name not in inputs
        return Form("tensor", name) if is_kept else Form("unused")

    remaining = program.arguments.mapped(if_needed).content
    arguments = by_name(inputs).content + tuple(pair for pair in remaining if pair[1].names())
    results = dict(zip(results, body.outputs, strict=False))
    kept = dict(zip(kept, body.outputs[len(results) :], strict=True))
    return Program.between(
        parameters, results, kept, Form("dict", arguments), result, program.sizes
    )


def renamed(program: Program, new_name: Callable[[str], str]) -> Program:
    def safe(name: str) -> str:
        return name if name in AMBIENT else new_name(name)

    def rename_mark(node: Node) -> None:
        if node.op is foreign.named:
            node.attributes = (("name", new_name(node["name"])),)

    def reformed(form: Form, has_named_parts: bool) -> Form:
        form = form.mapped(lambda name: Form("tensor", new_name(name)))
        if not has_named_parts:
            return form
        keys = [new_name(key) if isinstance(key, str) else key for key, _ in form.content]
        _require_distinct(keys)
        return Form(form.kind, tuple(zip(keys, (part for _, part in form.content), strict=True)))

    reads = tuple(map(safe, program.reads))
    _require_distinct(reads)
    _require_distinct(list(map(new_name, program.outputs)))
    return Program(
        edited(program.body, rename_mark, {}),
        reads,
        tuple(map(safe, program.changes)),
        reformed(program.arguments, True),
        reformed(program.result, program.result.kind == "dict"),
        program.sizes,
    )


def links_between(first: Program, second: Program) -> dict[str, str]:
    """Return, for each read of `second` that an output of `first` feeds, that output's name."""
    links = {name: name for name in second.reads if name in first.outputs}
    if not links and len(first.outputs) == 1 and second.inputs:
        return {second.inputs[0]: first.outputs[0]}
    return links


def appended(first: Program, second: Program) -> Program:
    renaming, links = Renaming(), links_between(first, second)
    reads = _parameters(first, renaming)
    outputs, changes = first.named(renaming.applied(first.body, first.sizes, list(reads.values())))
    renaming.follow([(second.types[name], outputs[links[name]].type) for name in links])
    operands = []
    for name, type in second.types.items():
        if name in links:
            node = foreign.named(outputs[links[name]], name=links[name])
        else:
            if name not in reads:
                reads[name] = ops.parameter(type=renaming.input_type(name, type))
            node = changes.get(name) or reads[name]
        if not _fits(node.type, type):
            raise ShapeError(f"The second graph needs {name} as {type}, but gets {node.type}.")
        operands.append(node)
    later_outputs, later_changes = second.named(
        renaming.applied(second.body, second.sizes, operands)
    )
    changes |= {name: node for name, node in later_changes.items() if name not in links}
    unused = {name: node for name, node in outputs.items() if name not in links.values()}
    _require_distinct([*unused, *later_outputs])
    result = by_name([*unused, *later_outputs]) if unused else second.result

    def if_open(name: str) -> Form:
        return Form("unused") if name in links or name in first.inputs else Form("tensor", name)

    more = [pair for pair in second.arguments.mapped(if_open).content if pair[1].names()]
    arguments = Form("dict", (*first.arguments.content, *more))
    _require_distinct([key for key, _ in arguments.content])
    outputs = unused | later_outputs
    return Program.between(reads, outputs, changes, arguments, result, renaming.finished())


def _fits(given: TensorType, needed: TensorType) -> bool:
    return (given.dtype, len(given.shape)) == (needed.dtype, len(needed.shape)) and all(
        is_size(size) or same(other, size)
        for other, size in zip(given.shape, needed.shape, strict=True)
    )


def _pruned(graph: Graph) -> Graph:
    """Drop what no output needs, inside calls, branches and loops too."""
    while True:
        graph = loops.pruned(graph)
        if (opened := _opened(graph)) == graph:
            return graph
        graph = opened


def _opened(graph: Graph) -> Graph:
    """Inline each call of which only some results are read, unless it has a label to keep."""
    read = collections.Counter(x.inputs[0] for x in graph.nodes if x.op is ops.result)

    @passes.selecting
    def rule(node: Node, operands: list[Node]) -> Node | list[Node]:
        is_plain = node.op in _CALLS and not dict(node.attributes).get("label")
        if is_plain and read[node] < len(node.result_types):
            inlined: list[Node] = node["graph"].evaluate(operands, _copy)
            return inlined
        return passes.with_bodies(node, operands, _opened)

    return graph.rewrite(rule)


def _parameters(program: Program, renaming: Renaming | None = None) -> Nodes:
    return {
        name: ops.parameter(type=renaming.input_type(name, type) if renaming else type)
        for name, type in program.types.items()
    }


def _copy(node: Node, operands: list[Node]) -> Node:
    return node.with_inputs(tuple(operands))


def _marks_any(graph: Graph, names: Collection[str]) -> bool:
    return any(node.op is foreign.named and node["name"] in names for node in every_node(graph))


def _require_value(name: str, found: Collection[str], program: Program) -> None:
    if name in found:
        return
    if _marks_any(program.body, [name]):
        raise ArgumentError(
            f"{name!r} is computed inside a loop or a branch, so it has no one value.",
            hint="Return it from that body, and name it outside.",
        )
    near = difflib.get_close_matches(name, value_names(program))
    raise ArgumentError(
        f"This graph cannot be cut at {name!r}.",
        hint=f"Did you mean {near[0]!r}?" if near and near[0] != name else "See `graph.names`.",
    )


def _require_distinct(names: Sequence[str | int]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ArgumentError(
                f"Two different values would have the name {name!r}.", hint="Rename one of them."
            )
        seen.add(name)
