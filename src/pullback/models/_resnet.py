"""ResNet (He et al., 2015)."""

from typing import Any

from pullback import nn
from pullback._tensor.tensor import Operand, Tensor
from pullback.models._config import ModelConfig
from pullback.models._parts import Group, as_images
from pullback.models._pretrained import ModelFamily, Pretrained

DEFAULTS = {
    "num_channels": 3,
    "embedding_size": 64,
    "hidden_sizes": [256, 512, 1024, 2048],
    "depths": [3, 4, 6, 3],
    "layer_type": "bottleneck",
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}


class Convolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.normalization = nn.BatchNorm(outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.normalization(self.convolution(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, inputs: int, outputs: int, stride: int) -> None:
        is_same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if is_same else Convolution(inputs, outputs, 1, stride)
        first, second = (stride, 1) if config["downsample_in_bottleneck"] else (1, stride)
        inner = outputs // 4
        shapes = {
            "basic": [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)],
            "bottleneck": [
                (inputs, inner, 1, first),
                (inner, inner, 3, second),
                (inner, outputs, 1, 1),
            ],
        }
        config.require("layer_type", *shapes)
        self.layer = [Convolution(*shape) for shape in shapes[config["layer_type"]]]
        self.activation = config.activation("hidden_act")

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for layer in self.layer[:-1]:
            y = nn.relu(layer(y))  # Whatever `hidden_act` is, as in transformers.
        return self.activation(self.layer[-1](y) + self.shortcut(x))


class Stage(nn.Module):
    def __init__(
        self, config: ModelConfig, inputs: int, outputs: int, stride: int, depth: int
    ) -> None:
        rest = [Block(config, outputs, outputs, 1) for _ in range(depth - 1)]
        self.layers = nn.Sequential(Block(config, inputs, outputs, stride), *rest)

    def __call__(self, x: Tensor) -> Tensor:
        return self.layers(x)


class ResNetModel(Pretrained):
    def __init__(self, config: ModelConfig) -> None:
        widths = [config["embedding_size"], *config["hidden_sizes"]]
        stem = Convolution(config["num_channels"], widths[0], 7, stride=2)
        self.embedder: Any = Group(embedder=stem, pooler=nn.MaxPool2d(3, stride=2, padding=1))
        self.activation = config.activation("hidden_act")
        strides = [2 if config["downsample_in_first_stage"] else 1, *[2] * len(widths)]
        shapes = zip(widths, widths[1:], strides, config["depths"], strict=False)
        self.encoder: Any = Group(stages=nn.Sequential(*[Stage(config, *x) for x in shapes]))

    def __call__(self, pixel_values: Operand) -> Tensor:
        stem = self.embedder.embedder
        x = self.activation(stem(as_images(pixel_values, stem.convolution.weight.dtype)))
        return self.encoder.stages(self.embedder.pooler(x))


class ResNetForImageClassification(Pretrained):
    body = property(lambda self: self.resnet)

    def __init__(self, config: ModelConfig) -> None:
        self.resnet, width = ResNetModel(config), config["hidden_sizes"][-1]
        self.classifier = nn.Sequential(nn.GlobalAvgPool(), nn.Linear(width, config.classes))

    def __call__(self, pixel_values: Operand) -> Tensor:
        return self.classifier(self.resnet(pixel_values))


RESNET = ModelFamily(
    "ResNet",
    "resnet",
    {"Model": ResNetModel, "ForImageClassification": ResNetForImageClassification},
    DEFAULTS,
    new_layer=r"classifier\.1",
)
