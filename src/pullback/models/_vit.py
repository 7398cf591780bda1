"""The vision transformer (Dosovitskiy et al., 2020)."""

from typing import Any

from pullback import nn
from pullback._base.errors import ShapeError
from pullback._tensor.shape import broadcast_to, concat
from pullback._tensor.tensor import Operand, Tensor
from pullback.models._config import ModelConfig
from pullback.models._parts import (
    EncoderLayer,
    Group,
    SelfAttention,
    Stack,
    as_images,
    first,
    parameter,
)
from pullback.models._pretrained import ModelFamily, Pretrained

DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "layer_norm_eps": 1e-12,
    "num_channels": 3,
    "qkv_bias": True,
}


class Embeddings(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        sides = config.get("image_size", 224), config.get("patch_size", 16)
        image, patch = (tuple(x) if isinstance(x, list) else (x, x) for x in sides)
        width, channels = config["hidden_size"], config["num_channels"]
        patches = (image[0] // patch[0]) * (image[1] // patch[1])
        self.cls_token = parameter(1, 1, width)
        self.position_embeddings = parameter(1, 1 + patches, width)
        self.patch_embeddings: Any = Group(projection=nn.Conv2d(channels, width, patch, patch))
        self.dropout, self.shape = nn.Dropout(config["hidden_dropout_prob"]), (*image, channels)

    def __call__(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.shape:
            is_channels_first = images.shape[2:] + images.shape[1:2] == self.shape
            raise ShapeError(
                f"This ViT takes a batch of images of shape {self.shape}, not {images.shape}.",
                hint="Images are channels-last here: use pb.moveaxis(x, 1, -1)."
                * is_channels_first,
            )
        batch, (_, places, width) = images.shape[0], self.position_embeddings.shape
        x = self.patch_embeddings.projection(images).reshape(batch, places - 1, width)
        x = concat([broadcast_to(self.cls_token, (batch, 1, width)), x], axis=1)
        return self.dropout(x + self.position_embeddings)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        width, dropout = config["hidden_size"], config["attention_probs_dropout_prob"]
        head_width = config.head_width("hidden_size", "num_attention_heads")
        config.require("head_dim", head_width)
        self.attention = SelfAttention(width, head_width, dropout, config["qkv_bias"])
        self.output: Any = Group(dense=nn.Linear(width, width))

    def __call__(self, x: Tensor, mask: Tensor | None, count: int | None) -> Tensor:
        return self.output.dense(self.attention(x, mask, count))


class Layer(EncoderLayer):
    def __init__(self, config: ModelConfig) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.layernorm_before, self.attention = _norm(config), Attention(config)
        self.layernorm_after, self.activation = _norm(config), config.activation("hidden_act")
        self.intermediate: Any = Group(dense=nn.Linear(width, inner))
        self.output: Any = Group(dense=nn.Linear(inner, width))
        self.dropout = nn.Dropout(config["hidden_dropout_prob"])

    def __call__(self, x: Tensor, mask: Tensor | None, count: int | None = None) -> Tensor:
        x = first(x, count) + self.dropout(self.attention(self.layernorm_before(x), mask, count))
        hidden = self.activation(self.intermediate.dense(self.layernorm_after(x)))
        return x + self.dropout(self.output.dense(hidden))


def _norm(config: ModelConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])


class ViTModel(Pretrained):
    def __init__(self, config: ModelConfig, keeps_pooler: bool = True) -> None:
        self.embeddings = Embeddings(config)
        self.encoder = Stack(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.layernorm, width = _norm(config), config["hidden_size"]
        if keeps_pooler and "pooler.dense.weight" in config.tensors:  # Only to be saved again.
            self.pooler = Group(dense=nn.Linear(width, config.get("pooler_output_size", width)))

    def __call__(self, pixel_values: Operand, *, first_only: bool = False) -> Tensor:
        images = as_images(pixel_values, self.embeddings.cls_token.dtype)
        return self.layernorm(self.encoder(self.embeddings(images), None, first_only))


class ViTForImageClassification(Pretrained):
    body = property(lambda self: self.vit)

    def __init__(self, config: ModelConfig) -> None:
        self.vit = ViTModel(config, keeps_pooler=False)
        self.classifier = nn.Linear(config["hidden_size"], config.classes)

    def __call__(self, pixel_values: Operand) -> Tensor:
        return self.classifier(self.vit(pixel_values, first_only=True)[:, 0])


VIT = ModelFamily(
    "ViT",
    "vit",
    {"Model": ViTModel, "ForImageClassification": ViTForImageClassification},
    DEFAULTS,
    new_layer="classifier",
    ignored=r"pooler\..*|embeddings\.mask_token",
)
