"""The cores and memory that this process may use, under its affinity and its cgroup."""

import ctypes
import functools
import math
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

from pullback._base.errors import OutOfMemoryError

_CGROUP, _PROCESSORS = Path("/sys/fs/cgroup"), Path("/sys/devices/system/cpu")


def host_cores() -> int:
    """Count all of the host's physical cores, whichever this process may use."""
    return _physical(range(os.cpu_count() or 1))


def cores() -> int:
    """Count physical cores: two threads on one share its vector units and its cache."""
    allowed = (
        _physical(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host_cores()
    )
    match _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return min(allowed, math.ceil(quota / period))
        case _:
            return allowed


def _physical(processors: Iterable[int]) -> int:
    def siblings(number: int) -> str:
        try:
            return (_PROCESSORS / f"cpu{number}/topology/thread_siblings_list").read_text()
        except OSError:
            return str(number)

    return len(set(map(siblings, processors)))


@functools.cache
def memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")])


def require_memory(size: int, what: str) -> None:
    """Refuse in advance: the system would grant the memory, then kill the process for using it."""
    if size > memory():
        raise OutOfMemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB, but this machine has "
            f"{memory() / 2**30:,.1f} GiB of memory."
        )


def request_matrix_tiles() -> bool:
    """Ask for AMX's registers, for all threads. Without leave, Linux ends one that uses them."""
    arch_prctl, request_state, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    is_possible = sys.platform == "linux" and platform.machine() == "x86_64"
    return is_possible and ctypes.CDLL(None).syscall(arch_prctl, request_state, tile_data) == 0


def _limits(*names: str) -> list[int]:
    """Read cgroup files. "No limit" is written as `max` or -1, and is left out."""
    try:
        words = [word for name in names for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words if word.isdecimal()]
