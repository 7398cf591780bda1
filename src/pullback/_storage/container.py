"""The container of every stored file: safetensors, with versioned JSON and a checksum."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pullback._errors import DamagedFileError, FormatError

Arrays = Mapping[str, NDArray[Any]]


class Format(NamedTuple):
    """A kind of file, and the newest version of it that this release writes and reads."""

    kind: str
    version: int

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
        path.chmod(mode)

    def read(self, data: bytes, name: str) -> tuple[Any, Arrays]:
        """Return a file's content and arrays. `name` is for errors."""
        import safetensors.numpy

        try:
            arrays = safetensors.numpy.load(data)
            # The library reads metadata only from a path, and this may come from a remote store.
            metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
            text, checksum = metadata["pullback"], metadata["sha256"]
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise DamagedFileError(f"{name} is damaged, or is no {self.kind}: {error}") from None
        if checksum != _checksum(text, arrays):
            raise DamagedFileError(f"{name} is damaged: its checksum does not match.")
        header = json.loads(text)
        if header["kind"] != self.kind:
            raise FormatError(f"{name} holds a {header['kind']}, not a {self.kind}.")
        if header["version"] > self.version:
            raise FormatError(
                f"{name} is a {self.kind} of version {header['version']}, but this release reads "
                f"only up to version {self.version}.",
                hint="Upgrade Pullback.",
            )
        return header["content"], arrays


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
