"""Steps that run a routine over each row, or over each matrix of a batch."""

from collections.abc import Callable, Sequence

from pullback._backends.cpu.code import Code
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.regions import Routine
from pullback._backends.cpu.small_products import Matrix
from pullback._backends.cpu.terms import Storage, Term
from pullback._graph.node import Node
from pullback._graph.sizes import typical


def contiguous(lowering: Lowering, x: Node) -> Term:
    return lowering.store(lowering.term(x), x.shape)


def results_of(node: Node) -> list[Term]:
    return [Storage(type.size, type.dtype).whole() for type in node.result_types]


def for_each_row(
    lowering: Lowering,
    write: Callable[..., None],
    rows: int,
    cycles_a_row: float,
    inputs: Sequence[Term],
    outputs: Sequence[Term],
) -> None:
    """Add a step that runs what `write(code, row, *starts)` writes, for rows in any order.

    It gets the start of each of the loads in `inputs` and `outputs`.
    """
    code, loads, origin = Code(lowering.target), [*inputs, *outputs], lowering.origin
    assert origin
    starts = [Matrix(code.argument(n), load.dtype, 0) for n, load in enumerate(loads)]
    with code.loop(code.begin, code.end) as row:
        write(code, row, *starts)
    arguments = [(load.place[0], load.place[1].offset) for load in loads]
    kernel = Kernel.of(code, arguments, rows, typical(rows) * cycles_a_row)
    name = f"{origin.op} ({'x'.join(map(str, origin.inputs[0].shape))})"
    lowering.steps.append(Routine(name, kernel, [load.place[0] for load in outputs], origin))
