"""A folder whose files appear whole or not at all, on a disk or in an object store."""

import contextlib
import functools
import itertools
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pullback._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    FolderInUseError,
    PullbackError,
    StorageError,
)
from pullback._base.redaction import MARK, raise_from, redacted
from pullback._base.system import files, paths
from pullback._base.system.files import UNFINISHED
from pullback._storage.lease import Lease, in_use

_LOCK = ".lock"


class Folder:
    """A path or an fsspec URL. Of a store it needs only put, get, list and delete."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        if not isinstance(url, str | os.PathLike) or not os.fspath(url):
            raise ArgumentTypeError(f"A folder is a path or a URL, not {url!r}.")
        location = paths.with_slashes(os.fspath(url))
        self._whole_url = location.rstrip("/") or "/"
        self.url = redacted(self._whole_url)  # To show or save.
        self.local_path: Path | None = None
        self._lease: Lease | None = None
        if not paths.is_remote(location):
            self.local_path = paths.local_folder(location)
        elif MARK in self._whole_url:
            raise ArgumentError(
                f"{self.url} has its secret left out, as in a saved config.",
                hint="Give the whole URL again, such as with the override run_dir=URL.",
            )

    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file."""
        if self.local_path:
            self.write_with(name, lambda path: path.write_bytes(data))
        else:
            self._require_lock()
            with self._doing("write", name):
                self._store.pipe_file(self._path(name), data)

    def write_from(self, name: str, offset: int, data: bytes) -> None:
        """Keep a file's first bytes, and put `data` after them. A crash may leave a part of that.

        On a disk it stays the same file, which a reader may hold open. A store rewrites it whole.
        """
        if not self.local_path:
            return self.write(name, ((offset and self.read(name, offset)) or b"") + data)
        with self._doing("write", name, OSError):
            (path := self.local_path / name).parent.mkdir(parents=True, exist_ok=True)
            with files.patiently(lambda: path.open("ab")) as file:
                file.truncate(min(offset, file.tell()))
                file.write(data)
            files.sync(path)

    def create(self, name: str, data: bytes) -> bool:
        """Write a file unless it exists, which a store without conditional writes cannot tell."""
        try:
            self._store.pipe_file(self._path(name), data, mode="create")
        except FileExistsError:
            return False
        except Exception:
            self.write(name, data)
        return True

    def write_with(self, name: str, fill: Callable[[Path], object]) -> None:
        """Create or replace a file with what `fill` writes to a path, so none is in memory."""
        import tempfile

        with self._doing("write", name, OSError):
            if self.local_path:
                _replace(self.local_path / name, fill)
                return
            with tempfile.TemporaryDirectory() as scratch:
                fill(path := Path(scratch) / "file")
                self.upload(name, path)

    def upload(self, name: str, path: Path) -> None:
        if self._lease:
            self._lease.confirm()
        self._require_lock()
        with self._doing("write", name):
            self._store.put_file(str(path), self._path(name))

    def fetch(self, name: str) -> BinaryIO | None:
        """Open a file, or a local copy of a remote one. Return None if there is no such file."""
        import tempfile

        with self._doing("read", name), contextlib.suppress(FileNotFoundError):
            if self.local_path:
                return files.open_to_read(self.local_path / name)
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                self._store.invalidate_cache()
                self._store.get_file(self._path(name), str(path := Path(scratch) / "file"))
                return files.open_to_read(path)
        return None

    def read_range(self, name: str, start: int, size: int) -> bytes | None:
        with self._doing("read", name), contextlib.suppress(FileNotFoundError):
            data = bytes(self._store.cat_file(self._path(name), start=start, end=start + size))
            return data[start : start + size] if len(data) > size else data
        return None

    def read(self, name: str, limit: int | None = None) -> bytes | None:
        """Return a file's content, up to `limit` bytes, or None if there is no such file."""
        with self._doing("read", name), contextlib.suppress(FileNotFoundError):
            self._store.invalidate_cache()  # Another process may have written since a listing.
            # A server may ignore the range.
            return bytes(self._store.cat_file(self._path(name), end=limit))[:limit]
        return None

    def names(self, inside: str = "", hidden: bool = False) -> list[str]:
        """List the whole files directly in a subfolder."""
        with self._doing("list", inside), contextlib.suppress(FileNotFoundError):
            self._store.invalidate_cache()
            listed = self._store.ls(self._path(inside), detail=False)
            names = [path.rstrip("/").rpartition("/")[2] for path in listed]
            return sorted(
                name for name in names if hidden or not name.endswith((UNFINISHED, _LOCK))
            )
        return []

    def exists(self) -> bool:
        with self._doing("find"):
            self._store.invalidate_cache()
            return bool(self._store.isdir(self._path("")))

    def remove(self, name: str) -> None:
        self._require_lock()
        with self._doing("remove", name), contextlib.suppress(FileNotFoundError):
            self._store.rm_file(self._path(name))

    def remove_unless_held(self, name: str) -> bool:
        """Return False, and leave the file, if Windows keeps it for another program."""
        try:
            self.remove(name)
        except StorageError as error:
            if not isinstance(error.__cause__, files.HeldError):
                raise
            return False
        return True

    def move_aside(self, names: list[str], aside: str) -> None:
        """Move files and subfolders into a new subfolder: `aside-1`, or `aside-2` and so on."""
        taken = self.names()
        target = next(x for n in itertools.count(1) if (x := f"{aside}-{n}") not in taken)
        for name in names:
            with self._doing("move", name):
                if self.local_path:
                    (self.local_path / target).mkdir(exist_ok=True)
                    files.move(self.local_path / name, self.local_path / target / name)
                    continue
                found = self._store.find(self._path(name))
                inside = [path.removeprefix(self._path("")).lstrip("/") for path in found]
                for file in inside:
                    self.write(f"{target}/{file}", self.read(file) or b"")
                for file in sorted(inside):  # Oldest first, so that a crash leaves the newest.
                    self.remove(file)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out, and clear away what a crash has left half written.

        The system drops the lock when its holder dies. In an object store, a lease keeps out other
        machines too.
        """
        import hashlib
        import tempfile

        import filelock

        digest = hashlib.sha256(f"{Path.home()} {self.url}".encode()).hexdigest()[:24]
        elsewhere = Path(tempfile.gettempdir()) / f"pullback-{digest}{_LOCK}"
        lock = filelock.FileLock(self.local_path / _LOCK if self.local_path else elsewhere)
        with self._doing("use"):
            if self.local_path:
                self.local_path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise in_use(self.url) from None
        try:
            for pattern in (f".*{UNFINISHED}", f"*/.*{UNFINISHED}") if self.local_path else ():
                for leftover in self.local_path.glob(pattern) if self.local_path else ():
                    _discard(leftover)
            if not self.local_path:
                self._lease = Lease(self, _token_in(elsewhere.with_suffix(".machine")))
            with self._lease or contextlib.nullcontext():
                yield
        finally:
            self._lease = None
            lock.release()

    def _require_lock(self) -> None:
        if self._lease and self._lease.is_lost:
            raise FolderInUseError(f"Another run has taken over {self.url}, so this one must stop.")

    def __repr__(self) -> str:
        return f"Folder({self.url!r})"

    @functools.cached_property
    def _location(self) -> tuple[Any, str]:
        if self.local_path:
            return _Disk(self.local_path), "."
        import fsspec

        try:
            store, root = fsspec.url_to_fs(self._whole_url)
        except (ImportError, ValueError) as error:
            message = redacted(f"Cannot open {self.url}: {error}", self._whole_url)
            raise_from(ArgumentError(message), error, self._whole_url)
        return store, root

    @property
    def _store(self) -> Any:
        return self._location[0]

    def _path(self, name: str) -> str:
        return f"{self._location[1]}/{name}".rstrip("/")

    @contextlib.contextmanager
    def _doing(
        self, verb: str, name: str = "", caught: type[Exception] = Exception
    ) -> Iterator[None]:
        """The libraries of remote stores raise errors of many kinds, which may quote the URL."""
        try:
            yield
        except PullbackError:
            raise
        except caught as error:
            url = f"{self._whole_url}/{name}"  # A signature follows the name of a file.
            failure = StorageError(redacted(f"Cannot {verb} {url}: {error}", url))
            failure.errno = getattr(error, "errno", None)
            raise_from(failure, error, url)


class _Disk:
    """The part of fsspec's interface that a folder uses, for names within a local one."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def cat_file(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with files.open_to_read(self._root / name) as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def ls(self, name: str, detail: bool) -> list[str]:
        return os.listdir(self._root / name)

    def isdir(self, name: str) -> bool:
        return (self._root / name).is_dir()

    def rm_file(self, name: str) -> None:
        files.remove(self._root / name)

    def invalidate_cache(self) -> None:
        """It has none."""


def _token_in(path: Path) -> str:
    """Host names repeat, as in containers, and so may the files of a cloned machine."""
    import socket

    if not (path.exists() and path.read_text("ascii")):
        path.write_text(secrets.token_hex(16), "ascii")
    return f"{socket.gethostname()} {path.read_text('ascii')}"


def _replace(path: Path, fill: Callable[[Path], object]) -> None:
    """Write, sync and rename. A folder holds the draft, with any drafts that `fill` makes of it."""
    scratch = files.scratch_beside(path)
    scratch.mkdir(parents=True)
    try:
        fill(draft := scratch / "draft")
        files.replace(draft, path)
    finally:
        _discard(scratch)


def _discard(scratch: Path) -> None:
    import shutil

    shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(OSError):  # It may be a file that could not be deleted in its time.
        scratch.unlink()
