"""Normalisations."""

import math
from collections.abc import Iterable
from typing import Literal

from pullback._graph.ops import Window, composite
from pullback._graph.types import Dtype, float32
from pullback._importing.values import ChannelsLast, Value
from pullback._importing.windows import sums
from pullback._tensor.applying import apply_several
from pullback._tensor.arguments import as_axis
from pullback._tensor.elementwise import sqrt
from pullback._tensor.patterns import repeat
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.rules.reduction import wide
from pullback.onnx._import.table import Image, Statistic, imports


def _normalized(x: Tensor, axes: Iterable[int], eps: float, centred: bool = True) -> list[Tensor]:
    """Return the standardised input, and its mean and variance in 32 bits or more."""
    y, *statistics = apply_several(
        composite.normalize, wide(x), axes=tuple(axes), centred=centred, eps=eps
    )
    return [y.astype(x.dtype), *statistics]


@imports("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Dtype = float32,
) -> list[Tensor]:
    y, mean, variance = _normalized(x, range(as_axis(axis, x.shape), x.ndim), epsilon)
    statistics = [each.astype(stash_type) for each in (mean, 1 / sqrt(variance + epsilon))]
    return [y * scale if bias is None else y * scale + bias, *statistics]


@imports("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y = _normalized(x, range(as_axis(axis, x.shape), x.ndim), epsilon, centred=False)[0]
    return y.astype(scale.dtype) * scale


@imports("InstanceNormalization")
def _instance_norm(x: Image, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> ChannelsLast:
    return ChannelsLast(_normalized(x, range(1, x.ndim - 1), epsilon)[0] * scale + bias)


@imports("GroupNormalization")
def _group_norm(
    x: Image,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> ChannelsLast:
    """Before opset 21 there is one scale for each group, and since then one for each channel."""
    channels = x.shape[-1]
    groups = x.reshape(len(x), math.prod(x.shape[1:-1]), num_groups, channels // num_groups)
    scale, bias = (repeat(each, channels // len(each)) for each in (scale, bias))
    return ChannelsLast(_normalized(groups, (1, 3), epsilon)[0].reshape(x.shape) * scale + bias)


@imports("BatchNormalization", since=7)
def _batch_norm(
    x: Image,
    scale: Tensor,
    bias: Tensor,
    mean: Statistic,
    variance: Statistic,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> list[Value]:
    if not training_mode:
        y = (x - mean) * (scale / sqrt(variance + epsilon)) + bias
        return [ChannelsLast(y.astype(x.dtype))]
    y, *seen = _normalized(x, range(x.ndim - 1), epsilon)
    running = [
        (old * momentum + new.reshape(old.shape) * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), seen, strict=True)
    ]
    return [ChannelsLast((y * scale + bias).astype(x.dtype)), *running]


@imports("LRN")
def _local_response(
    x: Image, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> ChannelsLast:
    window = Window(size, before=(size - 1) // 2, after=size // 2)
    nearby = sums((wide(x) ** 2).reshape(-1, x.shape[-1], 1), (window,)).reshape(x.shape)
    return ChannelsLast((x / (bias + alpha / size * nearby) ** beta).astype(x.dtype))
