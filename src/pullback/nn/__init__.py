"""Modules, layers, activations and losses."""

from pullback.nn._activations import log_softmax, relu, softmax
from pullback.nn._containers import Sequential
from pullback.nn._convolution import Conv2d
from pullback.nn._dropout import Dropout
from pullback.nn._linear import Linear
from pullback.nn._module import Buffer, Module
from pullback.nn._pooling import MaxPool2d
from pullback.nn._reshaping import Flatten
from pullback.nn._sequence_exports import *  # noqa: F403

__all__ = [
    "Buffer",
    "Conv2d",
    "Dropout",
    "Flatten",
    "Linear",
    "MaxPool2d",
    "Module",
    "Sequential",
    "log_softmax",
    "relu",
    "softmax",
]
