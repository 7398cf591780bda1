"""Frozen weights, which snapshots share in a file that is named after its checksum.

The parts of sharded tensors are in such files too, and are kept and removed in the same way.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from pullback._base.errors import DamagedFileError, FormatError
from pullback._graph.types import Array
from pullback._storage.container import Format, MissingFileError
from pullback._storage.folder import Folder
from pullback._storage.mapping import are_identical
from pullback._storage.reading import StoredFile
from pullback._tensor.tensor import Tensor
from pullback.train._resume.parts import ShardReader, is_part_file
from pullback.train._resume.values import lazy, size_of, values_of

FROZEN = Format("file of frozen weights", version=1)
_LEAST_SHARED = 2**16  # Fewer bytes are not worth a second file.
_LEAST_COPY = 2**10
_SMALL = 2**22  # Up to so many bytes, a file is verified even if nothing reads its tensors.


def is_frozen_file(name: str) -> bool:
    return bool(re.fullmatch(r"frozen-[0-9a-f]{32}\.safetensors", name))


def _name_for(checksum: str) -> str:
    return f"frozen-{checksum[:32]}.safetensors"


class FrozenPart(NamedTuple):
    """`copies` names the frozen tensor that each of some others equals, as `KeepBest`'s do."""

    arrays: dict[str, Array]
    copies: dict[str, str]

    @staticmethod
    def taken_from(arrays: dict[str, Array], values: Mapping[str, Any]) -> "FrozenPart":
        """Take it out of a snapshot's arrays, which are views of `values`."""

        def key(x: Array) -> Any:
            return x.dtype, x.shape, x.flat[:16].tobytes()

        tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
        frozen = {name: arrays[name] for name, x in tensors.items() if x._frozen}
        if size_of(frozen) < _LEAST_SHARED:
            return FrozenPart({}, {})
        names = {key(x): name for name, x in frozen.items() if x.nbytes >= _LEAST_COPY}
        copies = {
            name: first
            for name in tensors
            if name not in frozen
            and (first := names.get(key(arrays[name])))
            and are_identical(arrays[name], frozen[first])
        }
        for name in (*frozen, *copies):
            del arrays[name]
        return FrozenPart(frozen, copies)

    def file_name(self) -> str:
        return _name_for(FROZEN.checksum(None, self.arrays))


class SnapshotFile:
    """A snapshot's own file, and that of its frozen weights if it has one."""

    def __init__(self, folder: Folder, path: str, format: Format, verify: bool) -> None:
        self._folder, self._own = folder, StoredFile(folder, path, format, verify)
        self._subfolder, self._frozen = path.rpartition("/")[0], list[StoredFile]()
        self.url, self.content = self._own.url, self._own.content
        self.frozen_name: str | None = None
        if "frozen" in self.content:
            with format.reading(self.url):
                self.frozen_name = self.content["frozen"]["file"]
                if not is_frozen_file(self.frozen_name):
                    raise ValueError("it names no file of frozen weights.")
        with format.reading(self.url):
            self._parts = ShardReader(folder, self._subfolder, self.content.get("parts"), self.url)
        if verify:
            self._open_frozen(verify=True)
            self._parts.open(verify=True)

    @property
    def needs(self) -> list[str]:
        """The names of the other files."""
        return [*filter(None, [self.frozen_name]), *self._parts.names]

    def values(self) -> dict[str, Any]:
        """Large tensors are read, and verified, when they are needed."""
        self._open_frozen(verify=False)
        for file in (self._own, *self._frozen):
            if sum(entry.size for entry in file.entries.values()) <= _SMALL:
                file.verify()
        values = values_of(self._own, self.content.get("arrays", [])) | self._parts.values()
        for file in self._frozen:
            values |= values_of(file, [])
            values |= {k: lazy(file, x) for k, x in self.content["frozen"]["copies"].items()}
        return values

    def _open_frozen(self, verify: bool) -> None:
        if self.frozen_name and not self._frozen:
            path = f"{self._subfolder}/{self.frozen_name}"
            try:
                file = StoredFile(self._folder, path, FROZEN, verify)
            except MissingFileError:
                raise DamagedFileError(
                    f"{self.url} needs its frozen weights, but {self.frozen_name} is not beside it."
                ) from None
            if _name_for(file.checksum) != self.frozen_name:
                raise DamagedFileError(f"{file.url} holds other weights than its name says.")
            self._frozen.append(file)


class FrozenFiles:
    """Which files of frozen weights, or of parts, a folder has, and which snapshots need each.

    It is kept up in memory during a fit, when a remote store may be away.
    """

    def __init__(self) -> None:
        self.sound: set[str] = set()  # What this process has written or verified.
        self._present: set[str] = set()
        self._needs: dict[str, set[str]] = {}

    def survey(self, names: list[str], open_snapshot: Callable[[str], SnapshotFile]) -> None:
        self._present = {name for name in names if is_frozen_file(name) or is_part_file(name)}
        self.sound &= self._present
        for name in set(names) - self._present if self._present else ():
            # What is damaged, or is no snapshot, needs nothing.
            with contextlib.suppress(FormatError, MissingFileError):
                for file in open_snapshot(name).needs if name.endswith(".safetensors") else ():
                    self.expect(name, file)

    def expect(self, snapshot: str, file: str) -> None:
        """Keep a file from now on. An older snapshot of this name may still need another."""
        self._needs.setdefault(snapshot, set()).add(file)
        self._present.add(file)

    def unneeded(self, written: Mapping[str, Iterable[str]], removed: Iterable[str]) -> list[str]:
        """Return the files to delete, once these snapshots have been written and those deleted."""
        self._needs |= {name: set(files) for name, files in written.items()}
        for name in removed:
            self._needs.pop(name, None)
        unneeded = self._present.difference(*self._needs.values())
        self._present -= unneeded
        self.sound -= unneeded
        return sorted(unneeded)
