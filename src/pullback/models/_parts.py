"""The pieces that several families share."""

from collections.abc import Iterable
from typing import Any

from pullback import nn
from pullback._base.errors import DtypeError, ShapeError
from pullback._graph.types import Shape, boolean
from pullback._tensor.creation import as_tensor, astype, zeros
from pullback._tensor.shape import moveaxis
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._deferred import Deferred, sized
from pullback.nn._running import is_observed


class Group(nn.Module):
    """Modules that a checkpoint keeps under one name. Their owner calls them."""

    def __init__(self, /, **parts: Any) -> None:
        for name, part in parts.items():
            setattr(self, name, part)


class EncoderLayer(nn.Module):
    """`layer(x, mask, count)` returns the new states of the first `count` tokens, or of all."""


class Stack(nn.Module):
    """An encoder's layers.

    A classifier reads only the first token's state, so with `first_only` the last layer makes no
    other, unless `nn.record` is watching. That saves a seventh of the work of six layers.
    """

    def __init__(self, layers: Iterable[EncoderLayer]) -> None:
        self.layer: list[Any] = list(layers)

    def __call__(self, x: Tensor, mask: Tensor | None, first_only: bool = False) -> Tensor:
        for number, layer in enumerate(self.layer, 1):
            is_cut = first_only and number == len(self.layer) and isinstance(layer, EncoderLayer)
            x = layer(x, mask, 1) if is_cut and not is_observed() else layer(x, mask)
        return x


def first(x: Tensor, count: int | None) -> Tensor:
    return x if count is None else x[:, :count]


def parameter(*shape: int) -> Tensor:
    return sized(Deferred(initialiser=zeros), shape)


def attended(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """`nn.attention`, with its heads joined again into `(batch, time, features)`."""
    y = moveaxis(nn.attention(q, k, v, mask, **options), 1, 2)
    return y.reshape(y.shape[0], y.shape[1], y.shape[2] * y.shape[3])


def heads(x: Tensor, width: int) -> Tensor:
    """From `(batch, time, features)` to `(batch, heads, time, width)`."""
    return moveaxis(x.reshape(x.shape[0], x.shape[1], x.shape[2] // width, width), 1, 2)


class SelfAttention(nn.Module):
    """BERT's and ViT's, up to the output layer."""

    def __init__(self, width: int, head_width: int, dropout: float, bias: bool = True) -> None:
        self.query, self.key, self.value = (nn.Linear(width, width, bias) for _ in range(3))
        self.head_width, self.dropout = head_width, dropout

    def __call__(self, x: Tensor, mask: Tensor | None, count: int | None) -> Tensor:
        q = heads(self.query(first(x, count)), self.head_width)
        k, v = heads(self.key(x), self.head_width), heads(self.value(x), self.head_width)
        return attended(q, k, v, mask, dropout=self.dropout if self.training else 0.0)


def as_tokens(input_ids: Operand, most: int | None = None) -> Tensor:
    tokens = as_tensor(input_ids)
    if tokens.dtype.kind not in "iu":
        raise DtypeError(f"input_ids must be integers, not {tokens.dtype}.")
    if tokens.ndim != 2 or not tokens.shape[1]:
        raise ShapeError(
            f"input_ids must be (batch, time), with at least one token, not {tokens.shape}.",
            hint="For one text, pass [ids]." if tokens.ndim == 1 else "",
        )
    if most is not None and tokens.shape[1] > most:
        raise ShapeError(
            f"This model takes at most {most} tokens, but input_ids has {tokens.shape[1]}.",
            hint="Cut the texts, as the max_length of models.Tokenizer does.",
        )
    return tokens


def visible_keys(attention_mask: "Operand | None", shape: Shape) -> Tensor | None:
    """From ones at the tokens and zeros at the padding to the mask of `nn.attention`."""
    if attention_mask is None:
        return None
    mask = as_tensor(attention_mask)
    if mask.shape != shape:
        raise ShapeError(f"attention_mask must have the shape {shape}, not {mask.shape}.")
    return astype(mask, boolean)[:, None, None]


def as_images(pixel_values: Operand, dtype: Any) -> Tensor:
    images = as_tensor(pixel_values)
    if images.dtype.kind in "biu":
        raise DtypeError(
            f"The model takes normalised floats, not {images.dtype}.",
            hint="Scale the pixels as its preprocessor_config.json says, with data.Normalize.",
        )
    return astype(images, dtype)
