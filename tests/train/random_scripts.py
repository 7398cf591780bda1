"""Training scripts made at random, and ways to interrupt them, each in a forked process."""

import copy
import functools
import itertools
import os
import random
import signal
import sys
import threading
import traceback
import types

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train

BATCH, SAMPLES = 4, 16
KILLS = ("kill at an event", "kill at a file", "kill by the clock")
GENTLER = ("terminate", "raise")


class Net(nn.Module):
    def __init__(self):
        self.body, self.drop, self.head = nn.Linear(None, 4), nn.Dropout(0.25), nn.Linear(4, 3)
        self.args = types.SimpleNamespace(temperature=1.0)

    def __call__(self, x):
        return self.head(self.drop(pb.tanh(self.body(x)))) / self.args.temperature


def scaled(outputs, targets, beta):
    return nn.cross_entropy(outputs, targets) + beta * pb.mean(outputs**2)


def loss_with_state(place):
    """Return a loss, and a function of the learner that changes the number that it reads."""
    table, array, cell, changes = {"beta": 0.1}, np.array([0.1]), 0.1, 0

    class Loss:
        shared = 0.1

        def __init__(self):
            self.beta = 0.1

        def __call__(self, outputs, targets):
            return scaled(outputs, targets, self.beta + self.shared)

    def closure(outputs, targets):
        return scaled(outputs, targets, table["beta"] + float(array[0]) + cell)

    def change(learner):
        nonlocal cell, changes
        changes += 1
        more = 0.01 * (learner.step + changes)
        match place:
            case "attribute":
                learner.loss_function.beta += more
            case "class":
                Loss.shared += more
            case "dict":
                table["beta"] += more
            case "array":
                array[0] += more
            case "cell":
                cell += more
            case "partial":
                learner.loss_function = functools.partial(scaled, beta=more)
            case "lambda":
                learner.loss_function = lambda outputs, targets: scaled(outputs, targets, more)
            case "model":
                learner.model.args.temperature += more

    return Loss() if place in ("attribute", "class") else closure, change


class Noisy:
    def __init__(self, inputs, labels):
        self.inputs, self.labels, self.noise, self.cache = inputs, labels, 0.0, {}

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        row = self.cache.setdefault(index, self.inputs[index] * 2)
        return row + np.float32(self.noise * np.random.normal()), self.labels[index]


class Stream:
    def __init__(self, inputs, labels):
        self.inputs, self.labels, self.noise, self.passes = inputs, labels, 0.0, 0

    def __iter__(self):
        self.passes += 1
        for row in np.random.default_rng(self.passes).permutation(len(self.labels)):
            yield self.inputs[row] + np.float32(self.noise), self.labels[row]


class Shuffling:
    def __init__(self, inputs, labels):
        self.rows, self.noise = list(zip(inputs, labels, strict=True)) * 20, 0.0

    def __iter__(self):
        random.shuffle(self.rows)
        return ((x + np.float32(self.noise), y) for x, y in self.rows[:SAMPLES])


class Batches:
    def __init__(self, inputs, labels):
        self.inputs, self.labels, self.noise = inputs, labels, 0.0
        self.order, self.source = np.arange(len(labels)), np.random.default_rng(0)

    def __iter__(self):
        self.source.shuffle(self.order)
        for rows in self.order.reshape(-1, BATCH):
            yield self.inputs[rows] + np.float32(self.noise + random.random()), self.labels[rows]


def training_data(kind, inputs, labels):
    """Return the batches, and a function that changes them."""
    if kind == "list":
        return list(zip(np.split(inputs, 4), np.split(labels, 4), strict=True)), lambda _: None
    if kind == "arrays":
        loader = data.Loader((inputs, labels), BATCH, shuffle=True)
        return loader, lambda _: setattr(loader, "batch_size", 3 * BATCH - loader.batch_size)
    sources = {"data set": Noisy, "stream": Stream, "shuffling": Shuffling, "iterable": Batches}
    source = sources[kind](inputs, labels)
    loader = source if kind == "iterable" else data.Loader(source, BATCH, kind == "data set")
    return loader, lambda _: setattr(source, "noise", source.noise + 0.1)


class Remembering(train.Callback):
    def __init__(self):
        self.draws = []

    def after_loss(self, learner):
        if learner.training:
            self.draws.append(random.random() + np.random.random())
            learner.loss = learner.loss * (1 + 0.1 * sum(self.draws[-3:]))
            train.report(draw=self.draws[-1])


class Distilling(train.Callback):
    teacher = None

    def after_loss(self, learner):
        if learner.training and self.teacher is not None:
            wanted = pb.without_derivative(self.teacher(learner.inputs))
            learner.loss = learner.loss + pb.mean((learner.outputs - wanted) ** 2)


