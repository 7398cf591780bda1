import dataclasses

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from tests.train.toy import (
    at,
    at_step,
    batches_of,
    classifier,
    fitted,
    outcome,
    raising,
    samples,
    scalar_learner,
)

TRAIN = "before_batch after_forward after_loss after_backward before_step after_step after_batch"
VALID = "before_batch after_forward after_loss after_batch"
ALL = f"""before_fit before_epoch before_train {TRAIN} after_train
    before_validate {VALID} after_validate after_epoch after_fit""".split()


def events_of(*callbacks):
    heard = []
    listener = lambda event, learner: heard.append(event)  # noqa: E731
    learner = scalar_learner([2], valid=batches_of([1]), callbacks=[listener, *callbacks])
    learner.fit(epochs=1)
    return heard, learner


def test_events_fire_in_order():
    assert events_of()[0] == ALL


@pytest.mark.parametrize(
    ("cancel", "raised_at", "goes_on_at", "steps"),
    [
        (train.CancelStep, "before_step", "after_step", 0),
        (train.CancelStep, "after_backward", "after_batch", 0),
        (train.CancelStep, "after_step", "after_batch", 1),
        (train.CancelBatch, "before_batch", "after_batch", 0),
        (train.CancelBatch, "after_loss", "after_batch", 0),
        (train.CancelBatch, "after_batch", "after_train", 1),
        (train.CancelEpoch, "before_epoch", "after_epoch", 0),
        (train.CancelEpoch, "after_step", "after_epoch", 1),
        (train.CancelEpoch, "before_validate", "after_epoch", 1),
        (train.CancelEpoch, "after_epoch", "after_fit", 1),
        (train.CancelFit, "before_fit", "after_fit", 0),
        (train.CancelFit, "after_loss", "after_fit", 0),
        (train.CancelFit, "after_step", "after_fit", 1),
        (train.CancelFit, "after_epoch", "after_fit", 1),
    ],
)
def test_a_cancel_skips_the_rest_of_its_scope_and_keeps_what_was_done(
    cancel, raised_at, goes_on_at, steps
):
    heard, learner = events_of(raising(cancel, raised_at))
    assert heard == ALL[: ALL.index(raised_at) + 1] + ALL[ALL.index(goes_on_at) :]
    assert (learner.step, float(learner.model.w)) == (steps, 1 - 2 * steps)


def test_later_callbacks_hear_of_an_epoch_after_which_an_earlier_one_stops():
    rows = []
    log = at("after_epoch", lambda learner: rows.append(learner.history[-1]["epoch"]))
    scalar_learner([1], callbacks=[raising(train.CancelFit, "after_epoch"), log]).fit(epochs=5)
    assert rows == [1]


def test_callbacks_run_by_their_order_and_then_by_their_list():
    turns = []

    class Named(train.Callback):
        def __init__(self, name, order):
            self.name, self.order = name, order

        def before_fit(self, learner):
            turns.append(self.name)

    orders = {"d": "READS", "b": "EDITS", "a": "REPORTS", "c": "EDITS"}
    events_of(*[Named(name, train.Order[order]) for name, order in orders.items()])
    assert turns == ["a", "b", "c", "d"]


def test_a_callback_added_during_a_fit_hears_the_next_event():
    heard = []
    add = at("after_train", lambda learner: learner.callbacks.append(lambda e, _: heard.append(e)))
    events_of(add)
    assert heard == ALL[ALL.index("before_validate") :]


def test_a_misspelt_event_is_an_error():
    with pytest.raises(pb.PullbackError, match="Did you mean after_loss"):
        type("Typo", (train.Callback,), {"after_los": lambda self, learner: None})


@pytest.mark.parametrize("callback", [3, train.Snapshots])
def test_what_is_no_callback_is_refused(callback):
    with pytest.raises(TypeError, match="callback"):
        scalar_learner([1], callbacks=[callback])


# From w = 1 on the batch [2] at rate 1, an unchanged step gives 1 - 2.
@pytest.mark.parametrize(
    ("event", "name", "change", "weight"),
    [
        ("before_batch", "inputs", lambda learner: learner.inputs + 3, 1 - 5),
        ("after_forward", "outputs", lambda learner: learner.outputs**2, 1 - 8),
        ("after_loss", "loss", lambda learner: learner.loss + 5 * learner.model.w**2, 1 - 12),
        ("after_backward", "grads", lambda learner: 0.25 * learner.grads, 1 - 0.5),
        ("before_step", "grads", lambda learner: -learner.grads, 1 + 2),
        ("before_batch", "loss_function", lambda _: lambda y, _: 3 * y.sum(), 1 - 6),
        ("before_step", "optimizer", lambda _: pb.optim.SGD(lr=10), 1 - 20),
    ],
)
def test_the_update_follows_what_a_callback_replaces(event, name, change, weight):
    callback = at(event, lambda learner: setattr(learner, name, change(learner)))
    learner = scalar_learner([2], callbacks=[callback])
    learner.fit(epochs=1)
    assert float(learner.model.w) == weight


