import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.train.toy import (
    at,
    at_step,
    classifier,
    fitted,
    outcome,
    scalar_learner,
    snapshots_in,
)


@pytest.mark.parametrize("goal", ["epochs", "more_epochs"])
@pytest.mark.parametrize("restart", ["no folder", "same learner", "new learner"])
@pytest.mark.parametrize(
    ("number", "stop", "is_now", "place"),
    [
        (signal.SIGINT, KeyboardInterrupt, at_step(6), (6, 7)),
        (signal.SIGTERM, SystemExit, lambda learner: not learner.training, (4, 1)),
    ],
)
def test_a_signal_stops_after_a_whole_batch_and_nothing_is_lost(
    tmp_path, number, stop, is_now, place, restart, goal
):
    def made(*callbacks):
        return classifier(None if restart == "no folder" else tmp_path, *callbacks, accumulate=3)

    unsent = [number]
    send = lambda _: signal.raise_signal(unsent.pop())  # noqa: E731
    learner = made(at("after_forward", send, lambda x: unsent and is_now(x)))
    with pytest.raises(stop):
        learner.fit(**{goal: 2})
    assert (learner.step, learner.batch) == place
    learner = made() if restart == "new learner" else learner
    learner.fit(**{goal: 2})
    assert outcome(learner) == outcome(fitted(classifier(accumulate=3), epochs=2))


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    twice = lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)]  # noqa: E731
    learner = classifier(tmp_path, at("after_loss", twice, at_step(3)))
    with pytest.raises(KeyboardInterrupt):
        learner.fit(epochs=1)
    assert (learner.step, snapshots_in(tmp_path)) == (3, [])


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_forked_during_a_fit_can_be_terminated():
    def fork(_):
        forking = multiprocessing.get_context("fork")
        started = forking.Event()
        child = forking.Process(target=lambda: (started.set(), time.sleep(30)))
        child.start()
        started.wait(30)
        child.terminate()
        child.join()
        codes.append(child.exitcode)

    codes = []
    scalar_learner([1], callbacks=[at("after_epoch", fork)]).fit(epochs=1)
    assert codes == [-signal.SIGTERM]


def test_a_fit_outside_the_main_thread_works():
    learner = scalar_learner([1])
    thread = threading.Thread(target=learner.fit, args=[2])
    thread.start()
    thread.join()
    assert learner.step == 2


@pytest.mark.windows
@pytest.mark.parametrize("how", ["Ctrl-Break", "closed window"])
def test_the_ways_that_windows_stops_a_program_take_a_snapshot(tmp_path, how, monkeypatch):
    from pullback._base.system import win32

    def stop(learner):
        if how == "Ctrl-Break":
            return signal.raise_signal(signal.SIGBREAK)
        # As Windows does: the process would end when this thread has.
        kept.append(pool.submit(lambda: reactions[0]() or snapshots_in(tmp_path)))
        while not learner._signals.waiting:
            time.sleep(0.01)

    reactions, kept, register = [], [], win32.before_console_closes
    monkeypatch.setattr(
        win32, "before_console_closes", lambda x: reactions.append(x) or register(x)
    )
    with ThreadPoolExecutor(1) as pool, pytest.raises(SystemExit):
        classifier(tmp_path, at("after_forward", stop, at_step(6))).fit(epochs=1)
    assert (kept[0].result() if kept else snapshots_in(tmp_path))[-1].name.endswith(
        "step-7.safetensors"
    )
