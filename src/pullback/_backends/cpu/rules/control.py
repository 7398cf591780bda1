"""Branches and loops, as regions between jumps.

A loop's body sees its carries and rows through cursors. Between iterations the two buffers of each
carry change places and the other cursors move on, so nothing is copied.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from pullback._backends.cpu import loops
from pullback._backends.cpu.code import Code, Value, Variable
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.layout import Digit, Layout
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.pipeline import arranged
from pullback._backends.cpu.regions import Jump, Phase, Region, Routine, Step
from pullback._backends.cpu.row_updates import with_rows_in_place
from pullback._backends.cpu.terms import Cursor, Storage, Term, storages
from pullback._backends.cpu.tiles import Contraction
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, RuleTable
from pullback._graph.sizes import is_size, vary
from pullback._graph.types import boolean, int64

rules = RuleTable()

# The bounds on a scan that is one kernel. Ctrl-C waits for its end.
_MOST_STEPS, _CYCLES_A_STEP, _MOST_CYCLES = 48, 64, 2**24


def _operand(lowering: Lowering, x: Node) -> Term:
    term = lowering.term(x)
    return term if term.op is ops.constant else lowering.load(x)


def _from_outside(steps: Sequence[Step]) -> list[Storage]:
    written = {storage for step in steps for storage in step.written}
    return [x for x in storages(term for step in steps for term in step.terms) if x not in written]


def _always(taken: bool) -> Callable[[Code], Value]:
    return lambda code: code.constant(taken, boolean)


@rules.of(ops.opaque)
def _opaque(lowering: Lowering, node: Node) -> list[Term]:
    terms = [_operand(lowering, x) for x in node.inputs]
    return [
        Term.of(x.op, x.dtype, (), x.storage, x.layout, node) if x.is_load else x for x in terms
    ]


@rules.of(ops.cond)
def _cond(lowering: Lowering, node: Node, *, if_true: Graph, if_false: Graph) -> list[Term]:
    predicate, *operands = node.inputs
    flag = Storage(1, boolean)
    lowering.write(flag.whole(), lowering.term(predicate), ())
    inputs = [_operand(lowering, x) for x in operands]
    results = [Storage(type.size, type.dtype) for type in node.result_types]
    held, branches = [flag, *results], []
    for graph in (if_false, if_true):
        inner = Lowering(graph, inputs, lowering.target, lowering.rules)
        held += _from_outside(inner.steps)
        branches.append(arranged(inner))
        for output, result in zip(inner.outputs, results, strict=True):
            output.shares = result
    false, true = branches
    test = Jump([flag, *results], len(false) + 2, lambda code: code.load(code.argument(0), boolean))
    phases = [
        test,
        *false,
        Jump([], len(true) + 1, _always(True)),
        *true,
        Jump(held, 1, _always(False)),
    ]
    lowering.steps.append(Region(phases, held, results))
    return [result.whole() for result in results]


class _Induction(NamedTuple):
    """A cursor, where it starts, and how many elements it moves in an iteration."""

    cursor: Cursor
    storage: Storage
    start: int = 0
    stride: int = 0


def _rows(cursor: Cursor, storage: Storage, offset: int, rows: Digit, reverse: bool) -> _Induction:
    if reverse:
        return _Induction(cursor, storage, offset + (rows.size - 1) * rows.stride, -rows.stride)
    return _Induction(cursor, storage, offset, rows.stride)


@rules.of(ops.scan)
def _scan(
    lowering: Lowering,
    node: Node,
    *,
    body: Graph,
    carries: int,
    sliced: int,
    length: int,
    reverse: bool,
) -> list[Term]:
    loop, inputs = _LoopLowering(lowering, node.inputs[:carries]), []
    for x in node.inputs[carries : carries + sliced]:
        load, shape = _operand(lowering, x), (length, x.type.size // length)
        if load.is_load:
            if (axes := load.place[1].by_axis(shape)) is None or len(axes[0]) > 1:
                load = lowering.store(load, shape)
            (storage, layout), cursor = load.place, Cursor(shape[1], x.dtype)
            rows, within = layout.by_axis(shape) or ([], [])
            loop.walks.append(
                _rows(cursor, storage, layout.offset, (rows or [Digit(1, 0)])[0], reverse)
            )
            load = cursor.seen_through(Layout.of(within))
        inputs.append(load)
    stacked = []
    for output in loop.lower(body, inputs, node.inputs[carries + sliced :]):
        output.shares = cursor = Cursor(output.size, output.dtype)
        stacked.append(Storage(length * output.size, output.dtype))
        loop.walks.append(_rows(cursor, stacked[-1], 0, Digit(length, output.size), reverse))
    last, copies = (
        loop.last_carries() if is_size(length) else ([x[length % 2] for x in loop.buffers], [])
    )
    loop.finish(length, copies, last + stacked)
    return [result.whole() for result in last + stacked]


@rules.of(ops.while_loop)
def _while_loop(lowering: Lowering, node: Node, *, body: Graph) -> list[Term]:
    loop = _LoopLowering(lowering, node.inputs[: len(body.outputs)])
    loop.lower(body, [], node.inputs[len(body.outputs) :])
    results, copies = loop.last_carries()
    loop.finish(None, copies, results)
    return [result.whole() for result in results]


class _LoopLowering:
    def __init__(self, lowering: Lowering, first_values: Sequence[Node]) -> None:
        self._lowering = lowering
        self.carries = [Cursor(x.type.size, x.dtype) for x in first_values]
        self.buffers: list[tuple[Storage, Storage]] = []
        self.walks: list[_Induction] = []
        self._swapped: list[tuple[Cursor, Cursor]] = []
        self._body: list[Phase] = []
        self._held: list[Storage] = []
        for cursor, x in zip(self.carries, first_values, strict=True):
            self.walks.append(_Induction(cursor, Storage(x.type.size, x.dtype)))
            lowering.write(self.walks[-1].storage.whole(), lowering.term(x), x.shape)

    def lower(self, body: Graph, rows: list[Term], constants: Sequence[Node]) -> list[Storage]:
        """Lower the body, and return its outputs after the carries."""
        outer = self._lowering
        fixed = [_operand(outer, x) for x in constants]
        inputs = [x.whole() for x in self.carries] + rows + fixed
        inner = Lowering(
            with_rows_in_place(body), inputs, outer.target, outer.rules, storages(fixed)
        )
        invariant, inner.steps = _hoisted(
            inner.steps, {*(walk.cursor for walk in self.walks), *inner.outputs}
        )
        outer.steps += invariant
        carried: dict[Storage, Storage] = dict(zip(self.carries, inner.outputs, strict=False))
        own = {walk.cursor for walk in self.walks}
        self._held = [storage for storage in _from_outside(inner.steps) if storage not in own]
        self._body = arranged(inner, carried)
        for (cursor, first, *_), output in zip(
            self.walks[: len(carried)], inner.outputs, strict=False
        ):
            second = first
            if output.home is not cursor:
                second = Storage(first.size, first.dtype)
                output.shares = following = Cursor(first.size, first.dtype)
                self.walks.append(_Induction(following, second))
                self._swapped.append((cursor, following))
            self.buffers.append((first, second))
        return inner.outputs[len(carried) :]

    def last_carries(self) -> tuple[list[Storage], list[FusedLoop]]:
        """Return where they go, and the copies: the buffer of each depends on the trip count."""
        results, copies = [], []
        for cursor, (first, second) in zip(self.carries, self.buffers, strict=True):
            results.append(first if first is second else Storage(first.size, first.dtype))
            if first is not second and first.size:
                copies.append(FusedLoop(first.size, {results[-1].whole(): cursor.whole()}))
        return results, copies

    def finish(self, length: int | None, after: Sequence[Phase], results: list[Storage]) -> None:
        """Add the region. Without a `length` it repeats while the first carry is true."""
        held = [*(walk.storage for walk in self.walks), *self._held, *results]
        if length is not None and _is_small(self._body, length):
            phases: list[Phase] = [self._as_one_kernel(length, held, results)]
        else:
            phases = [*self._with_jumps(length), *after, Jump(held, 1, _always(False))]
        written = [*(storage for pair in self.buffers for storage in pair), *results]
        self._lowering.steps.append(Region(phases, held, written))

    def _as_one_kernel(self, length: int, held: list[Storage], results: list[Storage]) -> Routine:
        """The cursors are then registers, and an iteration calls nothing."""
        code, steps = Code(self._lowering.target), cast(list[FusedLoop], self._body)
        walks = {walk.cursor: walk for walk in self.walks}
        used = storages(term for step in steps for term in step.terms)
        arguments = list(dict.fromkeys([*held, *(x for x in used if x.home not in walks)]))
        starts = {storage: code.argument(n) for n, storage in enumerate(arguments)}
        cursors: dict[Storage, Variable] = {
            x: Variable(code.at(starts[storage], start, x.dtype))
            for x, storage, start, _ in self.walks
        }
        with code.loop(0, length):
            now = {cursor: variable.get() for cursor, variable in cursors.items()}
            for step in steps:
                loops.write(step, code, lambda x: now[x.home] if x.home in now else starts[x])
            for cursor, pointer in self._following(code, now).items():
                cursors[cursor].set(pointer)
        cycles = length * sum(map(loops.cycles, steps))
        kernel = Kernel.of(code, [(storage, 0) for storage in arguments], 1, cycles)
        return Routine(f"scan ({length} iterations)", kernel, results, self._lowering.origin)

    def _following(self, code: Code, now: Mapping[Storage, Value]) -> dict[Storage, Value]:
        """Return where the cursors that move are in the next iteration."""
        following: dict[Storage, Value] = {
            x: code.at(now[x], stride, x.dtype) for x, _, _, stride in self.walks if stride
        }
        for one, other in self._swapped:
            following[one], following[other] = now[other], now[one]
        return following

    def _with_jumps(self, length: int | None) -> list[Phase]:
        iterations, walks = Storage(1, int64), self.walks
        arguments = [iterations, *(x for walk in walks for x in (walk.cursor, walk.storage))]
        number: dict[Storage, int] = {walk.cursor: 1 + 2 * n for n, walk in enumerate(walks)}

        def enter(code: Code) -> Value:
            for cursor, storage, start, _ in walks:
                pointer = code.at(code.argument(number[cursor] + 1), start, storage.dtype)
                code.move_base(number[cursor], pointer)
            code.store(code.constant(0, int64), code.argument(0))
            return ~code.load(code.argument(2), boolean) if length is None else _always(False)(code)

        def iteration(code: Code) -> Value:
            now = {cursor: code.argument(n) for cursor, n in number.items()}
            following = self._following(code, now)
            for cursor, pointer in following.items():
                code.move_base(number[cursor], pointer)
            if length is None:
                return code.load((now | following)[self.carries[0]], boolean)
            code.store(done := code.load(code.argument(0), int64) + 1, code.argument(0))
            return done < length

        body = self._body
        return [
            Jump(arguments, len(body) + 2, enter),
            *body,
            Jump(arguments, -len(body), iteration),
        ]


def _is_small(body: Sequence[Phase], length: int) -> bool:
    """Whether calling a body's kernels would cost as much as their work, and all soon ends."""
    steps = [step for step in body if isinstance(step, FusedLoop)]
    if len(steps) < len(body) or len(steps) > _MOST_STEPS or vary(length, *(x.size for x in steps)):
        return False
    cycles = sum(map(loops.cycles, steps))
    return cycles <= _CYCLES_A_STEP * len(steps) and length * (cycles + 1) <= _MOST_CYCLES


def _hoisted(steps: list[Step], varying: set[Storage]) -> tuple[list[Step], list[Step]]:
    """Split off the steps that do the same in every iteration, such as the packing of a weight."""
    staying: set[int] = set()
    count = -1
    while count != len(staying):  # A later step may change what an earlier one wrote.
        count = len(staying)
        for number, step in enumerate(steps):
            if not isinstance(step, FusedLoop | Contraction) or not varying.isdisjoint(
                storages(step.terms)
            ):
                staying.add(number)
                varying.update(step.written)
    return [x for n, x in enumerate(steps) if n not in staying], [steps[n] for n in sorted(staying)]
