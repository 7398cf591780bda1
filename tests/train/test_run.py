import collections
import signal

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from pullback._runtime.context import context
from tests.train.toy import Scale, batches_of, lose_snapshots_after, raising, samples


def adversaries(run_dir, *callbacks):
    """Two models and two optimizers, with a memory and a generator of NumPy's beside them."""
    pb.random.seed(0)
    maker, critic = nn.Linear(2, 4), nn.Linear(4, 1)
    optimizers = [optim.Adam(lr=0.01), optim.SGD(lr=0.01, momentum=0.9)]
    memory, source = collections.deque(maxlen=3), np.random.default_rng(0)
    objects = {"maker": maker, "critic": critic, "optimizers": optimizers}
    run = train.Run(
        objects | {"memory": memory, "source": source}, run_dir, callbacks=callbacks, progress=False
    )
    for (real,) in run.batches(data.Loader(samples(20)[:1], 4, shuffle=True), epochs=3):
        noise = pb.random.normal((4, 2)) + source.normal()
        memory.append(maker(noise))
        loss, grads = pb.value_with_gradient(
            lambda c, real=real: (c(memory[0]) - c(real)).mean(), critic
        )
        optimizers[1].update(critic, grads)
        optimizers[0].update(maker, pb.gradient(lambda m, z=noise: -critic(m(z)).mean(), maker))
        train.report(critic_loss=loss)
    return run, {path: x.tolist() for path, x in pb.leaves([maker, critic]).items()}


def test_a_hand_written_loop_resumes_to_the_bit(tmp_path):
    unbroken, weights = adversaries(tmp_path, train.Snapshots(train.Every(steps=7), keep=None))
    lose_snapshots_after(tmp_path, 7)
    steps = []
    resumed, same_weights = adversaries(
        tmp_path, train.when(train.Every(steps=1), lambda run: steps.append(run.step))
    )
    assert steps == list(range(8, 16))
    assert (same_weights, resumed.history) == (weights, unbroken.history)
    assert list(resumed.history[-1]) == ["epoch", "step", "train/critic_loss"]


def test_the_body_of_a_hand_written_loop_is_one_program():
    before = pb.counters()
    adversaries(None)
    # Initial weights are drawn on the reference back end. One program ends the setting up.
    assert pb.counters().compiled_runs - before.compiled_runs == 1 + 15


def test_events_of_a_run_and_a_cancelled_batch():
    heard = []
    callbacks = [lambda event, _: heard.append(event), raising(train.CancelBatch, "before_batch")]
    run = train.Run({}, callbacks=callbacks, progress=False)
    seen = list(run.batches(["skipped", "kept"], epochs=1))
    batches = ["before_batch", "after_batch"] * 2
    assert heard[:3] == ["before_fit", "before_epoch", "before_train"]
    assert heard[3:] == [*batches, "after_train", "after_epoch", "after_fit"]
    assert (seen, run.step) == (["kept"], 1)


def test_a_break_keeps_the_changes_and_gives_back_the_folder_and_the_signals(tmp_path):
    model, handler = Scale(), signal.getsignal(signal.SIGINT)
    run = train.Run({"model": model}, tmp_path, progress=False)
    for x, _ in run.batches(batches_of([1], [10], [100]), epochs=1):
        model.w += x.sum()
        if run.step == 1:
            break
    assert float(model.w) == 12
    assert signal.getsignal(signal.SIGINT) is handler
    assert context.is_outermost and not context.always_compile
    assert len(list(train.Run({}, tmp_path, progress=False).batches([1, 2], epochs=1))) == 2


def test_an_exception_in_the_body_takes_no_snapshot_of_half_a_step(tmp_path):
    def loop(fail):
        model = Scale()
        run = train.Run({"model": model}, tmp_path, progress=False)
        for x, _ in run.batches(batches_of([1], [10]), epochs=2):
            model.w += x.sum()
            if fail and run.step == 2:
                raise KeyError
        return float(model.w)

    with pytest.raises(KeyError):
        loop(fail=True)
    assert loop(fail=False) == 1 + 2 * 11


def test_objects_must_be_named_and_savable(tmp_path):
    with pytest.raises(TypeError, match="Name the objects"):
        train.Run([Scale()])
    with pytest.raises(TypeError, match="environment is a object"):
        next(train.Run({"environment": object()}, tmp_path).batches([1], epochs=1))
