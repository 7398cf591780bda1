"""Checking and resampling the array of one image."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph.types import Array, is_float
from pullback.data._errors import import_extra
from pullback.data._fields import has_fields, holds_numbers

_FEWEST_EDGES = 4


def as_image(image: Any) -> Array:
    if has_fields(image):
        raise ArgumentTypeError(
            "An image transform takes an image, but was given a sample with several fields.",
            hint="Say which one is the image: data.map(source, transform, field=0). For a mask "
            "that must move with it, add mask=1.",
        )
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or not pixels.size or not holds_numbers(pixels):
        raise ShapeError(
            f"An image is numbers of shape (height, width, channels), not {pixels.dtype} of shape "
            f"{pixels.shape}."
        )
    return pixels


def as_fill(value: float, pixels: Array) -> Array:
    fill = np.asarray(value).astype(pixels.dtype)
    if not is_float(pixels.dtype) and fill != np.asarray(value):
        raise ArgumentError(f"An image of {pixels.dtype} cannot be filled with {value}.")
    return fill


def takes_nearest(image: Any, choice: bool | None) -> bool:
    """Unless the user has chosen, a mask of classes takes the nearest pixel."""
    return _is_mask(image) if choice is None else choice


def _is_mask(image: Any) -> bool:
    pixels = np.asarray(image)
    if getattr(image, "mode", None) == "P":
        return True
    if pixels.dtype in (np.uint8, np.uint16):
        return np.atleast_3d(pixels).shape[2] == 1 and _has_flat_regions(pixels)
    return pixels.dtype.kind in "biu"


def _has_flat_regions(pixels: Array) -> bool:
    """A picture's edges pass through other shades. Plain black and white has no class between."""
    edges = [x[1:] != x[:-1] for x in (pixels, pixels.swapaxes(0, 1))]
    count = sum(map(np.count_nonzero, edges))
    adjacent = sum(np.count_nonzero(x[1:] & x[:-1]) for x in edges)
    if count < _FEWEST_EDGES or 5 * adjacent > count:
        return False
    return bool(((pixels > 0) & (pixels < np.iinfo(pixels.dtype).max)).any())


def resized(pixels: Array, height: int, width: int, nearest: bool) -> Array:
    if nearest:
        rows = (2 * np.arange(height) + 1) * pixels.shape[0] // (2 * height)
        columns = (2 * np.arange(width) + 1) * pixels.shape[1] // (2 * width)
        return np.asarray(pixels[rows[:, None], columns])
    size = width, height
    return by_channel(pixels, lambda plane, method: plane.resize(size, method), "Resizing images")


def by_channel(pixels: Array, resample: Callable[[Any, Any], Any], purpose: str) -> Array:
    """Call `resample(image, bilinear)` on each channel, as Pillow holds floats only in one."""
    pillow = import_extra("PIL.Image", purpose)
    planes = np.moveaxis(np.atleast_3d(pixels), -1, 0).astype(np.float32, order="C")
    result = np.stack(
        [resample(pillow.fromarray(x), pillow.Resampling.BILINEAR) for x in planes], -1
    )
    result = result.reshape(*result.shape[:2], *pixels.shape[2:])
    return (result if is_float(pixels.dtype) else np.rint(result)).astype(pixels.dtype)
