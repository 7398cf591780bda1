"""Time a training step on a table of a million rows of 64, against PyTorch's `SparseAdam`.

`--cpu-time` counts the processor's time, which other work on the machine disturbs less.
"""

import statistics
import sys
import time

import numpy as np
import torch

import pullback as pb
from pullback import data, nn, optim, train

ROWS, WIDTH, STEPS, WARM_UP = 1_000_000, 64, 120, 20
clock = time.process_time if "--cpu-time" in sys.argv else time.perf_counter


def with_pytorch(weight, tokens, targets):
    table = torch.nn.Embedding.from_pretrained(torch.tensor(weight), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.01)
    for x, y in zip(torch.tensor(tokens), torch.tensor(targets), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(table(x).sum(-1), y)
        loss.backward()
        optimizer.step()
        yield loss.item()


def model_with(weight):
    model = nn.Sequential(nn.Embedding(ROWS, WIDTH, sparse=True), lambda rows: rows.sum(-1))
    model[0].weight = weight
    return model


def by_hand(weight, tokens, targets, compile=pb.compile):
    model, optimizer = model_with(weight), optim.Adam(lr=0.01)

    @compile
    def step(x, y):
        loss, grads = pb.value_with_gradient(lambda model: nn.mse_loss(model(x), y), model)
        optimizer.update(model, grads)
        return loss

    for x, y in zip(tokens, targets, strict=True):
        yield step(pb.asarray(x), pb.asarray(y)).item()


def without_compile(*given):
    return by_hand(*given, compile=lambda step: step)


def timed(steps):
    losses, moments = zip(*((loss, clock()) for loss in steps), strict=True)
    return statistics.median(np.diff(moments[WARM_UP:])), losses


def timed_learner(weight, tokens, targets):
    """The mean of a whole epoch, so that no callback has to read the clock."""
    loader = data.Loader((tokens.ravel(), targets.ravel()), tokens.shape[1])
    learner = train.Learner(
        model_with(weight), optim.Adam(lr=0.01), nn.mse_loss, loader, progress=False
    )
    learner.fit(epochs=1)
    start = clock()
    learner.fit(epochs=4)
    return (clock() - start) / (3 * STEPS)


def main():
    random = np.random.default_rng(0)
    weight = random.standard_normal((ROWS, WIDTH), np.float32)
    print("| Lookups a step | Step | ms | Speed against PyTorch |\n|---|---|---|---|")
    for count in (256, 4096):
        targets = random.standard_normal((STEPS, count), np.float32)
        given = weight, random.integers(0, ROWS, (STEPS, count)), targets
        theirs, expected = timed(with_pytorch(*given))
        seconds = {"PyTorch's `SparseAdam`": theirs}
        for name, steps in [("`pb.compile`", by_hand), ("plain Python", without_compile)]:
            seconds[name], losses = timed(steps(*given))
            np.testing.assert_allclose(losses, expected, 1e-3, err_msg="The losses differ.")
        seconds["`Learner`"] = timed_learner(*given)
        for name, ours in seconds.items():
            print(f"| {count} | {name} | {1000 * ours:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
