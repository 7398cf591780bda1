"""Solvers, determinants and Cholesky factors. The other factorisations are LAPACK's."""

import functools
import math
import sys

from pullback._backends.cpu import elimination, threads
from pullback._backends.cpu.code import Code, Index
from pullback._backends.cpu.kernel import digits_of, with_edge
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.routines import contiguous, for_each_row, results_of
from pullback._backends.cpu.rules.shape import flipped
from pullback._backends.cpu.small_products import Matrix
from pullback._backends.cpu.terms import Term
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import OPS, Node, RuleTable, op, op_with_several_results
from pullback._graph.ops import linalg
from pullback._graph.ops.reduction import keeping_axes
from pullback._graph.types import TensorType, boolean, float64, int64

rules, expansions = RuleTable(), RuleTable()

# More panels leave less to one thread, but each has two kernels to compile.
_NARROWEST_PANEL, _MOST_PANELS = 96, 8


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


@op
def substituted(b: TensorType, a: TensorType, sign: TensorType, *, upper: bool) -> TensorType:
    """`a` is padded and float64. `sign` is 1, or 0 where it is singular."""
    return b


@op_with_several_results
def cholesky_factor(a: TensorType) -> tuple[TensorType, ...]:
    """The padded factor, with anything above its diagonal, and whether it is one."""
    return _factors(a), TensorType(a.shape[:-2], boolean)


for _op in (lu_factors, lu_solve, substituted, cholesky_factor):
    del OPS[_op.name]


@expansions.of(linalg.solve)
def _solve(a: Node, b: Node, *, transposed: bool = False) -> Node:
    if not b.type.size:
        return b
    factors, *rest = ops.results(lu_factors(a))
    return lu_solve(b, flipped(factors) if transposed else factors, *rest, transposed=transposed)


@expansions.of(linalg.solve_triangular)
def _solve_triangular(a: Node, b: Node, *, upper: bool) -> Node:
    if not b.type.size:
        return b
    *batch, size, _ = a.shape
    a, padded = ops.convert(a, dtype=float64), elimination.in_whole_tiles(size)
    zero, one = ops.filled(0, float64), ops.filled(1, float64)
    if padded > size:
        a = ops.pad(a, zero, ranges=tuple(map(range, a.shape)), shape=(*batch, padded, padded))
        rows, columns = ops.iota(shape=(padded, 1)), ops.iota(shape=(padded,))
        beyond = ops.maximum(rows, ops.filled(size, int64))
        a = ops.where(ops.bitwise_and(ops.equal(rows, columns), ops.equal(rows, beyond)), one, a)
    signs = ops.where(ops.equal(_diagonal(a, size), zero), zero, one)
    return substituted(b, a, ops.min(signs, axes=(len(batch),)), upper=upper)


def _diagonal(padded: Node, size: int) -> Node:
    *batch, _, width = padded.shape
    flat, step = ops.reshape(padded, shape=(*batch, width**2)), width + 1
    return ops.slice(flat, ranges=(*map(range, batch), range(0, (size - 1) * step + 1, step)))


def _determinant(a: Node) -> tuple[Node, Node]:
    """Return its sign and the logarithm of its size, in float64."""
    *batch, size, _ = a.shape
    if a.type.size == 0:
        return ops.filled(1, float64, tuple(batch)), ops.filled(0, float64, tuple(batch))
    factors, _, sign, _ = ops.results(lu_factors(a))
    logarithm = ops.sum(ops.log(ops.absolute(_diagonal(factors, size))), axes=(len(batch),))
    return sign, ops.where(ops.equal(sign, sign), logarithm, sign)


@expansions.of(linalg.slogdet)
def _slogdet(a: Node) -> list[Node]:
    return [ops.convert(x, dtype=a.dtype) for x in _determinant(a)]


@expansions.of(linalg.det)
def _det(a: Node) -> Node:
    """A product of the pivots might overflow on its way to an answer that does not."""
    sign, logarithm = _determinant(a)
    return ops.convert(ops.multiply(sign, ops.exp(logarithm)), dtype=a.dtype)


@expansions.of(linalg.cofactors)
def _cofactors(a: Node) -> Node:
    """`det(a) * inv(a).mT` is accurate however nearly singular `a` is, until a factor is lost.

    Only then does LAPACK run, so the gradient of a determinant keeps a loop native.
    """
    if a.type.size == 0:
        return a
    *batch, size, _ = a.shape
    wide, is_diagonal = ops.convert(a, dtype=float64), _is_diagonal(size)
    identity = ops.broadcast(ops.convert(is_diagonal, dtype=float64), shape=a.shape)
    determinant = ops.reshape(linalg.det(wide), shape=(*batch, 1, 1))
    found = ops.multiply(determinant, linalg.solve(wide, identity, transposed=True))
    is_finite = ops.less(ops.absolute(found), ops.filled(math.inf, float64))
    is_normal = ops.less_equal(ops.filled(sys.float_info.min, float64), ops.absolute(determinant))
    axes = len(batch), len(batch) + 1
    is_good = keeping_axes(ops.min, ops.bitwise_and(is_finite, is_normal), axes)
    matrix, quick, flags = inputs = [ops.parameter(type=x.type) for x in (wide, found, is_good)]
    chosen = ops.cond(
        ops.min(is_good, axes=tuple(range(len(a.shape)))),
        *(wide, found, is_good),
        if_true=Graph.between(inputs, [quick]),
        if_false=Graph.between(inputs, [ops.where(flags, quick, _cofactors_by_svd(matrix))]),
    )
    return ops.convert(ops.results(chosen)[0], dtype=a.dtype)


