"""Telling a script that was stopped after a `fit(more_epochs=)` from one that ended there.

Run again, the first must not add those epochs a second time, and the second must. So a file names
that fit's last snapshot until the script has ended without an error.
"""

import atexit
import contextlib
import os
import sys

from pullback._storage.folder import Folder

MARK = ".script-not-ended"

_between_fits: dict[str, tuple[Folder, str, int]] = {}


def mark(folder: Folder, snapshot: str) -> None:
    """Call it before the snapshot is written, so that no kill comes between the two."""
    folder.write(MARK, snapshot.encode())
    _between_fits[_key(folder)] = folder, snapshot, os.getpid()


def was_stopped(folder: Folder, newest: str) -> bool:
    """Whether the script that took the newest snapshot did not end, and is not this one."""
    marked = (folder.read(MARK) or b"").decode(errors="replace")
    return marked >= newest and _between_fits.get(_key(folder), (None, None))[1] != newest


def note_training(folder: Folder) -> None:
    """A script that leaves in the middle of a later fit has not ended, whatever its exit code."""
    _between_fits.pop(_key(folder), None)


def _key(folder: Folder) -> str:
    return str(folder.local_path or folder.url)


@atexit.register
def _unmark() -> None:
    for folder, snapshot, process in _between_fits.values():
        with contextlib.suppress(OSError):
            has_ended = process == os.getpid() and not hasattr(sys, "last_value")
            if has_ended and folder.read(MARK) == snapshot.encode():
                folder.remove(MARK)
