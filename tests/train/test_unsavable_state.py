"""State that cannot be saved is an error once it changes. Caches and handles are no state."""

import itertools
import threading

import numpy as np
import pytest

import pullback as pb
from pullback import data, train
from pullback.train._resume.store import FORMAT
from tests.train.stateful import Configured, Ones, learner_in, times
from tests.train.toy import at, fitted, snapshots_in


@pytest.fixture(autouse=True)
def without_compiling():
    with pb.eager():
        yield


@pytest.mark.parametrize(
    "place", ["model.args.thing", "model.thing", "learner.train.thing", "callbacks.Late.thing"]
)
def test_what_cannot_be_saved_is_an_error_when_it_appears(tmp_path, place):
    class Late(train.Callback):
        def after_step(self, learner):
            owners = [learner.model.args, learner.model, learner.train._source, self]
            names = ["model.args.", "model.t", "learner.", "callbacks."]
            next(
                x for x, name in zip(owners, names, strict=True) if place.startswith(name)
            ).thing = threading.Lock()

    with pytest.raises(TypeError, match=rf"(?s){place} has changed.* a lock cannot be saved"):
        (learner := learner_in(tmp_path, Late())).fit(epochs=2)
    assert learner.step == 1
    with pytest.raises(pb.PullbackError, match=rf"{place} became `lock`"):
        learner_in(tmp_path, Late()).fit(epochs=2)


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: iter(range(9)), lambda: (n for n in range(9))]
)
def test_an_iterator_that_the_step_advances_is_an_error(tmp_path, make):
    learner, numbers = learner_in(tmp_path), make()
    learner.loss_function = times(lambda: next(numbers))
    with pytest.raises(TypeError, match=r"numbers has changed during the run"):
        learner.fit(epochs=1)


def test_a_loader_that_the_run_has_made_must_be_made_again_before_the_first_batch(tmp_path):
    def resize(learner):
        learner.train = data.Loader((np.full(2, 1.0 + learner.epoch, np.float32), np.zeros(2)), 1)

    callbacks = [at("after_epoch", resize), at("before_fit", resize, lambda x: x.epoch)]
    learner_in(tmp_path, callbacks[0]).fit(epochs=1)
    with pytest.raises(pb.PullbackError, match=r"(?s)learner\.train became `Loader`.*before_fit"):
        learner_in(tmp_path, callbacks[0]).fit(epochs=2)
    assert float(fitted(learner_in(tmp_path, *callbacks), epochs=2).model.w) == 1 - 2 - 4


def test_caches_handles_logs_and_what_before_fit_makes_are_no_state(tmp_path):
    class Lazy(Ones):
        def __init__(self):
            super().__init__()
            self.cache, self.handle, self.is_open = {}, None, False

        def __getitem__(self, index):
            if not self.is_open:
                self.handle, self.is_open = threading.Lock(), True
            with self.handle:
                return self.cache.setdefault(index, (np.ones((), np.float32), 0))

    class Guarded(train.Callback):
        def before_fit(self, learner):
            self.lock = threading.Lock()

    def steps_logged(epochs):
        log, learner = [], learner_in(tmp_path, Guarded(), source=Lazy())
        learner.loss_function = lambda outputs, targets: log.append(1) or outputs.mean()
        learner.fit(epochs)
        return len(log)

    assert (steps_logged(1), steps_logged(3)) == (2, 4)
    assert FORMAT.load(snapshots_in(tmp_path)[-1])[0]["state"]["changes"]["entries"] == []


def test_what_a_model_makes_at_its_first_call_is_no_state(tmp_path):
    class Preparing(Configured):
        guard = None

        def __call__(self, x):
            self.guard = self.guard or threading.Lock()
            return super().__call__(x)

    for epochs in (1, 2):
        (learner := learner_in(tmp_path)).model = Preparing()
        assert float(fitted(learner, epochs=epochs).model.w) == 1 - 2 * epochs
