"""Running jobs ahead of their use, in threads or forked processes, with results in order."""

import atexit
import collections
import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from pullback.data._errors import DataError, WorkerError

Work = Callable[[Any], Any]
# Starts a job, and returns the function that waits for its result.
Submit = Callable[[Any], Callable[[], Any]]

# The terminal and job schedulers send these to the whole group. The training process answers them
# by finishing its step, for which it may still need a batch.
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def in_threads(work: Work, jobs: Iterator[Any], count: int, ahead: int) -> Generator[Any]:
    pool = ThreadPoolExecutor(count, thread_name_prefix="pullback-loader")
    try:
        yield from _in_order(lambda job: pool.submit(work, job).result, jobs, ahead)
    finally:
        # The garbage collector may end up here in one of the pool's own threads.
        inside = threading.current_thread().name.startswith("pullback-loader")
        pool.shutdown(wait=not inside, cancel_futures=True)


def in_processes(work: Work, jobs: Iterator[Any], count: int, ahead: int) -> Generator[Any]:
    with contextlib.ExitStack() as stack:
        workers = itertools.cycle(
            [stack.enter_context(contextlib.closing(_Process(work))) for _ in range(count)]
        )
        yield from _in_order(lambda job: next(workers).submit(job), jobs, ahead)


def _in_order(submit: Submit, jobs: Iterator[Any], ahead: int) -> Iterator[Any]:
    waiting: collections.deque[Callable[[], Any]] = collections.deque()
    failure = None
    while True:
        try:
            for job in itertools.islice(jobs, ahead + 1 - len(waiting)):
                waiting.append(submit(job))
        except Exception as error:  # It waits its turn, as it would without workers.
            failure, jobs = error, iter(())
        if not waiting:
            break
        yield waiting.popleft()()
    if failure:
        raise failure


class _Process:
    """A worker with a pipe of its own, so that its death can leave no shared lock held."""

    def __init__(self, work: Work) -> None:
        forking = multiprocessing.get_context("fork")
        self._pipe, theirs = forking.Pipe()
        self._process = forking.Process(target=_serve, args=(work, theirs), daemon=True)
        with theirs, warnings.catch_warnings():
            # JAX warns of every fork. A worker computes on NumPy, and is refused a device's values.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
            self._process.start()
        # At exit multiprocessing sends SIGTERM and waits. Registered later, this runs before that.
        atexit.register(self.close)

    def submit(self, job: Any) -> Callable[[], Any]:
        message = _pickled(job, "the stream's items to a worker process")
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
            message = self._pipe.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None
        result, failure = pickle.loads(message)
        if failure:
            raise result from WorkerTraceback(f"\n{failure}")
        return result

    def _death(self) -> WorkerError:
        self.close()
        code = self._process.exitcode or 0
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        return WorkerError(
            f"A loader's worker (process {self._process.pid}) died with {cause}.",
            hint="The system kills a process when memory runs out. To debug, use workers=0.",
        )


class WorkerTraceback(Exception):
    """The traceback of an exception in a worker process, which pickling would lose."""


def _serve(work: Work, pipe: Connection) -> None:
    gc.freeze()  # The parent's garbage is not ours to finalise: it may own other workers.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its thread pool hangs after a fork.
    results: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_send, args=(results, pipe), daemon=True).start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        job = pipe.recv_bytes()
        try:
            results.put(_pickled((work(pickle.loads(job)), ""), "a batch from a worker process"))
        except Exception as error:
            results.put(pickle.dumps((_portable(error), traceback.format_exc())))


def _send(results: queue.SimpleQueue[bytes], pipe: Connection) -> None:
    """A full pipe blocks its sender, so this is a thread of its own and the work goes on."""
    while True:
        pipe.send_bytes(results.get())


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _pickled(value: Any, what: str) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise DataError(f"Cannot send {what}: {error}.", hint="Use threads=True.") from error


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return WorkerError(f"A loader's worker raised {type(error).__name__}: {error}")
    return error
