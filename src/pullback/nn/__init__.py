"""Modules, layers, activations and losses."""

from pullback.nn._activations import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    logsumexp,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from pullback.nn._containers import Sequential
from pullback.nn._convolution import Conv2d
from pullback.nn._dropout import Dropout
from pullback.nn._linear import Linear
from pullback.nn._module import Buffer, Module
from pullback.nn._normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from pullback.nn._pooling import GlobalAvgPool, MaxPool2d
from pullback.nn._reshaping import Flatten
from pullback.nn._sequence_exports import *  # noqa: F403

__all__ = [
    "BatchNorm",
    "Buffer",
    "Conv2d",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "RMSNorm",
    "Sequential",
    "elu",
    "gelu",
    "glu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
