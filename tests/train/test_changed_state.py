"""What a run changes is saved wherever it lives."""

import functools
import sys
import threading
import types

import numpy as np
import pytest

import pullback as pb
from pullback import data, optim, train
from pullback.train._resume.store import FORMAT
from tests.train.stateful import Configured, Holder, Ones, learner_in, times, with_scale
from tests.train.toy import Scale, at, at_step, fitted, lose_snapshots_after, raising, snapshots_in

SCALE = 1.0
settings = types.ModuleType("settings_of_a_test")


@pytest.fixture(autouse=True)
def without_compiling():
    with pb.eager():
        yield


class Slotted:
    __slots__ = ("_value",)


def make_place(name, learner):
    """Make the gradient depend on a number that starts at 1. Return a function that sets it."""
    rows, holder, slotted, table = learner.train._source, Holder(), Slotted(), {"a": [1.0]}
    array, tensor, cell, slotted._value = np.ones(2), pb.asarray(1.0), 1.0, 1.0
    globals()["SCALE"] = settings.SCALE = learner.own = 1.0

    def set_cell(value):
        nonlocal cell
        cell = value

    class Private(train.Callback):
        _value = 1.0

    def replace(name):
        return functools.partial(setattr, learner, name)

    def loader(value):
        return data.Loader((np.full(2, value, np.float32), np.zeros(2)), 1)

    loaders, private = {value: loader(value) for value in (2.0, 4.0)}, Private()
    learner.callbacks.append(private)
    learner.loss_function, setter = {
        "loss": (holder, lambda x: setattr(holder, "value", x)),
        "method": (holder.__call__, lambda x: setattr(holder, "value", x)),
        "compiled": (pb.compile(holder), lambda x: setattr(holder, "value", x)),
        "slot": (times(lambda: slotted._value), lambda x: setattr(slotted, "_value", x)),
        "list": (times(lambda: table["a"][-1]), table["a"].append),
        "new key": (times(lambda: table.get(5, 1.0)), lambda x: table.update({5: x})),
        "array": (times(lambda: float(array[1])), array.fill),
        "tensor": (times(lambda: tensor), lambda x: tensor.__imul__(2)),
        "cell": (times(lambda: cell), set_cell),
        "global": (times(lambda: SCALE), lambda x: globals().update(SCALE=x)),
        "module": (times(lambda: settings.SCALE), lambda x: setattr(settings, "SCALE", x)),
        "learner": (times(lambda: learner.own), replace("own")),
        "callback": (times(lambda: private._value), lambda x: setattr(private, "_value", x)),
        "keyword": (
            bound := functools.partial(with_scale),
            lambda x: bound.keywords.update(scale=x),
        ),
        "model": (with_scale, lambda x: setattr(learner.model.args, "value", x)),
        "new object": (with_scale, lambda x: setattr(learner.model, "args", Holder(x))),
        "new loss": (with_scale, lambda x: replace("loss_function")(Holder(x))),
        "new closure": (with_scale, lambda x: replace("loss_function")(times(lambda: x))),
        "data set": (with_scale, lambda x: setattr(rows, "value", x)),
        "long list": (with_scale, lambda x: rows.rows.__setitem__(slice(2), [x, x])),
        "loader": (with_scale, lambda x: replace("train")(loaders[x])),
        "schedule": (with_scale, lambda x: setattr(holder, "value", x)),
    }[name]
    if name == "schedule":
        learner.optimizer.lr = lambda updates: holder.value
    return setter


PLACES = (
    "loss,method,compiled,slot,list,new key,array,tensor,cell,global,module,learner,callback,"
    "keyword,model,new object,new loss,new closure,data set,long list,loader,schedule"
)


@pytest.mark.parametrize("place", PLACES.split(","))
def test_a_change_by_a_callback_outlasts_a_kill(tmp_path, monkeypatch, place):
    monkeypatch.setitem(sys.modules, settings.__name__, settings)

    def weight():
        learner = learner_in(tmp_path)
        setter = make_place(place, learner)
        learner.callbacks.append(
            train.when(train.At(epochs=[1, 2]), lambda x: setter(2.0**x.epoch))
        )
        learner.fit(epochs=2)
        learner.fit(epochs=3)
        return float(learner.model.w)

    assert weight() == 1 - 2 * (1 + 2 + 4)
    for step in (5, 3):
        lose_snapshots_after(tmp_path, step)
        assert weight() == 1 - 2 * (1 + 2 + 4)


