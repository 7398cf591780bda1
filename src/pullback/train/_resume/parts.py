"""The files in which each rank keeps its parts of a snapshot's sharded tensors.

A snapshot lists them under "parts". `files` has, for the trained tensors and for the frozen ones,
a name for each rank. `tensors` gives each tensor's shape, the axis it is cut along, and its list.
"""

import functools
import re
from typing import Any

import numpy as np

from pullback._backends.lazy_buffer import Index, LazyBuffer
from pullback._backends.sharded import Partition
from pullback._base.errors import DamagedFileError
from pullback._graph.types import Array, TensorType
from pullback._storage.container import Format, MissingFileError
from pullback._storage.folder import Folder
from pullback._storage.reading import StoredFile
from pullback.train._resume.values import unread

PART = Format("part of a snapshot", version=1)


def is_part_file(name: str) -> bool:
    return bool(re.fullmatch(r"part-[0-9a-f]{32}\.safetensors", name))


def name_for(checksum: str) -> str:
    return f"part-{checksum[:32]}.safetensors"


def files_in(listing: Any) -> list[str]:
    return [name for group in listing["files"].values() for name in group] if listing else []


class ShardReader:
    """Reads the sharded tensors of the snapshot at `url`, whole or in other parts."""

    def __init__(self, folder: Folder, subfolder: str, listing: Any, url: str) -> None:
        self._folder, self._subfolder, self._listing, self._url = folder, subfolder, listing, url
        self.names, self._files = files_in(listing), dict[str, StoredFile]()
        if not all(map(is_part_file, self.names)):
            raise ValueError("it names no files of parts.")

    def open(self, verify: bool) -> None:
        for name in self.names:
            if verify:  # A copy of a remote file is not kept: this rank may never read it.
                self._opened(name, verify)
            if name not in self._files:
                self._files[name] = self._opened(name, False)

    def values(self) -> dict[str, LazyBuffer]:
        self.open(verify=False)
        return {name: self._value(name) for name in (self._listing or {}).get("tensors", ())}

    def _opened(self, name: str, verify: bool) -> StoredFile:
        try:
            file = StoredFile(self._folder, f"{self._subfolder}/{name}", PART, verify)
        except MissingFileError:
            raise DamagedFileError(f"{self._url} lacks a part: {name} is not beside it.") from None
        if name_for(file.checksum) != name:
            raise DamagedFileError(f"{file.url} holds another part than its name says.")
        return file

    def _value(self, name: str) -> LazyBuffer:
        shape, axis, group = self._listing["tensors"][name]
        files = [self._files[each] for each in self._listing["files"][group]]
        type = TensorType(tuple(shape), files[0].entries[name].dtype)
        read = functools.partial(_read, files, name, Partition(type, axis, len(files)))
        value = LazyBuffer(type, lambda target: np.copyto(target, read(())), read)
        unread.add(value)
        return value


def _read(files: list[StoredFile], name: str, partition: Partition, index: Index) -> Array:
    """Return some elements of a tensor, from only the files that have any of them."""
    (shape, dtype), axis = partition.type, partition.axis
    index = (*index, *[slice(None)] * (len(shape) - len(index)))
    wanted = [range(length)[key] for length, key in zip(shape, index, strict=True)]
    found, along = np.empty(list(map(len, wanted)), dtype), wanted[axis]
    for rank, file in enumerate(files):
        held = partition.span(rank)
        if common := range(max(held.start, along.start), min(held.stop, along.stop)):
            file.read_into(name, part := np.empty(*partition.part_type))
            taken = slice(common.start - held.start, common.stop - held.start)
            place = range(common.start - along.start, common.stop - along.start)
            found[partition.slices(place)] = part[(*index[:axis], taken, *index[axis + 1 :])]
    return found
