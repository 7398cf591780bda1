"""A linear regression whose training can be followed in NumPy."""

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train

_source = np.random.default_rng(0)
X = _source.normal(size=(32, 3)).astype(np.float32)
Y = X @ np.array([[1], [-2], [3]], np.float32)
BATCHES = list(zip(np.split(X, 4), np.split(Y, 4), strict=True))


class Line(nn.Module):
    def __init__(self):
        self.weight = pb.asarray(np.zeros((3, 1), np.float32))

    def __call__(self, x):
        return x @ self.weight


def learner_with(*callbacks, lr=0.05, model=None, inputs=X, **options):
    return train.Learner(
        model or Line(),
        optim.SGD(lr=lr),
        nn.mse_loss,
        data.Loader((inputs, Y), batch_size=8),
        data.Loader((X, Y), batch_size=8),
        callbacks=list(callbacks),
        **{"progress": False, **options},
    )


def gradient(weight, x, y):
    return 2 * x.T @ (x @ weight - y) / len(x)


def descent(steps, lr=0.05, edit=lambda grad: grad):
    """Return the weight after each update."""
    weights = [np.zeros((3, 1))]
    for step in range(steps):
        weights.append(weights[-1] - lr * edit(gradient(weights[-1], *BATCHES[step % 4])))
    return weights[1:]


def loss_of(weight):
    return np.mean((X @ weight - Y) ** 2)


class Scores(train.Callback):
    """Puts a scripted "cost" into each epoch's row."""

    order = 0

    def __init__(self, *scores):
        self._scores = scores

    def after_epoch(self, run):
        run.history[-1]["cost"] = self._scores[run.epoch - 1]


class Crash(Exception):
    pass


def crash_at(step):
    def crash(event, run):
        if event == train.Event.BEFORE_BATCH and run.training and run.step == step:
            raise Crash

    return crash
