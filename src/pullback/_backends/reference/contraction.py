import numpy as np

from pullback._backends.reference.window import padded, taps
from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.ops import Geometry
from pullback._graph.types import Array, Shape

rules = RuleTable({ops.matmul: np.matmul})


def _by_group(x: Array, groups: int) -> Array:
    """`(*places, channels)` as `(groups, places, channels / groups)`."""
    places = int(np.prod(x.shape[:-1]))
    return x.reshape(places, groups, x.shape[-1] // groups).transpose(1, 0, 2)


def _ungrouped(x: Array, shape: Shape) -> Array:
    return x.transpose(1, 0, 2).reshape(shape)


@rules.of(ops.convolution)
def _convolution(x: Array, weight: Array, *, geometry: Geometry) -> Array:
    windows, groups = geometry
    products = (
        _ungrouped(
            _by_group(tap, groups) @ _by_group(weight[place], groups),
            (*tap.shape[:-1], weight.shape[-1]),
        )
        for place, tap in taps(padded(x, windows)[0], windows)
    )
    return np.asarray(sum(products))


@rules.of(ops.convolution_input_gradient)
def _input_gradient(seed: Array, weight: Array, *, geometry: Geometry, shape: Shape) -> Array:
    windows, groups = geometry
    whole, inside = padded(np.zeros(shape, seed.dtype), windows)
    for place, tap in taps(whole, windows):
        tap += _ungrouped(_by_group(seed, groups) @ _by_group(weight[place], groups).mT, tap.shape)
    return inside


@rules.of(ops.convolution_weight_gradient)
def _weight_gradient(x: Array, seed: Array, *, geometry: Geometry, shape: Shape) -> Array:
    windows, groups = geometry
    gradient = np.empty(shape, x.dtype)
    for place, tap in taps(padded(x, windows)[0], windows):
        gradient[place] = _ungrouped(
            _by_group(tap, groups).mT @ _by_group(seed, groups), shape[-2:]
        )
    return gradient
