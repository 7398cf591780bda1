"""Running pending work, and undoing what depended on it if it fails."""

import contextlib
import sys
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

from pullback._backends import devices, programs, reference
from pullback._backends.buffer import Buffer, Value, launching
from pullback._backends.running import Commit, FailedChecks, Pairs, Program
from pullback._backends.sharded import BatchField, Sharded
from pullback._backends.staged import Placement
from pullback._base.collector import without_collections
from pullback._base.counters import totals
from pullback._base.errors import TracingError
from pullback._base.settings import logger
from pullback._base.source import Source, here
from pullback._graph import checks, ops
from pullback._graph.cost import is_heavy
from pullback._graph.graph import Graph, Work, collected, subgraph, uncomputed
from pullback._graph.node import Node, new_node
from pullback._graph.places import HOST, Place
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import Values
from pullback._runtime import notices, origins
from pullback._runtime.context import Handle, context, node_of
from pullback._runtime.transaction import CommitPoint, Transaction, prune_journal

MOST_PENDING = 8192

_serial = attrgetter("serial")


def barrier() -> None:
    """Run all pending work now, as one program."""
    if context.trace is None and not context.is_one_program:
        evaluate(None)


def limit() -> None:
    """Run all pending work if there is too much of it."""
    if len(context.pending) + context.waiting > MOST_PENDING:
        barrier()


def read(handle: Handle) -> Value:
    """Return a handle's value, running only what it depends on."""
    if context.trace is not None:
        context.trace.refuse("reads a tensor's value")
    node = node_of(handle)
    with launching:
        value: Value | None = node.value
    if value is None:
        evaluate([node])
    return value or node.value


def copy_if_ready(view: Node) -> None:
    """Give a view of computed data its value at once. Copying rounds nothing."""
    with launching:
        source = view.inputs[0].value if view.value is None else None
        if source is not None and type(source) is not Sharded:
            view.device = view.inputs[0].device or view.device
            origins.remember([view])
            has_all_rows = type(source) is BatchField and view.shape[0] == source.type.shape[0]
            kind = BatchField if has_all_rows else Buffer
            view.value, view.inputs = kind.copy_of(reference.compute(view, [source.view()])), ()


def overwrite(handle: Handle, key: Any, part: Handle) -> None:
    """Write into a tensor's value at once, or into a copy of it if someone else holds that."""
    elements = read(part)
    read(handle)
    with launching:
        # Each count includes the argument of `getrefcount`.
        if sys.getrefcount(handle._node) > 2 or sys.getrefcount(handle._node.value) > 2:
            old = handle._node
            handle._node = data(Buffer.copy_of(old.value.view()), old.source, old.device)
        handle._node.value.view()[key] = elements.view()


def data(value: Value, source: Source, device: Place) -> Node:
    """Return a node that has its value from the start."""
    return new_node(ops.parameter, (), (), value.type, source, device, None, value)


class step(Transaction):
    """Run the block's work as one program. If anything fails, no tensor has changed."""

    __slots__ = ()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and context.pending and context.trace is None:
                self.failures = BaseException
                evaluate(self.roots(), is_final=self.is_outermost)
        except BaseException as failure:
            error = failure
            raise
        finally:
            Transaction.__exit__(self, kind, error, traceback)

    def roots(self) -> list[Node] | None:
        """Return what the step must compute, or None for all that is pending."""
        return None


class compiled_step(step):
    """A step that runs only its own work, and what that depends on."""

    __slots__ = ()

    def roots(self) -> list[Node] | None:
        nodes, start = held(), self.start
        own = [node for node in nodes if node.serial > start]
        return None if len(own) == len(nodes) else own


def may_end() -> bool:
    """Whether the outermost step is under way, and has nothing more to add to its program."""
    step = context.transaction
    return step.is_outermost and not (step.has_more and step.has_more())


def own_step() -> contextlib.AbstractContextManager[Any]:
    """Like `step`, unless this is already part of a step, a trace or a derivative."""
    return step() if context.is_outermost else contextlib.nullcontext()


