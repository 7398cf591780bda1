"""Reading a container one array at a time, so that no second copy of it is ever in memory."""

import hashlib
import json
import math
import threading
import weakref
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pullback._storage.container import (
    DTYPES,
    LARGEST_HEADER,
    Format,
    MissingFileError,
    complex128_names,
)
from pullback._storage.folder import Folder

_CHUNK = 2**22


class ArrayEntry(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StoredFile:
    """The header is read at once. The rest is fetched and verified when an array is asked for.

    Once it is open, the file may be deleted.
    """

    def __init__(self, folder: Folder, name: str, format: Format, verify: bool = False) -> None:
        self.url = f"{folder.url}/{name}"
        self._folder, self._name, self._format = folder, name, format
        self._file: BinaryIO | None = None
        self._lock, self._is_verified = threading.RLock(), False
        if verify or folder.local_path:
            self._open()
        with format.reading(self.url):
            length = int.from_bytes(self._bytes(0, 8), "little")
            if length > LARGEST_HEADER:
                raise ValueError("its header is too large.")
            index = dict(json.loads(self._bytes(8, length)))
            self._metadata = index.pop("__metadata__")
            self.checksum: str = self._metadata["sha256"]
            self.entries = {
                key: ArrayEntry(
                    tuple(x["shape"]), DTYPES[x["dtype"]], 8 + length + x["data_offsets"][0]
                )
                for key, x in index.items()
            }
            for key in complex128_names(self._metadata):
                shape, _, start = self.entries[key]
                self.entries[key] = ArrayEntry(shape[:-1], np.dtype(np.complex128), start)
            if verify:
                self.verify()
            self.content = format.content_of(self._metadata["pullback"], self.url)

    def peek(self, name: str) -> NDArray[Any]:
        """Return a small array, without fetching and verifying the whole file for it."""
        entry = self.entries[name]
        with self._format.reading(self.url):
            data = self._bytes(entry.start, entry.size)
            return np.frombuffer(data, entry.dtype).reshape(entry.shape)

    def read_into(self, name: str, target: NDArray[Any]) -> None:
        self.verify()
        with self._lock:
            file: Any = self._open()
            file.seek(self.entries[name].start)
            file.readinto(target.reshape(-1).view(np.uint8).data)

    def verify(self) -> None:
        if not self._is_verified:
            self._open()
            with self._format.reading(self.url):
                self._compare_checksums()
            self._is_verified = True

    def _compare_checksums(self) -> None:
        digest = hashlib.sha256(self._metadata["pullback"].encode())
        for name, entry in sorted(self.entries.items()):
            digest.update(json.dumps([name, entry.dtype.name, entry.shape]).encode())
            for done in range(0, entry.size, _CHUNK):
                digest.update(self._bytes(entry.start + done, min(_CHUNK, entry.size - done)))
        if digest.hexdigest() != self.checksum:
            raise ValueError("its checksum does not match.")

    def _bytes(self, start: int, size: int) -> bytes:
        with self._lock:
            if self._file:
                self._file.seek(max(start, 0))
                data: bytes | None = self._file.read(size)
            else:
                data = self._folder.read_range(self._name, start, size) if size else b""
        if data is None:
            raise MissingFileError(f"There is no file {self.url}.")
        if len(data) != size:
            raise ValueError("it is cut short.")
        return data

    def _open(self) -> BinaryIO:
        if self._file is None:
            if (file := self._folder.fetch(self._name)) is None:
                raise MissingFileError(f"There is no file {self.url}.")
            self._file = file
            weakref.finalize(self, file.close)
        return self._file
