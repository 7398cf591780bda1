"""Norms, attention and losses, each kept whole so that our kernels get it."""

from typing import Any

from pullback._graph.types import boolean
from pullback._importing.values import ChannelsLast, Value, image_of, tensor_of
from pullback._pytorch.rules.window import on_images
from pullback._pytorch.table import Ints, converts, layer_with
from pullback._tensor.creation import ones
from pullback._tensor.patterns import tril
from pullback._tensor.shape import moveaxis, reshape
from pullback._tensor.tensor import Tensor
from pullback.nn._attention import attention
from pullback.nn._losses import cross_entropy
from pullback.nn._normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm

Optional = Tensor | None


@converts("layer_norm")
def _layer_norm(
    x: Tensor,
    shape: Ints,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return layer_with(LayerNorm, weight=weight, bias=bias, eps=eps, _declared=tuple(shape))(x)


@converts("rms_norm")
def _rms_norm(x: Tensor, shape: Ints, weight: Optional = None, eps: float | None = None) -> Tensor:
    return layer_with(RMSNorm, weight=weight, bias=None, eps=eps, _declared=tuple(shape))(x)


@on_images("group_norm")
def _group_norm(
    x: Tensor,
    num_groups: int,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    tensors = {"weight": weight, "bias": bias, "_declared": x.shape[-1:]}
    return layer_with(GroupNorm, num_groups=num_groups, eps=eps, **tensors)(x)


@on_images("instance_norm", only_if=lambda *args: args[3] is None)
def _instance_norm(x: Tensor, weight: Optional, bias: Optional, *others: Any) -> Tensor:
    return _group_norm(x, x.shape[-1], weight, bias, eps=others[4])


@converts("_native_batch_norm_legit_functional", "values")
def _batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value | None]:
    """The last two results are the new statistics. The others serve PyTorch's backward pass."""
    given = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    tensors = {name: x if x is None else +tensor_of(x) for name, x in given.items()}
    settings = {"training": training, "momentum": momentum, "eps": eps, "shared": False}
    layer = layer_with(BatchNorm, _declared=x.shape[1:2], **tensors, **settings)
    return [ChannelsLast(layer(image_of(x))), None, None, layer.running_mean, layer.running_var]


@converts("batch_norm", "values", only_if=lambda *args: args[3] is None or not args[5])
def _batch_norm_that_changes_nothing(*args: Any) -> Value | None:
    return _batch_norm(*args[:8])[0]


@converts("_native_batch_norm_legit_no_training", "values")
def _with_running_statistics(*args: Any) -> list[Value | None]:
    args = (*args[:5], False, *args[5:])
    return _batch_norm(*args)[:3]


@converts("_native_batch_norm_legit.no_stats", "values")
def _without_running_statistics(*args: Any) -> list[Value | None]:
    args = (*args[:3], None, None, *args[3:])
    return _batch_norm(*args)[:3]


@converts("scaled_dot_product_attention", is_random=True)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Optional = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    queries, keys = q.shape[-2], k.shape[-2]
    if is_causal and queries != keys:  # PyTorch aligns the first query with the first key.
        attn_mask, is_causal = tril(ones((queries, keys), dtype=boolean)), False
    if attn_mask is not None:
        attn_mask = reshape(attn_mask, (1,) * (q.ndim - attn_mask.ndim) + attn_mask.shape)
    return attention(q, k, v, attn_mask, is_causal, scale=scale, dropout=dropout_p)


@converts("cross_entropy_loss")
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Optional = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if x.ndim > 2:
        x, target = moveaxis(x, 1, -1), moveaxis(target, 1, -1) if target.ndim == x.ndim else target
    how: Any = ("none", "mean", "sum")[reduction]
    return cross_entropy(
        x, target, weight, ignore_index=ignore_index, reduction=how, label_smoothing=label_smoothing
    )