def evaluate(roots: Sequence[Node] | None, compiled: bool = False, is_final: bool = False) -> None:
    """Compute `roots`, or with None, all that live tensors hold.

    Whatever else is still needed of the work on the way is kept too. The work `is_final` if nothing
    will undo it once it has succeeded, as is all work outside of a step.
    """
    with launching:
        outputs = _outputs(roots)
        if not outputs:
            return _finish(())
        work = collected(outputs)
        origins.remember(work.numbers)
        changed = [entry[0]() for entry in context.journal]  # None may die while they are counted.
        pairs = _pairs(work) if is_final or not context.in_step else {}
        inputs = [node.value for node in work.inputs]
        placement = _placement(work) if devices.in_use else None
        compiled = compiled or bool(placement and placement.rows)  # NumPy would gather the parts.
        if placement and {placement.default, *placement.given} <= {HOST, None}:
            pairs = {}
        key, found = _find(work, pairs, placement, compiled)
    program = found if isinstance(found, Program) else _added(work, key, pairs, placement, *found)
    try:
        values, commit = program.start(inputs)
    except FailedChecks as failed:
        numbered = list(work.numbers)
        nodes = [numbered[number] for number in program.order]
        every = list(checks.checks_in(nodes))
        _abandon(work, {every[position][1] for position in failed.indices})
        raise first_failure(nodes, failed) from None
    except Exception:
        _abandon(work, set(filter(_runs_python, work.numbers)))
        raise
    if roots is None:
        context.pending.clear()
    if commit is None:
        with launching:
            _store(program, outputs, values)
        return _finish(work.numbers)
    with CommitPoint() as point, launching:
        _store(program, outputs, values)
        old = _release(work)
        del work, found, changed
        if not program.overwrites:
            inputs.clear()  # A device sees who holds an input by whether it is still alive.
        point.late = _commit(program, commit, inputs, outputs, old)
    _finish(())


def compile_into(
    cache: programs.ProgramCache,
    key: Hashable,
    graph: Graph,
    pairs: Pairs,
    placement: Placement | None,
    values: Values | None = None,
) -> Program:
    """Add a program to a cache, and tell the user of a line that keeps compiling."""
    before, is_new = totals.compilations, key not in cache
    program = cache.add(key, graph, pairs, placement, values)
    if totals.compilations > before:
        logger.info("Compiled a program%s at %s", " for any size" * bool(program.usage), here())
        if is_new and not program.usage:
            notices.count_compilation(Resizing(values)(graph) if values else graph)
    return program


def first_failure(nodes: Sequence[Node], failed: FailedChecks) -> Exception:
    first = min(failed.indices)
    return checks.failure(list(checks.checks_in(nodes))[first][0], failed.indices[first])


def escaped() -> TracingError:
    return TracingError(
        "This uses a tensor that was made inside the body of a cond or a loop, and has no value.",
        hint="Return it from the body, as part of the state or of a scan's outputs.",
    )


def _find(
    work: Work, pairs: Pairs, placement: Placement | None, compiled: bool
) -> tuple[Hashable, Program | tuple[list[Node], Graph, bool]]:
    """Return the key and its program, or else the nodes, their graph, and whether to compile it."""
    if context.eager:
        native: bool | None = False
    elif compiled or context.always_compile:
        native = True
    else:
        since = context.compiled_until
        native = any(x.serial < since and x.value is None for x in work.numbers) or None
    key = work.key, tuple(pairs.items()), placement, native
    program = programs.compiled.find(key) if native is not False else None
    if program := program or (None if native else programs.interpreted.find(key)):
        return key, program
    nodes = sorted([node for node in work.numbers if node.value is None], key=_serial)
    with without_collections():
        graph = Graph(subgraph(nodes, work.outputs, work.inputs))
    return key, (nodes, graph, is_heavy(graph) if native is None else native)


def _added(
    work: Work,
    key: Hashable,
    pairs: Pairs,
    placement: Placement | None,
    nodes: list[Node],
    graph: Graph,
    native: bool,
) -> Program:
    if escapees := {node for node in nodes if node.op is ops.parameter}:
        _abandon(work, escapees)
        raise escaped()
    cache = programs.compiled if native else programs.interpreted
    program = compile_into(cache, key, graph, pairs, placement)
    program.order = [work.numbers[node] for node in nodes]
    return program


def _placement(work: Work) -> Placement:
    given = tuple([node.device for node in work.inputs])
    if context.eager:
        return Placement(given)
    for node in work.inputs:
        if type(node.value) is Sharded:
            rows = tuple([type(each.value) is BatchField for each in work.inputs])
            return Placement(given, node.value.part.device, rows)
    return Placement(given, devices.default())


