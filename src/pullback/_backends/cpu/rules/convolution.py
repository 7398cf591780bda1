"""Convolutions, as products whose left operand is a view of the input's patches."""

import itertools
import math

from pullback._backends.cpu.rules.contraction import most_parts, product, product_in_parts
from pullback._backends.cpu.rules.reduction import largest_divisor
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.ops import Geometry, Window
from pullback._graph.ops.window import added_back, padded
from pullback._graph.types import Shape

expansions = RuleTable()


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
    return _ungrouped(product(_patches(x, geometry), _by_group(weight, geometry.groups)), shape)


@expansions.of(ops.convolution_weight_gradient)
def _weight_gradient(x: Node, seed: Node, *, geometry: Geometry, shape: Shape) -> Node:
    if x.type.size == 0:
        return ops.filled(0, x.dtype, shape)
    if 1 < geometry.groups == x.shape[-1]:
        rank = len(geometry.windows)
        seed = ops.reshape(seed, shape=(*seed.shape[:-1], *[1] * rank, shape[-1]))
        return ops.reshape(_depthwise(x, seed, geometry, range(rank + 1)), shape=shape)
    patches = ops.transpose(_patches(x, geometry), axes=(0, 2, 1))
    # Parts end between images, or between rows of one, so that the patches stay a view.
    most, parts = most_parts(patches.shape[-1], math.prod(shape)), 1
    for size in seed.shape[:-1]:
        parts *= (divisor := largest_divisor(size, most // parts))
        if divisor < size:
            break
    return _ungrouped(product_in_parts(patches, _by_group(seed, geometry.groups), parts), shape)


@expansions.of(ops.convolution_input_gradient)
def _input_gradient(seed: Node, weight: Node, *, geometry: Geometry, shape: Shape) -> Node:
    """A convolution of the seed with the flipped kernel.

    With a stride, each place of the input meets only some of the kernel's taps. So the places are
    split into phases, each a convolution of its own, and no work is spent on zeros between them.
    """
    (windows, groups), rank = geometry, len(geometry.windows)
    if seed.type.size == 0:
        return ops.filled(0, seed.dtype, shape)
    if all(1 < window.stride >= window.span for window in windows):
        return _patch_by_patch(seed, weight, geometry, shape)
    *kernel, inputs, outputs = weight.shape
    weight = ops.reshape(weight, shape=(*kernel, inputs, groups, outputs // groups))
    weight = ops.transpose(weight, axes=(*range(rank), rank + 2, rank + 1, rank))
    weight = ops.reshape(weight, shape=(*kernel, outputs // groups, shape[-1]))
    strides = [min(window.stride, n) for window, n in zip(windows, shape[1:-1], strict=True)]
    counts = [math.ceil(n / stride) for n, stride in zip(shape[1:-1], strides, strict=True)]
    phases = [
        _phase(seed, weight, geometry, offsets, counts)
        for offsets in itertools.product(*map(range, strides))
    ]
    if len(phases) == 1:
        return phases[0]
    joined = ops.reshape(ops.concatenate(*phases, axis=0), shape=(*strides, *phases[0].shape))
    woven = [axis for number in range(rank) for axis in (rank + 1 + number, number)]
    joined = ops.transpose(joined, axes=(rank, *woven, 2 * rank + 1))
    sizes = (count * stride for count, stride in zip(counts, strides, strict=True))
    joined = ops.reshape(joined, shape=(shape[0], *sizes, shape[-1]))
    return ops.slice(joined, ranges=tuple(map(range, shape)))


def _patch_by_patch(seed: Node, weight: Node, geometry: Geometry, shape: Shape) -> Node:
    """Windows that do not overlap have a phase for each tap. One product does them all."""
    (windows, groups), rank = geometry, len(geometry.windows)
    matrix = ops.transpose(_by_group(weight, groups), axes=(0, 2, 1))
    patches = product(_by_group(seed, groups), matrix)
    patches = ops.reshape(patches, shape=(groups, *seed.shape[:-1], *weight.shape[:-1]))
    woven = [axis for number in range(rank) for axis in (2 + number, 2 + rank + number)]
    patches = ops.transpose(patches, axes=(1, *woven, 0, 2 * rank + 2))
    return added_back(ops.reshape(patches, shape=(*patches.shape[:-2], shape[-1])), windows, shape)


def _phase(seed: Node, weight: Node, geometry: Geometry, offsets: Shape, counts: list[int]) -> Node:
    """The gradient at `count` places of each axis: `offset`, `offset + stride` and so on."""
    taps, used, windows = [], [], []
    for window, offset, count, length in zip(
        geometry.windows, offsets, counts, seed.shape[1:-1], strict=True
    ):
        # Through tap t, the n-th place meets the seed at n + shifts[t].
        reaches = {t: offset + window.before - t * window.dilation for t in range(window.size)}
        shifts = {
            t: each // window.stride for t, each in reaches.items() if each % window.stride == 0
        }
        first, stop = min(shifts.values(), default=length), max(shifts.values(), default=0) + count
        if first >= length or stop <= 0:
            return ops.filled(0, seed.dtype, (seed.shape[0], *counts, weight.shape[-1]))
        common = math.gcd(window.stride, window.dilation)
        taps.append(range(max(shifts), -1, -(window.stride // common)))
        used.append(range(max(first, 0), min(stop, length)))
        windows.append(
            Window(len(shifts), 1, window.dilation // common, max(-first, 0), max(stop - length, 0))
        )
    seed = ops.slice(seed, ranges=(range(seed.shape[0]), *used, range(seed.shape[-1])))
    weight = ops.slice(weight, ranges=(*taps, *map(range, weight.shape[-2:])))
    return ops.convolution(seed, weight, geometry=Geometry(tuple(windows), geometry.groups))
