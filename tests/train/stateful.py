"""A learner whose model and data keep state in plain objects."""

import argparse

import numpy as np

from pullback import data, optim, train
from tests.train.toy import Scale


class Holder:
    def __init__(self, value=1.0):
        self.value = value

    def __call__(self, outputs, targets=None):
        return (outputs * self.value).mean()


class Configured(Scale):
    def __init__(self):
        super().__init__()
        self.args = argparse.Namespace(value=1.0)

    def __call__(self, x):
        return super().__call__(x) * self.args.value


class Ones:
    def __init__(self):
        self.value, self.rows = 1.0, [1.0] * 1000

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return np.float32(self.value * self.rows[index]), 0


def times(read):
    return lambda outputs, targets: (outputs * read()).mean()


def with_scale(outputs, targets, scale=1.0):
    return (outputs * scale).mean()


def learner_in(run_dir, *callbacks, source=None):
    loader = data.Loader(source or Ones(), 1)
    callbacks = [train.Snapshots(train.Every(steps=1, epochs=1), keep=None), *callbacks]
    return train.Learner(
        Configured(),
        optim.SGD(1.0),
        with_scale,
        loader,
        None,
        (),
        callbacks,
        run_dir,
        progress=False,
    )