def _cofactors_by_svd(a: Node) -> Node:
    """Each singular value gives way to the product of the others."""
    (*batch, size, _), (u, values, vh) = a.shape, ops.results(linalg.svd(a, complete=False))
    column = ops.reshape(values, shape=(*batch, size, 1))
    others = ops.where(_is_diagonal(size), ops.filled(1, a.dtype), column)
    others = ops.ordering.cumulative_prod(others, axis=len(batch))
    others = ops.slice(others, ranges=(*map(range, batch), range(size - 1, size), range(size)))
    sign = ops.reshape(ops.multiply(_determinant(u)[0], _determinant(vh)[0]), shape=(*batch, 1, 1))
    return ops.matmul(ops.multiply(u, ops.multiply(sign, others)), vh)


def _is_diagonal(size: int) -> Node:
    return ops.equal(ops.iota(shape=(size, 1)), ops.iota(shape=(size,)))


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


@rules.of(cholesky_factor)
def _factorise_definite(lowering: Lowering, node: Node) -> list[Term]:
    (a,), results = node.inputs, results_of(node)
    size = a.shape[-1]

    def write(code: Code, number: Index, matrix: Matrix, factors: Matrix, found: Matrix) -> None:
        factoriser = _factoriser(code, factors, number, size)
        is_finite, _ = factoriser.take(_nth(matrix, number, size, size))
        found.moved(0, number).store(factoriser.cholesky(is_finite))

    count, cycles = math.prod(a.shape[:-2]), _cycles(size, size)
    for_each_row(lowering, write, count, cycles, [contiguous(lowering, a)], results)
    return results


@rules.of(lu_factors)
def _factorise(lowering: Lowering, node: Node) -> list[Term]:
    """One thread eliminates a panel of columns, and then all apply it to the strips beyond."""
    (a,), results = node.inputs, results_of(node)
    size, count, matrices = a.shape[-1], math.prod(a.shape[:-2]), contiguous(lowering, a)
    width = math.prod(elimination.strip_of_factors(lowering.target, size))

    def eliminate(panel: range, code: Code, number: Index, *arguments: Matrix) -> None:
        matrix, factors, order, *numbers = arguments
        factoriser, order = _factoriser(code, factors, number, size), order.moved(0, number * size)
        sign, form = (x.moved(0, number) for x in numbers)
        if panel.start == 0:
            is_finite, its_form = factoriser.take(_nth(matrix, number, size, size))
            sign.store(code.select(is_finite, code.constant(1, float64), math.nan))
            form.store(its_form)
            with code.loop(0, size) as row:
                order.moved(0, row).store(code.constant(0, int64) + row)
        factoriser.eliminate(panel, order, sign, form.load())
        if panel.stop == size:
            sign.store(factoriser.determinants_sign(sign.load()))

    def apply(panel: range, strips: int, code: Code, unit: Index, *arguments: Matrix) -> None:
        (number, strip), (form, factors) = digits_of(unit, [count, strips]), arguments
        _factoriser(code, factors, number, size).apply(panel, strip, form.moved(0, number).load())

    has_idle_threads = count < threads.team().size
    cuts = min(size // _NARROWEST_PANEL, _MOST_PANELS) if has_idle_threads else 0
    for panel in elimination.panels(size, max(1, cuts)):
        height, write = size - panel.start, functools.partial(eliminate, panel)
        for_each_row(lowering, write, count, _cycles(height, len(panel)), [matrices], results)
        if strips := -(-(size - panel.stop) // width):
            write, cycles = functools.partial(apply, panel, strips), height * len(panel) * width / 8
            for_each_row(lowering, write, count * strips, cycles, results[-1:], results[:1])
    return results


def _factoriser(code: Code, first: Matrix, number: Index, size: int) -> elimination.Factoriser:
    padded = elimination.padded_size(size)
    return elimination.Factoriser(code, _nth(first, number, padded, padded), size)


def _cycles(rows: int, columns: int) -> float:
    return rows * columns * (columns / 30 + 8)


@rules.of(lu_solve)
@rules.of(substituted)
def _substitute(
    lowering: Lowering, node: Node, *, transposed: bool = False, upper: bool = False
) -> Term:
    (*batch, size, columns), padded = node.shape, node.inputs[1].shape[-1]
    lanes, vectors = elimination.strip_of(lowering.target, size, columns)
    width, results = lanes * vectors, results_of(node)
    units = math.prod(batch), -(-columns // width)

    def write(code: Code, unit: Index, *arguments: Matrix) -> None:
        (number, strip), (b, factors, *rest, x) = digits_of(unit, units), arguments
        b, x = (_nth(each, number, size, columns).moved(0, strip * width) for each in (b, x))
        if node.op is lu_solve:
            order, sign = rest[0].moved(0, number * size), rest[1].moved(0, number).load()
            form = rest[2].moved(0, number).load()
        else:
            order, sign, form = None, rest[0].moved(0, number).load(), None
        factors = _nth(factors, number, padded, padded)
        solver = elimination.Solver(code, factors, size, lanes, vectors)
        before, after = (None, order) if transposed else (order, None)
        with_edge(code, strip, columns, width, lambda count: solver.take(b, before, count))
        if form is None:
            solver.substitute_triangle(upper)
        else:
            solver.substitute(form, transposed)
        with_edge(code, strip, columns, width, lambda count: solver.give(x, after, sign, count))

    inputs = [contiguous(lowering, x) for x in node.inputs]
    for_each_row(lowering, write, math.prod(units), vectors * size * (size + 40), inputs, results)
    return results[0]


def _nth(first: Matrix, number: Index, rows: int, columns: int) -> Matrix:
    return first._replace(down=columns).moved(number * rows)
