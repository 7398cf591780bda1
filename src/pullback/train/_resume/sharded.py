"""Snapshots of a sharded run, in a folder that all ranks reach.

Each rank writes its parts first. Rank 0 then writes the snapshot's own file, which names them all,
so a snapshot that is there has every part.
"""

import contextlib
import secrets
from typing import Any

from pullback._backends.buffer import Value
from pullback._backends.sharded import Sharded
from pullback._backends.sharding import shard
from pullback._base.errors import DamagedFileError, StorageError
from pullback._runtime import pending
from pullback._storage.folder import Folder
from pullback._tensor.tensor import Tensor
from pullback.distributed import _messages
from pullback.train._loop import TrainingLoop
from pullback.train._resume import parts
from pullback.train._resume.shared import SharedStore
from pullback.train._resume.store import Snapshot, Store


def store_for(folder: Folder, run: TrainingLoop) -> Store:
    if run._strategy.is_alone:
        return Store(folder)
    device = run._strategy.shards_on
    return ShardedStore(folder, run, device) if device else SharedStore(folder, run)


class ShardedStore(SharedStore):
    def __init__(self, folder: Folder, run: TrainingLoop, device: str) -> None:
        super().__init__(folder, run)
        self._device = device
        self._latest: list[str] = []  # This rank's files in the last snapshot, which are there.

    def prepare(self, resume: bool) -> None:
        super().prepare(resume)
        self._latest = []
        self._require_shared()

    def open(self, name: str) -> Snapshot | None:
        """Each rank reads its own parts now, since a later read may be one rank's alone."""
        found = None
        with contextlib.suppress(DamagedFileError):
            if stored := Store.open(self, name):
                own = self._as_own(stored.content, stored.values)
                values = {key: self._own_part(key, x, own) for key, x in own.values.items()}
                found = own._replace(values=values)
        return None if _messages.highest("the reading of a snapshot", found is None) else found

    def write(self, name: str, content: Any, values: dict[str, Any], stale: list[str]) -> None:
        pending.barrier()
        groups: dict[str, dict[str, Any]] = {}
        listing: dict[str, Any] = {"tensors": {}}
        held = {key: pending.read(x) for key, x in values.items() if isinstance(x, Tensor)}
        sharded = {key: value for key, value in held.items() if isinstance(value, Sharded)}
        # A copy of a frozen weight, such as KeepBest has, changes no more often than the weight.
        frozen = {value.serial for key, value in sharded.items() if values[key]._frozen}
        for key, value in sharded.items():
            group = "frozen" if value.serial in frozen else "trained"
            groups.setdefault(group, {})[key] = value.part
            listing["tensors"][key] = [values.pop(key).shape, value.partition.axis, group]
        # The last snapshot's removals must be over, since a file of the same name may come again.
        _messages.on_all("the end of the last snapshot", self.wait)
        names = _messages.on_all("the parts of a snapshot", lambda: self._write_parts(groups))
        listing["files"] = {group: [each[n] for each in names] for n, group in enumerate(groups)}
        groups.clear()
        super().write(name, content | {"parts": listing}, values, stale)

    def _own_part(self, key: str, value: Any, snapshot: Snapshot) -> Any:
        if listing := snapshot.content.get("parts"):
            return shard(value, self._device) if key in listing["tensors"] else value
        is_large = isinstance(value, Value) and key not in snapshot.content.get("arrays", ())
        # What differs between the ranks is not one tensor, and stays whole.
        is_common = not key.startswith("rank ") and not any(
            f"rank {rank}/{key}" in snapshot.values for rank in range(self._strategy.ranks)
        )
        return shard(value, self._device) if is_large and is_common else value

    def _write_parts(self, groups: dict[str, dict[str, Any]]) -> list[str]:
        names, content = [], {"rank": self._strategy.rank, "of": self._strategy.ranks}
        for group in groups.values():
            arrays = {key: part.view() for key, part in group.items()}
            names.append(name := parts.name_for(parts.PART.checksum(content, arrays)))
            if name not in self._latest:
                self._put(name, lambda path, x=arrays: parts.PART.write(path, content, x), list)
        self.wait()
        self._latest = names
        return names

    def _require_shared(self) -> None:
        purpose, folder = "the check of the run folder", self.folder
        if self._strategy.is_writer:
            folder.write(name := f".shared-{secrets.token_hex(8)}", b"1")
        name = _messages.broadcast(purpose, name if self._strategy.is_writer else None).content
        try:
            seen = _messages.on_all(purpose, lambda: folder.read(name) is not None)
        finally:
            if self._strategy.is_writer:
                folder.remove(name)
        if not all(seen):
            raise StorageError(
                f"Rank {seen.index(False)} does not see what rank 0 writes to {folder.url}.",
                hint="With shard=True, run_dir must be on a shared disk or in an object store.",
            )
