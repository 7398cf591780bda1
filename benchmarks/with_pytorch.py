"""The workloads in PyTorch, as a bare loop at its best: channels-last, with fused Adam."""

import itertools
import time

import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import LEARNING_RATE


def mlp(widths):
    layers = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU(True))]
    return nn.Sequential(*layers[:-1])


class Flatten(nn.Module):
    """Flattens in channels-last order, which copies nothing and matches Pullback's weights."""

    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def cnn(shape, channels, kernel, hidden):
    layers = []
    for pair in itertools.pairwise((shape[-1], *channels)):
        layers += nn.Conv2d(*pair, kernel, padding="same"), nn.ReLU(True), nn.MaxPool2d(2)
    features = (shape[0] >> len(channels)) * (shape[1] >> len(channels)) * channels[-1]
    head = Flatten(), nn.Linear(features, hidden), nn.ReLU(True), nn.Linear(hidden, 10)
    return nn.Sequential(*layers, *head)


def normalised(inputs, outputs, kernel, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = normalised(inputs, outputs, 3, 1 if inputs == outputs else 2)
        self.second = normalised(outputs, outputs, 3)
        self.projection = nn.Identity() if inputs == outputs else normalised(inputs, outputs, 1, 2)

    def forward(self, x):
        return self.second(self.first(x).relu_()).add_(self.projection(x)).relu_()


def resnet(channels, large_stem=False):
    stem = [normalised(3, channels[0], *((7, 2) if large_stem else (3, 1))), nn.ReLU(True)]
    stem += [nn.MaxPool2d(3, 2, 1)] * large_stem
    blocks = [Residual(*pair) for pair in itertools.pairwise((channels[0], *channels))]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], 10)
    return nn.Sequential(*stem, *blocks, *head)


class Inverted(nn.Module):
    def __init__(self, inputs, expansion, outputs, stride):
        super().__init__()
        wide, self.is_residual = inputs * expansion, inputs == outputs and stride == 1
        layers = [normalised(inputs, wide, 1), nn.ReLU6(True)] if expansion > 1 else []
        layers += normalised(wide, wide, 3, stride, wide), nn.ReLU6(True)
        self.layers = nn.Sequential(*layers, normalised(wide, outputs, 1))

    def forward(self, x):
        return self.layers(x).add_(x) if self.is_residual else self.layers(x)


def mobile(stem, blocks):
    channels = stem, *(outputs for _, outputs, _ in blocks)
    layers = [normalised(3, stem, 3, 2), nn.ReLU6(True)]
    layers += [Inverted(inputs, *block) for inputs, block in zip(channels, blocks, strict=False)]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], 10)
    )


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.first_norm, self.joint = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mix, self.second_norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        joint = self.joint(self.first_norm(x)).view(*x.shape[:2], 3, self.heads, -1)
        q, k, v = joint.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        return x + self.down(functional.gelu(self.up(self.second_norm(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, tokens, time, width, blocks, heads, tied):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(tokens, width), nn.Embedding(time, width)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(blocks)])
        self.norm, self.head = nn.LayerNorm(width), None if tied else nn.Linear(width, tokens)

    def forward(self, tokens):
        x = self.norm(self.blocks(self.embedding(tokens) + self.positions.weight))
        return functional.linear(x, self.embedding.weight) if self.head is None else self.head(x)


class LSTM(nn.Module):
    def __init__(self, tokens, width, hidden):
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        self.lstm, self.head = nn.LSTM(width, hidden, batch_first=True), nn.Linear(hidden, tokens)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def build(workload, weights):
    kinds = {"mlp": mlp, "cnn": cnn, "resnet": resnet, "mobile": mobile, "gpt": GPT, "lstm": LSTM}
    model = kinds[workload.kind](**workload.sizes)
    with torch.no_grad():
        for parameter, (path, array) in zip(model.parameters(), weights.items(), strict=True):
            order = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}[array.ndim]
            is_table = path.startswith(("embedding", "positions"))
            parameter.copy_(torch.from_numpy(array).permute((0, 1) if is_table else order))
    return model.to(memory_format=torch.channels_last)


def train_for(workload, steps, weights, compiled=False, bfloat16=False, device="cpu"):
    """Return the time at the start and after each step, and each step's loss."""
    model = build(workload, weights).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)
    inputs, labels = (torch.from_numpy(x).to(device) for x in workload.data(steps))
    inputs = inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs

    def loss_of(x, y):
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            return functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

    loss_of = torch.compile(loss_of) if compiled else loss_of
    size, times, losses, ends = workload.batch_shape[0], [time.perf_counter()], [], []
    for x, y in zip(inputs.split(size), labels.split(size), strict=True):
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        if device == "cuda":
            # The first step is timed whole. After it the host stays a step ahead of the device.
            ends.append(torch.cuda.current_stream().record_event())
            ends[max(len(ends) - 2, 0)].synchronize()
        times.append(time.perf_counter())
    return times, [loss.item() for loss in losses]
