"""Opening, renaming, removing and syncing local files, so that all systems act as POSIX does.

Windows refuses to change a file that a program has open, unless that program has allowed it. Ours
allow it. Virus scanners and indexers do not, but they soon let go, so a refusal is tried again.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

if sys.platform == "win32":
    from pullback._base.system import win32
elif sys.platform == "darwin":
    import fcntl

UNFINISHED = ".unfinished"  # How the name of what a crash may leave behind ends.
_IS_WINDOWS = sys.platform == "win32"
# Opened as text for writing, a file on Windows loses its last byte if that is Ctrl-Z.
_BINARY = getattr(os, "O_BINARY", 0)
_PAUSES = [0.002 * 2**n for n in range(10)]  # Two seconds in all.

_Result = TypeVar("_Result")


class HeldError(PermissionError):
    """A file that Windows has gone on refusing to change."""


def patiently(action: Callable[[], _Result]) -> _Result:
    """Return the result of an action on files, which is repeated while Windows refuses it."""
    for pause in _PAUSES * _IS_WINDOWS:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(pause)
    try:
        return action()
    except PermissionError as error:
        if not _IS_WINDOWS:
            raise
        text = f"{error.strerror}. Another program may have it open"
        raise HeldError(error.errno, text, error.filename2 or error.filename) from error


def open_to_read(path: Path) -> BinaryIO:
    """Open a file that may be deleted, moved or replaced while it is read."""
    if sys.platform == "win32" and not path.is_dir():
        return patiently(lambda: open(path, "rb", opener=win32.open_shared))
    return path.open("rb")


def scratch_beside(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(6)}{UNFINISHED}")


def replace(draft: Path, path: Path) -> None:
    """Put a draft in a file's place. After a power cut, one of the two is there whole."""
    sync(draft, is_barrier=True)
    patiently(lambda: _rename_over(draft, path))
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        _sync(os.open(path.parent, os.O_RDONLY))


def _rename_over(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except PermissionError:
        if sys.platform == "win32":
            with contextlib.suppress(OSError):
                return win32.replace_open_file(str(source), str(target))
        raise


def move(source: Path, target: Path) -> None:
    """Rename a file or a folder. Windows moves an open file, but not the folder that holds one."""
    try:
        source.rename(target)
    except PermissionError:
        if not (_IS_WINDOWS and source.is_dir()):
            return patiently(lambda: os.rename(source, target))
        target.mkdir()
        for name in sorted(os.listdir(source)):  # Oldest first, so that a crash leaves the newest.
            move(source / name, target / name)
        with contextlib.suppress(OSError):  # It may be some program's working folder.
            source.rmdir()


def remove(path: Path) -> None:
    """Delete a file. Its name is free at once, even if the file is open or mapped."""
    if not (_IS_WINDOWS and path.is_file()):
        return path.unlink()
    aside = patiently(lambda: path.rename(scratch_beside(path)))
    with contextlib.suppress(PermissionError):  # Then it goes with what a crash leaves behind.
        aside.unlink()


def sync(path: Path, is_barrier: bool = False) -> None:
    """Send a file to its disk. Nothing that is written after a barrier gets there before it."""
    _sync(patiently(lambda: os.open(path, os.O_RDWR | _BINARY)), is_barrier)


def _sync(descriptor: int, is_barrier: bool = False) -> None:
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin" and is_barrier:  # There, fsync leaves it in the drive's cache.
            with contextlib.suppress(OSError):  # Network drives refuse.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def release_pages(file: mmap.mmap) -> None:
    """Hand back the memory that reading a mapped file has taken. Windows trims it by itself."""
    if sys.platform != "win32":
        file.madvise(mmap.MADV_DONTNEED)


def error_of(code: int) -> OSError:
    """Return the error for a code of the system's own, which on Windows is no errno."""
    if sys.platform == "win32":
        return ctypes.WinError(code)
    return OSError(code, os.strerror(code))
