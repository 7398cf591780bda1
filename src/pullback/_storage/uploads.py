"""Sending files to a remote folder in the background, for as long as it takes."""

import shutil
import threading
import time
from pathlib import Path

from pullback._base.errors import FolderInUseError, StorageError
from pullback._storage.folder import Folder

PATIENCE_SECONDS = 120.0  # How long `wait` bears with a store that fails.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 15.0


class Uploads:
    """Files go in their order, and all of them before anything is removed."""

    def __init__(self, folder: Folder) -> None:
        self.trouble: StorageError | None = None  # Why the last attempt failed, if it did.
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._removals: list[str] = []
        self._changed = threading.Condition()
        self.is_running = self._must_stop = False
        self._sending: str | None = None
        self._pause = _FIRST_PAUSE

    def add(self, name: str, path: Path, removals: list[str]) -> None:
        """Upload and delete a local file that has a folder to itself. Then remove other files."""
        with self._changed:
            self._files[name] = path
            for each in removals:
                if each != self._sending and each in self._files:
                    _discard(self._files.pop(each))
            self._removals = [each for each in self._removals if each != name] + removals
            self._must_stop = False
            if not self.is_running:
                self.is_running = True
                threading.Thread(target=self._run, name="pullback-uploads", daemon=True).start()

    def wait(self) -> None:
        """Wait for all of it. If that fails, the files stay, and go with the next one."""
        end = time.monotonic() + PATIENCE_SECONDS
        with self._changed:
            self._pause = _FIRST_PAUSE
            self._changed.notify_all()
            while self.is_running:
                self._changed.wait(0.1)
                if self.trouble and time.monotonic() > end:
                    self._must_stop = True
                    self._changed.notify_all()
            trouble, self.trouble = self.trouble, None
            if trouble and self._files and not isinstance(trouble, FolderInUseError):
                *earlier, (name, path) = self._files.items()
                trouble.hint = f"It is kept at {path}. Copy that to {self._folder.url}/{name}."
                for name, path in earlier:  # It may need one of these.
                    trouble.hint += f" Also copy {path} to {self._folder.url}/{name}."
            if trouble and self._files:
                raise trouble

    def _run(self) -> None:
        with self._changed:
            try:
                while (self._files or self._removals) and not self._must_stop:
                    self._try_next()
            finally:
                self.is_running = False
                self._changed.notify_all()

    def _try_next(self) -> None:
        name = self._sending = next(iter(self._files or self._removals))
        path, trouble = self._files.get(name), None
        self._changed.release()
        try:
            self._folder.upload(name, path) if path else self._folder.remove(name)
        except StorageError as error:
            trouble = error
        finally:
            self._changed.acquire()
        self.trouble, self._sending = trouble, None
        if isinstance(self.trouble, FolderInUseError):
            self._must_stop = True
        elif self.trouble:
            pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
            self._changed.wait(pause)
        else:
            self._pause = _FIRST_PAUSE
            if path:
                _discard(self._files.pop(name))
            else:
                self._removals = [each for each in self._removals if each != name]


def _discard(path: Path) -> None:
    shutil.rmtree(path.parent, ignore_errors=True)
