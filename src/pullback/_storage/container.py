"""The container of every stored file: safetensors, with versioned JSON and a checksum."""

import contextlib
import hashlib
import json
import math
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from pullback._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    DamagedFileError,
    FormatError,
    StorageError,
)
from pullback._base.system import files, paths
from pullback._storage.folder import Folder
from pullback._storage.mapping import MappedFile, pieces

Arrays = Mapping[str, NDArray[Any]]
Location = str | os.PathLike[str]

LARGEST_HEADER = 100_000_000  # The limit of safetensors.
DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype("complex64"),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# safetensors lacks this dtype. Under this key are the names of arrays that are pairs of float64.
_COMPLEX128 = "complex128"


def complex128_names(metadata: Mapping[str, str]) -> list[str]:
    return list(json.loads(metadata.get(_COMPLEX128, "[]")))


def _with_complex128(arrays: Arrays, metadata: Mapping[str, str]) -> Arrays:
    wide = {key: arrays[key].view(np.complex128).squeeze(-1) for key in complex128_names(metadata)}
    return {**arrays, **wide}


class Format(NamedTuple):
    """A kind of file, and the newest version of it that this release writes and reads.

    One that `accepts_plain` also reads safetensors from elsewhere, whose content is None.
    """

    kind: str
    version: int
    accepts_plain: bool = False

    def write(self, path: Path, content: Any, arrays: Arrays) -> None:
        """Write JSON content and arrays. The arrays are not copied, and the GIL is released."""
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = self._text(content)
        write_safetensors(path, arrays, {"pullback": text, "sha256": _checksum(text, arrays)})

    def checksum(self, content: Any, arrays: Arrays) -> str:
        """Return the checksum that `write` would store."""
        return _checksum(self._text(content), arrays)

    def _text(self, content: Any) -> str:
        return json.dumps({"kind": self.kind, "version": self.version, "content": content})

    def read(self, data: bytes, name: str) -> tuple[Any, Arrays]:
        """Return a file's content and arrays. `name` is for errors."""
        import safetensors

        with self.reading(name):
            # The library's own reader of NumPy arrays does not know bfloat16.
            arrays = {
                key: _array(entry, f"{key!r} in {name}")
                for key, entry in safetensors.deserialize(data)  # type: ignore[no-untyped-call]
            }
            # The library reads metadata only from a path, and this may come from a remote store.
            index = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            metadata = index.get("__metadata__") or {}
            whole = _with_complex128(arrays, metadata)
            return self._verified(metadata, whole, name), whole

    def _verified(self, metadata: Mapping[str, str], arrays: Arrays, name: str) -> Any:
        """Return the content, if the checksum holds."""
        if self.accepts_plain and not ("pullback" in metadata or "sha256" in metadata):
            return None
        text, checksum = metadata["pullback"], metadata["sha256"]
        if checksum != _checksum(text, arrays):
            raise ValueError("its checksum does not match.")
        return self.content_of(text, name)

    def content_of(self, text: str, name: str) -> Any:
        header = json.loads(text)
        if header["kind"] != self.kind:
            raise FormatError(f"{name} holds a {header['kind']}, not a {self.kind}.")
        if header["version"] > self.version:
            raise FormatError(
                f"{name} is a {self.kind} of version {header['version']}, but this release reads "
                f"only up to version {self.version}.",
                hint="Upgrade Pullback.",
            )
        return header["content"]

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Turn whatever parsing a bad file raises into an error that says so."""
        import safetensors

        try:
            yield
        except FormatError:
            raise
        except (KeyError, TypeError):
            raise DamagedFileError(f"{name} is damaged, or is no {self.kind}.") from None
        except (safetensors.SafetensorError, ValueError, RecursionError) as error:
            raise DamagedFileError(f"{name} is damaged, or is no {self.kind}: {error}") from None

    def save(self, url: Location, content: Any, arrays: Arrays) -> None:
        """Write to a path or an fsspec URL. The file appears whole or not at all."""
        folder, name = split_url(url)
        folder.write_with(name, lambda path: self.write(path, content, arrays))

    def load(self, url: Location) -> tuple[Any, Arrays]:
        """Read from a path or an fsspec URL. A foreign file is refused by its first bytes."""
        folder, name = self._found(url)
        return self.read(folder.read(name) or b"", os.fspath(url))

    def map(self, url: Location) -> tuple[Any, Arrays]:
        """Like `load`, but the arrays are read-only views of the file, or of a local copy."""
        folder, name = self._found(url)
        if (file := folder.fetch(name)) is None:
            raise MissingFileError(f"There is no file {os.fspath(url)}.")
        with file, self.reading(name := os.fspath(url)):
            metadata, arrays = _views(MappedFile(file, name), name)
            return self._verified(metadata, arrays, name), arrays

    def _found(self, url: Location) -> tuple[Folder, str]:
        folder, name = split_url(url)
        start = folder.read(name, limit=9)
        if start is None:
            raise MissingFileError(f"There is no file {os.fspath(url)}.")
        if start[8:] != b"{" or int.from_bytes(start[:8], "little") > LARGEST_HEADER:
            raise DamagedFileError(f"{os.fspath(url)} is damaged, or is no {self.kind}.")
        return folder, name


class MissingFileError(StorageError, FileNotFoundError):
    """A path at which there is no file."""


def write_safetensors(path: Path, arrays: Arrays, metadata: dict[str, str]) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    if wide := sorted(name for name, x in arrays.items() if x.dtype == np.complex128):
        metadata = {**metadata, _COMPLEX128: json.dumps(wide)}
        arrays = {**arrays, **{name: arrays[name][..., None].view(np.float64) for name in wide}}
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave a file that only its owner can read.
    files.patiently(lambda: _save_file(path, arrays, metadata))
    files.patiently(lambda: _put_in_order(path, metadata))
    path.chmod(mode)


def _save_file(path: Path, arrays: Arrays, metadata: dict[str, str]) -> None:
    import safetensors.numpy

    try:
        safetensors.numpy.save_file(dict(arrays), path, metadata)
    except safetensors.SafetensorError as error:
        if not (found := re.search(r"os error (\d+)", str(error))):
            raise FormatError(f"Cannot write these tensors: {error}") from error
        raise files.error_of(int(found[1])) from error


def kind_of_file(url: Location) -> str | None:
    """Return the kind that a file claims to be, from its first bytes. `load` checks the claim."""
    folder, name = split_url(url)
    start = folder.read(name, limit=200) or b""
    found = re.match(rb'{"__metadata__":{.*"pullback":"{\\"kind\\": \\"([a-z ]+)', start[8:])
    return found[1].decode() if found else None


def metadata_of(url: Location) -> dict[str, str]:
    """Return the metadata of a file that `load` has accepted."""
    folder, name = split_url(url)
    size = int.from_bytes(folder.read(name, limit=8) or b"", "little")
    return json.loads((folder.read(name, limit=8 + size) or b"")[8:]).get("__metadata__") or {}


def require_writable(url: Location) -> None:
    """Fail now, and not after the long work whose result is to be saved here."""
    folder, name = split_url(url)
    folder.write(probe := f".{name}.probe", b"")
    folder.remove(probe)
    folder.read(name, limit=1)  # Fails for a folder of that name.


def split_url(url: Location) -> tuple[Folder, str]:
    if not isinstance(url, str | os.PathLike) or not os.path.basename(url):
        raise ArgumentTypeError(f"A file is named by a path or a URL, not {url!r}.")
    folder, name = paths.split(os.fspath(url))
    if folder.endswith("://") and len(folder) > len("C://"):
        raise ArgumentError(f"{url} needs a bucket or a folder before the file's name.")
    if not paths.is_remote(folder):
        paths.require_valid(name)
    return Folder(folder or "."), name


def _views(file: mmap.mmap, name: str) -> tuple[dict[str, str], Arrays]:
    """The library reads only whole arrays, each into memory of its own."""
    start = end = 8 + int.from_bytes(file[:8], "little")
    index, arrays = dict(json.loads(file[8:start])), {}
    metadata = index.pop("__metadata__", None) or {}
    for key, entry in sorted(index.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _dtype(entry, f"{key!r} in {name}"), entry["shape"]
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [begin - start, end - start] or min(shape, default=0) < 0:
            raise ValueError(f"the size of {key!r} does not fit its place.")
        if end > len(file):
            raise ValueError("it is cut short.")
        arrays[key] = np.ndarray(shape, dtype, file, begin)
    if end != len(file):
        raise ValueError("its length does not fit its header.")
    return metadata, _with_complex128(arrays, metadata)


def _array(entry: dict[str, Any], what: str) -> NDArray[Any]:
    return np.frombuffer(entry["data"], _dtype(entry, what)).reshape(entry["shape"])


def _dtype(entry: dict[str, Any], what: str) -> np.dtype[Any]:
    if entry["dtype"] not in DTYPES:
        raise FormatError(
            f"The tensor {what} has the dtype {entry['dtype']}, which Pullback does not have.",
            hint="Convert float8 and other quantised weights to bfloat16, with their scales.",
        )
    dtype: np.dtype[Any] = DTYPES[entry["dtype"]]
    return dtype


def _put_in_order(path: Path, metadata: dict[str, str]) -> None:
    """safetensors writes metadata in a random order, but equal content must give equal bytes."""
    with path.open("r+b") as file:
        file.seek(8 + len('{"__metadata__":'))
        file.write(json.dumps(metadata, separators=(",", ":")).encode())


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        for (piece,) in pieces(array.reshape(-1).view(np.uint8)):
            digest.update(piece.data)
    return digest.hexdigest()
