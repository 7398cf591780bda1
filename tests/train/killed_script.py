"""A training script that kills itself: `killed_script.py RUN_DIR [HOW COUNT]`.

It dies at its COUNT-th event, or in its COUNT-th snapshot: with the file half written, just before
the rename, or just before the old file is deleted. With "timer", it dies COUNT ms into its work.
"""

import itertools
import os
import random
import sys
import threading

import numpy as np
import safetensors.numpy

import pullback as pb
from pullback import data, nn, optim, train
from pullback._storage.folder import Folder

run_dir, how, count = [*sys.argv[1:], "never", 0][:3]
calls = itertools.count(1)


def die():
    os.kill(os.getpid(), 9)  # SIGKILL. Windows ends it as abruptly, with this exit code.


def is_time(kind):
    return how == kind and next(calls) == int(count)


def killer(event, learner):
    if is_time("event"):
        die()
    if event == "after_batch" and how == "timer" and next(calls) == 1:
        threading.Timer(int(count) / 1000, die).start()


def save_file(arrays, path, metadata, real=safetensors.numpy.save_file):
    real(arrays, path, metadata)
    if is_time("half written"):
        os.truncate(path, os.path.getsize(path) // 2)
        die()
    if is_time("before rename"):
        die()


def remove(folder, name, real=Folder.remove):
    if is_time("before delete"):
        die()
    real(folder, name)


safetensors.numpy.save_file, Folder.remove = save_file, remove


class Noise(train.Callback):
    """It keeps a number, a tensor and a list, and draws from Python's and NumPy's generators."""

    def __init__(self):
        self.weight, self.level, self.draws = 0.0, pb.asarray(0.0), []

    def after_loss(self, learner):
        if learner.training:
            self.draws.append(random.random() + np.random.random())
            self.weight += 1e-3 * sum(self.draws[-3:])
            self.level = 0.9 * self.level + 0.1 * pb.without_derivative(learner.loss)
            learner.loss = learner.loss + self.weight * self.level * pb.mean(learner.outputs**2)
            train.report(level=self.level, weight=self.weight)


for seed in (pb.random.seed, random.seed, np.random.seed):
    seed(0)
samples = np.random.normal(size=(42, 4)).astype(np.float32), np.random.randint(0, 3, 42)
# Snapshots by the clock fall anywhere, within an accumulation window too. They take most of the
# time, so a start that is not to be killed has few.
seconds = 1 if how == "never" else 0.004
learner = train.Learner(
    nn.Sequential(nn.Linear(None, 8), nn.relu, nn.Dropout(0.25), nn.Linear(8, 3)),
    optim.Adam(lr=lambda updates: 0.05 * 0.98**updates),
    loss=nn.cross_entropy,
    train=data.Loader(samples, batch_size=4, shuffle=True),
    valid=data.Loader(samples, batch_size=21),
    metrics=[train.accuracy],
    accumulate=3,
    callbacks=[Noise(), killer, train.Snapshots(train.Every(steps=3, seconds=seconds), keep=2)],
    run_dir=run_dir,
    progress=False,
)
learner.callbacks[:] = [x for x in learner.callbacks if type(x).__name__ != "Curves"]  # For speed.
learner.fit(epochs=5 if os.name == "nt" else 60)  # On Windows it is killed less often.
np.savez(f"{run_dir}/weights.npz", **pb.leaves(learner.model))
