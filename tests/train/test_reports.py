import numpy as np
import pytest

import pullback as pb
from pullback import optim, train
from tests.train.toy import Scale, at, batches_of, mean_output, scalar_learner


class Reporting(Scale):
    def __call__(self, x):
        train.report(size=x, fixed=2.5)
        train.report(size=3 * x)
        return self.w * x


def test_a_compiled_model_reports_true_means_to_whichever_run_calls_it():
    model = Reporting()
    model = pb.compile(model)
    assert float(model(pb.asarray([100.0]))[0]) == 100  # No run is listening.
    for scale in (1, 10):
        batches = batches_of([scale], [3 * scale, 5 * scale, 7 * scale])
        run = train.Run({}, progress=False)
        for x, _ in run.batches(batches, epochs=3):
            model(x)
        assert [(row["train/size"], row["train/fixed"]) for row in run.history] == [
            (8 * scale, 2.5)
        ] * 3


def test_reports_from_a_model_cost_no_program_and_change_no_gradient():
    batches = batches_of([1], [3, 5, 7])
    learner = train.Learner(Reporting(), optim.SGD(lr=1), mean_output, batches, batches[:1])
    before = pb.counters().compiled_runs
    learner.fit(epochs=2)
    assert pb.counters().compiled_runs - before == 2 * 3
    assert (learner.history[1]["train/size"], learner.history[1]["valid/size"]) == (8, 2)
    assert float(learner.model.w) == 1 - 2 * (1 + 5)


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.array([1, 3]), pb.asarray([1, 3])])
@pytest.mark.parametrize(
    ("event", "columns"),
    [
        ("before_epoch", ["x"]),
        ("before_train", ["train/x"]),
        ("after_step", ["train/x"]),
        ("after_batch", ["train/x", "valid/x"]),
        ("after_validate", ["valid/x"]),
        ("after_epoch", ["x"]),
    ],
)
def test_a_report_is_named_by_its_pass_and_is_there_for_callbacks_that_read(event, columns, value):
    class Reader(train.Callback):
        order = train.Order.READS

        def after_epoch(self, learner):
            self.row = dict(learner.history[-1])

    callbacks = [reader := Reader(), at(event, lambda _: train.report(x=value))]
    scalar_learner([1], [2, 3], valid=batches_of([1]), callbacks=callbacks).fit(epochs=1)
    assert {k: x for k, x in reader.row.items() if k.endswith("x")} == dict.fromkeys(columns, 2)


def test_python_numbers_are_weighted_by_samples():
    spy = at("after_batch", lambda learner: train.report(number=learner.batch))
    learner = scalar_learner([0], [0, 0, 0], callbacks=[spy])
    learner.fit(epochs=1)
    assert learner.history[0]["train/number"] == (1 + 3 * 2) / 4


def test_recent_gives_the_means_so_far_in_this_pass():
    seen = []
    spy = at("after_batch", lambda learner: seen.append(learner.recent()))
    scalar_learner([1], [3, 5, 7], lr=0, valid=batches_of([9]), callbacks=[spy]).fit(epochs=1)
    assert seen == [{"train/loss": 1}, {"train/loss": 4}, {"valid/loss": 9}]


def test_only_numbers_can_be_reported():
    with pytest.raises(TypeError, match="note must be a number"):
        train.report(note="fine")


@pytest.mark.parametrize("name", ["loss", "train/loss", "mean_output"])
def test_a_report_is_not_blended_into_the_learner_s_own_column(name):
    reporter = at("after_loss", lambda learner: train.report(**{name: 100.0}))
    learner = scalar_learner([3], metrics=[mean_output], callbacks=[reporter])
    with pytest.warns(pb.PullbackWarning, match=f"{name}' is left out"):
        learner.fit(epochs=1)
    assert learner.history == [{"epoch": 1, "step": 1, "train/loss": 3, "train/mean_output": 3}]
