"""Winograd's F(2x2, 3x3) (Lavin and Gray, 2016): 16 multiplications for 4 outputs, not 36.

Each 4x4 patch and each kernel is transformed, which takes only additions and halvings. The
convolution is then 16 products, one for each place in the patch. Larger tiles would save more, but
this one rounds no worse than the plain sum.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.rules import convolution
from pullback._backends.cpu.rules.contraction import product
from pullback._backends.cpu.rules.reduction import (
    largest_divisor,
    piece_length,
    pieces_of,
    piecewise,
)
from pullback._backends.cpu.terms import Storage, Term
from pullback._graph import ops
from pullback._graph.node import OPS, Node, Op, RuleTable
from pullback._graph.ops import Geometry, Window
from pullback._graph.ops.window import padded
from pullback._graph.sizes import ceiling, span
from pullback._graph.types import Shape, TensorType, float32

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

rules, expansions = RuleTable(), RuleTable()

_OF_PATCH: Matrix = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
_OF_KERNEL: Matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
_TO_OUTPUT: Matrix = ((1, 1, 1, 0), (0, 1, -1, -1))
# Below these, the transforms cost what the products save.
_LEAST_CHANNELS, _LEAST_TILES, _MOST_WORK_IN_PERCENT = 24, 64, 140
_OUTSIDE, _WOVEN = (0, 1), (2, 4)


def _schema(x: TensorType, *, matrix: Matrix, axes: Shape, to: Shape, use: str = "") -> TensorType:
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    for axis in to:
        shape.insert(axis, len(matrix))
    return TensorType(tuple(shape), x.dtype)


# `matrix @ x @ matrix.T` on two `axes`, which move `to` others. Its `use` keeps it from merging.
transform = Op("transform", _schema, takes_halves=True, is_private=True)
del OPS[transform.name]


def _suits(weight: Shape, output: Node, geometry: Geometry) -> bool:
    if (
        output.dtype != float32
        or geometry.groups != 1
        or [x[:3] for x in geometry.windows] != [(3, 1, 1)] * 2
    ):
        return False
    tiles = math.prod(_tiles(output.shape))
    is_even_enough = 400 * tiles <= _MOST_WORK_IN_PERCENT * math.prod(output.shape[:-1])
    return min(weight[-2:]) >= _LEAST_CHANNELS and tiles >= _LEAST_TILES and is_even_enough


@expansions.of(ops.convolution)
def _convolution(x: Node, weight: Node, *, geometry: Geometry) -> Any:
    output = ops.convolution(x, weight, geometry=geometry)
    if x.type.size == 0 or not _suits(weight.shape, output, geometry):
        return convolution.expansions[ops.convolution](x, weight, geometry=geometry)
    (batch, down, across), shape = _tiles(output.shape), output.shape
    kernels = transform(weight, matrix=_OF_KERNEL, axes=_OUTSIDE, to=_OUTSIDE)
    sums = product(_patches(x, geometry, shape, "output"), kernels)
    sums = ops.reshape(sums, shape=(4, 4, batch, down, across, shape[-1]))
    y = transform(sums, matrix=_TO_OUTPUT, axes=_OUTSIDE, to=_WOVEN)
    y = ops.reshape(y, shape=(batch, 2 * down, 2 * across, shape[-1]))
    return ops.slice(y, ranges=tuple(map(span, shape)))


@expansions.of(ops.convolution_weight_gradient)
def _weight_gradient(x: Node, seed: Node, *, geometry: Geometry, shape: Shape) -> Any:
    """The transpose of the above. Patches are four times the input, so they are made again."""
    if x.type.size == 0 or not _suits(shape, seed, geometry):
        plain = convolution.expansions[ops.convolution_weight_gradient]
        return plain(x, seed, geometry=geometry, shape=shape)
    (batch, down, across), shape = _tiles(seed.shape), seed.shape
    seed = padded(seed, tuple(Window(1, after=_to_even(size)) for size in shape[1:3]))
    seed = ops.reshape(seed, shape=(batch, down, 2, across, 2, shape[-1]))
    seed = transform(seed, matrix=_transposed(_TO_OUTPUT), axes=_WOVEN, to=_OUTSIDE)
    tiles = down * across
    both = (
        _patches(x, geometry, shape, "weight"),
        ops.reshape(seed, shape=(4, 4, batch * tiles, shape[-1])),
    )

    def products(start: int, count: int, images: int) -> Node:
        left, right = (pieces_of(each, 2, start * tiles, count, images * tiles) for each in both)
        return product(
            ops.transpose(left, axes=(2, 0, 1, 4, 3)), ops.transpose(right, axes=(2, 0, 1, 3, 4))
        )

    images = piece_length(_images_a_part, batch, tiles, x.shape[-1] + shape[-1])
    sums = piecewise(batch, images, products, 0)
    kernels = ops.sum(sums, axes=(0,))
    return transform(kernels, matrix=_transposed(_OF_KERNEL), axes=_OUTSIDE, to=_OUTSIDE)


def _images_a_part(batch: int, tiles: int, channels: int) -> int:
    """A part is a few images, whose patches stay in the cache, but more than its result."""
    return batch // largest_divisor(batch, batch * tiles // channels)


def _to_even(size: int) -> int:
    return 2 * ceiling(size, 2) - size


def _tiles(output: Shape) -> Shape:
    return output[0], *(ceiling(size, 2) for size in output[1:3])


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _patches(x: Node, geometry: Geometry, output: Shape, use: str) -> Node:
    """Return `(4, 4, tiles, channels)`."""
    sides = zip(geometry.windows, output[1:3], strict=True)
    x = padded(
        x, tuple(window._replace(after=window.after + _to_even(size)) for window, size in sides)
    )
    for axis in (1, 3):
        x = ops.windows(x, axis=axis, window=Window(4, 2))
    x = transform(x, matrix=_OF_PATCH, axes=_WOVEN, to=_OUTSIDE, use=use)
    return ops.reshape(x, shape=(4, 4, math.prod(x.shape[2:-1]), x.shape[-1]))


@rules.of(transform)
def _transform(
    lowering: Lowering, node: Node, *, matrix: Matrix, axes: Shape, to: Shape, **_: Any
) -> Term:
    (x,), result = node.inputs, Storage(node.type.size, node.dtype).whole()

    def square(whole: Term, shape: Shape, axes: Shape) -> list[list[Term]]:
        def at(*place: int) -> Term:
            chosen = {axis: range(n, n + 1) for axis, n in zip(axes, place, strict=True)}
            return lowering.part(
                whole, shape, tuple(chosen.get(n, span(size)) for n, size in enumerate(shape))
            )

        return [
            [at(row, column) for column in range(shape[axes[1]])] for row in range(shape[axes[0]])
        ]

    def loop(load: Term) -> FusedLoop:
        values = square(load, x.shape, axes)
        for _ in axes:
            values = [[_weighted(row, each) for each in values] for row in matrix]
        places = square(result, node.shape, to)
        stores = {
            p: v for pair in zip(places, values, strict=True) for p, v in zip(*pair, strict=True)
        }
        return FusedLoop(node.type.size // len(stores), stores, origin=node)

    step = loop(load := lowering.load(x))
    step = loop(lowering.store(load, x.shape)) if step.sizes() is None else step
    lowering.steps.append(step)
    return result


def _weighted(weights: tuple[float, ...], terms: list[Term]) -> Term:
    def scaled(term: Term, factor: float) -> Term:
        constant = Term.of(
            ops.constant, term.dtype, detail=np.asarray(factor, term.dtype).tobytes()
        )
        return term if factor == 1 else Term.of(ops.multiply, term.dtype, (term, constant))

    pairs = [(weight, term) for weight, term in zip(weights, terms, strict=True) if weight]
    (weight, first), *rest = sorted(pairs, key=lambda pair: pair[0] < 0)
    total = scaled(first, weight)
    for weight, term in rest:
        operands = total, scaled(term, abs(weight))
        total = Term.of(ops.add if weight > 0 else ops.subtract, term.dtype, operands)
    return total
