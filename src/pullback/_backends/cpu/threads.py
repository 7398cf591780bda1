"""The thread pool. Workers spin in native code while work is near, and otherwise sleep here."""

import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable
from importlib import resources

from pullback import _cluster
from pullback._backends.buffer import Block
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.machine_code import address_of
from pullback._backends.cpu.target import host
from pullback._base import settings

# The size of a `%Counter` in scheduler.ll, and the numbers of two fields of `%Team`.
_COUNTER_BYTES = 128
_SIZE, _RUNNING = 0, 5
# Handing a task to another thread costs about a twentieth of this.
_CYCLES_A_TASK, _MOST_TASKS_A_THREAD = 10_000, 16


@functools.cache
def _scheduler() -> Callable[[int | None, int | None, int | None, int, int], int]:
    text = resources.files(__package__).joinpath("scheduler.ll").read_text(encoding="utf-8")
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)
    return signature(address_of(text, host()))


class Team:
    """The calling thread and `size - 1` workers."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._state = Block.allocate((2 + size) * _COUNTER_BYTES)
        self._fields = self._state.memory.view("int64")
        self._fields[:] = 0
        self._fields[_SIZE] = size
        self._in_use = threading.Lock()
        self._alarms = [threading.Event() for _ in range(size - 1)]
        for each in enumerate(self._alarms, 1):
            threading.Thread(target=self._serve, args=each, name="pullback", daemon=True).start()

    def tasks_for_each_thread(self, kernel: Kernel) -> int:
        """Return 0 for a kernel that is not worth sharing."""
        tasks = min(kernel.units, int(kernel.cycles // _CYCLES_A_TASK))
        if min(tasks, self.size) < 2:
            return 0
        return min(math.ceil(tasks / self.size), _MOST_TASKS_A_THREAD)

    def run(self, bases: int, phases: int, first: int, cycles: int, shares_work: bool) -> int:
        """Run phases in one native call, which releases the GIL. Return the number of the next."""
        scheduler = _scheduler()
        # A second caller works alone. That gives the same bits.
        if not shares_work or self._in_use.locked():
            return scheduler(None, bases, phases, first, cycles)
        with self._in_use:
            try:
                self._fields[_RUNNING] = 1
                for alarm in self._alarms:
                    if not alarm.is_set():
                        alarm.set()
                return scheduler(self._state.address, bases, phases, first, cycles)
            finally:
                self._fields[_RUNNING] = 0

    def _serve(self, number: int, alarm: threading.Event) -> None:
        while alarm.wait():
            alarm.clear()
            _scheduler()(self._state.address, None, None, number, 0)


@functools.cache
def team() -> Team:
    return Team(settings.threads() or _cluster.own.cores())


os.register_at_fork(after_in_child=team.cache_clear)  # A child inherits no threads.
