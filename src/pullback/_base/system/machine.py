"""The cores and memory that this process may use, under its affinity and its cgroup."""

import ctypes
import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from pullback._base.errors import OutOfMemoryError

_CGROUP, _PROCESSORS = Path("/sys/fs/cgroup"), Path("/sys/devices/system/cpu")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def host_cores() -> int:
    """Count the physical cores that a job's cgroup has on this host, whatever is pinned where."""
    every = range(os.cpu_count() or 1)
    sets = [_listed(text) for text in _settings("cpuset", "cpuset.cpus.effective", "cpuset.cpus")]
    return min([_physical(set(every).intersection(*filter(None, sets)) or every), *_quotas()])


def cores() -> int:
    """Count physical cores: two threads on one share its vector units and its cache."""
    allowed = (
        _physical(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host_cores()
    )
    return min([allowed, *_quotas()])


def _quotas() -> list[int]:
    """ "No limit" is written as `max` or -1."""
    quotas, periods = (_settings("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    pairs = [*map(str.split, _settings("cpu", "cpu.max")), *zip(quotas, periods, strict=False)]
    return [math.ceil(int(quota) / int(period)) for quota, period in pairs if quota.isdecimal()]


def _listed(text: str) -> set[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}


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
    limits = _settings("memory", "memory.max", "memory.limit_in_bytes")
    return min([physical, *(int(text) for text in limits if text.isdecimal())])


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


def _settings(controller: str, *names: str) -> list[str]:
    """Read files of this process's cgroup and of all above it, in either version's tree."""
    folders = [_CGROUP, _CGROUP / controller]
    for line in _text_of(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, own = _CGROUP / (controllers and controller), Path(path.lstrip("/"))
            folders += [root / each for each in (own, *own.parents)]
    texts = (_text_of(folder / name) for folder in dict.fromkeys(folders) for name in names)
    return list(filter(None, texts))


def _text_of(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