class Meddler(train.Callback):
    def __init__(self):
        self.weight = 0.0

    def after_loss(self, learner):
        if learner.training:
            self.weight += 1e-4
            learner.loss = learner.loss + self.weight * pb.mean(learner.outputs**2)
            train.report(weight=self.weight, size=abs(learner.outputs))

    def after_backward(self, learner):
        learner.grads = (1 - self.weight) * learner.grads

    def before_step(self, learner):
        learner.optimizer.lr *= 0.99


def slow_down(learner):
    learner.optimizer.lr *= 0.99


@pytest.mark.parametrize("sizes", [(5, 3), (3, 2)], ids=["wrong input", "too few classes"])
def test_a_model_whose_first_step_failed_can_be_replaced(sizes):
    def learner_of(model):
        batches = [(np.ones((2, 3), np.float32), np.array([0, 2]))]
        return train.Learner(model, optim.Adam(), nn.cross_entropy, batches, progress=False)

    learner, unbroken = learner_of(nn.Linear(*sizes)), learner_of(nn.Linear(3, 3))
    with pytest.raises((ValueError, IndexError)):
        learner.fit(epochs=1)
    learner.model = pb.map_leaves(lambda x: +x, unbroken.model)
    for each in (learner, unbroken):
        each.fit(epochs=2)
    assert learner.model.weight.tolist() == unbroken.model.weight.tolist()


def test_the_first_step_is_the_same_program_as_the_later_ones():
    model = nn.Sequential(nn.Linear(3, 11), nn.LayerNorm(11), nn.Linear(11, 1))
    loader = data.Loader((np.ones((12, 3)), np.ones((12, 1))), batch_size=4)
    counts = []
    counting = train.when(train.Every(steps=1), lambda _: counts.append(pb.counters()))
    train.Learner(model, optim.Adam(), nn.mse_loss, loader, callbacks=[counting]).fit(epochs=1)
    assert len(counts) == 3 and len({(x.traces, x.compilations) for x in counts}) == 1


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("callback", [Meddler, lambda: train.when(train.Every(steps=1), slow_down)])
def test_a_batch_is_one_program_and_nothing_compiles_after_the_first_epoch(callback, accumulate):
    learner = classifier(None, callback(), accumulate=accumulate)
    learner.fit(epochs=1)
    before = pb.counters()
    learner.fit(epochs=4)
    after = pb.counters()
    assert after.compiled_runs - before.compiled_runs == 3 * (10 + 2)
    assert after.interpreted_runs == before.interpreted_runs
    assert (after.compilations, after.traces) == (before.compilations, before.traces)


def test_listening_within_a_step_changes_no_bit():
    unobserved = fitted(classifier(), epochs=2)
    assert outcome(fitted(classifier(None, lambda *_: None), epochs=2)) == outcome(unobserved)


def test_a_metric_may_read_values():
    def with_numpy(outputs, targets):
        return np.mean(np.asarray(outputs).argmax(1) == np.asarray(targets))

    learner = classifier(metrics=[with_numpy, train.accuracy], valid=None)
    learner.fit(epochs=2)
    row = learner.history[-1]
    assert row["train/with_numpy"] == row["train/accuracy"]


@pytest.mark.parametrize("event", ["after_forward", "after_loss", "after_backward", "after_step"])
def test_reading_values_within_a_step_changes_no_bit(event):
    def read(learner):
        assert np.isfinite(float(learner.outputs.sum()))
        assert sum(abs(x).sum() for x in pb.leaves([learner.loss, learner.grads]).values()) >= 0

    plain = classifier(None, Meddler())
    plain.fit(epochs=1)
    reading = classifier(None, Meddler(), at(event, read))
    reading.fit(epochs=1)
    assert outcome(reading) == outcome(plain)


@pytest.mark.parametrize(
    "event", [event for event in dict.fromkeys(ALL) if event not in ("before_fit", "after_fit")]
)
def test_after_an_error_at_any_event_another_fit_gives_the_unbroken_result(event):
    unbroken = classifier(None, Meddler(), accumulate=3)
    unbroken.fit(epochs=3)
    errors = []
    broken = classifier(
        None,
        Meddler(),
        raising(ZeroDivisionError(), event, lambda learner: learner.step >= 5),
        at("on_error", lambda learner: errors.append(learner.error)),
        accumulate=3,
    )
    with pytest.raises(ZeroDivisionError) as raised:
        broken.fit(epochs=3)
    broken.fit(epochs=3)
    assert errors == [raised.value]
    assert outcome(broken) == outcome(unbroken)


