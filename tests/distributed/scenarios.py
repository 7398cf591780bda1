"""Small jobs that give the same results on any number of ranks.

`python scenarios.py FOLDER NAME...` runs some, and saves each rank's results in the folder.
"""

import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import pullback as pb
from pullback import data, distributed, nn, optim, train
from pullback._cluster import meetings
from pullback._cluster.errors import RankError

RANK = distributed.rank()
NO_PLOT = train.Curves([])  # Matplotlib is slow to import.
_source = np.random.default_rng(0)
INPUTS, LABELS = _source.normal(size=(10, 4)).astype(np.float32), _source.integers(0, 3, 10)
SOME_IGNORED = np.where(np.isin(np.arange(10), [0, 2, 3, 5]), -100, LABELS)


def arrays(tree):
    return {path: np.asarray(x) for path, x in pb.leaves(tree).items()}


def loader(count=9, labels=LABELS, **options):
    return data.Loader((INPUTS[:count], labels[:count]), batch_size=4, **options)


def learner_of(*layers, train_data=None, **options):
    pb.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), *layers, nn.relu, nn.Linear(8, 3))
    optimizer = optim.SGD(lr=0.1, momentum=0.9)
    train_data = train_data or loader(shuffle=True)
    options = {"valid": loader(), "progress": False} | options
    return train.Learner(model, optimizer, nn.cross_entropy, train_data, **options)


def outcome(learner, **more):
    return {"weights": arrays(learner.model), "history": learner.history, **more}


def nine_samples(folder):
    """Batches of 4, 4 and 1, with a lazy layer, and another seed on each rank."""
    pb.random.seed(RANK)

    def flat(x):
        train.report(size=x.sum(-1))
        return x.reshape(len(x), -1)  # This fails on an empty batch.

    model = nn.Sequential(flat, nn.Linear(4, 8), nn.relu, nn.Linear(None, 3))
    data_sets = loader(shuffle=True), loader()
    metrics = [train.accuracy, train.F1()]
    learner = train.Learner(model, optim.SGD(lr=0.1), nn.cross_entropy, *data_sets, metrics)
    learner.fit(epochs=2)
    predicted = np.asarray(learner.predict(loader()))
    learner.fit(steps=7)
    return outcome(learner, predicted=predicted, means=[learner.evaluate(), learner.recent()])


def ignored_labels(folder):
    """Ranks count different numbers of labels, in a stream, with accumulation and clipping."""

    class Stream:
        def __iter__(self):
            return zip(INPUTS[:9], SOME_IGNORED, strict=False)

    losses = []
    watch = train.when(train.Every(steps=1), lambda learner: losses.append(float(learner.loss)))
    learner = learner_of(
        train_data=data.Loader(Stream(), batch_size=4, workers=1),
        valid=loader(labels=SOME_IGNORED),
        metrics=[train.accuracy, train.Perplexity()],
        callbacks=[train.ClipGradients(0.5), watch],
        accumulate=2,
    )
    learner.fit(epochs=2)
    return outcome(learner, losses=losses)


def weighted_classes(folder):
    """The weights of a batch add up to less than one."""
    learner = learner_of(metrics=[train.accuracy])
    learner.loss_function = lambda x, labels: nn.cross_entropy(x, labels, (0.01, 0.05, 0.2))
    learner.fit(epochs=1)
    return outcome(learner)


def several_terms(folder):
    """A sum, a mean, and a count that some ranks lack altogether, with and without a window."""

    def loss(logits, labels):
        total = 0.1 * nn.cross_entropy(logits, labels, reduction="sum") + (logits**2).mean()
        total += 0.1 * sum((row**2).mean() for row in logits)
        total += 0.1 * abs(logits).sum() / learner.train.batch_size
        if (labels == 2).any():
            total += nn.cross_entropy(-logits, pb.where(labels == 2, labels, -100))
        return total

    learner = learner_of(train_data=loader(8), valid=None)
    learner.loss_function, losses = loss, []
    for learner.accumulate in (1, 2):
        with pb.eager():  # Each of the many programs would run once.
            learner.fit(more_epochs=1)
        losses.append(float(learner.loss))
    return outcome(learner, losses=losses)


