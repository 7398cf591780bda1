"""The queues of one run, and the count of its threads by which a deadlock is noticed."""

import collections
import threading
import time
from collections.abc import Callable, Sequence

from pullback._base.errors import PullbackError
from pullback._tensor.tensor import Tensor
from pullback.plan._steps import Queue


class PlanError(PullbackError, RuntimeError):
    """A plan that cannot go on."""


class Stopped(Exception):
    """Another thread has failed."""


class Closed(Exception):
    """A queue can take or give no more."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue


class Exchange:
    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._items = collections.defaultdict[Queue, collections.deque[Sequence[Tensor]]](
            collections.deque
        )
        self._closed: set[Queue] = set()
        self._changed = threading.Condition()
        self._threads = 1  # Those that are not just waiting for their own branches to end.
        self._gave_way = time.monotonic()
        self._waits: dict[int, Callable[[], object]] = {}

    def put(self, queue: Queue, item: Sequence[Tensor]) -> None:
        with self._changed:
            items = self._items[queue]
            self._wait(lambda: len(items) < queue.capacity or queue in self._closed, "full")
            if queue in self._closed:
                raise Closed(queue)
            items.append(item)
            self._changed.notify_all()

    def get(self, queue: Queue) -> Sequence[Tensor]:
        with self._changed:
            items = self._items[queue]
            self._wait(lambda: items or queue in self._closed, "empty")
            if not items:
                raise Closed(queue)
            self._changed.notify_all()
            return items.popleft()

    def close(self, queue: Queue) -> None:
        with self._changed:
            self._closed.add(queue)
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()

    def give_way(self) -> None:
        """Let the other branches run, about once a millisecond.

        A loop of tiny graphs drops the GIL too briefly for another thread to take it, and too often
        for Python to force a switch, so without this it can starve the others.
        """
        if self._threads > 1 and time.monotonic() - self._gave_way > 1e-3:
            time.sleep(1e-5)
            self._gave_way = time.monotonic()

    def branch(self, count: int) -> Callable[[], None]:
        """Count branches in place of their parent. Each calls the result when it ends."""

        def ended() -> None:
            nonlocal count
            with self._changed:
                count -= 1
                self._threads -= count > 0  # The last one hands its place back to the parent.
                self._changed.notify_all()

        with self._changed:
            self._threads += count - 1
        return ended

    def _wait(self, is_ready: Callable[[], object], state: str) -> None:
        self._waits[thread := threading.get_ident()] = is_ready
        try:
            while not is_ready():
                if self.failure:
                    raise Stopped
                waits = self._waits.values()
                if len(waits) == self._threads and not any(each() for each in waits):
                    raise PlanError(
                        f"This queue is {state}, and no step is left that could change that.",
                        hint="Run its two ends with parallel=True, and close it when one is done.",
                    )
                self._changed.wait()
        finally:
            del self._waits[thread]