def test_a_bad_label_leaves_the_learner_as_it_was():
    spoil = at("before_batch", lambda x: setattr(x, "targets", x.targets + 3), at_step(4))
    unbroken = classifier()
    unbroken.fit(steps=4)
    broken = classifier(None, spoil)
    with pytest.raises(IndexError, match=r"Label \d is out of range"):
        broken.fit(epochs=1)
    assert outcome(broken) == outcome(unbroken)


def test_an_error_in_on_error_does_not_hide_the_first():
    callbacks = [raising(KeyError("first"), "after_loss"), raising(OSError("second"), "on_error")]
    with pytest.raises(KeyError, match="first") as raised:
        events_of(*callbacks)
    assert "second" in raised.value.__notes__[0]


def clipped(tree):
    return pb.map_leaves(lambda x: pb.clip(x, -0.3, 0.3), tree)


@pytest.mark.parametrize(
    "change",
    [
        lambda learner: setattr(learner.model[0], "weight", clipped(learner.model[0].weight)),
        lambda learner: setattr(learner, "model", clipped(learner.model)),
        lambda learner: setattr(learner.model[2], "p", learner.model[2].p / 2),
        lambda learner: setattr(learner, "accumulate", learner.accumulate + 1),
    ],
    ids=["weight", "model", "setting", "accumulate"],
)
@pytest.mark.parametrize("bad_batch", [0, 1])
def test_a_failed_batch_undoes_what_a_callback_replaced_in_it(change, bad_batch):
    inputs, labels = samples(8)
    good = [(inputs[:4], labels[:4]), (inputs[4:], labels[4:])]
    bad = [(x, y + 3 * (number == bad_batch)) for number, (x, y) in enumerate(good)]
    unbroken = outcome(fitted(classifier(None, at("after_step", change), train=good), epochs=2))
    learner = classifier(None, at("after_step", change), train=bad)
    with pytest.raises(IndexError):
        learner.fit(epochs=2)
    learner.train = good
    assert outcome(fitted(learner, epochs=2)) == unbroken


def test_a_stream_s_last_update_can_be_cancelled_as_a_batch():
    cancel = raising(train.CancelBatch, "before_step")
    learner = scalar_learner(train=iter(batches_of([1])), accumulate=2, callbacks=[cancel])
    assert (fitted(learner, epochs=1).step, float(learner.model.w)) == (0, 1)


@pytest.mark.parametrize(
    ("cancel", "event", "scope"),
    [(train.CancelBatch, "before_epoch", "batch"), (train.CancelEpoch, "before_fit", "epoch")],
)
def test_a_cancel_outside_its_scope_is_named(cancel, event, scope):
    with pytest.raises(pb.PullbackError, match=f"{cancel.__name__} was raised outside any {scope}"):
        scalar_learner([1], callbacks=[raising(cancel, event)]).fit(epochs=1)


def test_a_validation_that_goes_on_after_a_pause_is_in_evaluation_mode():
    unbroken = outcome(fitted(classifier(), epochs=1))
    pause = raising(train.CancelFit, "after_batch", lambda learner: not learner.training)
    learner = fitted(classifier(None, pause), epochs=1)
    learner.model.train()
    assert outcome(fitted(learner, epochs=1)) == unbroken


@pytest.mark.parametrize("base", [train.Callback, object])
@pytest.mark.parametrize("name", ["after_los", "aftr_loss", "afterloss", "After_loss"])
def test_any_near_miss_of_an_event_is_an_error(base, name):
    with pytest.raises(ValueError, match="Did you mean after_loss"):
        scalar_learner([1], callbacks=[type("Mine", (base,), {name: print, "after_fit": print})()])


def test_other_methods_of_a_callback_are_its_own_affair():
    type("Mine", (train.Callback,), dict.fromkeys(["alter_loss", "_after_loss", "step"], print))


def test_a_callback_that_equals_the_one_it_replaces_is_heard():
    heard = []

    @dataclasses.dataclass
    class Noting(train.Callback):
        def after_batch(self, learner):
            heard.append(self)
            learner.callbacks[learner.callbacks.index(self)] = Noting()

    scalar_learner([1], [2], [3], callbacks=[Noting()]).fit(1)
    assert len(set(map(id, heard))) == 3