def evaluation_and_tracking(folder):
    """A pause in the middle of a pass, which another learner takes up."""

    def script(steps):
        in_order = train.WholePass(lambda outputs, labels: labels @ np.arange(9), "in_order")
        metrics = [train.AUROC(), train.ConfusionMatrix(), in_order]
        callbacks = [NO_PLOT, train.Log(train.Every(steps=2)), Notes(), stop_at(steps)]
        learner = learner_of(metrics=metrics, callbacks=callbacks, run_dir=folder / "tracked")
        with pb.eager():
            learner.fit(epochs=2)
            return learner, [tuple(x) for x in learner.top_losses(k=4)]

    def stop_at(steps):
        def stop(learner):
            raise train.CancelFit

        return train.when(lambda event, learner: learner.step == steps, stop)

    class Notes(train.Tracker):
        def log(self, values, step):
            with (folder / "notes").open("a") as file:
                print(step, round(values.get("train/loss", 0), 4), file=file)

    script(5)
    learner, worst = script(None)
    distributed.all_reduce(0).item()  # Rank 0 has written its files.
    rows = list(map(json.loads, (folder / "tracked/steps.jsonl").read_text().splitlines()))
    return outcome(learner, worst=worst, rows=rows, notes=(folder / "notes").read_text())


class Routed(nn.Module):
    """Only the first sample reaches `rare`, with a gradient of zero, and none reaches `spare`."""

    def __init__(self):
        self.usual, self.rare, self.spare = nn.Linear(4, 3), pb.ones(3), pb.ones(3)

    def __call__(self, x):
        return self.usual(x) + (0 * self.rare if x[0, 0] == INPUTS[0, 0] else 0)


class Tempered(nn.Module):
    def __init__(self):
        self.scale = pb.ones(()) + RANK

    def __call__(self, logits, labels):
        return nn.cross_entropy(logits * self.scale, labels)


def unreached_parameters(folder):
    """The loss has a parameter too, which starts from another value on each rank."""
    pb.random.seed(0)
    optimizer = optim.SGD(0.1, 0.9, weight_decay=0.5)
    learner = train.Learner(Routed(), optimizer, Tempered(), loader(8), progress=False)
    learner.fit(epochs=2)
    return outcome(learner, loss=arrays(learner.loss_function))


def shared_statistics(folder):
    learner = learner_of(nn.BatchNorm(8, shared=True), train_data=loader(10))
    learner.fit(epochs=1)
    return outcome(learner)


def one_rank_decides(folder):
    """Only the last rank cancels, fires, reports, and reads values in the middle of a step."""
    is_last, fired = distributed.world_size() == RANK + 1, []

    def meddle(event, learner):
        place = event, learner.epoch, learner.batch, learner.training
        if is_last and event is train.Event.AFTER_BACKWARD:
            arrays(learner.grads)
            train.report(only_here=2.0)
        if is_last and place == (train.Event.AFTER_LOSS, 0, 1, True):
            raise train.CancelBatch
        if is_last and place == (train.Event.BEFORE_STEP, 1, 0, True):
            raise train.CancelStep
        if is_last and place == (train.Event.AFTER_BATCH, 1, 1, True):
            raise train.CancelEpoch

    def note(name):
        return lambda learner: fired.append((name, learner.step, learner.recent()))

    def stop(learner):
        if is_last:
            raise train.CancelFit

    callbacks = [
        meddle,
        train.when(lambda event, learner: is_last and learner.step == 1, note("function")),
        train.when(train.Every(seconds=1e-9 if is_last else 1e9), note("clock")),
        train.when(train.Best("train/loss"), note("best")),
        train.when(train.At(steps=4), stop),
    ]
    learner = learner_of(callbacks=callbacks)
    learner.fit(epochs=5)
    return outcome(learner, fired=fired, step=learner.step)


