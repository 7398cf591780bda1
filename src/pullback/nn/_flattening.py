"""The order of a flattened image: PyTorch puts its channels first, and we put them last.

So a `Linear` that takes or makes such features needs its rows or columns in another order. A
`Sequential` of known layers shows which those are. Any other model must say, or it is refused.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._base.trees import joined
from pullback._graph.types import Array
from pullback._tensor.arguments import as_integer, as_integers
from pullback._tensor.elementwise import tanh
from pullback.nn import _activations, _dropout
from pullback.nn._adaptive_pooling import AdaptivePool
from pullback.nn._containers import Identity, Sequential
from pullback.nn._convolution import ConvolutionBase
from pullback.nn._linear import Linear
from pullback.nn._normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from pullback.nn._occurrences import occurrences
from pullback.nn._padding import Pad
from pullback.nn._pooling import Pool
from pullback.nn._prelu import PReLU
from pullback.nn._reshaping import EnsureShape, Flatten, Reshape
from pullback.nn._separable_convolution import Depthwise
from pullback.nn._transposed_convolution import TransposedConvolution
from pullback.nn._upsampling import Upsample

Flattened: TypeAlias = Mapping[str, int | Sequence[int]] | None

# Layers that commute with a reordering of the features, once their own tensors are reordered too.
_FOR_EACH_FEATURE = (BatchNorm, LayerNorm, RMSNorm, PReLU, Identity, EnsureShape)
_KEEPING_CHANNELS = (Pool, AdaptivePool, Pad, Upsample, GroupNorm, InstanceNorm)


def reorder(model: Any, arrays: dict[str, Array], flattened: Flattened, to_torch: bool) -> None:
    """Change `arrays`, which are by path and otherwise in our layout."""
    layers = occurrences(model, (Linear, *_FOR_EACH_FEATURE))
    if not isinstance(flattened, Mapping | None):
        raise ArgumentTypeError(
            f"flattened must be a dict of paths and channels, not {flattened!r}."
        )
    for path, given in (_inferred(model, arrays) if flattened is None else flattened).items():
        counts = [as_integer(n, "A count of channels", least=1) for n in as_integers(given, path)]
        if path not in layers or len(counts) not in (1, 2):
            raise ArgumentError(
                f"flattened needs a Linear's or a norm's path, with one count of channels or two, "
                f"not {path!r}: {given!r}."
            )
        inputs, outputs = (*counts, 1)[:2]
        for name in occurrences(layers[path].value):
            if (key := joined(path, name)) in arrays and arrays[key].size > 1:
                is_linear = isinstance(layers[path].value, Linear)
                channels = (inputs, outputs)[-arrays[key].ndim :] if is_linear else (inputs,)
                for axis, count in enumerate(channels):
                    arrays[key] = _reordered(key, arrays[key], axis, count, to_torch)


def _reordered(path: str, array: Array, axis: int, channels: int, to_torch: bool) -> Array:
    if array.shape[axis] % channels:
        raise ArgumentError(f"{path}'s {array.shape[axis]} features are not {channels} channels.")
    order = np.arange(array.shape[axis]).reshape((-1, channels) if to_torch else (channels, -1))
    return array if channels == 1 else np.take(array, order.T.reshape(-1), axis)


def _inferred(model: Any, arrays: Mapping[str, Array]) -> dict[str, tuple[int, int]]:
    """Look at each convolution and `Linear` that follow one another, and differ in width."""
    found: dict[str, list[int]] = {}
    doubts: dict[str, list[int | None]] = {}
    layers = {
        path: occurrence.value
        for path, occurrence in occurrences(model, Linear | ConvolutionBase).items()
    }
    for first, second in itertools.pairwise(layers):
        is_flattened = isinstance(layers[first], ConvolutionBase)
        linear, side = (second, 0) if is_flattened else (first, 1)
        if (
            is_flattened == isinstance(layers[second], ConvolutionBase)
            or f"{linear}.weight" not in arrays
        ):
            continue
        channels = _widths(layers, first if is_flattened else second, arrays)[1 - side]
        if channels in (1, features := arrays[f"{linear}.weight"].shape[side]):
            continue
        flat = _flat_layers(model, first, second, is_flattened)
        if flat is None or channels is None:
            doubts.setdefault(linear, [1, 1])[side] = channels
            # A norm or a second head may take the same features.
            kinds = (Linear, *_FOR_EACH_FEATURE) if is_flattened else _FOR_EACH_FEATURE
            for other in _taking(features, occurrences(model, kinds), arrays):
                doubts.setdefault(other, [1, 1])[0] = channels
            continue
        found.setdefault(linear, [1, 1])[side] = channels
        found |= {path: [channels, 1] for path in flat}
    for linear, side, channels in _unexplained(layers, arrays):
        if found.get(linear, [1, 1])[side] == doubts.get(linear, [1, 1])[side] == 1:
            doubts.setdefault(linear, [1, 1])[side] = channels
    if doubts:
        guess = {path: (a, b) if b != 1 else a for path, (a, b) in doubts.items()}
        raise ArgumentError(
            "A Linear beside a convolution may take or make a flattened image, whose features "
            "PyTorch puts in another order. Nothing has changed.",
            hint=f"If so, give the image's channels: flattened={guess}. "
            "If not, pass flattened={}.",
        )
    return {path: (inputs, outputs) for path, (inputs, outputs) in found.items()}


def _unexplained(
    layers: Mapping[str, Any], arrays: Mapping[str, Array]
) -> Iterator[tuple[str, int, int]]:
    """Find images wherever the attributes stand, by a width that no other layer has.

    Yield a `Linear`, 0 for its input or 1 for its output, and the channels that divide that.
    """
    kernels = {
        p: _widths(layers, p, arrays) for p, x in layers.items() if isinstance(x, ConvolutionBase)
    }
    linears = {p: arrays[key].shape for p in layers if (key := f"{p}.weight") in arrays}
    linears = {path: shape for path, shape in linears.items() if path not in kernels}
    made = [each[1] for each in reversed(kernels.values())]
    # An image that a `Linear` makes goes to a transposed convolution that no other one feeds.
    taken = [
        each[0]
        for path, each in kernels.items()
        if isinstance(layers[path], TransposedConvolution) and each[0] not in made
    ]
    for (linear, shape), (side, counts) in itertools.product(
        linears.items(), enumerate([made, taken])
    ):
        others = [each[1 - side] for path, each in (kernels | linears).items() if path != linear]
        divisors = [n for n in counts if n and n > 1 and shape[side] % n == 0]
        if divisors and shape[side] not in others:
            yield linear, side, divisors[0]


def _taking(features: int, paths: Iterable[str], arrays: Mapping[str, Array]) -> Iterator[str]:
    for path, name in itertools.product(paths, ["weight", "running_mean"]):
        if (key := joined(path, name)) in arrays and len(arrays[key]) == features:
            yield path


def _widths(layers: Mapping[str, Any], path: str, arrays: Mapping[str, Array]) -> Sequence[Any]:
    """A convolution's input and output channels, which only the file knows if it is lazy."""
    layer, weight = layers[path], arrays.get(f"{path}.weight")
    if weight is None:
        return layer.in_channels, layer.weight.shape[-1]
    if isinstance(layer, Depthwise):
        return weight.shape[-1] // layer.multiplier, weight.shape[-1]
    return weight.shape[-2] * layer.groups, weight.shape[-1]


