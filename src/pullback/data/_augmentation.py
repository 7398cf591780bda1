"""Random changes of an image's colours, angle and contents, for `map`."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal

import numpy as np

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph.types import Array, is_float
from pullback.data._errors import DataError, import_extra
from pullback.data._image_transforms import Geometric, Photometric, as_chance, as_proportions
from pullback.data._pixels import as_fill, as_image, by_channel, takes_nearest
from pullback.data._randomness import transform_generator

Range = float | tuple[float, float]

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_ROUNDING, _ATTEMPTS = 1e-3, 10


class ColorJitter(Photometric):
    """Change the brightness, contrast, saturation and hue at random, in a random order.

    The first three are scaled by a factor from `1 - x` to `1 + x`, and the hue turns by up to `hue`
    of a full circle either way. Each may also be `(low, high)`. The image is grey or RGB, as floats
    from 0 to 1, uint8 or uint16.
    """

    def __init__(
        self, brightness: Range = 0, contrast: Range = 0, saturation: Range = 0, hue: Range = 0
    ) -> None:
        self.brightness = _as_range(brightness, "brightness", 1, 0, math.inf)
        self.contrast = _as_range(contrast, "contrast", 1, 0, math.inf)
        self.saturation = _as_range(saturation, "saturation", 1, 0, math.inf)
        self.hue = _as_range(hue, "hue", 0, -0.5, 0.5)

    def __call__(self, image: Any) -> Array:
        pixels, generator = as_image(image), transform_generator()
        white = np.iinfo(pixels.dtype).max if pixels.dtype in (np.uint8, np.uint16) else 1
        x = np.atleast_3d(pixels).astype(np.float32) / white
        if x.shape[2] not in (1, 3):
            raise ShapeError(
                f"ColorJitter takes one channel or three, but the image is {pixels.shape}.",
                hint="Images are channels-last here.",
            )
        if (white == 1 and not is_float(pixels.dtype)) or abs(x - 0.5).max() > 0.5 + _ROUNDING:
            raise DataError(
                f"ColorJitter takes floats from 0 to 1, uint8 or uint16, but this image holds "
                f"{pixels.dtype} from {pixels.min():.3g} to {pixels.max():.3g}.",
                hint="Put it before data.Normalize.",
            )
        changes: list[tuple[tuple[float, float], float, Callable[[Array, float], Any]]] = [
            (self.brightness, 1, lambda x, factor: x * factor),
            (self.contrast, 1, lambda x, factor: x * factor + _grey(x).mean() * (1 - factor)),
            (self.saturation, 1, lambda x, factor: x * factor + _grey(x) * (1 - factor)),
            (self.hue, 0, _with_hue_turned),
        ]
        for limits, neutral, change in generator.sample(changes, len(changes)):
            if (amount := generator.uniform(*limits)) != neutral:
                x = change(x, amount).clip(0, 1)
        result: Array = x if white == 1 else np.rint(x * white)
        return result.astype(pixels.dtype).reshape(pixels.shape)


def _grey(x: Array) -> Any:
    return x if x.shape[2] == 1 else (x * _LUMA).sum(-1, keepdims=True)


def _with_hue_turned(x: Array, turn: float) -> Any:
    """The hue of HSV, in sixths of a circle. Each pixel keeps its highest and lowest channel."""
    if x.shape[2] == 1:
        return x
    red, green, blue = np.moveaxis(x, -1, 0)
    top = np.maximum(np.maximum(red, green), blue)
    spread = top - np.minimum(np.minimum(red, green), blue)
    sides = [green - blue, blue - red + 2 * spread]
    hue = np.select([top == red, top == green], sides, red - green + 4 * spread)
    hue = hue / np.where(spread > 0, spread, 1) + 6 * turn
    places = (hue[..., None] + np.array([5, 3, 1], np.float32)) % 6
    return top[..., None] - spread[..., None] * np.minimum(places, 4 - places).clip(0, 1)


class RandomRotation(Geometric):
    """Rotate the image about its centre by up to `degrees` either way, keeping its size.

    `degrees` may be `(low, high)`, anticlockwise. The corners that this uncovers get `fill`, or in
    a mask `mask_fill`. `nearest` is as for `Resize`.
    """

    def __init__(
        self, degrees: Range, *, fill: float = 0, mask_fill: float = 0, nearest: bool | None = None
    ) -> None:
        self.degrees = _as_range(degrees, "degrees", 0, -math.inf, math.inf)
        self.fill, self.mask_fill, self.nearest = fill, mask_fill, nearest

    def __call__(self, image: Any) -> Array:
        pixels, angle = as_image(image), transform_generator().uniform(*self.degrees)
        fill, purpose = as_fill(self.fill, pixels), "Rotating images"
        if not takes_nearest(image, self.nearest):
            return by_channel(
                pixels, lambda x, method: x.rotate(angle, method, fillcolor=self.fill), purpose
            )
        pillow, (rows, columns) = import_extra("PIL.Image", purpose), pixels.shape[:2]
        numbers = pillow.fromarray(np.arange(rows * columns, dtype=np.int32).reshape(rows, columns))
        sources = np.asarray(numbers.rotate(angle, pillow.Resampling.NEAREST, fillcolor=-1))
        taken = pixels.reshape(rows * columns, -1)[sources]
        return np.where(sources[..., None] < 0, fill, taken).reshape(pixels.shape)

    def _for_masks(self) -> Geometric:
        return RandomRotation(self.degrees, fill=self.mask_fill, nearest=True)


class RandomErasing(Photometric):
    """With probability `p`, fill a random rectangle with `value` (Zhong et al., 2020).

    Its share of the area lies within `scale`, and its height over its width within `ratio`. `value`
    is a number, one for each channel, or "random" for normal noise.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        value: float | tuple[float, ...] | Literal["random"] = 0,
    ) -> None:
        self.p, self.value = as_chance(p), value
        self.scale, self.ratio = as_proportions(scale, ratio)
        if isinstance(value, str) and value != "random":
            raise ArgumentError(f'value must be numbers or "random", not {value!r}.')

    def __call__(self, image: Any) -> Array:
        pixels, generator = as_image(image), transform_generator()
        rows, columns, channels = np.atleast_3d(pixels).shape
        is_noise = isinstance(self.value, str)
        if np.size(self.value) not in (1, channels) or (is_noise and not is_float(pixels.dtype)):
            raise ArgumentError(
                f"An image of {pixels.dtype} and shape {pixels.shape} cannot be erased with "
                f"{self.value!r}."
            )
        for _ in range(_ATTEMPTS if generator.random() < self.p else 0):
            area = rows * columns * generator.uniform(*self.scale)
            ratio = math.exp(generator.uniform(*map(math.log, self.ratio)))
            height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if height <= rows and width <= columns:
                top = generator.randint(0, rows - height)
                left = generator.randint(0, columns - width)
                erased = pixels.copy()
                part = erased[top : top + height, left : left + width]
                noise = np.random.default_rng(generator.getrandbits(64))
                part[...] = noise.standard_normal(part.shape) if is_noise else self.value
                return erased
        return pixels


def _as_range(
    value: Any, name: str, centre: float, least: float, most: float
) -> tuple[float, float]:
    pair = value
    if isinstance(value, Real):
        pair = max(centre - float(value), least), centre + float(value)
    if np.shape(pair) != (2,) or not (
        least <= pair[0] <= pair[1] <= most and np.isfinite(pair).all()
    ):
        raise ArgumentError(
            f"{name} must be an amount or (low, high), within {least} to {most}, not {value!r}."
        )
    return float(pair[0]), float(pair[1])