def hand_written(folder):
    pb.random.seed(RANK)
    model, optimizer = nn.Linear(4, 3), optim.SGD(lr=0.1)

    @pb.compile
    def step(x, y):
        loss, grads = pb.value_with_gradient(lambda m: ((m(x) - y[:, None]) ** 2).mean(), model)
        optimizer.update(model, distributed.all_reduce(grads, "mean", weight=len(x)))
        train.report(loss=loss)

    run = train.Run({"model": model, "optimizer": optimizer}, progress=False)
    for x, y in run.batches(loader(shuffle=True), epochs=2):
        step(x, y)
    return {"weights": arrays(model), "history": run.history}


def differentiated_mean(folder):
    """Gradients go back through the ranks' exchanges, also on one whose part is empty."""
    pb.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm(3, shared=True), nn.relu)
    x = next(iter(data.Loader(INPUTS[:6].reshape(2, 3, 4), batch_size=2)))

    def loss(model):
        return distributed.all_reduce((model(x) ** 2).mean(), "mean", weight=len(x))

    return arrays(distributed.all_reduce(pb.compile(pb.gradient)(loss, model), "mean"))


def on_a_device(folder):
    with pb.device("xla-cpu"):
        learner = learner_of(train_data=loader(8), valid=None)
        learner.fit(epochs=1)
    return outcome(learner, device=str(learner.model[0].weight.device))


def reductions(folder):
    meetings.BUCKET_BYTES = 4096
    tree = {
        "large": [pb.full((700,), RANK + n + 0.5) for n in range(3)],
        "wide": np.full(300, 2**40 + RANK),
        "half": pb.asarray([RANK], dtype=pb.bfloat16),
        "flag": RANK == 1,
        "nothing": pb.zeros((0, 2)),
        "text": "kept",
    }
    results = {op: distributed.all_reduce(tree, op) for op in ("sum", "min", "max")}
    assert results["sum"]["text"] == "kept"
    results["mean"] = distributed.all_reduce(RANK, "mean")
    results["weighted"] = distributed.all_reduce(RANK or np.nan, "mean", weight=RANK)
    scaled = lambda x: (RANK + 1) * distributed.all_reduce(x)  # noqa: E731
    results["gradient"] = pb.gradient(scaled, pb.asarray(1.0))
    data_set = np.arange(9)
    parts = [np.asarray(x).tolist() for x in data.Loader(data_set, batch_size=4)]
    whole = [np.asarray(x).tolist() for x in data.Loader(data_set, batch_size=9, shard=False)]
    return {"reduced": arrays(results), "parts": parts, "whole": whole}


def random_draws(folder):
    draws = {"before_batch": [], "before_step": []}

    def draw(event, learner):
        if event in draws:
            draws[event].append(float(pb.random.uniform()))

    learner_of(callbacks=[draw], valid=None).fit(steps=2)
    return draws


def mistakes(folder):
    def message_of(action):
        try:
            with warnings.catch_warnings(action="error"):
                action()
        except (RankError, pb.PullbackWarning) as error:
            return str(error)

    def drift():
        model = nn.Linear(4, 3)
        for _ in train.Run({"model": model}, progress=False).batches([0], steps=1):
            model.bias += RANK

    return [
        message_of(lambda: distributed.all_reduce(pb.zeros(RANK + 1))),
        message_of(lambda: loader(9 - RANK)),
        message_of(lambda: learner_of(nn.Linear(8, 8, bias=not RANK)).fit(epochs=1)),
        message_of(drift),
    ]


def listening(folder):
    distributed.all_reduce(0)
    held = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
    tables = [Path("/proc/self/net", name) for name in ("tcp", "tcp6", "udp", "udp6")]
    rows = [
        x.split() for each in tables if each.exists() for x in each.read_text().splitlines()[1:]
    ]
    ours = [row for row in rows if any(name.endswith(f"socket:[{row[9]}]") for name in held)]
    # Of a socket that has no peer, keep the address. It is in words of the machine's byte order.
    hexes = [row[1].partition(":")[0] for row in ours if row[2].endswith(":0000")]
    return [np.frombuffer(bytes.fromhex(x), ">u4").astype("=u4").tobytes() for x in hexes]


def child_process(folder):
    code = "import pullback as pb; print(pb.distributed.world_size())"
    return subprocess.check_output([sys.executable, "-c", code], text=True) if RANK == 1 else None


