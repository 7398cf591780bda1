"""The files of a run folder: finding snapshots, and writing them in the background."""

import concurrent.futures
import contextlib
import re
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pullback._base.errors import DamagedFileError, StorageError, warn
from pullback._base.redaction import redacted_urls
from pullback._storage.container import Format, MissingFileError
from pullback._storage.folder import Folder
from pullback._storage.uploads import Uploads
from pullback.nn._weights import BEST_FILE
from pullback.train._resume import endings, restarts
from pullback.train._resume.frozen import FROZEN, FrozenFiles, FrozenPart, SnapshotFile
from pullback.train._resume.parts import files_in
from pullback.train._resume.values import MOST_HELD, as_arrays, size_of

FORMAT = Format("snapshot", version=3)
SUBFOLDER = "snapshots"
WHOLE = "run"  # How the names of whole snapshots start. The others are named after their objects.
# It is there until a run's first snapshot, and tells its files from those of a run that lost them.
_STARTED = ".no-snapshot-yet"
_PLOTS = ("curves.png", "statistics.png", "confusion_matrix.png")
_RESULTS = ("log.jsonl", "steps.jsonl", *_PLOTS, BEST_FILE, "tensorboard", "trackers")
_RUN_FILES = (*_RESULTS, "resolved.toml", "resolved-earlier", endings.MARK, SUBFOLDER)


class Header(NamedTuple):
    name: str
    content: Any
    was_stopped: bool = False  # Whether its script was stopped after `fit(more_epochs=)`.


class Snapshot(NamedTuple):
    content: Any
    values: Mapping[str, Any]
    has_own_sums: bool = True  # Otherwise another rank takes them, and this one starts from zero.


