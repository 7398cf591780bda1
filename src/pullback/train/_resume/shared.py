"""One snapshot for several processes, which only rank 0 reads and writes.

It is the snapshot of a single process: rank 0's state, with the sums of all ranks. Beside that it
has whatever differs on each rank, for a resume with the same number of them.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from pullback._base.errors import DamagedFileError
from pullback._storage.folder import Folder
from pullback.distributed import _messages
from pullback.train._loop import TrainingLoop
from pullback.train._resume import state
from pullback.train._resume.store import WHOLE, Header, Snapshot, Store


class SharedStore(Store):
    def __init__(self, folder: Folder, run: TrainingLoop) -> None:
        super().__init__(folder)
        self._run, self._strategy = run, run._strategy

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return super().locked() if self._strategy.is_writer else contextlib.nullcontext()

    def prepare(self, resume: bool) -> None:
        if self._strategy.is_writer:
            super().prepare(resume)

    def names(self) -> list[str]:
        names = super().names() if self._strategy.is_writer else None
        return list(_messages.broadcast("the search for a snapshot", names).content)

    def newest(self, verify: bool = True) -> Header | None:
        found = super().newest(verify) if self._strategy.is_writer else None
        sent = _messages.broadcast("the search for a snapshot", found).content
        return sent and Header(sent[0], self._own(sent[1]), sent[2])

    def open(self, name: str) -> Snapshot | None:
        """Send the values now, since a later read may be one rank's alone."""
        sent: Any = ()
        with contextlib.suppress(DamagedFileError):
            if found := super().open(name) if self._strategy.is_writer else None:
                values = found.values.items()
                sent = found.content, {k: x.view() for k, x in values}
        content, arrays = _messages.broadcast("the reading of a snapshot", *sent)
        return None if content is None else self._as_own(content, arrays)

    def write(self, name: str, content: Any, values: dict[str, Any], stale: list[str]) -> None:
        if name.startswith(f"{WHOLE}-"):
            content, joined = self._joined(content, values)
            values |= joined
            joined.clear()
        if self._strategy.is_writer:
            super().write(name, content, values, stale)

    def remove(self, names: list[str]) -> None:
        if self._strategy.is_writer:
            super().remove(names)

    def _as_own(self, content: Any, values: Mapping[str, Any]) -> Snapshot:
        if not self._has_own(content):
            has_own_sums = self._strategy.is_writer or self._strategy.parts == 1
            return Snapshot(content, values, has_own_sums)
        prefix = _prefix(self._strategy.rank)
        own = {key.removeprefix(prefix): x for key, x in values.items() if key.startswith(prefix)}
        return Snapshot(self._own(content), {**values, **own})

    def _has_own(self, content: Any) -> bool:
        """Whether as many ranks wrote it, and had their batches split in the same way."""
        count, was_sharded = len(content.get("ranks", ())), "parts" in content
        return count == self._strategy.ranks and was_sharded == bool(self._strategy.shards_on)

    def _own(self, content: Any) -> Any:
        has_own = self._has_own(content)
        return _changed(content, content["ranks"][self._strategy.rank]) if has_own else content

    def _joined(self, content: Any, values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        meter, purpose = self._run._meter, "a snapshot"
        position, own_window = self._run._position, self._run._position.window
        own_sums, meter.sums = meter.sums, meter.pooled(with_rows=True)
        try:
            position.window = own_window.pooled()
            whole = state.RunState(self._run, ["progress"])
        finally:
            meter.sums, position.window = own_sums, own_window
        digests = _messages.digests(values)
        base = content | {"state": content["state"] | whole.description}
        sent = [base, digests | _messages.digests(whole.values)]
        base, known = _messages.broadcast(purpose, sent).content
        own = {name: x for name, x in values.items() if known.get(name) != digests[name]}
        messages = _messages.gather(purpose, _change(base, json.loads(json.dumps(content))), own)
        parts = content.get("parts", {}).get("tensors", ())
        values = values | {name: x for name, x in whole.values.items() if name not in parts}
        for rank, message in enumerate(messages):
            values |= {_prefix(rank) + name: x for name, x in message.arrays.items()}
        return base | {"ranks": [message.content for message in messages]}, values


def _prefix(rank: int) -> str:
    return f"rank {rank}/"


def _change(old: Any, new: Any) -> dict[str, Any]:
    """Describe how one JSON value becomes another."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {"set": new}
    differing = (key for key in new if key not in old or repr(old[key]) != repr(new[key]))
    inner = {key: _change(old.get(key), new[key]) for key in differing}
    return {"in": inner} | ({} if list(old) == list(new) else {"keys": list(new)})


def _changed(old: Any, change: dict[str, Any]) -> Any:
    if "set" in change:
        return change["set"]
    inner = change["in"]
    return {
        key: _changed(old.get(key), inner[key]) if key in inner else old[key]
        for key in change.get("keys", old)
    }
