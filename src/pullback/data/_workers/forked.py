"""Worker processes that are forked for each epoch, and so inherit the data set."""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from pullback.data._workers.outcomes import (
    Work,
    death,
    limit_threads,
    outcome_of,
    pickled_job,
    result_of,
)

_dumps = functools.partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL)


@contextlib.contextmanager
def forked_workers(work: Work, count: int) -> Iterator[list["ForkedWorker"]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(ForkedWorker(work))) for _ in range(count)]


class ForkedWorker:
    """A worker with a pipe of its own, so that its death can leave no shared lock held."""

    def __init__(self, work: Work) -> None:
        forking: Any = multiprocessing.get_context("fork")
        self._pipe, theirs = forking.Pipe()
        self._process = forking.Process(target=_serve, args=(work, theirs), daemon=True)
        with theirs, warnings.catch_warnings():
            # JAX warns of every fork. A worker computes on NumPy, and is refused a device's values.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
            self._process.start()
        # At exit multiprocessing sends SIGTERM and waits. Registered later, this runs before that.
        atexit.register(self.close)

    def submit(self, job: Any) -> Callable[[], Any]:
        message = pickled_job(job, _dumps)
        with contextlib.suppress(OSError):  # A death is reported when the result is due.
            self._pipe.send_bytes(message)
        return self._receive

    def close(self) -> None:
        atexit.unregister(self.close)
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self) -> Any:
        try:
            # A process that the worker started would keep the pipe open after the worker's death.
            while not self._pipe.poll(0.5):
                if not self._process.is_alive():
                    raise EOFError
            outcome = self._pipe.recv_bytes()
        except (EOFError, OSError):
            self.close()
            raise death(self._process.pid, self._process.exitcode or 0) from None
        return result_of(outcome, pickle.loads)


def _serve(work: Work, pipe: Any) -> None:
    gc.freeze()  # The parent's garbage is not ours to finalise: it may own other workers.
    # The terminal and job schedulers send these to the whole group. The training process answers
    # them by finishing its step, for which it may still need a batch.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    limit_threads()
    outcomes: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_send, args=(outcomes, pipe), daemon=True).start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        job = pipe.recv_bytes()
        outcomes.put(outcome_of(lambda x: work(pickle.loads(x)), job, _dumps, pickle.loads))


def _send(outcomes: queue.SimpleQueue[bytes], pipe: Any) -> None:
    """A full pipe blocks its sender, so this is a thread of its own and the work goes on."""
    while True:
        pipe.send_bytes(outcomes.get())


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
