"""The files in `snapshots/`: finding the newest, and writing in the background."""

import concurrent.futures
import contextlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from pullback._base.errors import DamagedFileError, warn
from pullback._runtime import pending
from pullback._storage.container import Arrays, Format
from pullback._storage.folder import Folder
from pullback._tensor.tensor import Tensor

FORMAT = Format("snapshot", version=1)
SUBFOLDER = "snapshots"
WHOLE = "run"  # The series of whole snapshots. Those of chosen objects are named after them.


class Snapshot(NamedTuple):
    name: str
    content: Any
    arrays: Arrays
    has_own_sums: bool = True  # Otherwise another rank takes them, and this one starts from zero.


class Store:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.known: str | None = None  # The whole snapshot that this process last wrote.
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "pullback-snapshots")
        self._writing: tuple[concurrent.futures.Future[None], Any] | None = None

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return self.folder.locked()

    def move_aside(self, names: Iterable[str]) -> None:
        self.known = None
        if old := [name for name in names if name in self.folder.names()]:
            self.folder.move_aside(old, "earlier")

    def newest(self) -> Snapshot | None:
        """Return the newest sound snapshot, or None if there are none or this process wrote it."""
        damage: list[DamagedFileError] = []
        for name in reversed(self._names(WHOLE)):
            if name == self.known and not damage:
                return None
            url = f"{self.folder.url}/{name}"
            try:
                snapshot = Snapshot(url, *FORMAT.read(self.folder.read(name) or b"", url))
            except DamagedFileError as error:
                damage.append(error)
                continue
            for each in damage:
                warn(f"{each.args[0]} Going back to {url}.")
            return snapshot
        if damage:
            raise DamagedFileError(
                f"No snapshot can be read. {damage[0].args[0]}",
                hint="Pass resume=False to move this run aside and start again.",
            )
        return None

    def write(
        self, series: str, step: int, content: Any, values: dict[str, Any], keep: int | None
    ) -> None:
        """Start to write. One write runs at a time, so that a queue of them cannot fill memory."""
        pending.barrier()
        buffers = {name: pending.read(x) for name, x in values.items() if isinstance(x, Tensor)}
        arrays = values | {name: buffer.view() for name, buffer in buffers.items()}
        self.wait()
        # The views are valid for as long as the buffers are held.
        future = self._writer.submit(self._write, series, step, content, arrays, keep)
        self._writing = future, buffers

    def poll(self) -> None:
        """Raise the writer's error, if it has failed by now."""
        if self._writing and self._writing[0].done():
            self.wait()

    def wait(self) -> None:
        if self._writing:
            concurrent.futures.wait([future := self._writing[0]])
            self._writing = None
            future.result()

    def _write(
        self, series: str, step: int, content: Any, arrays: Arrays, keep: int | None
    ) -> None:
        older = self._names(series)
        number = _number(older[-1]) + 1 if older else 1
        name = f"{SUBFOLDER}/{series}-{number:06}-step-{step}.safetensors"
        self.folder.write_with(name, lambda path: FORMAT.write(path, content, arrays))
        if series == WHOLE:
            self.known = name
        for stale in [*older, name][:-keep] if keep else ():
            self.folder.remove(stale)

    def _names(self, series: str) -> list[str]:
        pattern = re.escape(series) + r"-\d+-step-\d+\.safetensors"
        names = [name for name in self.folder.names(SUBFOLDER) if re.fullmatch(pattern, name)]
        return sorted((f"{SUBFOLDER}/{name}" for name in names), key=_number)


def _number(name: str) -> int:
    return int(name.split("-")[-3])
