"""Where a checkpoint's files come from: a folder, or a repository on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from pullback._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    DamagedFileError,
    StorageError,
)
from pullback._base.extras import import_from_extra
from pullback._storage.container import Location, MissingFileError
from pullback._storage.folder import Folder
from pullback.nn._weight_files import shards_in

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS = "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"


def extra(name: str) -> Any:
    return import_from_extra("pretrained", name, "This")


class Repository:
    """A folder that exists, or a URL, comes before a repository of the same name."""

    def __init__(self, name: Location, revision: str | None) -> None:
        if not isinstance(name, str | os.PathLike):
            raise ArgumentTypeError(
                f"Expected a name on Hugging Face or a folder, not a {type(name).__name__}.",
                hint="pb.from_torch converts a PyTorch module.",
            )
        self.name, self._revision = os.fspath(name), revision
        could_be_repository = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
        self._is_folder = not could_be_repository or os.path.exists(name)
        if self._is_folder and not Folder(name).exists():
            raise MissingFileError(
                f"There is no folder {self.name}.",
                hint=f"Give the folder that holds {CONFIG}, or a name on Hugging Face.",
            )
        if self._is_folder and revision is not None:
            raise ArgumentError(f"{self.name} is a folder, which has no revisions.")

    def find(self, file: str) -> str | None:
        """Return the path or URL of a file, which may first be downloaded, or else None."""
        if self._is_folder:
            return f"{self.name.rstrip('/')}/{file}" if file in Folder(self.name).names() else None
        hub, errors = extra("huggingface_hub"), extra("huggingface_hub.errors")
        try:
            path: str = hub.hf_hub_download(self.name, file, revision=self._revision)
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, errors.HFValidationError) as error:
            # Offline, a file that the repository lacks looks like one that was never fetched.
            if isinstance(error, errors.LocalEntryNotFoundError) and self._is_cached(hub):
                return None
            raise StorageError(
                f"{self.name} is no folder, and Hugging Face did not give its {file}: {error}"
            ) from None
        return path

    def _is_cached(self, hub: Any) -> bool:
        return isinstance(
            hub.try_to_load_from_cache(self.name, CONFIG, revision=self._revision), str
        )

    def read(self, file: str) -> bytes | None:
        if self._is_folder:
            return Folder(self.name).read(file)
        return None if (path := self.find(file)) is None else Path(path).read_bytes()

    def settings(self, file: str) -> dict[str, Any] | None:
        if (text := self.read(file)) is None:
            return None
        try:
            return {**json.loads(text)}
        except (TypeError, ValueError) as error:
            raise DamagedFileError(f"{self.name}/{file} is no JSON object: {error}") from None

    def weights(self) -> str:
        """Return the file of weights, or the index of shards that are all at hand."""
        if path := self.find(WEIGHTS):
            return path
        if index := self.find(_INDEX):
            for shard in shards_in(index):
                if not self.find(shard):
                    raise MissingFileError(f"{self.name} lacks {shard}, which its index lists.")
            return index
        raise MissingFileError(
            f"Found no {WEIGHTS} and no {_INDEX} in {self.name}.",
            hint="A .bin file is a pickle, which can run code, so it is not read. Load it with "
            "transformers, and then call its save_pretrained or pb.from_torch.",
        )
