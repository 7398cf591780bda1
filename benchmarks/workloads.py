"""The benchmark's models, each described once for Pullback and for PyTorch."""

from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    """`layers` are class names and arguments that both frameworks accept."""

    batch_shape: tuple[int, ...]
    layers: list[tuple]
    timed_steps: int
    classes: int = 10

    def data(self, batches):
        """Return channels-last inputs and labels."""
        random = np.random.default_rng(0)
        count = batches * self.batch_shape[0]
        inputs = random.random((count, *self.batch_shape[1:]), np.float32)
        return inputs, random.integers(self.classes, size=count)


RELU = ("ReLU",)

WORKLOADS = {
    "cnn": Workload(
        (128, 28, 28, 1),
        [
            *[("Conv2d", 1, 32, 3, 1, "same"), RELU, ("MaxPool2d", 2)],
            *[("Conv2d", 32, 64, 3, 1, "same"), RELU, ("MaxPool2d", 2)],
            *[("Flatten",), ("Linear", 3136, 128), RELU, ("Linear", 128, 10)],
        ],
        timed_steps=60,
    ),
    "mlp": Workload(
        (64, 784),
        [("Linear", 784, 256), RELU, ("Linear", 256, 128), RELU, ("Linear", 128, 10)],
        timed_steps=600,
    ),
}
LEARNING_RATE = 1e-3
WARM_UP_STEPS = 10
