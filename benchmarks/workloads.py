"""The benchmark's workloads. Each framework builds a `kind` of model from the same `sizes`."""

from typing import Any, NamedTuple

import numpy as np

LEARNING_RATE = 1e-3


class Workload(NamedTuple):
    kind: str
    batch_shape: tuple[int, ...]
    sizes: dict[str, Any]
    timed_steps: int
    warm_up_steps: int = 10
    checked_steps: int = 5  # Whose losses must agree with the peers'.

    @property
    def steps(self):
        return self.warm_up_steps + self.timed_steps

    def data(self, batches):
        """Return inputs and labels: channels-last numbers and 10 classes, or tokens."""
        # With a stream for each, a shorter run is the start of a longer one.
        inputs, labels = np.random.default_rng(0).spawn(2)
        shape = batches * self.batch_shape[0], *self.batch_shape[1:]
        if tokens := self.sizes.get("tokens"):
            return inputs.integers(tokens, size=shape), labels.integers(tokens, size=shape)
        return inputs.random(shape, np.float32), labels.integers(10, size=shape[0])

    def with_batch(self, size):
        return self._replace(batch_shape=(size, *self.batch_shape[1:]))


def mlp(batch, widths, steps):
    return Workload("mlp", (batch, widths[0]), {"widths": widths}, steps)


def cnn(shape, channels, kernel, hidden, steps):
    sizes = {"shape": shape[1:], "channels": channels, "kernel": kernel, "hidden": hidden}
    return Workload("cnn", shape, sizes, steps)


def resnet(shape, channels, steps):
    """A block has a stride of two where the channels change."""
    return Workload("resnet", shape, {"channels": channels}, steps)


def resnet18(shape, channels, steps):
    """Like `resnet`, after a strided 7x7 stem and an overlapping max pool."""
    return Workload("resnet", shape, {"channels": channels, "large_stem": True}, steps)


def mobile(shape, stem, blocks, steps):
    """Each of MobileNetV2's inverted `blocks` is its expansion, its channels and its stride."""
    return Workload("mobile", shape, {"stem": stem, "blocks": blocks}, steps)


def gpt(shape, tokens, width, blocks, heads, steps, tied=False):
    """A `tied` head is the embedding's table, as in GPT-2."""
    sizes = {"tokens": tokens, "time": shape[1], "width": width, "blocks": blocks, "heads": heads}
    return Workload("gpt", shape, sizes | {"tied": tied}, steps)


def lstm(shape, tokens, width, hidden, steps):
    return Workload("lstm", shape, {"tokens": tokens, "width": width, "hidden": hidden}, steps)


STANDARD = {
    "mlp": mlp(64, (784, 256, 128, 10), steps=600),
    "cnn": cnn((128, 28, 28, 1), (32, 64), kernel=3, hidden=128, steps=40),
    "resnet": resnet((64, 32, 32, 3), (32, 64, 128), steps=12),
    "gpt": gpt((16, 128), tokens=256, width=128, blocks=4, heads=4, steps=12),
    "lstm": lstm((32, 64), tokens=256, width=64, hidden=256, steps=30),
}
AWKWARD = {
    "odd-mlp": mlp(37, (501, 333, 77, 10), steps=600),
    "odd-cnn": cnn((20, 30, 30, 3), (24, 50), kernel=5, hidden=100, steps=60),
    "odd-resnet": resnet((7, 28, 28, 3), (20, 44, 90), steps=60),
    "odd-gpt": gpt((3, 75), tokens=301, width=120, blocks=3, heads=5, steps=60),
    "odd-lstm": lstm((5, 47), tokens=97, width=50, hidden=200, steps=100),
}
_INVERTED = (
    *((1, 16, 1), (6, 24, 2), (6, 24, 1), (6, 32, 2)),
    *((6, 32, 1), (6, 64, 2), (6, 96, 1), (6, 160, 2)),
)
REAL = {
    "resnet18": resnet18((16, 224, 224, 3), (64, 64, 128, 128, 256, 256, 512, 512), steps=5),
    "mobile": mobile((16, 160, 160, 3), stem=32, blocks=_INVERTED, steps=10),
    "gpt-82m": gpt((4, 128), tokens=50_257, width=768, blocks=6, heads=12, steps=5, tied=True),
    "gpt-long": gpt((1, 4096), tokens=256, width=256, blocks=2, heads=4, steps=8),
}
REAL = {name: each._replace(warm_up_steps=2) for name, each in REAL.items()}  # Steps are long.
# These amplify rounding: in five steps, weights one bit apart move PyTorch's loss by 0.1 to 0.3%.
REAL |= {name: REAL[name]._replace(checked_steps=2) for name in ("resnet18", "mobile")}
GROUPS = {"standard": STANDARD, "awkward": AWKWARD, "real": REAL}
WORKLOADS = STANDARD | AWKWARD | REAL
