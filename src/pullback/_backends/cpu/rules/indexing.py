"""A gather is a load from a computed row, and a scatter is a store to one."""

import math

from pullback._backends.cpu import views
from pullback._backends.cpu.layout import Digit, Layout
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.terms import Storage, Term, storages
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.types import Shape

rules = RuleTable()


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
    return _rows_of(lowering, lowering.load(x), x, indices, lowering.term(indices))


def _is_transposed_whole(term: Term, shape: Shape) -> bool:
    """Whether a term loads each element of a storage once, with evenly spaced rows."""
    if not term.is_load or term.detail or not 0 < math.prod(shape) == term.place[0].size:
        return False
    storage, layout = term.place
    in_order = Layout.of(sorted(layout.digits, key=lambda digit: -digit.stride), layout.offset)
    axes = layout.by_axis((shape[0], math.prod(shape[1:])))
    return in_order == Layout.contiguous(storage.size) and axes is not None and len(axes[0]) <= 1


@rules.of(ops.scatter)
@rules.of(ops.scatter_add)
def _scatter(lowering: Lowering, node: Node) -> Term:
    x, indices, updates = node.inputs
    result = Storage(node.type.size, node.dtype).whole()
    numbers, values = lowering.store(lowering.term(indices), indices.shape), lowering.term(updates)
    # If the copy is the last to read `x`, it may be dropped.
    if lowering.term(x).storage in storages([values]):
        values = lowering.store(values, updates.shape)
    if _is_transposed_whole(old := lowering.term(x), x.shape):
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
            combine=ops.add if node.op is ops.scatter_add else None,
        )
    return result
