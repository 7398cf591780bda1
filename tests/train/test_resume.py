import copy
import dataclasses
import json
import random
import threading

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from tests.train.toy import (
    Scale,
    at,
    at_step,
    classifier,
    every_step,
    fitted,
    frozen_then_free,
    halve_rate,
    lose_snapshots_after,
    outcome,
    raising,
    samples,
    scalar_learner,
    snapshots_in,
)


def test_a_rate_that_a_callback_halves_goes_on_halving(tmp_path):
    rates = []
    callbacks = [
        at("before_step", lambda x: rates.append(x.optimizer.lr)),
        at("after_step", halve_rate),
    ]
    for steps in (3, 4):
        scalar_learner(*[[1]] * 9, callbacks=callbacks, run_dir=tmp_path).fit(steps=steps)
    assert rates == [1, 0.5, 0.25, 0.125]


def test_resume_gives_exactly_the_remaining_batches_masks_and_events(tmp_path):
    def heard(seed):
        log = []

        def listen(event, learner):
            log.append((event, learner.outputs.tolist() if event == "after_forward" else None))

        classifier(tmp_path, listen, every_step(), seed=seed).fit(epochs=1)
        return log

    unbroken = heard(seed=0)
    lose_snapshots_after(tmp_path, 4)
    # Another seed: the weights, the shuffle and the masks must all come from the snapshot.
    assert heard(seed=None) == unbroken[:1] + unbroken[3 + 4 * 7 :]


@pytest.mark.parametrize("kill_at", [2, 10, 14])
def test_any_iterable_resumes_even_if_it_shuffles_with_global_generators(tmp_path, kill_at):
    class Shuffled:
        def __iter__(self):
            inputs, labels = samples()
            for rows in np.random.permutation(40).reshape(10, 4):
                yield inputs[rows] + random.random(), labels[rows]

    unbroken = fitted(classifier(tmp_path, every_step(), train=Shuffled()), epochs=2)
    lose_snapshots_after(tmp_path, kill_at)
    assert outcome(fitted(classifier(tmp_path, train=Shuffled()), epochs=2)) == outcome(unbroken)


def test_a_finished_run_makes_no_update_and_says_so(tmp_path, capsys):
    first = fitted(classifier(tmp_path), epochs=2)
    files, events = snapshots_in(tmp_path), []
    again = fitted(classifier(tmp_path, lambda event, _: events.append(event), seed=None), epochs=2)
    assert "already finished" in capsys.readouterr().out
    assert (outcome(again), events, snapshots_in(tmp_path)) == (outcome(first), [], files)


def test_a_finished_run_can_be_extended(tmp_path):
    classifier(tmp_path).fit(epochs=1)
    classifier(tmp_path).fit(epochs=2)
    longer = fitted(classifier(tmp_path), more_epochs=1)
    assert outcome(longer) == outcome(fitted(classifier(), epochs=3))


def slower_each_time(learner):
    for goal in ({"more_epochs": 1}, {"more_epochs": 1}, {"epochs": 3}):
        learner.fit(**goal)
        learner.optimizer.lr /= 10


def stopped_early_then_resized(learner):
    stop = raising(train.CancelFit, "after_epoch")
    learner.callbacks.append(stop)
    learner.fit(epochs=100)
    learner.callbacks.remove(stop)
    learner.model = nn.Sequential(learner.model, nn.relu, nn.Linear(3, 5))
    learner.optimizer = optim.SGD(lr=0.1, momentum=0.5)
    learner.train = data.Loader(samples(), batch_size=4, shuffle=True)
    learner.fit(epochs=3)


@pytest.mark.parametrize("kill_at", [4, 10, 13, 25, 30])
@pytest.mark.parametrize("script", [frozen_then_free, slower_each_time, stopped_early_then_resized])
def test_a_script_of_several_stages_resumes_in_the_right_one(tmp_path, script, kill_at):
    script(unbroken := classifier(tmp_path, every_step()))
    lose_snapshots_after(tmp_path, kill_at)
    steps = []
    script(resumed := classifier(tmp_path, at("after_step", lambda x: steps.append(x.step))))
    assert steps == list(range(kill_at + 1, 31))
    assert outcome(resumed) == outcome(unbroken)


