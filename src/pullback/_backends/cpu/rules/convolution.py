"""Convolutions, as products whose left operand is a view of the input's patches."""

import math

from pullback._backends.cpu.rules.contraction import (
    even_part,
    most_parts,
    product,
    product_in_parts,
    products_of_parts,
)
from pullback._backends.cpu.rules.phases import by_phases
from pullback._backends.cpu.rules.reduction import along, largest_divisor, piece_length, piecewise
from pullback._backends.cpu.rules.shape import strided
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.ops import Geometry, Window
from pullback._graph.ops.window import added_back, padded
from pullback._graph.sizes import call, counted, smaller, span
from pullback._graph.types import Shape

expansions = RuleTable()

_FEW_OUTPUTS, _ENOUGH_PARTS = 8, 16


def _windows(x: Node, geometry: Geometry) -> Node:
    """Return `(groups, batch, *places, *kernel, channels of the group)`."""
    windows, groups = geometry
    x, rank = padded(x, windows), len(windows)
    for number, window in enumerate(windows):
        x = ops.windows(x, axis=1 + 2 * number, window=window.unpadded())
    x = ops.reshape(x, shape=(*x.shape[:-1], groups, x.shape[-1] // groups))
    places, within = range(1, 2 * rank, 2), range(2, 2 * rank + 3, 2)
    return ops.transpose(x, axes=(2 * rank + 1, 0, *places, *within))


def _patches(x: Node, geometry: Geometry) -> Node:
    """Return `(groups, batch * places, kernel * channels of the group)`."""
    x, split = _windows(x, geometry), len(geometry.windows) + 2
    rows, columns = math.prod(x.shape[1:split]), math.prod(x.shape[split:])
    return ops.reshape(x, shape=(geometry.groups, rows, columns))


def _depthwise(x: Node, other: Node, geometry: Geometry, summed: range) -> Node:
    """With one channel in a group there is no matrix to tile, but the groups make a vector.

    `other` broadcasts with `(batch, *places, *kernel, channels)`.
    """
    x = _windows(x, geometry)
    x = ops.transpose(x, axes=(*range(1, len(x.shape) - 1), 0, len(x.shape) - 1))
    other = ops.reshape(
        other, shape=(*other.shape[:-1], geometry.groups, other.shape[-1] // geometry.groups)
    )
    return ops.sum(ops.multiply(x, other), axes=tuple(summed))


def _by_group(x: Node, groups: int) -> Node:
    """`(*rows, channels)` as `(groups, rows, channels / groups)`."""
    x = ops.reshape(x, shape=(math.prod(x.shape[:-1]), groups, x.shape[-1] // groups))
    return ops.transpose(x, axes=(1, 0, 2))


def _ungrouped(x: Node, shape: Shape) -> Node:
    return ops.reshape(ops.transpose(x, axes=(1, 0, 2)), shape=shape)


@expansions.of(ops.convolution)
def _convolution(x: Node, weight: Node, *, geometry: Geometry) -> Node:
    shape = ops.convolution(x, weight, geometry=geometry).shape
    if x.type.size == 0:
        return ops.filled(0, x.dtype, shape)
    if 1 < geometry.groups == x.shape[-1]:
        rank = len(geometry.windows)
        weight = ops.reshape(weight, shape=(*weight.shape[:-2], shape[-1]))
        return ops.reshape(
            _depthwise(x, weight, geometry, range(rank + 1, 2 * rank + 1)), shape=shape
        )
    is_dense = geometry.groups == 1 and all(window.stride == 1 for window in geometry.windows)
    if is_dense and shape[-1] <= _FEW_OUTPUTS < x.shape[-1] and math.prod(weight.shape[:-2]) > 1:
        return _tap_by_tap(padded(x, geometry.windows), weight, geometry.windows, shape)
    return _ungrouped(product(_patches(x, geometry), _by_group(weight, geometry.groups)), shape)


def _tap_by_tap(x: Node, weight: Node, windows: tuple[Window, ...], shape: Shape) -> Node:
    """Few outputs would not fill a vector, but those of all the taps do.

    So each place is multiplied by every tap, and then each output sums its own products.
    """
    *kernel, inputs, outputs = weight.shape
    rank, taps = len(kernel), math.prod(kernel)
    matrix = ops.transpose(ops.reshape(weight, shape=(taps, inputs, outputs)), axes=(1, 0, 2))
    rows = ops.reshape(x, shape=(x.type.size // inputs, inputs))
    products = product(rows, ops.reshape(matrix, shape=(inputs, taps * outputs)))
    whole = *x.shape[:-1], *kernel, outputs
    steps = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    for axis, window in enumerate(windows, 1):
        steps[rank + axis] += window.dilation * steps[axis]
    met = strided(products, shape=(*shape[:-1], *kernel, outputs), strides=tuple(steps))
    return ops.sum(met, axes=tuple(range(rank + 1, 2 * rank + 1)))


@expansions.of(ops.convolution_weight_gradient)
def _weight_gradient(x: Node, seed: Node, *, geometry: Geometry, shape: Shape) -> Node:
    if x.type.size == 0:
        return ops.filled(0, x.dtype, shape)
    if 1 < geometry.groups == x.shape[-1]:
        rank = len(geometry.windows)
        seed = ops.reshape(seed, shape=(*seed.shape[:-1], *[1] * rank, shape[-1]))
        return ops.reshape(_depthwise(x, seed, geometry, range(rank + 1)), shape=shape)

    def operands(images: range) -> tuple[Node, Node]:
        patches = ops.transpose(_patches(along(x, 0, images), geometry), axes=(0, 2, 1))
        return patches, _by_group(along(seed, 0, images), geometry.groups)

    def of_images(start: int, count: int, images: int) -> Node:
        left, right = operands(counted(start, count * images))
        return products_of_parts(left, right, 0, count, images * math.prod(places))

    # Parts end between images, or between rows of one, so that the patches stay a view.
    batch, *places, _ = seed.shape
    if (most := most_parts(batch * math.prod(places), math.prod(shape))) == 1:
        return _ungrouped(product(*operands(span(batch))), shape)
    if batch >= _ENOUGH_PARTS or most <= batch:
        images = piece_length(even_part, batch, smaller(most, batch))
        return _ungrouped(ops.sum(piecewise(batch, images, of_images, 1), axes=(1,)), shape)
    length = call(_part_of_an_image, most, batch, *places)
    return _ungrouped(product_in_parts(*operands(span(batch)), length), shape)


def _part_of_an_image(most: int, *sizes: int) -> int:
    parts = 1
    for size in sizes:
        parts *= (divisor := largest_divisor(size, most // parts))
        if divisor < size:
            break
    return math.prod(sizes) // parts


@expansions.of(ops.convolution_input_gradient)
def _input_gradient(seed: Node, weight: Node, *, geometry: Geometry, shape: Shape) -> Node:
    """For each phase of the stride, a convolution of the seed with its taps, flipped."""
    (windows, groups), rank = geometry, len(geometry.windows)
    if seed.type.size == 0:
        return ops.filled(0, seed.dtype, shape)
    if all(1 < window.stride >= window.span for window in windows):
        return _patch_by_patch(seed, weight, geometry, shape)
    *kernel, inputs, outputs = weight.shape
    weight = ops.reshape(weight, shape=(*kernel, inputs, groups, outputs // groups))
    weight = ops.transpose(weight, axes=(*range(rank), rank + 2, rank + 1, rank))
    weight = ops.reshape(weight, shape=(*kernel, outputs // groups, shape[-1]))

    def phase(taps: tuple[range, ...], dilations: Shape, seed: Node) -> Node:
        part = ops.slice(weight, ranges=(*taps, *map(span, weight.shape[-2:])))
        its = tuple(Window(len(x), 1, step) for x, step in zip(taps, dilations, strict=True))
        return ops.convolution(seed, part, geometry=Geometry(its, groups))

    return by_phases(phase, [seed], windows, shape)


def _patch_by_patch(seed: Node, weight: Node, geometry: Geometry, shape: Shape) -> Node:
    """Windows that do not overlap have a phase for each tap. One product does them all."""
    (windows, groups), rank = geometry, len(geometry.windows)
    matrix = ops.transpose(_by_group(weight, groups), axes=(0, 2, 1))
    patches = product(_by_group(seed, groups), matrix)
    patches = ops.reshape(patches, shape=(groups, *seed.shape[:-1], *weight.shape[:-1]))
    woven = [axis for number in range(rank) for axis in (2 + number, 2 + rank + number)]
    patches = ops.transpose(patches, axes=(1, *woven, 0, 2 * rank + 2))
    return added_back(ops.reshape(patches, shape=(*patches.shape[:-2], shape[-1])), windows, shape)
