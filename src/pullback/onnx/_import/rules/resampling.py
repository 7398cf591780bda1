"""Resizing. Which elements make each output, and their weights, are worked out in NumPy."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from pullback._base.system import machine
from pullback._graph.types import Array, float32, is_float
from pullback._importing.sampling import interpolated, taken
from pullback._importing.values import ChannelsLast, Value, tensor_of
from pullback._tensor import elementwise
from pullback._tensor.arguments import as_axes
from pullback.onnx._import.table import Ints, imports

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _ResampledAxis(NamedTuple):
    length: int
    outputs: int
    scale: float
    start: float  # Of the region, as a share of the length.
    end: float

    def places(self, coordinates: str) -> Array:
        """Return where in the input each output lies."""
        machine.require_memory(64 * self.outputs, f"An axis of {self.outputs} elements")
        outputs, exact = np.arange(self.outputs), self.scale * self.length
        if coordinates == "asymmetric":
            return outputs / self.scale
        if coordinates == "align_corners":
            return outputs * (self.length - 1) / max(self.outputs - 1, 1)
        if coordinates == "tf_crop_and_resize":
            shares = outputs / (self.outputs - 1) if self.outputs > 1 else outputs + 0.5
            return (self.start + shares * (self.end - self.start)) * (self.length - 1)
        if coordinates == "pytorch_half_pixel" and self.outputs == 1:
            return np.zeros(1)
        is_symmetric = coordinates == "half_pixel_symmetric"
        return (
            (outputs + 0.5) / self.scale
            - 0.5
            + is_symmetric * (1 - self.outputs / exact) * self.length / 2
        )


@imports("Resize", since=11)
def _resize(
    x: Value,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Ints | None = None,
    *,
    mode: Mode = "nearest",
    axes: Ints | None = None,
    antialias: int = 0,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
) -> Value:
    chosen = as_axes(axes, x.shape)
    lengths = [x.shape[axis] for axis in chosen]
    is_crop = coordinate_transformation_mode == "tf_crop_and_resize"
    region = (
        np.asarray(roi).reshape(2, -1).tolist()
        if is_crop
        else [[0] * len(chosen), [1] * len(chosen)]
    )
    counts, factors = _sizes(lengths, scales, sizes, keep_aspect_ratio_policy)
    y = x.tensor if isinstance(x, ChannelsLast) else tensor_of(x)
    held = [0, y.ndim - 1, *range(1, y.ndim - 1)] if isinstance(x, ChannelsLast) else range(y.ndim)
    y = y if mode == "nearest" or is_float(y.dtype) else y.astype(float32)
    for number, *fields in zip(chosen, lengths, counts, factors, *region, strict=True):
        axis, along = _ResampledAxis(*fields), held[number]
        places = axis.places(coordinate_transformation_mode)
        if np.array_equal(places, np.arange(axis.length)):
            continue
        others = [1] * (y.ndim - 1 - along)
        if mode == "nearest":
            y = taken(y, _ROUNDINGS[nearest_mode](places), along)
        else:
            stretch = min(axis.scale, 1) if antialias else 1
            cubic = None if mode == "linear" else cubic_coeff_a
            y = interpolated(y, places, along, stretch, cubic, bool(exclude_outside))
        if is_crop:
            is_outside = ((places < 0) | (places > axis.length - 1)).reshape(-1, *others)
            y = elementwise.where(is_outside, extrapolation_value, y).astype(y.dtype)
    y = y if y.dtype == x.dtype else elementwise.round(y).astype(x.dtype)
    return ChannelsLast(y) if isinstance(x, ChannelsLast) else y


@imports("Upsample", since=7)
@imports("Resize", since=10)
def _upsample(x: Value, scales: Array, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    for axis, scale in zip(range(len(x.shape)), scales, strict=True):
        x = _resize(
            x,
            scales=np.array([scale]),
            axes=[axis],
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor" if scale >= 1 else "ceil",
        )
    return x


def _sizes(
    lengths: Ints, scales: Array | None, sizes: Ints | None, policy: str
) -> tuple[Ints, list[float]]:
    """Return each axis's new length, and its scale."""
    if not sizes:
        given = np.asarray(scales, float32)  # In 64 bits, 10 times its 0.7 would fall short of 7.
        return [int(n) for n in given * np.array(lengths, float32)], given.tolist()
    factors = [size / length for size, length in zip(sizes, lengths, strict=True)]
    if policy == "stretch":
        return sizes, factors
    common = min(factors) if policy == "not_larger" else max(factors)
    return [int(common * length + 0.5) for length in lengths], [common] * len(lengths)
