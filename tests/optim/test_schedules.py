import numpy as np
import pytest

import pullback as pb
from pullback import optim, train
from tests.helpers import assert_close, values_of
from tests.train.callbacks import toy

TABLE = [
    (lambda **at: optim.linear(1, 3, 4, **at), [1, 1.5, 2, 2.5, 3, 3]),
    (lambda **at: optim.warm_up(3, 3, **at), [1, 2, 3, 3]),
    (lambda **at: optim.cosine(5, 3, last=1, **at), [5, 4, 2, 1, 1]),
    (lambda **at: optim.step_decay(8, 2, 0.5, **at), [8, 8, 4, 4, 2, 2, 1]),
    (lambda **at: optim.exponential(8, 0.5, steps=2, **at), [8, 4, 2, 2]),
    (
        lambda **at: optim.one_cycle(8, 6, pct_start=0.5, div_factor=2, final_div_factor=1, **at),
        [4, 6, 8, 7, 5, 4, 4, 4],
    ),
    (lambda **at: optim.one_cycle(8, 1, div_factor=2, final_div_factor=4, **at), [8, 1, 1]),
    (
        lambda **at: optim.chain(optim.warm_up(4, 2), optim.cosine(4, 2), **at),
        [2, 4, 4, 2, 0, 0],
    ),
    (
        lambda **at: optim.chain(optim.chain(optim.linear(1, 3, 2, start=1)), lambda n: n, **at),
        [1, 1, 2, 0, 1, 2],
    ),
    (lambda **at: optim.chain(optim.warm_up(2, 2), 7, **at), [1, 2, 7, 7]),
]


@pytest.mark.parametrize(("make", "values"), TABLE)
@pytest.mark.parametrize("start", [0, 3])
def test_schedule_waits_for_its_start_and_then_follows_its_curve(make, values, start):
    expected = values[:1] * start + values
    assert_close([make(start=start)(n) for n in range(len(expected))], expected, 1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.cosine(1, 0), "steps must be at least 1"),
        (lambda: optim.cosine(1, 2.5), "steps must be an integer"),
        (lambda: optim.cosine(optim.SGD(), 5), "must be a number"),
        (lambda: optim.warm_up(-1, 5), "peak must be finite and not negative"),
        (lambda: optim.one_cycle(1, 5, pct_start=30), "pct_start"),
        (lambda: optim.chain(), "chain takes schedules"),
        (lambda: optim.chain(optim.exponential(1, 0.5), 1), "have `steps`"),
        (lambda: optim.chain([optim.cosine(1, 2)]), "last part must be a number or a schedule"),
    ],
)
def test_bad_schedule_is_refused_at_once(make, message):
    with pytest.raises(pb.PullbackError, match=message):
        make()


def test_a_run_resumes_in_a_schedule_that_a_callback_set(tmp_path):
    def anneal(learner):
        rates = optim.warm_up(0.1, 2), optim.cosine(0.1, 6)
        learner.optimizer.lr = optim.chain(*rates, start=learner.optimizer.updates)

    def script(epochs, **options):
        learner = toy.learner_with(train.when(train.At(steps=[2]), anneal), **options)
        learner.fit(epochs=epochs)
        return values_of(learner.model)

    script(1, run_dir=tmp_path)
    assert script(3, run_dir=tmp_path) == script(3)


@pytest.mark.parametrize(
    "edited", [optim.linear(0, 0, 9), optim.cosine(0, 9), optim.chain(optim.cosine(0, 2), 0), 0]
)
def test_a_schedule_that_is_edited_before_a_restart_applies_with_a_warning(tmp_path, edited):
    toy.learner_with(lr=optim.linear(0.05, 0.05, 9), run_dir=tmp_path).fit(epochs=1)
    learner = toy.learner_with(lr=edited, run_dir=tmp_path)
    with pytest.warns(pb.PullbackWarning, match=r"optimizer\.lr"):
        learner.fit(epochs=2)
    np.testing.assert_allclose(learner.model.weight, toy.descent(4)[-1], rtol=1e-5)
