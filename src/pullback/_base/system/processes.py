"""Starting, forking and ending processes."""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

# Windows has no fork, and the system libraries of macOS may crash after one.
FORK_IS_SAFE = sys.platform not in ("win32", "darwin")


def at_fork(**hooks: Callable[[], object]) -> None:
    """Register hooks as `os.register_at_fork` does. Windows never forks."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def apart_from_terminal() -> dict[str, Any]:
    """Return the options of `Popen` that keep Ctrl-C from a child, even while it starts."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def open_temporary(path: str) -> BinaryIO:
    """Read another process's `NamedTemporaryFile`, which Windows shares only on these terms."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        share_all = 7  # To read, to write and to delete.
        how = _winapi.GENERIC_READ, share_all, _winapi.NULL, _winapi.OPEN_EXISTING, 0, _winapi.NULL
        return open(msvcrt.open_osfhandle(_winapi.CreateFile(path, *how), os.O_RDONLY), "rb")
    return open(path, "rb")
