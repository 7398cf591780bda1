"""Sampling an image at places that are data."""

from typing import Literal

from pullback._importing.values import ChannelsLast
from pullback._tensor.tensor import Tensor
from pullback.nn import grid_sample
from pullback.onnx._import.table import Image, imports


@imports("GridSample")
def _grid_sample(
    x: Image,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> ChannelsLast:
    ours = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return ChannelsLast(
        grid_sample(x, grid, ours, padding_mode, bool(align_corners)).astype(x.dtype)
    )
