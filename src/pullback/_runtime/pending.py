"""Running pending work, and undoing what depended on it if it fails."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence

from pullback._backends import devices, programs, reference
from pullback._backends.buffer import Buffer, Value, launching
from pullback._backends.staged import Placement
from pullback._base.errors import TracingError
from pullback._base.source import Source, here
from pullback._graph import checks, ops
from pullback._graph.graph import Graph, Outline, outline, uncomputed
from pullback._graph.node import Node
from pullback._graph.places import HOST, Place
from pullback._runtime import notices, origins, overwriting
from pullback._runtime.context import Handle, context, node_of

MOST_PENDING = 8192
# Compiling pays when NumPy would touch this many elements, plus so many for each node.
_HEAVY, _HEAVY_PER_NODE = 2**22, 2**13

# Storing a value unlinks a node, which must not happen while another thread walks the links.
_links = threading.RLock()


def barrier() -> None:
    """Run all pending work now, as one program."""
    if context.trace is None:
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
    if node.value is None:
        evaluate([node])
    value: Value = node.value
    return value


def copy_if_ready(view: Node) -> None:
    """Give a view of computed data its value at once. Copying rounds nothing."""
    with _links:
        if view.value is None and (source := view.inputs[0].value) is not None:
            view.device = view.inputs[0].device or view.device
            origins.remember([view])
            view.value, view.inputs = Buffer.copy_of(reference.compute(view, [source.view()])), ()


def evaluate(roots: Sequence[Node] | None, compiled: bool = False, is_final: bool = False) -> None:
    """Compute `roots`, or with None, all that live tensors hold.

    Whatever else is still needed of the work on the way is kept too. The work `is_final` if nothing
    will undo it once it has succeeded.
    """
    with _links:
        work = _outline(roots)
        if not work.nodes:
            return _prune_journal()
        origins.remember(work.nodes)
        compiled = not context.eager and (compiled or context.always_compile or _is_heavy(work))
        cache = programs.compiled if compiled else programs.interpreted
        placement = _placement(work, compiled, is_final) if devices.in_use else None
        key = (work.key, placement) if placement else work.key
        found = cache.find(key) or Graph(work)
        inputs = [node.value for node in work.inputs]
    if isinstance(found, Graph):
        if escapees := {node for node in work.nodes if node.op is ops.parameter}:
            _abandon(work, escapees)
            raise escaped()
        found = cache.add(key, found, placement)
        if compiled:
            notices.count_compilation(work.nodes)
    try:
        values, launch = found(inputs)
    except programs.FailedChecks as failed:
        every = list(checks.checks_in(work.nodes))
        _abandon(work, {every[position][1] for position in failed.indices})
        raise _first_failure(work.nodes, failed) from None
    except Exception:
        _abandon(work, set(filter(_runs_python, work.nodes)))
        raise
    if roots is None:
        context.pending.clear()
    if launch is None:
        _store(work.outputs, values, found.places)
        return _prune_journal(work.nodes)
    with overwriting.uninterrupted(), _links, launching:
        _store(work.outputs, values, found.places)
        overwriting.release(work)
        del work, inputs
        launch()
        with context.changed(in_step=False):
            _prune_journal()


def call_at_once(graph: Graph, operands: Sequence[Node]) -> list[Node] | None:
    """Return a graph's computed results, or None if there is more to do than to run that graph."""
    inputs = [node.value for node in operands]
    if devices.in_use or None in inputs or not graph.outputs:
        return None
    if (program := programs.compiled.find(graph)) is None:
        program = programs.compiled.add(graph, graph, None)
        notices.count_compilation(graph.nodes)
    try:
        values, _ = program(inputs)
    except programs.FailedChecks as failed:
        raise _first_failure(graph.nodes, failed) from None
    source = here()
    return [data(value, source, None) for value in values]


def data(value: Value, source: Source, device: Place) -> Node:
    """Return a node that has its value from the start."""
    node = Node(ops.parameter, (), (), value.type, source, device)
    node.value = value
    return node


@contextlib.contextmanager
def step() -> Iterator[None]:
    """Run the block's work as one program. If anything fails, no tensor has changed."""
    is_final = not context.in_step
    with undone_by(BaseException):
        yield
        if context.trace is None:
            evaluate(None, is_final=is_final)


class undone_by:  # A generator would cost more, at every compiled call.
    """Undo the block's changes of tensors if it raises one of `failures`."""

    def __init__(self, failures: type[BaseException] | tuple[type[BaseException], ...]) -> None:
        self._failures = failures

    def __enter__(self) -> None:
        self._start, self._earlier = len(context.journal), context.pending.copy()
        self._outer, context.in_step = context.in_step, True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None and isinstance(error, self._failures):
                self._undo()
        finally:
            context.in_step = self._outer
            _prune_journal()

    def _undo(self) -> None:
        # What the block left unfinished runs only if someone reads it.
        earlier = set(map(id, self._earlier))
        context.pending[:] = [each for each in context.pending if id(each) in earlier]
        while len(context.journal) > self._start:
            entry = context.journal.pop()
            if (handle := entry.handle()) is not None:
                handle._node = entry.before