class Store:
    """Snapshots go by their names within `snapshots/`."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.job: list[str] = []  # What marks the start that `resume=False` made, if it made one.
        self.is_busy = False  # Whether `poll` may have something to say.
        self._known: str | None = None  # The whole snapshot that this process last wrote.
        self._newest: tuple[str, SnapshotFile] | None = None
        self._is_marked = self._has_warned = False
        self._frozen = FrozenFiles()
        self._held: list[str] = []  # Stale files that another program had open.
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "pullback-snapshots")
        self._writing: concurrent.futures.Future[None] | None = None
        self._uploads = None if folder.local_path else Uploads(folder)

    def url_of(self, name: str) -> str:
        return f"{self.folder.url}/{SUBFOLDER}/{name}"

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return self.folder.locked()

    def prepare(self, resume: bool) -> None:
        """Move aside the files of a run that is not to be resumed, or cannot be."""
        folder, has_snapshot = self.folder, bool(numbered(self.folder.names(SUBFOLDER), WHOLE))
        mark = folder.read(_STARTED)
        if not resume:
            self.job, restarted = restarts.marks_of_a_new_start(folder.url)
            if restarted and (header := self._find_newest(verify=False) if has_snapshot else None):
                resume = not restarted.isdisjoint(header.content.get("job", ()))
            elif mark is not None:
                resume = not restarted.isdisjoint(mark.decode(errors="replace").split())
        names = folder.names()
        has_results = bool(set(_RESULTS) & set(names) or self.folder.names(SUBFOLDER))
        if not resume or (has_results and not has_snapshot and mark is None):
            if old := [name for name in _RUN_FILES if name in names]:
                folder.move_aside(old, "earlier")
            self._known, self._newest, has_snapshot = None, None, False
        self._is_marked = not has_snapshot
        if self._is_marked:
            folder.write(_STARTED, " ".join(self.job).encode())
        elif mark is not None:
            folder.remove(_STARTED)
        self._frozen.survey(folder.names(SUBFOLDER), lambda name: self._file(name, False))

    def names(self) -> list[str]:
        return self.folder.names(SUBFOLDER)

    def newest(self, verify: bool = True) -> Header | None:
        """Return the newest sound snapshot, or None if there are none or this process wrote it."""
        return self._find_newest(verify)

    def open(self, name: str) -> Snapshot | None:
        """Return None if the snapshot is gone. Its tensors are read, and verified, when needed."""
        try:
            is_newest = self._newest and self._newest[0] == name
            file = self._newest[1] if self._newest and is_newest else self._file(name, False)
            return Snapshot(file.content, file.values())
        except (MissingFileError, DamagedFileError):
            return None

    def write(self, name: str, content: Any, values: dict[str, Any], stale: list[str]) -> None:
        """Start to write a snapshot and then remove the `stale` ones. This empties `values`.

        One write runs at a time, and a large one is waited for until it has let go of its values.
        """
        arrays, held = as_arrays(values)
        frozen = FrozenPart.taken_from(arrays, values)
        values.clear()
        self._finish_write()
        for part in (parts := files_in(content.get("parts"))):
            self._frozen.expect(name, part)
        released, is_large = threading.Event(), size_of(arrays) > MOST_HELD

        def fill(path: Path, file: str | None) -> None:
            shared = {"frozen": {"file": file, "copies": frozen.copies}} if file else {}
            FORMAT.write(path, redacted_urls(content) | shared, arrays)
            arrays.clear()
            frozen.arrays.clear()
            held.clear()
            released.set()

        def write() -> None:
            """A snapshot never lacks its frozen weights: they come before it, and go after it."""
            file = self._store_frozen(frozen, name) if frozen.arrays else None
            self._put(name, lambda path: fill(path, file), lambda: removals + unneeded(file))
            if name.startswith(f"{WHOLE}-"):
                self._known = name

        def unneeded(file: str | None) -> list[str]:
            needs = [*filter(None, [file]), *parts]
            return [f"{SUBFOLDER}/{each}" for each in self._frozen.unneeded({name: needs}, stale)]

        removals = [f"{SUBFOLDER}/{each}" for each in stale]
        if name.startswith(f"{WHOLE}-"):
            removals += [_STARTED] * self._is_marked
            self._newest, self._is_marked = None, False
        self._writing, self.is_busy = self._writer.submit(write), True
        self._writing.add_done_callback(lambda _: released.set())
        if is_large:
            released.wait()

    def remove(self, names: list[str]) -> None:
        for name in [*names, *self._frozen.unneeded({}, names)]:
            self.folder.remove_unless_held(f"{SUBFOLDER}/{name}")

    def poll(self) -> None:
        """Raise the writer's error if it has failed by now, or say that the store is away."""
        if self._writing and self._writing.done():
            self._finish_write()
        uploads, trouble = self._uploads, self._uploads and self._uploads.trouble
        self.is_busy = bool(self._writing or trouble or (uploads and uploads.is_running))
        if uploads and trouble and not uploads.is_running:
            uploads.wait()
        elif trouble and not self._has_warned:
            warn(f"{trouble.args[0]} Training goes on, and the snapshot is tried again.")
        self._has_warned = bool(trouble)

    def wait(self) -> None:
        self._finish_write()
        if self._uploads:
            self._uploads.wait()

    def _finish_write(self) -> None:
        if future := self._writing:
            concurrent.futures.wait([future])
            self._writing = None
            future.result()

    def _store_frozen(self, frozen: FrozenPart, snapshot: str) -> str:
        self._frozen.expect(snapshot, name := frozen.file_name())
        if name not in self._frozen.sound:
            self._put(name, lambda path: FROZEN.write(path, None, frozen.arrays), list)
            self._frozen.sound.add(name)
        return name

    def _put(self, name: str, fill: Any, removals: Callable[[], list[str]]) -> None:
        if self._uploads:
            try:
                fill(path := Path(tempfile.mkdtemp(prefix="pullback-")) / name)
            except OSError as error:
                message = f"Cannot write a snapshot to the temporary folder: {error}"
                raise StorageError(message, hint="TMPDIR chooses another.") from error
            self._uploads.add(f"{SUBFOLDER}/{name}", path, removals())
        else:
            self.folder.write_with(written := f"{SUBFOLDER}/{name}", fill)
            stale = [x for x in self._held if x != written] + removals()
            self._held = [x for x in stale if not self.folder.remove_unless_held(x)]

    def _file(self, name: str, verify: bool) -> SnapshotFile:
        return SnapshotFile(self.folder, f"{SUBFOLDER}/{name}", FORMAT, verify)

    def _find_newest(self, verify: bool) -> Header | None:
        damage: list[DamagedFileError] = []
        for _, name in reversed(numbered(self.folder.names(SUBFOLDER), WHOLE)):
            if name == self._known and not damage:
                return None
            try:
                is_open = self._newest and self._newest[0] == name
                file = self._newest[1] if self._newest and is_open else self._file(name, verify)
            except DamagedFileError as error:
                damage.append(error)
                continue
            if verify and not is_open:
                self._newest = name, file
                self._frozen.sound.update(filter(None, [file.frozen_name]))
                for each in damage:
                    warn(f"{each.args[0]} Going back to {file.url}.")
            return Header(name, file.content, endings.was_stopped(self.folder, name))
        if damage and verify:
            raise DamagedFileError(
                f"No snapshot can be read. {damage[0].args[0]}",
                hint="Pass resume=False to move this run aside and start again.",
            )
        return None


def name_of(prefix: str, number: int, step: int) -> str:
    return f"{prefix}-{number:06}-step-{step}.safetensors"


def numbered(names: list[str], prefix: str) -> list[tuple[int, str]]:
    """Return the snapshots that have a prefix with their numbers, the oldest first."""
    matches = (re.fullmatch(re.escape(prefix) + r"-(\d+)-step-\d+\.safetensors", x) for x in names)
    return sorted((int(match[1]), match[0]) for match in matches if match)
