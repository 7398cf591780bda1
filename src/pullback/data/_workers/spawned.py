"""Worker processes that are new interpreters, for systems that have no safe fork.

They never import the main module. Starting one is slow, so it waits for another epoch, of any
loader. The data set is sent again for each epoch, as a fork would see it afresh.
"""

import atexit
import contextlib
import functools
import math
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

from pullback._base.system import processes
from pullback.data._errors import DataError, WorkerError
from pullback.data._jobs import JobLoader
from pullback.data._reachable import reachable
from pullback.data._workers import pickling, spawned_main
from pullback.data._workers.outcomes import death, pickled_job, result_of
from pullback.data._workers.process_state import ProcessState, worker_environment
from pullback.data._workers.shared_arrays import BufferFile
from pullback.data._workers.spawned_main import Kind

# The training process answers a stop signal by finishing its step, for which it may need a batch.
_PROGRAM = f"""
import signal, sys
for name in {{"SIGINT", "SIGTERM", "SIGBREAK"}} & vars(signal).keys():
    signal.signal(getattr(signal, name), signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from {spawned_main.__name__} import main
main()
"""

_SECONDS_TO_START = 0.5  # Roughly. To wait any longer for a worker would save nothing.

_idle: list["SpawnedWorker"] = []
_files: weakref.WeakKeyDictionary[Any, BufferFile] = weakref.WeakKeyDictionary()
processes.at_fork(after_in_child=_idle.clear)


@contextlib.contextmanager
def spawned_workers(loader: JobLoader, count: int, owner: Any) -> Iterator[list["SpawnedWorker"]]:
    """The file of the data set's arrays is kept for as long as `owner` lives."""
    with contextlib.ExitStack() as stack:
        file = _files.pop(owner, None) or BufferFile()
        stack.callback(_files.__setitem__, owner, file)

        def taken(worker: SpawnedWorker) -> SpawnedWorker:
            stack.callback(worker.release)
            return worker

        workers = [taken(_idle_worker() or SpawnedWorker()) for _ in range(count)]
        epoch, classes = _epoch_message(loader, file)
        for worker in workers:
            worker.begin(epoch, classes)
        for place, worker in enumerate(workers):
            try:
                worker.receive()
            except (DataError, WorkerError):
                if worker.epochs == 1:
                    raise
                worker.close()  # It may have imported a module that has been reloaded since.
                workers[place] = taken(SpawnedWorker())
                workers[place].begin(epoch, classes)
                workers[place].receive()
        del epoch
        yield workers


def _idle_worker() -> "SpawnedWorker | None":
    try:
        return _idle.pop()
    except IndexError:
        return None


def _epoch_message(loader: JobLoader, file: BufferFile) -> tuple[bytes, pickling.Classes]:
    classes: pickling.Classes = {}
    buffers: list[pickle.PickleBuffer] = []
    try:
        data_set = pickling.dumps(loader, classes, buffers)
    except pickling.Unpicklable as error:
        paths = (path for path, value in reachable(loader.roots) if value is error.culprit)
        path = (
            next(paths, "a part of the data set")
            .replace("._source", "")
            .replace("._transform", ".transform")
        )
        raise DataError(
            f"Cannot send {path}, a {type(error.culprit).__name__}, to a worker process: {error}.",
            hint="On this system workers get the data set by pickling. Open it in the worker, "
            "when a sample first needs it, and leave it out in __getstate__. Or use threads=True.",
        ) from None
    parts = ProcessState.current(), file.path, file.update(buffers), data_set
    return pickle.dumps(parts), classes


class SpawnedWorker:
    """Its standard input and output carry the messages. It ends when its input does."""

    def __init__(self) -> None:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self._process = subprocess.Popen(
            [sys.executable, *flags, "-P", "-c", _PROGRAM, *map(str, sys.path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=worker_environment(),
            **processes.apart_from_terminal(),
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._parent = self._process.stdin, os.getpid()
        self.epochs = self._unanswered = 0
        self._classes: pickling.Classes = {}
        self._outcomes: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        listen = functools.partial(_listen, self._process.stdout, self._outcomes)
        self._listener = threading.Thread(target=listen, name="pullback-listener", daemon=True)
        self._listener.start()
        atexit.register(self.close)

    def begin(self, epoch: bytes, classes: pickling.Classes) -> None:
        self.epochs, self._classes = self.epochs + 1, dict(classes)
        self._send(Kind.BEGIN, epoch)

    def submit(self, job: Any) -> Callable[[], Any]:
        dumps = functools.partial(pickling.dumps, classes=self._classes)
        self._send(Kind.JOB, pickled_job(job, dumps))
        return self.receive

    def receive(self) -> Any:
        if (outcome := self._next_outcome(math.inf)) is None:
            with contextlib.suppress(subprocess.TimeoutExpired):  # Its pipe closes before it ends.
                self._process.wait(5)
            self.close()
            raise death(self._process.pid, self._process.returncode)
        return result_of(outcome, lambda x: pickling.loads(x, self._classes))

    def release(self) -> None:
        """Keep it for another epoch, unless a batch that nobody wants keeps it busy."""
        try:
            # The garbage collector may end up here in the very thread that would have to answer.
            if threading.current_thread() is self._listener or self._input.closed:
                return
            deadline = time.monotonic() + _SECONDS_TO_START
            while self._unanswered:
                if self._next_outcome(deadline) is None:
                    return
            self._send(Kind.END, b"")
            if self._next_outcome(math.inf) is not None:
                self._classes = {}
                _idle.append(self)
        finally:
            if self not in _idle:
                self.close()

    def _next_outcome(self, deadline: float) -> bytes | None:
        while time.monotonic() < deadline:
            # A process that the worker started may keep the pipe open after the worker's death.
            is_dead = self._process.poll() is not None
            with contextlib.suppress(queue.Empty):
                outcome = self._outcomes.get(timeout=0.1)
                self._unanswered -= 1
                return outcome
            if is_dead:
                break
        return None

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._parent:
            self._process.kill()
            self._process.wait()
        self._input.close()

    def _send(self, kind: Kind, content: bytes) -> None:
        self._unanswered += 1
        with contextlib.suppress(OSError, ValueError):  # A death is reported when a result is due.
            spawned_main.send(self._input, kind, content)


def _listen(pipe: IO[bytes], outcomes: queue.SimpleQueue[bytes | None]) -> None:
    """Collect a worker's outcomes, and print what it prints where this process does."""
    try:
        with pipe:
            while not (line := pipe.readline()).endswith(spawned_main.GREETING) and line:
                _show(Kind.STDOUT, line)  # Python may print as it starts.
            for kind, content in spawned_main.messages(pipe):
                if kind is Kind.OUTCOME:
                    outcomes.put(content)
                else:
                    _show(kind, content)
    finally:
        outcomes.put(None)


def _show(kind: Kind, text: bytes) -> None:
    stream = sys.stdout if kind is Kind.STDOUT else sys.stderr
    with contextlib.suppress(OSError, ValueError):  # It is closed, or cannot encode the text.
        print(text.decode(errors="replace"), end="", file=stream, flush=True)