def test_a_script_goes_on_from_a_notebook_s_many_fits(tmp_path):
    notebook = classifier(tmp_path)
    notebook.fit(epochs=1)
    notebook.fit(epochs=2)
    script = fitted(classifier(tmp_path), epochs=3)
    assert outcome(script) == outcome(fitted(classifier(), epochs=3))


def test_an_error_leaves_a_snapshot_of_the_last_whole_step(tmp_path):
    halve = at("before_step", halve_rate)
    with pytest.raises(KeyError):
        classifier(tmp_path, halve, raising(KeyError(), "after_step", at_step(7))).fit(epochs=2)
    assert [path.stem for path in snapshots_in(tmp_path)] == ["run-000001-step-6"]
    resumed = fitted(classifier(tmp_path, halve), epochs=2)
    assert outcome(resumed) == outcome(fitted(classifier(None, halve), epochs=2))


def test_a_buffer_created_after_construction_is_restored(tmp_path):
    class Counting(Scale):
        def __call__(self, x):
            if not hasattr(self, "seen"):
                self.seen = nn.Buffer(pb.zeros(()))
            self.seen = self.seen + x.shape[0]
            return self.w * x

    for epochs in (1, 2):
        learner = scalar_learner([1, 2, 3], run_dir=tmp_path)
        learner.model = Counting()
        learner.fit(epochs)
    assert (type(learner.model.seen), float(learner.model.seen)) == (nn.Buffer, 6)


@dataclasses.dataclass
class Note:
    text: str
    size: pb.Tensor


def test_a_callback_s_attributes_come_back_with_their_types_and_ties(tmp_path):
    plain = [{1: (2.5, None), "1": {3}, (4, 5): [b"\x00"]}, np.float32(0.1), tmp_path, 2**80]

    class Hoard(train.Callback):
        def __init__(self):
            self._private, self.function = "fresh", lambda: "code"

        def after_step(self, learner):
            self._private, self.plain, self.event = "used", plain, train.Event.AFTER_STEP
            self.nan, self.array = float("nan"), np.arange(6).reshape(2, 3).T
            self.note, self.grads = Note("a", pb.asarray([7])), learner.grads
            self.twin, self.model, self.learner = (
                copy.deepcopy(learner.model),
                learner.model,
                learner,
            )

    first = fitted(classifier(tmp_path, before := Hoard()), steps=2)
    second = fitted(classifier(tmp_path, after := Hoard(), seed=None), steps=2)
    assert (after._private, after.function(), repr(after.plain)) == ("fresh", "code", repr(plain))
    assert after.event is train.Event.AFTER_STEP and np.isnan(after.nan)
    assert (after.array.tolist(), after.note.size.tolist()) == ([[0, 3], [1, 4], [2, 5]], [7])
    assert after.model is second.model and after.learner is second and after.twin is not after.model
    inputs = samples()[0]
    assert after.twin.eval()(inputs).tolist() == first.model.eval()(inputs).tolist()
    assert (2 * after.grads)[0].weight.tolist() == (2 * before.grads)[0].weight.tolist()


def test_an_attribute_that_cannot_be_saved_is_an_error_before_training(tmp_path):
    class Guarded(train.Callback):
        def __init__(self):
            self.things = {"lock": threading.Lock()}

    learner = classifier(tmp_path, Guarded())
    with pytest.raises(TypeError, match=r"(?s)callbacks\.Guarded\.things\.lock.*underscore"):
        learner.fit(epochs=1)
    assert learner.step == 0


def doubled_loss(outputs, targets):
    return 2 * nn.cross_entropy(outputs, targets)


