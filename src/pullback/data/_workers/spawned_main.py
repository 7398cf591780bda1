"""The program of a spawned worker, and the messages that it exchanges with the training process."""

import contextlib
import enum
import functools
import gc
import io
import os
import pickle
import queue
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

from pullback.data._errors import DataError
from pullback.data._workers import outcomes, pickling
from pullback.data._workers.shared_arrays import mapped_buffers

GREETING = b"pullback worker\n"
_HEADER = struct.Struct("<BQ")


class Kind(enum.IntEnum):
    """The worker answers each of the first three with an outcome."""

    BEGIN, JOB, END, OUTCOME, STDOUT, STDERR = range(6)


def send(pipe: IO[bytes], kind: Kind, content: bytes) -> None:
    for rest in memoryview(_HEADER.pack(kind, len(content))), memoryview(content):
        while rest:
            rest = rest[pipe.write(rest) :]


def messages(pipe: IO[bytes]) -> Iterator[tuple[Kind, bytes]]:
    with contextlib.suppress(EOFError, OSError):
        while True:
            kind, size = _HEADER.unpack(_read(pipe, _HEADER.size))
            yield Kind(kind), _read(pipe, size)


def _read(pipe: Any, size: int) -> Any:
    rest = memoryview(content := bytearray(size))
    while rest:
        if not (count := pipe.readinto(rest)):
            raise EOFError
        rest = rest[count:]
    return content


def main() -> None:
    # The pipes move out of the way of the user's code, whose native output goes to stderr.
    incoming, outgoing = io.FileIO(os.dup(0), "r"), io.FileIO(os.dup(1), "w")
    os.dup2(nowhere := os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(2 if sys.stderr else nowhere, 1)
    outgoing.write(GREETING)
    lock = threading.Lock()

    def answer(kind: Kind, content: bytes) -> None:
        with lock, contextlib.suppress(OSError):  # `_listen` ends a worker that has no parent.
            send(outgoing, kind, content)

    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Output(answer, kind), "utf-8", "backslashreplace", "\n", True)
        for kind in (Kind.STDOUT, Kind.STDERR)
    )
    requests: queue.SimpleQueue[tuple[Kind, bytes]] = queue.SimpleQueue()
    worker = _Worker()
    threading.Thread(target=_listen, args=(incoming, requests, worker.files), daemon=True).start()
    gc.freeze()
    while True:
        outcome = worker.outcome_of(*requests.get())
        sys.stdout.flush()
        sys.stderr.flush()
        answer(Kind.OUTCOME, outcome)


def _listen(pipe: IO[bytes], requests: queue.SimpleQueue[Any], files: set[str]) -> None:
    for message in messages(pipe):
        requests.put(message)
        del message  # A data set's may be large.
    for path in list(files):  # The training process was killed, and could not remove them.
        with contextlib.suppress(OSError):
            os.remove(path)
    os._exit(0)


class _Output(io.FileIO):
    """Its text goes to the training process. Its descriptor, for native code, is stderr."""

    def __init__(self, answer: Callable[[Kind, bytes], None], kind: Kind) -> None:
        super().__init__(1, "w", closefd=False)
        self._answer, self._kind = answer, kind

    def write(self, content: Any) -> int:
        self._answer(self._kind, bytes(content))
        return len(content)


class _Worker:
    def __init__(self) -> None:
        self.files: set[str] = set()
        self._classes: pickling.Classes = {}
        self._loader: Any = None

    def outcome_of(self, kind: Kind, content: bytes) -> bytes:
        dumps = functools.partial(pickling.dumps, classes=self._classes)
        loads = functools.partial(pickling.loads, classes=self._classes)
        if kind is Kind.JOB:
            return outcomes.outcome_of(lambda x: self._loader.load(loads(x)), content, dumps, loads)
        work = self._begin if kind is Kind.BEGIN else self._end
        return outcomes.outcome_of(work, content, dumps, loads)

    def _begin(self, message: bytes) -> None:
        state, path, spans, data_set = pickle.loads(message)
        self.files.add(path)
        state.adopt()
        try:
            self._loader = pickling.loads(data_set, self._classes, mapped_buffers(path, spans))
        except Exception as error:
            raise DataError(
                f"A worker process cannot unpickle the data set: {type(error).__name__}: {error}",
                hint="On this system workers get the data set by pickling, and import the modules "
                "that it uses. Mend what the traceback above names, or use threads=True.",
            ) from error
        state.adopt_for_libraries()
        outcomes.limit_threads()

    def _end(self, _: bytes) -> None:
        """Let go of the data set's files and of the folder, which Windows could not remove."""
        self._loader = None
        self._classes.clear()
        gc.collect()
        os.chdir(sys.prefix)