def _flat_layers(model: Any, first: str, second: str, is_flattened: bool) -> list[str] | None:
    """The paths of the norms between two layers that see flat features, if the way is certain."""
    chains = [dict(_steps(path, x.value)) for path, x in occurrences(model, Sequential).items()]
    chain = next((each for each in chains if first in each and second in each), None)
    if chain is None:
        return None
    paths = list(chain)
    between = paths[paths.index(first) + 1 : paths.index(second)]
    flat, is_flat = [], False
    for path in between if is_flattened else reversed(between):  # From the convolution's side.
        layer = chain[path]
        if not is_flat and _changes_rank(layer, is_flattened):
            is_flat = True
        elif isinstance(layer, _FOR_EACH_FEATURE):
            flat += [path] * is_flat
        elif not (_is_elementwise(layer) or (not is_flat and isinstance(layer, _KEEPING_CHANNELS))):
            return None
    return flat if is_flat else None


def _steps(path: str, layer: Any) -> Iterator[tuple[str, Any]]:
    """What a `Sequential` calls, in order. A subclass may call anything, so it is one step."""
    if type(layer).__call__ is not Sequential.__call__:
        yield path, layer
        return
    for position, inner in enumerate(layer):
        yield from _steps(joined(path, position), inner)


def _changes_rank(layer: Any, is_flattened: bool) -> bool:
    if isinstance(layer, Reshape):
        return (len(layer.sizes) == 1) == is_flattened
    return (
        is_flattened and isinstance(layer, Flatten) and (layer.start_dim, layer.end_dim) == (1, -1)
    )


def _is_elementwise(layer: Any) -> bool:
    along_an_axis = ("glu", "softmax", "log_softmax", "logsumexp")
    layer = getattr(layer, "func", layer)  # As in `partial(nn.leaky_relu, negative_slope=0.2)`.
    is_ours = getattr(layer, "__module__", None) in (_activations.__name__, _dropout.__name__)
    return layer is tanh or (is_ours and getattr(layer, "__name__", "") not in along_an_axis)