def make_callback(name, learner):
    """Return a callback that makes the gradients 1, 2, 3, ..., by a count of its own."""
    count, table, seen, holder = 0, {"count": 0}, [], Holder(0)
    teacher, draws, shared = Scale(0.0), np.random.default_rng(0), learner.model.args
    first_draws = np.random.default_rng(0).random(9).tolist()

    def in_a_cell(_):
        nonlocal count
        count += 1
        return count

    def in_a_dict(_):
        table["count"] += 1
        return table["count"]

    def in_an_object(_):
        holder.value += 1
        return holder.value

    def in_a_module(_):
        teacher.w = teacher.w + 1
        return float(teacher.w)

    class Counter:
        count = 0

        def act(self, run):
            self.count += 1
            run.optimizer.lr = self.count + 1.0

    class Subclass(train.Callback):
        def before_batch(self, run):
            run.inputs = run.inputs * in_a_dict(run)

    def through_an_object(run):
        shared.value = float(in_a_cell(run))

    ways = {
        "method": train.when(train.Every(steps=1), Counter().act),
        "subclass": Subclass(),
        "shared object": at("before_batch", through_an_object),
    }
    counted = {
        "cell": in_a_cell,
        "dict": in_a_dict,
        "object": in_an_object,
        "module": in_a_module,
        "list": lambda _: seen.append(np.ones(1)) or sum(seen).item(),
        "generator": lambda _: first_draws.index(draws.random()) + 1,
    }.get(name)
    return ways.get(name) or at("before_batch", lambda x: setattr(x.optimizer, "lr", counted(x)))


@pytest.mark.parametrize(
    "place",
    [
        "cell",
        "dict",
        "object",
        "module",
        "list",
        "generator",
        "method",
        "subclass",
        "shared object",
    ],
)
def test_what_the_code_of_an_acting_callback_remembers_outlasts_a_kill(tmp_path, place):
    def weight():
        learner = learner_in(tmp_path)
        learner.callbacks.append(make_callback(place, learner))
        return float(fitted(fitted(learner, epochs=1), epochs=3).model.w)

    assert weight() == 1 - sum(range(1, 7))
    for step in (5, 3, 1):
        lose_snapshots_after(tmp_path, step)
        assert weight() == 1 - sum(range(1, 7))


def test_an_onlooker_starts_afresh_and_an_acting_callback_may_keep_a_handle(tmp_path):
    def steps_counted(epochs):
        count, handle = 0, None

        def look(learner):
            nonlocal count
            count += 1

        def act(learner):
            nonlocal handle
            handle, learner.optimizer.lr = handle or threading.Lock(), 0.5

        learner_in(tmp_path, at("after_step", look), at("after_step", act)).fit(epochs)
        return count

    assert (steps_counted(1), steps_counted(3)) == (2, 4)


@pytest.mark.parametrize("count", [6, 300])
def test_a_stream_that_shuffles_its_samples_resumes_without_saving_or_changing_them(
    tmp_path, count
):
    class Shuffling:
        def __init__(self, values):
            self.rows, self.random = [(x, 0) for x in values], np.random.default_rng(0)

        def __iter__(self):
            self.random.shuffle(self.rows)
            return iter(self.rows[:3])

    def weight(*goals):
        values = np.arange(count, dtype=np.float32).reshape(-1, 1)
        learner = learner_in(tmp_path, source=Shuffling(values))
        for epochs in goals:
            learner.fit(epochs)
        np.testing.assert_array_equal(values.ravel(), np.arange(count))
        return float(learner.model.w)

    unbroken = weight(1, 3)
    assert not [name for name in FORMAT.load(snapshots_in(tmp_path)[-1])[1] if name[-2:] == ".0"]
    for step in (7, 4):
        lose_snapshots_after(tmp_path, step)
        assert weight(1, 3) == unbroken


