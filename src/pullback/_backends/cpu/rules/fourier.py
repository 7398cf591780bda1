"""Fourier transforms. Long ones, and those with a large prime factor, are left to pocketfft."""

import functools
import math
from typing import Any

from pullback._backends.cpu import butterflies
from pullback._backends.cpu.code import Code, Index
from pullback._backends.cpu.kernel import lanes_for, least
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.routines import contiguous, for_each_row, results_of
from pullback._backends.cpu.rules.reduction import along
from pullback._backends.cpu.small_products import Matrix
from pullback._graph import ops
from pullback._graph.node import OPS, Node, Op, RuleTable, op_with_several_results
from pullback._graph.ops import fourier
from pullback._graph.sizes import NotFixedError, ceiling, is_size
from pullback._graph.types import TensorType

rules, expansions = RuleTable(), RuleTable()

# The roots of unity are part of a kernel's text, so a longer one would be slow to compile.
_LONGEST = 2**13
# Fewer long rows leave the vectors so empty that pocketfft repays the return to Python.
_LONG, _FEWEST_LONG_ROWS = 2**11, 4


@op_with_several_results
def transformed(*parts: TensorType, kind: Op, length: int) -> tuple[TensorType, ...]:
    """The transform `kind` as a routine. A real one has an even `length`."""
    size = length // 2 + 1 if kind is fourier.rfft else length
    type = TensorType((*parts[0].shape[:-1], size), parts[0].dtype)
    return (type,) if kind is fourier.irfft else (type, type)


del OPS[transformed.name]


def _is_native(x: Node, length: int) -> bool:
    """The two ways round differently, so the choice must not depend on whether a size varies."""
    rows = math.prod(x.shape[:-1])
    if length > _LONGEST or rows < (_FEWEST_LONG_ROWS if length > _LONG else 1):
        return False
    if is_size(length):
        raise NotFixedError("A Fourier transform is compiled for one length.")
    return butterflies.radices(length) is not None


@expansions.of(fourier.fft)
def _fft(real: Node, imag: Node) -> list[Node] | None:
    if not _is_native(real, length := real.shape[-1]):
        return None
    return ops.results(transformed(real, imag, kind=fourier.fft, length=length))


@expansions.of(fourier.rfft)
def _rfft(x: Node) -> list[Node] | None:
    if not _is_native(x, length := x.shape[-1]):
        return None
    if length % 2 == 0:
        return ops.results(transformed(x, kind=fourier.rfft, length=length))
    whole = ops.results(fourier.fft(x, ops.filled(0, x.dtype, x.shape)))
    return [along(part, len(x.shape) - 1, range(length // 2 + 1)) for part in whole]


@expansions.of(fourier.irfft)
def _irfft(real: Node, imag: Node, *, length: int) -> Node | None:
    if not _is_native(real, length):
        return None
    if length % 2 == 0:
        return ops.results(transformed(real, imag, kind=fourier.irfft, length=length))[0]
    last, count = len(real.shape) - 1, real.shape[-1]
    join, backwards = functools.partial(ops.concatenate, axis=last), range(count - 1, 0, -1)
    zero = ops.filled(0, real.dtype, (*real.shape[:-1], 1))
    imag = join(
        zero, along(imag, last, range(1, count)), ops.negative(along(imag, last, backwards))
    )
    return ops.results(fourier.fft(imag, join(real, along(real, last, backwards))))[1]


@rules.of(transformed)
def _transformed(lowering: Lowering, node: Node, *, kind: Op, length: int) -> Any:
    (*batch, taken), dtype = node.inputs[0].shape, node.inputs[0].dtype
    rows, given, results = math.prod(batch), node.result_types[0].shape[-1], results_of(node)
    lanes = lanes_for(rows, lowering.target.vector_bytes // dtype.itemsize)
    points = length if kind is fourier.fft else length // 2

    def write(code: Code, unit: Index, *starts: Matrix) -> None:
        transformer = butterflies.Transformer(code, dtype, points, lanes, kind is not fourier.fft)
        # Lanes past the last row repeat it.
        numbers = [least(unit * lanes + n, rows - 1) for n in range(lanes)]
        count = len(node.inputs)
        homes = [transformer.samples()] if kind is fourier.rfft else transformer.parts()
        for start, home in zip(starts[:count], homes, strict=True):
            transformer.take([start.moved(0, row * taken) for row in numbers], taken, home)
        if kind is fourier.irfft:
            transformer.from_half_spectrum()
        transformer.transform()
        if kind is fourier.rfft:
            transformer.to_half_spectrum()
        homes = [transformer.samples()] if kind is fourier.irfft else transformer.parts()
        for start, home in zip(starts[count:], homes, strict=True):
            transformer.give([start.moved(0, row * given) for row in numbers], given, home)

    inputs, cycles = (
        [contiguous(lowering, x) for x in node.inputs],
        points * (8 + points.bit_length()),
    )
    for_each_row(lowering, write, ceiling(rows, lanes), 2 * cycles, inputs, results)
    return results
