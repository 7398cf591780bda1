"""A workload in PyTorch, as a bare eager loop at its best: channels-last, with fused Adam."""

import time

import torch
from torch import nn

from benchmarks.workloads import LEARNING_RATE


class Flatten(nn.Module):
    """Flattens in channels-last order, which copies nothing and matches Pullback's weights."""

    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def build(workload, weights):
    special = {"Flatten": Flatten, "ReLU": lambda: nn.ReLU(inplace=True)}
    model = nn.Sequential(
        *((special.get(name) or getattr(nn, name))(*rest) for name, *rest in workload.layers)
    )
    with torch.no_grad():
        for parameter, array in zip(model.parameters(), weights, strict=True):
            order = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}[array.ndim]
            parameter.copy_(torch.from_numpy(array).permute(order))
    return model.to(memory_format=torch.channels_last)


def train_for(workload, steps, weights):
    """Return the time at the end of each step, and each step's loss."""
    model = build(workload, weights)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)
    inputs, labels = map(torch.from_numpy, workload.data(steps))
    inputs = inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs
    size, times, losses = workload.batch_shape[0], [], []
    for x, y in zip(inputs.split(size), labels.split(size), strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter())
        losses.append(loss.detach())
    return times, [float(loss) for loss in losses]