class Accident(train.Callback):
    """Does what $ACCIDENTS says to rank 1 at a step, once for each, and has state of its own."""

    def __init__(self, folder):
        self.total, self._folder = 0.0, folder

    def after_batch(self, learner):
        self.total += float(learner.inputs.sum())
        for accident in os.environ.get("ACCIDENTS", "").split() if RANK == 1 else ():
            how, step = accident.split("@")
            if learner.step == int(step) and not (done := self._folder / accident).exists():
                done.touch()
                if how == "raise":
                    raise ZeroDivisionError("a fault in rank one")
                os.kill(os.getpid(), getattr(signal, how))


def sparse_tables(folder):
    """Uneven parts, rows that several ranks use, a table that none does, and accumulation."""
    results = {}
    for accumulate in (1, 2):
        pb.random.seed(0)
        model = nn.Sequential(nn.Embedding(50, 2, sparse=True), nn.Flatten(), nn.Linear(4, 3))
        model.unused = nn.Embedding(50, 2, sparse=True)
        tokens = np.arange(18).reshape(9, 2) ** 2 % 11
        learner = train.Learner(
            model,
            optim.SGD(0.1, momentum=0.9, weight_decay=0.1),
            nn.cross_entropy,
            data.Loader((tokens, LABELS[:9]), 4, shuffle=True, weights=np.arange(9)),
            callbacks=[train.ClipGradients(0.5)],
            accumulate=accumulate,
            progress=False,
        )
        learner.fit(epochs=2)
        results[accumulate] = outcome(learner)
    return results


def noisy(folder):
    """Dropout, statistics, sums and a callback that all differ between the ranks."""
    callbacks = [accident := Accident(folder), train.Snapshots(train.At(steps=[1, 3, 5])), NO_PLOT]
    pb.random.seed(1)
    layers = nn.BatchNorm(8), nn.Dropout(0.3)
    layers += nn.Linear(8, 1024).freeze(), nn.Linear(1024, 8).freeze()  # They get their own file.
    options = {"callbacks": callbacks, "run_dir": folder / "noisy", "progress": True}
    learner = learner_of(*layers, train_data=loader(8, shuffle=True, seed=1), **options)
    learner.fit(epochs=4)
    return outcome(learner, total=accident.total)


def paused(folder, steps=None):
    """Each job goes on for four steps from where one with another number of ranks stopped."""
    learner = learner_of(run_dir=folder.parent / "paused", callbacks=[NO_PLOT])
    learner.fit(steps=steps or 4 * distributed.world_size() - 4)
    return outcome(learner)


def windows(folder):
    """Windows of three batches: unbroken, and paused inside one. A copy of that is left paused."""
    exchanged, reduce, seen = [], meetings.reduce, []

    def noted(kind, values):
        exchanged.append(any(x.shape == (4, 8) for x in values))
        return reduce(kind, values)

    def stop(learner):
        seen.append(arrays(learner.grads))
        raise train.CancelFit

    def script(name=None):
        options = {"run_dir": folder / name, "callbacks": [NO_PLOT, pause]} if name else {}
        learner = learner_of(train_data=loader(10, seed=1), valid=None, accumulate=3, **options)
        with pb.eager():
            learner.fit(epochs=2)
        return outcome(learner)

    is_time = lambda event, learner: (learner.epoch, learner.batch) == (1, 2)  # noqa: E731
    pause = train.when(is_time, stop)
    with mock.patch.object(meetings, "reduce", noted):
        unbroken = script()
    if not (folder / "left").exists() or distributed.world_size() > 1:
        script("left")
        script("windows")
    name = "windows" if distributed.world_size() > 1 else "left"
    return {"unbroken": unbroken, "resumed": script(name), "seen": seen, "count": sum(exchanged)}


def leaves_early(folder):
    distributed.all_reduce(0)
    if RANK == 1:
        sys.exit(3)
    distributed.all_reduce(0)


if __name__ == "__main__":
    gc.set_threshold(20_000)  # JAX makes many objects and little garbage.
    _folder, *_names = sys.argv[1:]
    _results = {name: globals()[name](Path(_folder)) for name in _names}
    Path(_folder, f"rank-{RANK}.pickle").write_bytes(pickle.dumps(_results))
