"""The cores, memory and GPUs that this process may use, under its affinity and its cgroup."""

import ctypes
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from pullback._base.errors import OutOfMemoryError

if sys.platform == "win32":
    from pullback._base.system import win32

_CGROUP, _PROCESSORS = Path("/sys/fs/cgroup"), Path("/sys/devices/system/cpu")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_DEVICES = Path("/dev")


def host_cores() -> int:
    """Count the physical cores that a job's cgroup has on this host, whatever is pinned where."""
    if sys.platform != "linux":
        return cores()
    every = range(os.cpu_count() or 1)
    sets = [_listed(text) for text in _settings("cpuset", "cpuset.cpus.effective", "cpuset.cpus")]
    return min([_physical(set(every).intersection(*filter(None, sets)) or every), *_quotas()])


def cores() -> int:
    """Count physical cores: two threads on one share its vector units and its cache."""
    if sys.platform == "win32":
        return _windows_cores(win32.cores(), *win32.affinity(), win32.spans_groups())
    if sys.platform == "darwin":
        return _apple_cores(_sysctl)
    return min([_physical(os.sched_getaffinity(0)), *_quotas()])


def _windows_cores(every: list[tuple[int, int]], group: int, mask: int, spans_groups: bool) -> int:
    """An affinity is a mask within one group of up to 64 processors."""
    allowed = [bool(threads & mask) for number, threads in every if number == group]
    return len(every) if spans_groups and all(allowed) else sum(allowed)


def _apple_cores(sysctl: Callable[[str], bytes]) -> int:
    """Leave out the efficiency cores, for whose tasks all the others would wait."""

    def number(name: str) -> int:
        return int.from_bytes(sysctl(name), "little")

    levels = [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))]
    fast = [level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency")]
    return sum(number(f"{level}.physicalcpu") for level in fast) or number("hw.physicalcpu")


def _sysctl(name: str) -> bytes:
    """Return nothing for a name that this version of macOS lacks."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    arguments = name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    return b"" if ctypes.CDLL(None).sysctlbyname(*arguments) else value.raw[: size.value]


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
        return _text_of(_PROCESSORS / f"cpu{number}/topology/thread_siblings_list") or str(number)

    return len(set(map(siblings, processors)))


@functools.cache
def memory() -> int:
    if sys.platform == "win32":
        return win32.memory()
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


def nvidia_gpus() -> list[str]:
    """Name the GPUs of this host without starting their driver. Only Linux lists them."""
    return [path.name for path in _DEVICES.glob("nvidia[0-9]*")]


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
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""
