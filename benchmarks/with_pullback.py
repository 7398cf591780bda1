"""A workload in Pullback, through `Learner.fit` with its loader and default callbacks."""

import time

import numpy as np

import pullback as pb
from benchmarks.workloads import LEARNING_RATE
from pullback import data, nn, optim, train


def build(workload):
    pb.random.seed(0)
    return nn.Sequential(
        *(
            nn.relu if name == "ReLU" else getattr(nn, name)(*rest)
            for name, *rest in workload.layers
        )
    )


def initial_weights(workload):
    return [np.asarray(tensor) for tensor in pb.leaves(build(workload)).values()]


def train_for(workload, steps):
    """Return the time at the end of each step, and each step's loss."""
    times, losses = [], []

    class Watch(train.Callback):
        def after_batch(self, learner):
            times.append(time.perf_counter())
            losses.append(learner.loss)

    loader = data.Loader(workload.data(steps), batch_size=workload.batch_shape[0])
    learner = train.Learner(
        build(workload),
        optim.Adam(lr=LEARNING_RATE),
        loss=nn.cross_entropy,
        train=loader,
        callbacks=[Watch()],
    )
    learner.fit(epochs=1)
    return times, [float(loss) for loss in losses]
