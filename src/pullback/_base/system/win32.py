"""The calls of Windows that Python does not wrap. Only Windows can import this."""

import sys

assert sys.platform == "win32"  # It tells mypy which system to check the rest for.

import contextlib
import ctypes
import msvcrt
import os
import struct
from collections.abc import Callable, Iterator

_READ, _DELETE, _SHARE_ALL, _OPEN_EXISTING = 0x8000_0000, 0x1_0000, 7, 3
_RENAME_INFO_EX, _REPLACE_AS_POSIX = 22, 3
_RELATION_CORE = 0
_CLOSE_EVENT, _SHUTDOWN_EVENT = 2, 6
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = ctypes.c_ssize_t  # A handle, or -1.


def _call(name: str, *arguments: object) -> None:
    if not getattr(_kernel, name)(*arguments):
        raise ctypes.WinError(ctypes.get_last_error())


def address_of(library: str, name: str) -> int:
    return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0


def memory() -> int:
    status = ctypes.create_string_buffer(struct.pack("<I", 64), 64)
    _call("GlobalMemoryStatusEx", status)
    return int(struct.unpack_from("<Q", status, 8)[0])


def cores() -> list[tuple[int, int]]:
    """Return each physical core's processor group, and the mask of its threads in that group."""
    size = ctypes.c_uint32()
    _kernel.GetLogicalProcessorInformationEx(_RELATION_CORE, None, ctypes.byref(size))
    records, start, found = ctypes.create_string_buffer(size.value), 0, []
    _call("GetLogicalProcessorInformationEx", _RELATION_CORE, records, ctypes.byref(size))
    while start < size.value:
        length, mask, group = struct.unpack_from("<4xI24xQH", records, start)
        found.append((group, mask))
        start += length
    return found


def affinity() -> tuple[int, int]:
    """Return this thread's processor group, and the mask of where in it the thread may run."""
    this_thread, found = ctypes.c_void_p(-2), ctypes.create_string_buffer(16)
    _call("GetThreadGroupAffinity", this_thread, found)
    mask, group = struct.unpack_from("<QH", found)
    return group, mask


def spans_groups() -> bool:
    """Before Windows 11 and Server 2022, all threads of a process stay in one group."""
    return sys.getwindowsversion().build >= 20348


def open_shared(path: str, flags: int, access: int = _READ) -> int:
    """An opener for `open`, whose file may be renamed or deleted while it is open."""
    # Early releases of Python 3.11 have a `_winapi.CreateFile` that finds only ASCII names.
    rights = ctypes.c_uint32(access)
    handle = _kernel.CreateFileW(path, rights, _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
    if handle == -1:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = path
        raise error
    return msvcrt.open_osfhandle(handle, flags)


def replace_open_file(source: str, target: str) -> None:
    """Rename as POSIX does, so readers keep the old file. It needs NTFS and Windows 10."""
    name = os.path.abspath(target).encode("utf-16-le", "surrogatepass")
    request = struct.pack("<I4xQI", _REPLACE_AS_POSIX, 0, len(name)) + name + bytes(4)
    descriptor = open_shared(source, os.O_RDONLY, _DELETE)
    try:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        _call("SetFileInformationByHandle", handle, _RENAME_INFO_EX, request, len(request))
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def before_console_closes(react: Callable[[], object]) -> Iterator[None]:
    """Windows calls `react` in a new thread, and ends the process once it has returned."""

    def handle(event: int) -> bool:
        if is_closing := event in (_CLOSE_EVENT, _SHUTDOWN_EVENT):
            react()
        return is_closing

    handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint32)(handle)
    _call("SetConsoleCtrlHandler", handler, True)
    try:
        yield
    finally:
        _kernel.SetConsoleCtrlHandler(handler, False)
