"""Solvers, determinants and Cholesky factors. The other factorisations are LAPACK's."""

import math

from pullback._backends.cpu import elimination
from pullback._backends.cpu.code import Code, Index
from pullback._backends.cpu.kernel import digits_of, with_edge
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.routines import contiguous, for_each_row, results_of
from pullback._backends.cpu.rules.shape import flipped
from pullback._backends.cpu.small_products import Matrix
from pullback._backends.cpu.terms import Term
from pullback._graph import ops
from pullback._graph.node import OPS, Node, RuleTable, op, op_with_several_results
from pullback._graph.ops import linalg
from pullback._graph.types import TensorType, boolean, float64, int64

rules, expansions = RuleTable(), RuleTable()


def _factors(a: TensorType) -> TensorType:
    size = elimination.padded_size(a.shape[-1])
    return TensorType((*a.shape[:-2], size, size), float64)


@op_with_several_results
def lu_factors(a: TensorType) -> tuple[TensorType, ...]:
    """The padded factors, the order of their rows, the determinant's sign and the matrix's form."""
    each = (TensorType(a.shape[:-2], dtype) for dtype in (float64, int64))
    return _factors(a), TensorType(a.shape[:-1], int64), *each


@op
def lu_solve(b: TensorType, *factors: TensorType, transposed: bool) -> TensorType:
    return b


@op_with_several_results
def cholesky_factor(a: TensorType) -> tuple[TensorType, ...]:
    """The padded factor, with anything above its diagonal, and whether it is one."""
    return _factors(a), TensorType(a.shape[:-2], boolean)


for _op in (lu_factors, lu_solve, cholesky_factor):
    del OPS[_op.name]


@expansions.of(linalg.solve)
def _solve(a: Node, b: Node, *, transposed: bool = False) -> Node:
    if not b.type.size:
        return b
    factors, *rest = ops.results(lu_factors(a))
    return lu_solve(b, flipped(factors) if transposed else factors, *rest, transposed=transposed)


def _determinant(a: Node) -> tuple[Node, Node]:
    """Return its sign and the logarithm of its size, in float64."""
    *batch, size, _ = a.shape
    if a.type.size == 0:
        return ops.filled(1, float64, tuple(batch)), ops.filled(0, float64, tuple(batch))
    factors, _, sign, _ = ops.results(lu_factors(a))
    flat, step = ops.reshape(factors, shape=(*batch, factors.shape[-1] ** 2)), factors.shape[-1] + 1
    pivots = ops.slice(flat, ranges=(*map(range, batch), range(0, (size - 1) * step + 1, step)))
    logarithm = ops.sum(ops.log(ops.absolute(pivots)), axes=(len(batch),))
    return sign, ops.where(ops.equal(sign, sign), logarithm, sign)


@expansions.of(linalg.slogdet)
def _slogdet(a: Node) -> list[Node]:
    return [ops.convert(x, dtype=a.dtype) for x in _determinant(a)]


@expansions.of(linalg.det)
def _det(a: Node) -> Node:
    """A product of the pivots might overflow on its way to an answer that does not."""
    sign, logarithm = _determinant(a)
    return ops.convert(ops.multiply(sign, ops.exp(logarithm)), dtype=a.dtype)


@expansions.of(linalg.cholesky)
def _cholesky(a: Node) -> Node:
    if a.type.size == 0:
        return a
    *batch, size, _ = a.shape
    half = ops.multiply(ops.convert(a, dtype=float64), ops.filled(0.5, float64))
    factor, is_definite = ops.results(cholesky_factor(ops.add(half, flipped(half))))
    lower = ops.convert(ops.slice(factor, ranges=tuple(map(range, a.shape))), dtype=a.dtype)
    is_above = ops.less(ops.iota(shape=(size, 1)), ops.iota(shape=(size,)))
    lower = ops.where(is_above, ops.filled(0, a.dtype), lower)
    is_definite = ops.reshape(is_definite, shape=(*batch, 1, 1))
    return ops.where(is_definite, lower, ops.filled(math.nan, a.dtype))


@rules.of(lu_factors)
@rules.of(cholesky_factor)
def _factorise(lowering: Lowering, node: Node) -> list[Term]:
    (a,), results = node.inputs, results_of(node)
    size, padded = a.shape[-1], node.result_types[0].shape[-1]

    def write(code: Code, number: Index, matrix: Matrix, factors: Matrix, *rest: Matrix) -> None:
        factoriser = elimination.Factoriser(
            code, _nth(matrix, number, size, size), _nth(factors, number, padded, padded), size
        )
        if node.op is cholesky_factor:
            rest[0].moved(0, number).store(factoriser.cholesky())
            return
        order, sign, form = rest
        sign.moved(0, number).store(factoriser.lu(order.moved(0, number * size)))
        form.moved(0, number).store(factoriser.form)

    count, cycles = math.prod(a.shape[:-2]), size**3 / 30 + 8 * size**2
    for_each_row(lowering, write, count, cycles, [contiguous(lowering, a)], results)
    return results


@rules.of(lu_solve)
def _substitute(lowering: Lowering, node: Node, *, transposed: bool) -> Term:
    (*batch, size, columns), padded = node.shape, node.inputs[1].shape[-1]
    lanes, vectors = elimination.strip_of(lowering.target, size, columns)
    width, results = lanes * vectors, results_of(node)
    units = math.prod(batch), -(-columns // width)

    def write(code: Code, unit: Index, *arguments: Matrix) -> None:
        (number, strip), (b, factors, order, sign, form, x) = digits_of(unit, units), arguments
        b, x = (_nth(each, number, size, columns).moved(0, strip * width) for each in (b, x))
        order, its_sign = order.moved(0, number * size), sign.moved(0, number).load()
        factors = _nth(factors, number, padded, padded)
        solver = elimination.Solver(code, factors, size, lanes, vectors)
        before, after = (None, order) if transposed else (order, None)
        with_edge(code, strip, columns, width, lambda count: solver.take(b, before, count))
        solver.substitute(form.moved(0, number).load(), transposed)
        with_edge(code, strip, columns, width, lambda count: solver.give(x, after, its_sign, count))

    inputs = [contiguous(lowering, x) for x in node.inputs]
    for_each_row(lowering, write, math.prod(units), vectors * size * (size + 40), inputs, results)
    return results[0]


def _nth(first: Matrix, number: Index, rows: int, columns: int) -> Matrix:
    return first._replace(down=columns).moved(number * rows)
