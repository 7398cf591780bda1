"""A folder is resumed by the experiment that made it, and by no other."""

import collections
import copy
import functools
import itertools
import queue
import random
import time

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from tests.train.toy import at, classifier, fitted, outcome, samples, scalar_learner

ANOTHER = r"(?s)holds another experiment: .*{}.*another run_dir.*resume=False.*strict=False"


@pytest.fixture(autouse=True)
def without_compiling():
    with pb.eager():
        yield


class Rows:
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index] + np.float32(np.random.normal()), self.labels[index]


class Stream:
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __iter__(self):
        return zip(self.inputs, self.labels, strict=True)


def batches_of(inputs, labels):
    yield from zip(np.split(inputs, 4), np.split(labels, 4), strict=True)


SOURCES = {
    "arrays": lambda x, y: data.Loader((x, y), 8, shuffle=True),
    "data set": lambda x, y: data.Loader(Rows(x, y), 8, shuffle=True),
    "samples": lambda x, y: data.Loader(list(zip(x, y, strict=True)), 8),
    "stream": lambda x, y: data.Loader(Stream(x, y), 8),
    "stream of tensors": lambda x, y: data.Loader(Stream(pb.asarray(x), pb.asarray(y)), 8),
    "stream of lists": lambda x, y: data.Loader(Stream(x.tolist(), y.tolist()), 8),
    "generator": lambda x, y: batches_of(x, y),
    "batches": lambda x, y: [(x[n : n + 8], y[n : n + 8]) for n in range(0, len(y), 8)],
}


def refused(learner, what, **goal):
    """Check that the fit is refused, and changes neither the learner nor the folder."""
    folder = learner.folder.local_path
    files, before = (
        {x: x.read_bytes() for x in folder.rglob("*.*")},
        copy.deepcopy(outcome(learner)),
    )
    with pytest.raises(pb.PullbackError, match=ANOTHER.format(what)):
        learner.fit(**goal)
    assert outcome(learner) == before
    assert {x: x.read_bytes() for x in folder.rglob("*.*")} == files


