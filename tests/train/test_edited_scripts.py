import copy

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim
from tests.train.toy import (
    at,
    classifier,
    every_step,
    fitted,
    frozen_then_free,
    halve_rate,
    lose_snapshots_after,
    network,
    outcome,
    scalar_learner,
)


def numbered(size, kind, shuffle=True):
    class Stream:
        def __iter__(self):
            return ((np.float32(n), 0) for n in range(10))

    rows = np.arange(10, dtype=np.float32)
    return (
        data.Loader(Stream(), size)
        if kind == "stream"
        else data.Loader((rows, rows), size, shuffle)
    )


@pytest.mark.parametrize("kind", ["arrays", "stream"])
@pytest.mark.parametrize(("sizes", "steps"), [((4, 2), 4), ((2, 3), 4), ((3, 64), 2)])
def test_an_edited_batch_size_applies_and_gives_each_sample_once(tmp_path, kind, sizes, steps):
    seen = []
    spy = at("before_batch", lambda learner: seen.extend(learner.inputs.tolist()))
    first, second = (
        scalar_learner(train=numbered(size, kind), callbacks=[spy], run_dir=tmp_path)
        for size in sizes
    )
    first.fit(steps=1)
    with pytest.warns(
        pb.PullbackWarning, match="train.batch_size was {} and is now {}".format(*sizes)
    ):
        second.fit(epochs=1)
    assert (sorted(seen), second.step) == (list(range(10)), steps)


def test_an_edited_shuffle_waits_for_the_next_epoch():
    seen = []
    spy = at("before_batch", lambda learner: seen.extend(learner.inputs.tolist()))
    learner = fitted(scalar_learner(train=numbered(2, "arrays"), callbacks=[spy]), steps=2)
    learner.train.shuffle = False
    learner.fit(epochs=2)
    assert sorted(seen[:10]) == seen[10:] == list(range(10)) != seen[:10]


def test_an_edited_setting_applies_once_with_a_warning(tmp_path):
    def resumed(lr, steps):
        callbacks = [at("after_step", halve_rate)]
        return fitted(
            scalar_learner([1], lr=lr, callbacks=callbacks, run_dir=tmp_path), steps=steps
        )

    resumed(1.0, steps=2)
    with pytest.warns(pb.PullbackWarning, match=r"optimizer\.lr was 1\.0 and is now 8\.0"):
        assert float(resumed(8.0, steps=3).model.w) == 1 - 1 - 0.5 - 8
    assert float(resumed(8.0, steps=4).model.w) == 1 - 1 - 0.5 - 8 - 4


def test_an_edit_reaches_a_later_stage_with_one_warning(tmp_path):
    frozen_then_free(classifier(tmp_path, every_step()))
    lose_snapshots_after(tmp_path, 15)
    learner = classifier(tmp_path, optimizer=optim.Adam(lr=0.5))
    with pytest.warns(pb.PullbackWarning, match="optimizer.lr") as warnings:
        frozen_then_free(learner)
    assert (len(warnings), learner.optimizer.lr, learner.step) == (1, 0.5, 30)


def sized(classes=3, bias=True, extra=()):
    return nn.Sequential(nn.Linear(4, 8), nn.relu, nn.Linear(8, classes, bias=bias), *extra)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (sized, lambda: sized(5), r"model\.2\.weight is float32 \(8, 3\) .* float32 \(8, 5\)"),
        (sized, lambda: sized(bias=False), r"model\.2\.bias"),
        (sized, lambda: sized(extra=[nn.Linear(3, 3)]), r"model\.3\.weight is missing"),
        (lambda: sized(extra=[nn.Linear(3, 3)]), sized, r"model\.3\.weight .* missing now"),
        (network, lambda: network(width=9), r"model\.0\.weight"),
    ],
)
def test_an_edited_shape_is_an_error_and_nothing_is_overwritten(tmp_path, before, after, message):
    classifier(tmp_path, model=before).fit(epochs=1)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    edited = classifier(tmp_path, model=after)
    untouched = copy.deepcopy(outcome(edited))
    with pytest.raises(pb.PullbackError, match=message):
        edited.fit(epochs=2)
    assert outcome(edited) == untouched
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == files


def test_another_kind_of_optimizer_is_an_error(tmp_path):
    classifier(tmp_path).fit(epochs=1)
    with pytest.raises(pb.PullbackError, match="optimizer is Adam in the snapshot, but SGD now"):
        classifier(tmp_path, optimizer=optim.SGD()).fit(epochs=2)


def test_without_strictness_a_changed_model_keeps_what_fits(tmp_path):
    old = fitted(classifier(tmp_path, model=sized), epochs=1)
    new = classifier(tmp_path, model=lambda: sized(5), strict=False, seed=1)
    head = new.model[2].weight.tolist()
    with pytest.warns(pb.PullbackWarning) as warnings:
        new.fit(epochs=1)
    assert "model.2.weight" in str(warnings[0].message)
    assert (new.model[0].weight.tolist(), new.model[2].weight.tolist()) == (
        old.model[0].weight.tolist(),
        head,
    )
    new.fit(epochs=2)
    steps = {path: int(state["steps"]) for path, state in new.optimizer.state.items()}
    assert steps == {"0.weight": 20, "0.bias": 20, "2.weight": 10, "2.bias": 10}