def test_a_cached_part_of_the_data_and_its_index_stay_together(tmp_path):
    class Parts(Ones):
        def __init__(self):
            self.index, self.part = 1, np.float32([2])

        def __getitem__(self, index):
            if index != self.index:
                self.index, self.part = index, np.float32([index + 1])
            return self.part, 0

    class Repeated(Parts):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return super().__getitem__(index // 2)

    learner_in(tmp_path, source=Repeated()).fit(steps=1)
    assert float(fitted(learner_in(tmp_path, source=Repeated()), epochs=1).model.w) == 1 - 6


def test_no_secret_is_saved_and_a_resume_takes_them_from_the_script(tmp_path):
    def script(secret, epochs):
        urls = [f"https://data.example/{n}?X-Amz-Signature={secret}{n}" for n in range(4)]
        hook = f"https://hooks.slack.com/services/T0/{secret}"

        class Notifier(train.Callback):
            def __init__(self):
                self.url, self.password, self.headers = hook, secret, {"Authorization": secret}
                self.database, self.done = f"postgresql://me:{secret}@db.example/runs", {}

            def after_epoch(self, learner):
                rows.url, rows.api_key = urls[learner.epoch], secret + "-renewed"
                self.done[urls[learner.epoch]] = pb.ones(1)

        rows, notifier = Ones(), Notifier()
        rows.url, rows.urls, rows.api_key, seen = urls[0], urls, secret, []
        only = train.Snapshots(only=["model"])
        look = at(
            "before_fit", lambda _: seen.append((rows.url, rows.api_key, list(notifier.done)))
        )
        learner = learner_in(tmp_path, notifier, only, look, source=rows)
        learner.model.source, learner.model.hf_token = urls[0], secret
        learner.fit(epochs)
        assert seen == [(urls[epochs - 1], secret, urls[1:epochs])]
        assert (notifier.url, notifier.password, learner.model.source) == (hook, secret, urls[0])
        assert notifier.headers == {"Authorization": secret}

    script("s3cr3t-first", 1)
    script("s3cr3t-second", 2)
    assert not [x for x in tmp_path.rglob("*") if x.is_file() and b"s3cr3t" in x.read_bytes()]


def test_one_fit_takes_the_changes_of_a_notebook_s_many(tmp_path):
    double = train.when(train.At(epochs=1), lambda x: setattr(x.model.args, "value", 2.0))
    notebook = fitted(fitted(learner_in(tmp_path, double), epochs=1), epochs=2)
    assert float(notebook.model.w) == 1 - 2 - 4
    assert float(fitted(learner_in(tmp_path), epochs=3).model.w) == 1 - 2 - 4 - 4


def test_a_notebook_goes_on_with_the_data_set_that_its_run_has_changed(tmp_path):
    rows = Ones()
    double = train.when(train.At(epochs=1), lambda _: setattr(rows, "value", 2.0))
    learner_in(tmp_path, double, source=rows).fit(epochs=1)
    assert float(fitted(learner_in(tmp_path, source=rows), epochs=2).model.w) == 1 - 2 - 4


def test_an_edit_of_a_value_that_the_run_changes_applies(tmp_path):
    def learner(start):
        made = learner_in(tmp_path, at("after_step", lambda x: setattr(x.model.args, "value", 2.0)))
        made.model.args.value = start
        return made

    learner(1.0).fit(steps=1)
    with pytest.warns(pb.PullbackWarning, match="model.args.value was 1.0 and is now 8.0"):
        assert float(fitted(learner(8.0), steps=2).model.w) == 1 - 1 - 8


def test_a_loader_that_is_replaced_within_a_pass_takes_over_at_the_next(tmp_path):
    def weight():
        twos = data.Loader((np.full(2, 2, np.float32), np.zeros(2)), 1)
        swap = train.when(train.At(steps=1), lambda learner: setattr(learner, "train", twos))
        return float(fitted(learner_in(tmp_path, swap), epochs=2).model.w)

    assert weight() == 1 - 2 - 4
    lose_snapshots_after(tmp_path, 1)
    assert weight() == 1 - 2 - 4


def test_callbacks_that_the_run_has_removed_or_added_stay_so(tmp_path):
    def weight():
        def swap(learner):
            learner.callbacks.remove(first)
            learner.callbacks.append(second)

        first, second = train.ClipGradients(0.5), train.ClipGradients(0.25)
        learner = learner_in(tmp_path, first, train.when(train.At(epochs=1), swap))
        return float(fitted(learner, epochs=2).model.w)

    assert weight() == pytest.approx(1 - 2 * 0.5 - 2 * 0.25, abs=1e-4)
    lose_snapshots_after(tmp_path, 3)
    assert weight() == pytest.approx(1 - 2 * 0.5 - 2 * 0.25, abs=1e-4)


def test_an_error_takes_no_snapshot_of_a_change_that_was_not_undone(tmp_path):
    def learner(*callbacks):
        def double(learner):
            learner.model.args.value *= 2

        return learner_in(tmp_path, at("before_batch", double), *callbacks)

    with pytest.raises(KeyError, match=r"may have changed model\.args\.value"):
        learner(raising(KeyError(), "after_loss", at_step(2))).fit(epochs=2)
    assert float(fitted(learner(), epochs=2).model.w) == 1 - 2 - 4 - 8 - 16


def test_a_trial_puts_plain_objects_back():
    learner = train.Learner(
        Configured(), optim.SGD(1.0), with_scale, data.Loader(Ones(), 1), progress=False
    )
    with learner.isolated():
        learner.model.args.value = learner.train._source.value = 5.0
        learner.fit(epochs=1)
    assert float(fitted(learner, epochs=1).model.w) == 1 - 2


def test_a_long_chain_of_objects_is_no_obstacle(tmp_path):
    rows = Ones()
    rows.chain = functools.reduce(lambda inner, _: Holder(inner), range(1000), None)
    assert fitted(learner_in(tmp_path, source=rows), epochs=1).step == 2
