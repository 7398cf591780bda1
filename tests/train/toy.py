"""Small learners for the tests of the loop and of resume."""

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train
from pullback._tensor import generator


class Scale(nn.Module):
    def __init__(self, w=1.0):
        self.w = pb.asarray(w)

    def __call__(self, x):
        return self.w * x


def mean_output(outputs, targets):
    return outputs.mean()


def batches_of(*groups):
    return [(np.array(group, np.float32), np.zeros(len(group), np.float32)) for group in groups]


def scalar_learner(*groups, lr=1.0, **options):
    """Its loss is the mean of `w * x` from w = 1, so a batch's gradient is the batch's mean."""
    options = {"train": batches_of(*groups), "progress": False, **options}
    return train.Learner(Scale(), optim.SGD(lr=lr), mean_output, **options)


def samples(count=40):
    random = np.random.default_rng(0)
    return random.normal(size=(count, 4)).astype(np.float32), random.integers(0, 3, count)


def network(width=8):
    return nn.Sequential(nn.Linear(None, width), nn.relu, nn.Dropout(0.25), nn.Linear(None, 3))


def classifier(run_dir=None, *callbacks, seed=0, model=network, optimizer=None, **options):
    """Ten shuffled batches an epoch, with dropout and lazy layers. None stands for no seed."""
    pb.random.seed(1 if seed is None else seed)
    generator.chosen_seed = seed
    options = {
        "train": data.Loader(samples(), batch_size=4, shuffle=True),
        "valid": data.Loader(samples(8), batch_size=4),
        "metrics": [train.accuracy],
        "progress": False,
        **options,
    }
    optimizer = optimizer or optim.Adam(lr=0.01)
    return train.Learner(
        model(), optimizer, nn.cross_entropy, callbacks=callbacks, run_dir=run_dir, **options
    )


def fitted(learner, **goal):
    learner.fit(**goal)
    return learner


def outcome(learner):
    """All of a run's results, to the bit."""
    state = [learner.model, learner.optimizer.state]
    bits = {path: np.asarray(x).tobytes() for path, x in pb.leaves(state).items()}
    return bits, learner.history, learner.step, learner.epoch


def at(event, action, when=lambda learner: True):
    """A callback that calls `action(learner)` at one event."""

    def callback(fired, learner):
        if fired == event and when(learner):
            action(learner)

    return callback


def raising(error, event, when=lambda learner: True):
    """A callback that raises once."""
    errors = [error]

    def action(learner):
        raise errors.pop()

    return at(event, action, lambda learner: errors and when(learner))


def at_step(step):
    return lambda learner: learner.step == step


def snapshots_in(run_dir):
    return sorted((run_dir / "snapshots").glob("run-*"))


def lose_snapshots_after(run_dir, step):
    """Leave the folder as a kill soon after that step would have."""
    for path in snapshots_in(run_dir):
        if int(path.stem.rpartition("-")[2]) > step:
            path.unlink()


def every_step():
    return train.Snapshots(train.Every(steps=1), keep=None)


def halve_rate(learner):
    learner.optimizer.lr /= 2


def frozen_then_free(learner):
    learner.model[0].freeze()
    learner.fit(epochs=1)
    learner.model.unfreeze()
    learner.fit(epochs=3)