def run_script(seed, folder, interrupter=None):
    """The script is a function of `seed`. Its results are files in `folder`."""
    choice = random.Random(seed)
    for reseed in (pb.random.seed, random.seed, np.random.seed):
        reseed(seed)
    inputs, labels = np.random.normal(size=(SAMPLES, 4)), np.random.randint(0, 3, SAMPLES)
    inputs = inputs.astype(np.float32)
    places = ["attribute", "class", "dict", "array", "cell", "partial", "lambda", "model"]
    loss, change_loss = loss_with_state(choice.choice(places))
    kind = choice.choice(["list", "arrays", "data set", "stream", "shuffling", "iterable"])
    batches, change_data = training_data(kind, inputs, labels)
    optional = [
        Remembering(),
        train.ClipGradients(1.0),
        train.WeightAverage(0.9),
        train.KeepBest(),
        train.ReduceOnPlateau(patience=1),
        train.EarlyStopping(patience=2),
        train.Snapshots(train.Best("valid/loss"), keep=1),
        train.Snapshots(train.Best("valid/loss"), keep=1, only=["model"]),
        train.Snapshots(train.Every(steps=3), keep=None, only=["model"]),
    ]
    callbacks = [
        train.when(train.Every(steps=choice.randint(1, 5)), change_loss),
        train.when(train.Every(steps=choice.randint(2, 5)), change_data),
        train.Snapshots(train.Every(steps=choice.randint(1, 4)), keep=choice.randint(1, 3)),
        distilling := Distilling(),
        *[each for each in optional if choice.random() < 0.3],
    ]
    callbacks += [train.Log(train.Every(steps=1 + seed % 3))] * (seed % 2)
    learner = train.Learner(
        Net(),
        optim.Adam(lr=0.05),
        loss,
        batches,
        data.Loader((inputs[:8], labels[:8]), BATCH),
        metrics=[train.AUROC()] * (seed % 3 > 0),
        callbacks=callbacks + [interrupter] * bool(interrupter),
        run_dir=folder,
        accumulate=choice.choice([1, 1, 3]),
        progress=False,
    )
    scores, epochs = [learner.evaluate()] if choice.random() < 0.3 else [], 0
    for stage in range(choice.randint(1, 3)):
        if choice.random() < 0.3:
            learner.fit(steps=learner.step + choice.randint(1, 6))
        else:
            learner.fit(epochs=(epochs := max(epochs, learner.epoch) + choice.randint(1, 2)))
        nn.save_weights(learner.model, folder / f"stage-{stage}.safetensors")
        match choice.choice(["teach", "slow down", "freeze", "evaluate"]):
            case "teach":
                distilling.teacher = copy.deepcopy(learner.model).eval()
            case "slow down":
                learner.optimizer.lr /= 2
            case "freeze":
                learner.model.body.freeze()
            case "evaluate":
                scores.append(learner.evaluate())
    (folder / "results.txt").write_text(repr([learner.history, scores, learner.step]))


def files_of(folder, with_whole_snapshots):
    """The content of every file, but of whole snapshots only the names."""
    found = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    found.pop(".lock", None)
    wholes = [name for name in found if name.startswith("snapshots/run-")]
    others = {name: content for name, content in found.items() if name not in wholes}
    return others | dict.fromkeys(wholes if with_whole_snapshots else ())


class Interruption(Exception):
    pass


def interrupter(how, count):
    """Return a callback that ends the process after `count` events, file changes or half ms."""
    calls, kill = itertools.count(1), functools.partial(os.kill, os.getpid(), signal.SIGKILL)

    def at_a_file(event, arguments):
        if event in ("os.rename", "os.remove", "os.mkdir", "os.chmod") and next(calls) == count:
            kill()

    def at_an_event(event, learner):
        if how in ("kill at an event", *GENTLER) and next(calls) == count:
            if how == "raise":
                raise Interruption
            os.kill(os.getpid(), signal.SIGTERM if how == "terminate" else signal.SIGKILL)

    if how == "kill at a file":
        sys.addaudithook(at_a_file)
    elif how == "kill by the clock":
        threading.Timer(count / 2000, kill).start()
    return at_an_event


def run_in_a_fork(seed, folder, how, count):
    """Return whether the script was interrupted."""
    if not (child := os.fork()):
        code = 1
        try:
            signal.alarm(300)
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115
            run_script(seed, folder, interrupter(how, count))
            code = 0
        except (Interruption, SystemExit):
            code = 3
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 3, -signal.SIGKILL, -signal.SIGTERM), (
        f"Script {seed} failed with {code}, in {folder}."
    )
    return code != 0


def interrupt_until_done(seed, folder, choice, ways, most):
    """Start the script again and again, and return how often it was interrupted."""
    for interruptions in range(most):
        how = choice.choice(ways)
        count = choice.randint(1, {"kill at a file": 25, "kill by the clock": 300}.get(how, 70))
        if not run_in_a_fork(seed, folder, how, count):
            return interruptions
    run_in_a_fork(seed, folder, "never", 0)
    return most
