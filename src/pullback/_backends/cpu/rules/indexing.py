"""A gather is a load from a computed row, and a scatter is a store to one."""

import copy
import math

from pullback._backends.cpu import views
from pullback._backends.cpu.layout import Digit, Layout
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.terms import Storage, Term, layouts, storages
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.sizes import typical
from pullback._graph.types import Shape

rules = RuleTable()

# It adds in the dtype that it is given, however many updates there are.
scatter_add_as_it_is = copy.copy(ops.scatter_add)

_SWAP = views.transposed((1, 0, 2))


def _rows_of(lowering: Lowering, load: Term, x: Node, indices: Node, numbers: Term) -> Term:
    """Return `x[indices]`, given `x` as a load and the indices as a term."""
    count, shape = indices.type.size, (x.shape[0], math.prod(x.shape[1:]))
    axes = load.place[1].by_axis(shape)
    if axes is None or len(axes[0]) > 1:
        return _rows_of(lowering, lowering.store(load, x.shape), x, indices, numbers)
    (storage, layout), (rows, within) = load.place, axes
    numbers = lowering.view(numbers, (count, 1), views.broadcast((count, shape[1])))
    layout = Layout.of([Digit(count, 0), *within], layout.offset)
    return Term.of(ops.gather, x.dtype, (numbers,), storage, layout, (rows or [Digit(1, 0)])[0])


@rules.of(ops.gather)
def _gather(lowering: Lowering, node: Node) -> Term:
    x, indices = node.inputs
    if lowering.term(x).op is ops.constant:
        return lowering.term(x)
    return _rows_of(lowering, _in_its_own_order(lowering, x), x, indices, lowering.term(indices))


def _in_its_own_order(lowering: Lowering, x: Node) -> Term:
    """Load a table. It is stored untransposed, so that a batch stays outermost and can be cut."""
    if lowering.term(x).is_load or x.op not in (ops.reshape, ops.transpose):
        return lowering.load(x)
    load = _in_its_own_order(lowering, source := x.inputs[0])
    if x.op is ops.reshape:
        return load
    return lowering.view(load, source.shape, views.transposed(x["axes"]))


def _is_transposed_whole(term: Term, shape: Shape) -> bool:
    """Whether a term loads each element of a storage once, with evenly spaced rows."""
    if not term.is_load or term.detail or not 0 != math.prod(shape) == term.place[0].size:
        return False
    storage, layout = term.place
    in_order = Layout.of(
        sorted(layout.digits, key=lambda digit: -typical(digit.stride)), layout.offset
    )
    axes = layout.by_axis((shape[0], math.prod(shape[1:])))
    return in_order == Layout.contiguous(storage.size) and axes is not None and len(axes[0]) <= 1


def _batch(values: Term, updates: Node, indices: Node) -> int:
    """Return the size of the axis that follows the updates' rows but lies outside them, or 1."""
    if not updates.type.size or not (read := layouts([values])):
        return 1
    shape = indices.type.size, updates.type.size // indices.type.size
    rows, within = max(read, key=lambda layout: layout.distinct).by_axis(shape) or ([], [])
    is_outside = (
        rows and within and all(abs(typical(x.stride)) < typical(within[0].stride) for x in rows)
    )
    return within[0].size if is_outside else 1


@rules.of(ops.scatter)
@rules.of(ops.scatter_add)
@rules.of(scatter_add_as_it_is)
def _scatter(lowering: Lowering, node: Node) -> Term:
    (x, indices, updates), combine = node.inputs, None if node.op is ops.scatter else ops.add
    result = Storage(node.type.size, node.dtype).whole()
    numbers, values = lowering.store(lowering.term(indices), indices.shape), lowering.term(updates)
    # If the copy is the last to read `x`, it may be dropped.
    if lowering.term(x).storage in storages([values]):
        values = lowering.store(values, updates.shape)
    old, count, batch = lowering.term(x), indices.type.size, _batch(values, updates, indices)
    if old.op is ops.constant and batch != 1:
        # The gradient of `x[:, i]` keeps its batch outermost too.
        rest = math.prod(x.shape[1:]) // batch
        lowering.write(result, old, x.shape)
        result = lowering.view(result, (batch, x.shape[0], rest), _SWAP)
        places = _rows_of(lowering, result, x, indices, numbers)
        places, values = (lowering.view(y, (count, batch, rest), _SWAP) for y in (places, values))
        serial = Layout.counting((batch, count, rest), [1])
        lowering.write(places, values, updates.shape, serial=serial, combine=combine)
        return result
    if _is_transposed_whole(old, x.shape):
        # `x[:, i] = y` then needs no transposed copy, and so it can work in place.
        lowering.write(result, old.place[0].whole(), (x.type.size,))
        result = result.place[0].seen_through(old.place[1])
    else:
        lowering.write(result, old, x.shape)
    if updates.type.size:
        lowering.write(
            _rows_of(lowering, result, x, indices, numbers),
            values,
            updates.shape,
            serial=Layout.counting(updates.shape, range(len(indices.shape))),
            combine=combine,
        )
    return result