def _pairs(work: Work) -> dict[int, int]:
    """Pair the new value of each tensor that the work changes in place with its old one."""
    if not context.journal:
        return {}
    numbers, count, pairs = work.numbers, len(work.outputs), {}
    unpaired = dict(zip(work.inputs, range(len(work.inputs)), strict=True))
    for reference_, before, _, _ in context.journal:
        if before in unpaired and (handle := reference_()) is not None:
            output = numbers.get(handle._node, count)
            if output < count and output not in pairs:
                pairs[output] = unpaired.pop(before)
    return pairs


def _store(program: Program, outputs: list[Node], values: Sequence[Value]) -> None:
    for node, place in zip(outputs, program.places, strict=False):
        node.device = place
    for node in outputs:
        node.inputs = ()
    for position, value in zip(program.fresh, values, strict=True):
        outputs[position].value = value


def _release(work: Work) -> list[tuple[Any, Value, Place]]:
    """Drop the work's changes from the journal, and return the old values without their nodes."""
    numbers, count, others, old = work.numbers, len(work.outputs), [], []
    for entry in context.journal:
        if (handle := entry[0]()) is None:
            continue
        if numbers.get(handle._node, count) >= count:
            others.append(entry)
        elif (before := entry[1]).value is not None and numbers.get(before, count) >= count:
            old.append((handle, before.value.twin(), before.device))
    context.journal[:] = others
    return old


def _commit(
    program: Program,
    commit: Commit,
    inputs: list[Any],
    outputs: list[Node],
    old: list[tuple[Any, Value, Place]],
) -> BaseException | None:
    """Overwrite the old values that nobody holds, now that all our own nodes have let go."""
    pairs = program.overwrites
    # Ours are `inputs`, `old`, and the argument of `getrefcount`.
    holders = map(sys.getrefcount, map(inputs.__getitem__, pairs.values()))
    shared = [output for output, count in zip(pairs, holders, strict=True) if count > 3]
    try:
        late = commit(elsewhere := {output: Buffer(outputs[output].type) for output in shared})
    except BaseException:
        for handle, value, device in reversed(old):
            handle._node = data(value, handle._node.source, device)
        for output in pairs:
            outputs[output].op = ops.parameter
        raise
    for output, source in pairs.items():
        outputs[output].value = elsewhere.get(output) or inputs[source]
    return late


def _finish(done: Any) -> None:
    context.called.clear()
    if context.journal and not context.in_step:
        prune_journal(done)


def held() -> list[Node]:
    """Return the pending nodes that live tensors hold, and forget the other tensors."""
    live = {}
    nodes: dict[Node, None] = {}
    for each in context.pending:
        if (handle := each()) is not None and handle._node.value is None:
            live[id(handle)] = each
            nodes[handle._node] = None
    context.pending[:] = live.values()
    return list(nodes)


def _outputs(roots: Sequence[Node] | None) -> list[Node]:
    """Return the nodes to keep: the roots, and those on the way that later work will need."""
    kept = held()
    if roots is None:
        context.waiting = 0
        return kept
    nodes = uncomputed(roots)
    running, needed = set(nodes), {*roots, *kept}
    waiting = [] if running.issuperset(kept) else uncomputed(kept, running)
    context.waiting = len(waiting)
    for later in waiting:
        if later.op is ops.result and later.inputs[0] in running:
            nodes.append(later)
            needed.add(later)
            context.waiting -= 1
        else:
            needed.update(later.inputs)
    return [node for node in nodes if node in needed]


def _runs_python(node: Node) -> bool:
    within = (each for body in ops.bodies(node).values() for each in body.nodes)
    return node.value is None and (node.op.on_host or any(map(_runs_python, within)))


def _abandon(work: Work, spoilt: set[Node]) -> None:
    """Undo the changes that depend on nodes that have failed."""
    for node in uncomputed([*work.outputs, *held()]):
        if not spoilt.isdisjoint(node.inputs):
            spoilt.add(node)
    for reference_, before, _, _ in reversed(context.journal):
        if (handle := reference_()) is not None and handle._node in spoilt:
            handle._node = before
    if not context.in_step:
        context.journal[:] = [entry for entry in context.journal if entry[2] not in spoilt]
    # A spoilt tensor raises again if it is read, but does not hold up barriers.
    context.pending[:] = [
        each
        for each in context.pending
        if (handle := each()) is not None and handle._node not in spoilt
    ]