@pytest.mark.parametrize("kind", SOURCES)
def test_the_second_fold_of_a_cross_validation_is_refused(tmp_path, kind):
    def fold(number, **options):
        rest = [x[np.arange(40) // 8 != number] for x in samples()]
        return classifier(tmp_path, train=SOURCES[kind](*rest), valid=None, **options)

    first = fitted(fold(0), epochs=1)
    refused(fold(1), "the training data has other samples", epochs=1)
    assert outcome(fitted(fold(0, seed=None), epochs=1)) == outcome(first)
    with pytest.warns(pb.PullbackWarning, match="another experiment"):
        assert outcome(fitted(fold(1, strict=False), epochs=1)) == outcome(first)
    assert outcome(fitted(fold(1, resume=False), epochs=1)) != outcome(first)


@pytest.mark.parametrize(
    ("edit", "what"),
    [
        (lambda x, y: {"train": samples(44)}, "had 40 samples and now has 44 samples"),
        (
            lambda x, y: {"train": (x, np.where(np.arange(40) == 17, 2 - y + (y == 1), y))},
            "training",
        ),
        (lambda x, y: {"train": (x / 255, y)}, "training"),
        (lambda x, y: {"train": (x[:, ::-1], y)}, "training"),
        (lambda x, y: {"valid": (x[8:16], y[8:16])}, "validation data has other samples"),
    ],
    ids=["grown", "one label", "scale", "columns", "validation"],
)
def test_other_data_is_refused_in_the_middle_of_a_run(tmp_path, edit, what):
    classifier(tmp_path).fit(steps=3)
    loaders = {k: data.Loader(x, 4, k == "train") for k, x in edit(*samples()).items()}
    refused(classifier(tmp_path, **loaders), what, epochs=1)


def test_a_stream_of_files_is_known_by_their_content_and_not_their_place(tmp_path):
    class Files:
        def __init__(self, name, rows):
            np.save(path := tmp_path / name, samples()[0][rows])
            self.paths = [str(path)]

        def __iter__(self):
            return ((np.load(path), np.zeros(8, int)) for path in self.paths)

    def learner(name, rows):
        return classifier(tmp_path / "run", train=Files(name, rows), valid=None)

    first = fitted(learner("a.npy", slice(8)), epochs=1)
    refused(learner("b.npy", slice(8, 16)), "other samples", epochs=1)
    assert outcome(fitted(learner("c.npy", slice(8)), epochs=1)) == outcome(first)


def test_data_with_gaps_may_be_mended_but_not_exchanged(tmp_path):
    def learner(gap=None):
        x, y = samples()
        x[[] if gap is None else gap] = np.nan
        return classifier(tmp_path, train=data.Loader((x, y), 4))

    learner(gap=20).fit(steps=1)
    refused(learner(gap=30), "other samples", steps=2)
    assert fitted(learner(), steps=2).step == 2


def test_an_unseeded_split_is_refused(tmp_path):
    def learner(seed):
        part = data.split(Rows(*samples()), [32, 8], seed=seed)[0]
        return classifier(tmp_path, train=data.Loader(part, 8), valid=None)

    learner(0).fit(steps=1)
    refused(learner(1), "other samples", epochs=1)


class Unrepeatable(Rows):
    def __getitem__(self, index):
        return self.inputs[index] + np.float32(np.random.default_rng().normal()), self.labels[index]


def unrepeatable_loss(outputs, targets):
    return nn.cross_entropy(outputs, targets) + random.SystemRandom().random()


class Timer(train.Callback):
    def __init__(self):
        self.start, self.file = time.time(), f"times-{random.SystemRandom().random()}"
        self.deadlines = {"wall": time.time_ns() + 10**12, "steady": time.monotonic() + 3600}
        self.names = random.SystemRandom().sample(list("abcdefgh"), 8)  # As from a set.


@pytest.mark.filterwarnings("ignore:.*Timer.file was")
@pytest.mark.parametrize("case", ["rounding", "workers", "data", "loss", "callback"])
def test_what_differs_at_every_start_is_no_other_experiment(tmp_path, case):
    def learner(start):
        x, y = samples()
        source = {"rounding": (x * np.float32(1 + 1e-6 * start), y), "data": Unrepeatable(x, y)}
        loader = data.Loader(source.get(case, Rows(x, y)), 8, workers=start * (case == "workers"))
        made = classifier(tmp_path, *[Timer()] * (case == "callback"), train=loader)
        made.loss_function = unrepeatable_loss if case == "loss" else nn.cross_entropy
        return made

    assert outcome(fitted(learner(0), epochs=1)) == outcome(fitted(learner(1), epochs=1))


class Net(nn.Module):
    activation = staticmethod(nn.relu)

    def __init__(self):
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 3)

    def __call__(self, x):
        return self.second(self.activation(self.first(x)))


def experiment(run_dir, activation=nn.relu, loss=nn.cross_entropy, lr=0.01, clip=9.0, more=()):
    model = type("Net", (Net,), {"activation": staticmethod(activation)})
    callbacks = train.ClipGradients(clip), *more
    learner = classifier(run_dir, *callbacks, model=model, optimizer=optim.Adam(lr))
    learner.loss_function = loss
    return learner


def penalty(weight):
    def add(learner):
        learner.loss = learner.loss + weight * pb.mean(learner.outputs**2)

    return at("after_loss", add)


def smoothed(amount):
    return functools.partial(nn.cross_entropy, label_smoothing=amount)


@pytest.mark.parametrize(
    ("before", "after", "what"),
    [
        ({}, {"activation": nn.gelu}, "the model computes other outputs"),
        ({}, {"loss": smoothed(0.5)}, "the loss function computes something else"),
        (
            {"loss": smoothed(0.0)},
            {"loss": smoothed(0.5)},
            "label_smoothing was 0.0 and is now 0.5",
        ),
        ({}, {"lr": 0.02}, "optimizer.lr was 0.01 and is now 0.02"),
        ({"lr": lambda n: 0.01}, {"lr": lambda n: 0.01 / (1 + n)}, "lr follows another schedule"),
        ({}, {"clip": 1.0}, "max_norm was 9.0 and is now 1.0"),
        ({}, {"more": [train.MixUp()]}, "MixUp was added"),
        ({}, {"more": [train.KeepBest()]}, "KeepBest on valid/loss was added"),
        ({}, {"more": [train.EarlyStopping()]}, "EarlyStopping on valid/loss was added"),
        ({"more": [train.MixUp()]}, {}, "MixUp was removed"),
        ({}, {"more": [penalty(0.1)]}, "callback was added"),
        ({"more": [penalty(0.1)]}, {}, "callback was removed"),
        ({"more": [penalty(0.1)]}, {"more": [penalty(0.5)]}, "weight had 0.1 and now has 0.5"),
        (
            {"more": [at("after_epoch", lambda x: setattr(x.optimizer, "lr", 0.5))]},
            {"more": [at("after_epoch", lambda x: setattr(x.optimizer, "lr", 0.25))]},
            r"had \[0.5\] and now has \[0.25\]",
        ),
    ],
)
def test_a_finished_run_is_refused_after_an_edit(tmp_path, before, after, what):
    first = fitted(experiment(tmp_path, **before), epochs=1)
    refused(experiment(tmp_path, **after), what, epochs=1)
    assert outcome(fitted(experiment(tmp_path, **before), epochs=1)) == outcome(first)


def test_a_finished_run_is_refused_a_new_metric_but_can_be_evaluated_with_it(tmp_path):
    classifier(tmp_path).fit(epochs=1)
    metrics = [train.accuracy, train.F1()]
    refused(classifier(tmp_path, metrics=metrics), "the metric f1 was added", epochs=1)
    expected = fitted(classifier(metrics=metrics), epochs=1).history[0]["valid/f1"]
    assert fitted(classifier(tmp_path, metrics=metrics), epochs=0).evaluate()["f1"] == expected
    assert "valid/f1" in fitted(classifier(tmp_path, metrics=metrics), epochs=2).history[1]


@pytest.mark.filterwarnings("ignore:The script was edited")
def test_a_script_that_only_loads_a_run_needs_none_of_its_training_settings(tmp_path):
    first = fitted(experiment(tmp_path, more=[penalty(0.1)]), epochs=1)
    assert (
        fitted(experiment(tmp_path, lr=0.5), epochs=0).evaluate()["accuracy"]
        == (first.evaluate()["accuracy"])
    )
    assert outcome(fitted(experiment(tmp_path), epochs=0)) == outcome(first)
    refused(experiment(tmp_path, nn.gelu), "other outputs", epochs=0)


def test_a_run_on_a_stream_alone_is_probed_too(tmp_path):
    def learner(**edits):
        made = experiment(tmp_path, **edits)
        made.train, made.valid = SOURCES["stream"](*samples()), None
        return made

    learner().fit(steps=2)
    first = fitted(learner(), epochs=1)
    refused(learner(activation=nn.gelu), "the model computes other outputs", epochs=1)
    refused(learner(loss=smoothed(0.5)), "the loss function computes something else", epochs=1)
    assert outcome(fitted(learner(), epochs=1)) == outcome(first)


def test_a_loss_that_reads_the_batch_from_the_learner_is_the_same_loss(tmp_path):
    def script():
        def loss(outputs, targets):
            size = 0 if learner.inputs is None else pb.mean(learner.inputs**2)
            return nn.cross_entropy(outputs, targets) + size

        learner = experiment(tmp_path, loss=loss)
        return outcome(fitted(learner, epochs=1))

    assert script() == script()


def test_an_unfinished_run_takes_an_edited_setting_but_not_other_code(tmp_path):
    experiment(tmp_path, loss=smoothed(0.0)).fit(steps=3)
    refused(experiment(tmp_path, nn.gelu, smoothed(0.0)), "other outputs", epochs=1)
    with pytest.warns(pb.PullbackWarning, match="label_smoothing was 0.0 and is now 0.5"):
        resumed = fitted(experiment(tmp_path, loss=smoothed(0.5)), epochs=1)
    unbroken = fitted(experiment(None, loss=smoothed(0.0)), steps=3)
    unbroken.loss_function = smoothed(0.5)
    assert outcome(resumed) == outcome(fitted(unbroken, epochs=1))


@pytest.mark.filterwarnings("ignore:The script was edited")
def test_a_run_that_stopped_early_is_finished_too(tmp_path):
    def learner(lr):
        stop = train.EarlyStopping("train/loss", patience=1, mode="max")
        return scalar_learner([1], lr=lr, callbacks=[stop], run_dir=tmp_path)

    assert fitted(learner(1.0), epochs=9).epoch == fitted(learner(1.0), epochs=9).epoch == 2
    with pytest.raises(pb.PullbackError, match=ANOTHER.format("optimizer.lr")):
        learner(0.5).fit(epochs=9)


def test_the_probe_leaves_no_trace(tmp_path, capsys):
    def result(run_dir):
        log, own = [], np.random.default_rng(0)

        class Restless(Net):
            def __init__(self):
                super().__init__()
                self.norm, self.calls = nn.BatchNorm(3), 0

            def __call__(self, x):
                self.calls += 1
                log.append(len(x))
                print("called")
                train.report(calls=self.calls)
                noise = random.random() + np.random.random() + own.random() + pb.random.uniform(())
                return self.norm(super().__call__(x * noise))

        class Counting(Rows):
            loads = 0

            def __getitem__(self, index):
                self.loads += 1
                return super().__getitem__(index)

        random.seed(0), np.random.seed(0)
        loader = data.Loader(rows := Counting(*samples()), 8, seed=0)
        series = [train.Snapshots(train.Every(steps=2))] * bool(run_dir)
        learner = fitted(classifier(run_dir, *series, model=Restless, train=loader), epochs=1)
        return outcome(learner), log, rows.loads, capsys.readouterr().out

    assert result(tmp_path) == result(None)


def test_a_model_whose_effects_cannot_be_undone_is_not_probed(tmp_path):
    sent, learner = queue.Queue(), scalar_learner([1], [2], run_dir=tmp_path)
    learner.loss_function = lambda outputs, targets: sent.put(1) or outputs.mean()
    assert (fitted(learner, epochs=2).step, sent.qsize()) == (4, 4)


def test_a_generator_loses_no_batch_to_the_fingerprint(tmp_path):
    batches = ((np.float32([n]), np.zeros(1)) for n in itertools.count(1))
    assert float(fitted(scalar_learner(train=batches, run_dir=tmp_path), steps=3).model.w) == 1 - 6


def test_a_hand_written_loop_is_known_by_its_data(tmp_path):
    def loop(rows):
        return list(train.Run({}, tmp_path, progress=False).batches(data.Loader(rows, 4), 1))

    assert (len(loop(np.arange(8))), len(loop(np.arange(8)))) == (2, 0)
    with pytest.raises(pb.PullbackError, match=ANOTHER.format("other samples")):
        loop(np.arange(1, 9))


def test_evaluating_before_the_restoring_fit_is_an_error(tmp_path):
    score = fitted(classifier(tmp_path), epochs=1).evaluate()
    learner = classifier(tmp_path)
    for use in (learner.evaluate, lambda: learner.predict(learner.valid)):
        with pytest.raises(pb.PullbackError, match=r"(?s)holds a trained run.*fit\(epochs=0\)"):
            use()
    assert fitted(learner, epochs=0).evaluate() == score
    assert classifier(tmp_path, model=lambda: learner.model).evaluate() == score
    assert classifier(tmp_path, resume=False).evaluate() != score


def test_a_script_may_evaluate_before_it_trains_or_after_loading_weights(tmp_path):
    def script():
        learner = classifier(tmp_path)
        baseline = learner.evaluate()
        learner.fit(epochs=1)
        return baseline, learner.evaluate()

    assert script() == script()
    other = fitted(classifier(), epochs=2)
    nn.save_weights(other.model, tmp_path / "other.safetensors")
    nn.load_weights((learner := classifier(tmp_path)).model, tmp_path / "other.safetensors")
    assert learner.evaluate() == other.evaluate()


@pytest.mark.parametrize("pattern", ["snapshots", "snapshots/*"])
def test_a_run_that_lost_its_snapshots_is_moved_aside(tmp_path, pattern):
    classifier(tmp_path, train.KeepBest()).fit(epochs=2)
    old = {name: (tmp_path / name).read_bytes() for name in ("best.safetensors", "log.jsonl")}
    for path in [*tmp_path.glob("snapshots/*"), *tmp_path.glob(pattern)]:
        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
    classifier(tmp_path, train.KeepBest(), seed=None).fit(epochs=1)
    assert {name: (tmp_path / "earlier-1" / name).read_bytes() for name in old} == old


@pytest.mark.parametrize(
    "variables",
    [
        ("PULLBACK_JOB", "PULLBACK_RESTARTS"),
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
        ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    ],
)
def test_a_launcher_s_restart_resumes_what_resume_false_began(tmp_path, monkeypatch, variables):
    def first_step(job, restarts, epochs):
        monkeypatch.setattr(train._resume.restarts, "_starts", collections.Counter())
        monkeypatch.setenv(variables[0], job)
        monkeypatch.setenv(variables[1], str(restarts))
        steps = []
        spy = at("before_fit", lambda learner: steps.append(learner.step))
        scalar_learner([1], callbacks=[spy], run_dir=tmp_path, resume=False).fit(epochs)
        return steps[0]

    # The second job's first try ended before it got to the folder.
    tries = [("a", 0, 1), ("a", 1, 2), ("b", 1, 3), ("b", 2, 4), ("b", 0, 5)]
    assert [first_step(*each) for each in tries] == [0, 1, 0, 3, 0]


def test_another_seed_does_not_get_a_finished_runs_result(tmp_path):
    def seeded(seed, loader_seed):
        learner = classifier(tmp_path, seed=seed)
        learner.train = data.Loader(learner.train._source, 8, shuffle=True, seed=loader_seed)
        return learner

    first = fitted(seeded(0, 0), epochs=1)
    refused(seeded(1, 0), "pb.random's seed was 0 and is now 1", epochs=1)
    refused(seeded(0, 1), "loader's seed was 0 and is now 1", epochs=1)
    assert fitted(seeded(0, 0), epochs=1).history == first.history
    assert fitted(seeded(1, 1), epochs=0).history == first.history


def test_an_unfinished_run_resumes_under_a_seed_from_the_clock(tmp_path):
    def crash(learner):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        classifier(tmp_path, at("before_batch", crash, lambda x: x.step == 3)).fit(epochs=1)
    with pytest.warns(pb.PullbackWarning, match="seed was 0 and is now 1700"):
        resumed = fitted(classifier(tmp_path, seed=1700), epochs=1)
    assert outcome(resumed) == outcome(fitted(classifier(), epochs=1))


def test_a_finished_run_does_not_pass_for_a_shorter_one(tmp_path):
    fitted(classifier(tmp_path), epochs=3)
    refused(classifier(tmp_path), "trained past this goal, to epoch 3, step 30", epochs=2)
    assert fitted(classifier(tmp_path), epochs=0).epoch == 3
