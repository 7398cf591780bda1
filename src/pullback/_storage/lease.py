"""Keeping a second host out of a remote folder, in a store that has no locks.

The holder creates a numbered file and keeps changing it. A newcomer is refused if it sees the file
change. Otherwise the holder is dead, and the newcomer creates the next number. A holder that was
only slow finds that number, and stops writing.
"""

import contextlib
import re
import secrets
import threading
import time
from typing import Protocol

from pullback._base.errors import FolderInUseError, StorageError

RENEWAL_SECONDS, EXPIRY_SECONDS = 4.0, 20.0


class Files(Protocol):
    url: str

    def names(self, inside: str = "", hidden: bool = False) -> list[str]: ...

    def read(self, name: str) -> bytes | None: ...

    def create(self, name: str, data: bytes) -> bool: ...

    def write(self, name: str, data: bytes) -> None: ...

    def remove(self, name: str) -> None: ...


def in_use(url: str) -> FolderInUseError:
    return FolderInUseError(
        f"{url} is locked: another run is using it.",
        hint="Wait for that run to end, or choose another folder.",
    )


class Lease:
    """The caller holds this machine's own lock, so a lease from `machine` is a dead process's."""

    def __init__(self, files: Files, machine: str) -> None:
        self._files, self._machine = files, machine.encode()
        self._holder = self._machine + secrets.token_hex(8).encode()
        self._number, self._is_released = 0, threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="pullback-lease", daemon=True)
        self.is_lost = False

    def __enter__(self) -> None:
        old = self._numbers()
        self._number = max(old, default=0) + 1
        if old and self._is_renewed(_name(max(old))):
            raise in_use(self._files.url)
        if not self._files.create(_name(self._number), self._content()):
            raise in_use(self._files.url)
        for number in old:
            self._files.remove(_name(number))
        if self._numbers() != [self._number]:  # Two began at once.
            self._files.remove(_name(self._number))
            raise in_use(self._files.url)
        self._renewer.start()

    def __exit__(self, *error: object) -> None:
        self._is_released.set()
        self._renewer.join()
        with contextlib.suppress(StorageError):  # Then it expires.
            self._files.remove(_name(self._number))

    def confirm(self) -> None:
        content = self._files.read(_name(self._number)) or b""
        if not content.startswith(self._holder) or max(self._numbers(), default=0) > self._number:
            self.is_lost = True

    def _renew(self) -> None:
        while not self._is_released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(StorageError):
                self.confirm()
                self._files.write(_name(self._number), self._content())

    def _is_renewed(self, name: str) -> bool:
        """Watch the file. The clocks of two hosts need not agree, so it holds no time."""
        first, end = self._files.read(name), time.monotonic() + EXPIRY_SECONDS
        while first is not None and not first.startswith(self._machine) and time.monotonic() < end:
            time.sleep(RENEWAL_SECONDS / 8)
            if (now := self._files.read(name)) != first:
                return now is not None
        return False

    def _numbers(self) -> list[int]:
        matches = (re.fullmatch(r"\.(\d+)\.lock", name) for name in self._files.names(hidden=True))
        return [int(match[1]) for match in matches if match]

    def _content(self) -> bytes:
        return self._holder + secrets.token_hex(8).encode()


def _name(number: int) -> str:
    return f".{number}.lock"