def own_step() -> contextlib.AbstractContextManager[None]:
    """Like `step`, unless this is already part of a step, a trace or a derivative."""
    return step() if context.is_outermost else contextlib.nullcontext()


def _first_failure(nodes: Sequence[Node], failed: programs.FailedChecks) -> Exception:
    first = min(failed.indices)
    return checks.failure(list(checks.checks_in(nodes))[first][0], failed.indices[first])


def _placement(work: Outline, compiled: bool, is_final: bool) -> Placement:
    given = tuple([node.device for node in work.inputs])
    if not compiled:
        return Placement(given)
    default = devices.default()
    may_overwrite = is_final and not {default, *given} <= {HOST, None}
    return Placement(given, default, overwriting.replaced(work) if may_overwrite else ())


def _store(nodes: Sequence[Node], values: Sequence[Value], places: Sequence[Place]) -> None:
    with _links:
        for node, place in zip(nodes, places, strict=False) if places else ():
            node.device = place
        for node, value in zip(nodes, values, strict=True):
            node.value, node.inputs = value, ()


def _held() -> list[Node]:
    """Return the pending nodes that live tensors hold, and forget the other tensors."""
    live, nodes = {}, []
    for each in context.pending:
        if (handle := each()) is not None and handle._node.value is None:
            live[id(handle)] = each
            nodes.append(handle._node)
    context.pending[:] = live.values()
    return nodes


def _prune_journal(done: Sequence[Node] = ()) -> None:
    """Forget the changes that can no longer fail, since each holds on to an old value."""
    if context.journal and not context.in_step:
        finished = set(done)
        context.journal[:] = [
            entry
            for entry in context.journal
            if entry.after.value is None
            and entry.after not in finished
            and (handle := entry.handle()) is not None
            and handle._node.value is None
        ]


def _outline(roots: Sequence[Node] | None) -> Outline:
    held = _held()
    if roots is None and (work := _lone_call(held)):
        context.waiting = 0
        return work
    nodes = uncomputed(held if roots is None else roots)
    running, needed = set(nodes), {*(roots or ()), *held}
    waiting = [] if running.issuperset(held) else uncomputed(held, running)
    context.waiting = len(waiting)
    for later in waiting:
        if later.op is ops.result and later.inputs[0] in running:
            nodes.append(later)
            needed.add(later)
            context.waiting -= 1
        else:
            needed.update(later.inputs)
    return outline(nodes, [node for node in nodes if node in needed])


def _lone_call(held: list[Node]) -> Outline | None:
    """Outline the usual step with no walk: one call on computed operands, and all its results."""
    if not held or held[0].op is not ops.result or (call := held[0].inputs[0]).op is not ops.call:
        return None
    graph, operands = call["graph"], list(call.inputs)
    is_lone = (
        [node.inputs for node in held] == [(call,)] * len(graph.outputs)
        and [node.attributes for node in held] == ops.selections(graph)
        and len({node for node in operands if node.value is not None}) == len(operands)
    )
    return Outline(operands, [call, *held], held, (graph, call.device)) if is_lone else None


def _is_heavy(work: Outline) -> bool:
    elements = sum(node.type.size for node in work.inputs)
    for node in work.nodes:
        if node.op.has_several_results and ops.bodies(node):
            return True
        elements += node.type.size + _multiplications(node) // 8
    return elements > _HEAVY + _HEAVY_PER_NODE * len(work.nodes)


def _runs_python(node: Node) -> bool:
    within = (each for body in ops.bodies(node).values() for each in body.nodes)
    return node.op.on_host or any(map(_runs_python, within))


def _multiplications(node: Node) -> int:
    if node.op is ops.matmul:
        return node.type.size * node.inputs[0].shape[-1]
    if node.op is ops.convolution:
        return node.type.size * math.prod(node.inputs[1].shape[:-1])
    return 0


def escaped() -> TracingError:
    return TracingError(
        "This uses a tensor that was made inside the body of a cond or a loop, and has no value.",
        hint="Return it from the body, as part of the state or of a scan's outputs.",
    )


def _abandon(work: Outline, spoilt: set[Node]) -> None:
    """Undo the changes that depend on nodes that have failed."""
    for node in uncomputed([*work.outputs, *_held()]):
        if not spoilt.isdisjoint(node.inputs):
            spoilt.add(node)
    for entry in reversed(context.journal):
        if (handle := entry.handle()) is not None and handle._node in spoilt:
            handle._node = entry.before
    if not context.in_step:
        context.journal[:] = [entry for entry in context.journal if entry.after not in spoilt]
    # A spoilt tensor raises again if it is read, but does not hold up barriers.
    context.pending[:] = [
        reference
        for reference in context.pending
        if (handle := reference()) is not None and handle._node not in spoilt
    ]
