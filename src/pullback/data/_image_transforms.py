"""Transforms of one image of shape (height, width, channels) or (height, width), for `map`."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph.types import Array
from pullback._tensor.arguments import as_integer, as_integers
from pullback.data._pixels import as_fill, as_image, resized, takes_nearest
from pullback.data._randomness import transform_generator, transforms_keyed

Size = int | tuple[int, int]


class Geometric:
    """A transform that moves pixels, and so a mask's too."""

    def __call__(self, image: Any) -> Array:
        raise NotImplementedError

    def _for_masks(self) -> "Geometric":
        twin = copy.copy(self)
        vars(twin).update(nearest=True)  # Whether or not it interpolates.
        return twin


class Photometric:
    """A transform that leaves each pixel where it is, and so leaves a mask alone."""


class Resize(Geometric):
    """Scale the shorter side to `size`, or both sides to `(height, width)`.

    A picture is interpolated bilinearly. A mask of classes takes the `nearest` pixel. By default
    masks are booleans, palettes, integers other than uint8 and uint16, and a single channel of
    those two that has only flat regions with sharp edges.

    A plain black-and-white image is not taken for a mask. Pass `nearest` to decide for yourself.
    """

    def __init__(self, size: Size, *, nearest: bool | None = None) -> None:
        self.size, self.nearest = _as_size(size), nearest
        self.keeps_ratio = not isinstance(size, Sequence)

    def __call__(self, image: Any) -> Array:
        pixels, nearest = as_image(image), takes_nearest(image, self.nearest)
        height, width = pixels.shape[:2]
        if not self.keeps_ratio:
            return resized(pixels, *self.size, nearest)
        side, shorter = self.size[0], min(height, width)
        return resized(pixels, height * side // shorter, width * side // shorter, nearest)


class CenterCrop(Geometric):
    """Crop the centre of the image."""

    def __init__(self, size: Size) -> None:
        self.size = _as_size(size)

    def __call__(self, image: Any) -> Array:
        pixels = as_image(image)
        spare_rows, spare_columns = _spare(pixels, self.size)
        return _cut(pixels, spare_rows // 2, spare_columns // 2, self.size)


class RandomCrop(Geometric):
    """Crop a random part, after padding each side with zeros, or a mask with `mask_fill`."""

    mask_fill: float = 0
    _fill: float = 0

    def __init__(self, size: Size, padding: int = 0, *, mask_fill: float = 0) -> None:
        self.size, self.padding = _as_size(size), as_integer(padding, "padding", least=0)
        if mask_fill:  # Otherwise it keeps the attributes that stored snapshots have.
            self.mask_fill = mask_fill

    def __call__(self, image: Any) -> Array:
        pixels = as_image(image)
        if self.padding:
            widths = [(self.padding,) * 2] * 2 + [(0, 0)] * (pixels.ndim - 2)
            fill = as_fill(self._fill, pixels)
            pixels = np.pad(pixels, widths, constant_values=fill)
        return _cut_at_random(pixels, self.size)

    def _for_masks(self) -> Geometric:
        twin = copy.copy(self)
        twin._fill = self.mask_fill
        return twin


class RandomResizedCrop(Geometric):
    """Crop a random part and resize it to `size`.

    The part's share of the area lies within `scale`, and its width over its height within `ratio`,
    as far as the image's own sides allow. `nearest` is as for `Resize`.
    """

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        *,
        nearest: bool | None = None,
    ) -> None:
        self.size, self.nearest = _as_size(size), nearest
        self.scale, self.ratio = as_proportions(scale, ratio)

    def __call__(self, image: Any) -> Array:
        pixels, generator = as_image(image), transform_generator()
        area = pixels.shape[0] * pixels.shape[1] * generator.uniform(*self.scale)
        ratio = math.exp(generator.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
        height = min(math.sqrt(area / ratio), pixels.shape[0], pixels.shape[1] / ratio)
        part = max(1, round(height)), max(1, round(height * ratio))
        nearest = takes_nearest(image, self.nearest)
        return resized(_cut_at_random(pixels, part), *self.size, nearest)


class _RandomFlip(Geometric):
    _axis: int

    def __init__(self, p: float = 0.5) -> None:
        self.p = as_chance(p)

    def __call__(self, image: Any) -> Array:
        pixels = as_image(image)
        return np.flip(pixels, self._axis) if transform_generator().random() < self.p else pixels


class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right with probability `p`."""

    _axis = 1


class RandomVerticalFlip(_RandomFlip):
    """Swap top and bottom with probability `p`."""

    _axis = 0


class Normalize(Photometric):
    """Return `(image - mean) / std`. Each is one number, or one for each channel."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self.mean, self.std = np.array(mean, np.float32), np.array(std, np.float32)
        if not (np.isfinite(self.mean).all() and (self.std > 0).all()):
            raise ArgumentError(f"mean must be finite and std above 0, not {mean} and {std}.")

    def __call__(self, image: Any) -> Array:
        pixels = as_image(image)
        channels = np.atleast_3d(pixels).shape[2]
        if not {self.mean.size, self.std.size} <= {1, channels}:
            raise ShapeError(
                f"Normalize has {self.mean.size} means and {self.std.size} deviations, but the "
                f"image has shape {pixels.shape}.",
                hint="Images are channels-last here.",
            )
        normal: Array = (pixels - self.mean) / self.std
        return normal


def with_masks(transform: Geometric, image: Any, masks: list[Any]) -> list[Array]:
    """Return the image and then its masks, all moved by the same draws."""
    size, key = as_image(image).shape[:2], transform_generator().getrandbits(64)
    for mask in masks:
        if (shape := as_image(mask).shape)[:2] != size:
            raise ShapeError(f"A mask of shape {shape} does not fit an image of {size} pixels.")
    moved, for_masks = [], transform._for_masks()
    for function, pixels in [(transform, image), *((for_masks, mask) for mask in masks)]:
        with transforms_keyed(key):
            moved.append(function(pixels))
    return moved


def as_chance(p: float) -> float:
    if not 0 <= p <= 1:
        raise ArgumentError(f"p must be from 0 to 1, not {p}.")
    return p


def as_proportions(scale: Any, ratio: Any) -> tuple[tuple[float, float], tuple[float, float]]:
    if np.shape(scale) != (2,) or not 0 < scale[0] <= scale[1] <= 1:
        raise ArgumentError(f"scale must be (low, high), above 0 and up to 1, not {scale}.")
    if np.shape(ratio) != (2,) or not 0 < ratio[0] <= ratio[1] < math.inf:
        raise ArgumentError(f"ratio must be (low, high), above 0, not {ratio}.")
    return scale, ratio


def _as_size(size: Size) -> tuple[int, int]:
    sides = as_integers(size, "size")
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise ArgumentError(f"size must be a positive number or (height, width), not {size}.")
    return sides[0], sides[-1]


def _spare(pixels: Array, size: tuple[int, int]) -> tuple[int, int]:
    rows, columns = pixels.shape[0] - size[0], pixels.shape[1] - size[1]
    if min(rows, columns) < 0:
        raise ShapeError(
            f"Cannot crop {size} from an image of shape {pixels.shape}.",
            hint="Put data.Resize first. Images are channels-last here.",
        )
    return rows, columns


def _cut(pixels: Array, top: int, left: int, size: tuple[int, int]) -> Array:
    return pixels[top : top + size[0], left : left + size[1]]


def _cut_at_random(pixels: Array, size: tuple[int, int]) -> Array:
    (rows, columns), generator = _spare(pixels, size), transform_generator()
    return _cut(pixels, generator.randint(0, rows), generator.randint(0, columns), size)
