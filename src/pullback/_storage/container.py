"""The container of every stored file: safetensors, with versioned JSON and a checksum."""

import contextlib
import hashlib
import json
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
from pullback._storage.folder import Folder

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


class Format(NamedTuple):
    """A kind of file, and the newest version of it that this release writes and reads.

    One that `accepts_plain` also reads safetensors from elsewhere, whose content is None.
    """

    kind: str
    version: int
    accepts_plain: bool = False

    def write(self, path: Path, content: Any, arrays: Arrays) -> None:
        """Write JSON content and arrays. The arrays are not copied, and the GIL is released."""
        import safetensors.numpy

        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = json.dumps({"kind": self.kind, "version": self.version, "content": content})
        path.touch()
        mode = path.stat().st_mode  # safetensors would leave a file that only its owner can read.
        try:
            metadata = {"pullback": text, "sha256": _checksum(text, arrays)}
            safetensors.numpy.save_file(arrays, path, metadata)
        except safetensors.SafetensorError as error:
            if not (found := re.search(r"os error (\d+)", str(error))):
                raise FormatError(f"Cannot write this {self.kind}: {error}") from error
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        _put_in_order(path, metadata)
        path.chmod(mode)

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
            if self.accepts_plain and metadata.keys().isdisjoint(["pullback", "sha256"]):
                return None, arrays
            text, checksum = metadata["pullback"], metadata["sha256"]
            if checksum != _checksum(text, arrays):
                raise ValueError("its checksum does not match.")
            return self.content_of(text, name), arrays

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
        folder, name = _split(url)
        folder.write_with(name, lambda path: self.write(path, content, arrays))

    def load(self, url: Location) -> tuple[Any, Arrays]:
        """Read from a path or an fsspec URL. A foreign file is refused by its first bytes."""
        folder, name = _split(url)
        start = folder.read(name, limit=9)
        if start is None:
            raise MissingFileError(f"There is no file {os.fspath(url)}.")
        if start[8:] != b"{" or int.from_bytes(start[:8], "little") > LARGEST_HEADER:
            raise DamagedFileError(f"{os.fspath(url)} is damaged, or is no {self.kind}.")
        return self.read(folder.read(name) or b"", os.fspath(url))


class MissingFileError(StorageError, FileNotFoundError):
    """A path at which there is no file."""


def kind_of_file(url: Location) -> str | None:
    """Return the kind that a file claims to be, from its first bytes. `load` checks the claim."""
    folder, name = _split(url)
    start = folder.read(name, limit=200) or b""
    found = re.match(rb'{"__metadata__":{.*"pullback":"{\\"kind\\": \\"([a-z ]+)', start[8:])
    return found[1].decode() if found else None


def metadata_of(url: Location) -> dict[str, str]:
    """Return the metadata of a file that `load` has accepted."""
    folder, name = _split(url)
    size = int.from_bytes(folder.read(name, limit=8) or b"", "little")
    return json.loads((folder.read(name, limit=8 + size) or b"")[8:]).get("__metadata__") or {}


def require_writable(url: Location) -> None:
    """Fail now, and not after the long work whose result is to be saved here."""
    folder, name = _split(url)
    folder.write(probe := f".{name}.probe", b"")
    folder.remove(probe)
    folder.read(name, limit=1)  # Fails for a folder of that name.


def _split(url: Location) -> tuple[Folder, str]:
    if not isinstance(url, str | os.PathLike) or not os.path.basename(url):
        raise ArgumentTypeError(f"A file is named by a path or a URL, not {url!r}.")
    folder, slash, name = os.fspath(url).rpartition("/")
    if folder.endswith(":/"):
        raise ArgumentError(f"{url} needs a bucket or a folder before the file's name.")
    return Folder(folder + slash or "."), name


def _array(entry: dict[str, Any], what: str) -> NDArray[Any]:
    if entry["dtype"] not in DTYPES:
        raise FormatError(
            f"The tensor {what} has the dtype {entry['dtype']}, which Pullback does not have.",
            hint="Convert float8 and other quantised weights to bfloat16, with their scales.",
        )
    return np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])


def _put_in_order(path: Path, metadata: dict[str, str]) -> None:
    """safetensors writes metadata in a random order, but equal content must give equal bytes."""
    with path.open("r+b") as file:
        file.seek(8 + len('{"__metadata__":'))
        file.write(json.dumps(metadata, separators=(",", ":")).encode())


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
