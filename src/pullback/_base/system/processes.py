"""Starting, forking and ending processes."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

_PR_SET_PDEATHSIG = 1
# Windows has no fork, and the system libraries of macOS may crash after one.
FORK_IS_SAFE = sys.platform not in ("win32", "darwin")
# JAX has no collectives between processes on Windows.
CAN_BE_RANKS = sys.platform != "win32"


def at_fork(**hooks: Callable[[], object]) -> None:
    """Register hooks as `os.register_at_fork` does. Windows never forks."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def hold_over_forks(lock: Any) -> None:
    """Have a fork wait for a lock, so that no child finds what the lock guards half changed."""
    at_fork(
        before=lock.acquire,
        after_in_parent=lock.release,
        after_in_child=lambda: lock._at_fork_reinit(),
    )


def apart_from_terminal() -> dict[str, Any]:
    """Return the options of `Popen` that keep Ctrl-C from a child, even while it starts."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def dying_with_parent() -> dict[str, Any]:
    """Return the options of `Popen` with which Linux kills a child when this thread ends."""
    if sys.platform == "linux":
        return {"preexec_fn": lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)}
    return {}


def cause_of_death(code: int) -> str:
    """Say what a child's exit code means. On Windows, a crash gives a large one."""
    if code < 0:
        return f"signal {-code} ({signal.strsignal(-code)})"
    return f"exit code {code:#x}" if code >= 2**30 else f"exit code {code}"


@contextlib.contextmanager
def starting_batch_threads() -> Iterator[None]:
    """On Linux, threads that start in this block do not take a core from another when they wake."""
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # A sandbox may refuse.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
