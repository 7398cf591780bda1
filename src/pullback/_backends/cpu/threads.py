"""The thread pool. Workers spin in native code while work is near, and otherwise sleep here."""

import array
import ctypes
import functools
import math
import threading
from collections.abc import Callable
from importlib import resources

from pullback import _cluster
from pullback._backends.buffer import Block
from pullback._backends.cpu.machine_code import Function, load
from pullback._backends.cpu.target import Target, host
from pullback._base import settings
from pullback._base.system import native, processes

# The size of a `%Counter` in scheduler.ll.
_COUNTER_BYTES = 128
# Handing a task to another thread costs about a twentieth of this.
_CYCLES_A_TASK, _MOST_TASKS_A_THREAD = 10_000, 16
_YIELD = "declare void @llvm.aarch64.hint(i32)", "call void @llvm.aarch64.hint(i32 1)"
_PAUSES = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": _YIELD,
    "arm64": _YIELD,
}
_Scheduler = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)


def scheduler_text(target: Target) -> str:
    """A pause lends a spinning thread's share of its core to the other thread on that core."""
    declaration, call = _PAUSES.get(target.triple.partition("-")[0], ("", ""))
    text = resources.files(__package__).joinpath("scheduler.ll").read_text(encoding="utf-8")
    text += native.scheduler_functions(target.triple)
    return f"{text}{declaration}\ndefine private void @pause() nounwind {{\n{call}\nret void\n}}"


@functools.cache
def _scheduler() -> Function:
    text = scheduler_text(host())
    return load([text], host())[text]


class Team:
    """The calling thread and `size - 1` workers."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._state = Block.allocate((2 + size) * _COUNTER_BYTES)
        fields = self._state.memory.view("int64")
        fields[0], fields[1:] = size, 0
        self._address, self._function = self._state.address, _scheduler()
        self._scheduler: Callable[..., None] = _Scheduler(self._function.address)
        self._may_sleep = True  # Whether some worker's alarm may be clear.
        self._alarms = [threading.Event() for _ in range(size - 1)]
        for each in enumerate(self._alarms, 1):
            threading.Thread(target=self._serve, args=each, name="pullback", daemon=True).start()

    def tasks_for_each_thread(self, units: int, cycles: float) -> int:
        """Return 0 for a kernel that is not worth sharing."""
        tasks = min(units, int(cycles // _CYCLES_A_TASK))
        if min(tasks, self.size) < 2:
            return 0
        return min(math.ceil(tasks / self.size), _MOST_TASKS_A_THREAD)

    def run(self, bases: "array.array[int]", phases: int, cycles: int, threads: int) -> None:
        """Run phases in one native call, which releases the GIL.

        It starts at the phase that the last of `bases` names, and leaves the next one there. The
        work is shared if the plan has memory for so many `threads`. A second caller works alone.
        """
        address, count = bases.buffer_info()
        if threads < self.size:
            return self._scheduler(None, address, phases, count - 1, cycles)
        if self._may_sleep:
            self._may_sleep = False
            try:
                for alarm in self._alarms:
                    alarm.set()
            except BaseException:
                self._may_sleep = True
                raise
        return self._scheduler(self._address, address, phases, count - 1, cycles)

    def _serve(self, number: int, alarm: threading.Event) -> None:
        while alarm.wait():
            alarm.clear()
            self._may_sleep = True
            self._scheduler(self._address, None, None, number, 0)


@functools.cache
def team() -> Team:
    return Team(settings.threads() or _cluster.own.cores())


processes.at_fork(after_in_child=team.cache_clear)  # A child inherits no threads.