def new_network():
    return nn.Sequential(nn.Linear(4, 5), pb.tanh, nn.Linear(5, 6), nn.relu, nn.Linear(6, 3))


@pytest.mark.parametrize("kill_at", [10, 13])
@pytest.mark.parametrize(
    "change",
    [
        lambda learner: setattr(learner, "accumulate", 2),
        lambda learner: setattr(learner, "loss_function", doubled_loss),
        lambda learner: setattr(learner, "optimizer", optim.SGD(0.1, momentum=0.9, nesterov=True)),
        lambda learner: learner.objects.update(model=new_network(), optimizer=optim.Adam()),
        lambda learner: vars(learner.train).update(batch_size=8, shuffle=False),
    ],
    ids=["accumulate", "loss", "optimizer", "model", "loader"],
)
def test_what_a_callback_has_replaced_is_restored(tmp_path, change, kill_at):
    def result():
        snapshots = train.Snapshots(train.Every(steps=1, epochs=1), keep=None)
        learner = classifier(tmp_path, train.when(train.At(epochs=1), change), snapshots)
        return outcome(fitted(learner, epochs=2))

    unbroken = result()
    lose_snapshots_after(tmp_path, kill_at)
    assert result() == unbroken


def test_a_callback_may_hold_the_loss_function(tmp_path):
    class Holder(train.Callback):
        def after_epoch(self, learner):
            self.held = learner.loss_function

    classifier(tmp_path, Holder()).fit(epochs=1)
    learner = fitted(classifier(tmp_path, holder := Holder()), epochs=1)
    assert holder.held is learner.loss_function is nn.cross_entropy


@pytest.mark.parametrize("kill_at", [5, 10, 15])
def test_the_built_in_callbacks_resume_together(tmp_path, kill_at):
    def result():
        callbacks = [
            train.MixUp(),
            train.ClipGradients(0.5),
            train.WeightAverage(0.9),
            train.KeepBest(),
            train.ReduceOnPlateau(patience=1),
            train.EarlyStopping(patience=3),
            train.Snapshots(train.Every(steps=5), keep=None),
        ]
        return outcome(fitted(classifier(tmp_path, *callbacks, metrics=[train.F1()]), epochs=3))

    unbroken = result()
    lose_snapshots_after(tmp_path, kill_at)
    assert result() == unbroken


@pytest.mark.draws
def test_the_log_has_no_row_lost_or_doubled(tmp_path):
    unbroken = fitted(classifier(tmp_path, every_step()), epochs=3)
    lose_snapshots_after(tmp_path, 13)
    (tmp_path / "curves.png").unlink(missing_ok=True)
    classifier(tmp_path).fit(epochs=3)
    rows = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert rows == unbroken.history
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_tied_weights_stay_one_tensor(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.relu, nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model

    classifier(tmp_path, model=tied).fit(epochs=1)
    resumed = fitted(classifier(tmp_path, model=tied), epochs=2)
    assert resumed.model[2].weight is resumed.model[0].weight
    assert outcome(resumed) == outcome(fitted(classifier(model=tied), epochs=2))


def test_a_new_learner_around_the_trained_model_resumes_without_a_warning(tmp_path):
    halve = at("after_epoch", halve_rate)
    old = fitted(classifier(tmp_path, halve), epochs=1)
    new = classifier(tmp_path, halve, model=lambda: old.model, optimizer=old.optimizer)
    assert outcome(fitted(new, epochs=2)) == outcome(fitted(classifier(None, halve), epochs=2))


def test_resume_false_moves_the_old_run_aside(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    classifier(tmp_path).fit(epochs=2)
    classifier(tmp_path).fit(epochs=1, resume=False)
    fresh = classifier(tmp_path, resume=False)
    fresh.fit(steps=3)
    fresh.fit(steps=5)
    assert [path.stem[-6:] for path in snapshots_in(tmp_path)] == ["step-3", "step-5"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "earlier-3").exists()
    assert fitted(classifier(tmp_path / "earlier-1"), epochs=0).epoch == 2
