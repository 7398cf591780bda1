"""Sampling a source of data, to tell it from another without reading all of it."""

import contextlib
import inspect
import os
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._tensor.tensor import Tensor
from pullback.data._jobs import JobLoader
from pullback.data._loader import Loader
from pullback.data._sources import Arrays, Subset, is_indexable, layers_of
from pullback.train import _dependencies
from pullback.train._backup import WHOLE, Backup, Slot
from pullback.train._batches import length_of
from pullback.train._reader import is_replayed
from pullback.train._resume.side_effects import without_side_effects
from pullback.train._resume.summaries import agree, has_non_finite, of_values, summary

Fingerprint = dict[str, Any]

_SAMPLES, _PROBED_SAMPLES = 16, 4
# Relative. What is decoded or transformed may round more coarsely on another machine.
_EXACT, _LOADED = 1e-3, 2e-2


class SourceSample:
    """A source's `fingerprint`, a fixed `batch` or None, and the `scratch` that loading changes."""

    def __init__(self, source: Any) -> None:
        self.fingerprint: Fingerprint = {"size": None, "fields": {}}
        self.batch: Any = None
        self.scratch: set[Slot] = set()
        self.is_stream, self._held = False, list[Any]()
        # Data that cannot be read this way has no fingerprint. If it is broken, training says so.
        with contextlib.suppress(Exception):
            self._sample(source)

    def unchanged_part(self) -> Fingerprint:
        """Return the fingerprint without what a stream has changed since, which is state."""
        if not self.is_stream:
            return self.fingerprint
        now, fields = _data_in(self._held), self.fingerprint["fields"]
        return self.fingerprint | {
            "fields": {k: x for k, x in fields.items() if agree(x, now.get(k))}
        }

    def _sample(self, source: Any) -> None:
        layers = layers_of(source._source if isinstance(source, Loader) else source)
        fields = self.fingerprint["fields"]
        if isinstance(source, Sequence):
            self.fingerprint["size"], self.batch = f"{len(source):,} batches", source[0]
            fields |= summary([source[n] for n in _spread(len(source))], _EXACT)
            return
        is_torchs = not isinstance(source, Loader) and len(layers) > 1
        samples = layers[is_torchs]
        if not is_indexable(samples) or (is_replayed(source) and not is_torchs):
            if isinstance(source, Loader) and (count := length_of(layers[-1])) is not None:
                self.fingerprint["size"] = f"{count:,} samples"
            self.is_stream, self._held = (
                True,
                [source, _arguments_of(getattr(samples, "items", source))],
            )
            fields |= _data_in(self._held)
            return
        self.fingerprint["size"] = f"{len(samples):,} samples"
        if isinstance(source, Loader) and source.weights is not None:
            fields["sampling weights"] = of_values([np.asarray(source.weights)], _EXACT)
        chosen = [getattr(x, "_rows" if isinstance(x, Subset) else "indices", None) for x in layers]
        for depth, rows in enumerate(chosen[:-1]):
            fields |= {} if rows is None else {f"rows {depth}": of_values([rows], _EXACT)}
        collate = getattr(source, "collate_fn" if is_torchs else "collate", None)
        backup = Backup([samples, collate], _dependencies.EVERYTHING, tensors=True)
        if not (isinstance(samples, Arrays) or backup.is_complete(with_files=False)):
            return
        with without_side_effects(backup):
            try:
                fields |= self._fields(samples, collate, backup)
                rows = np.array(_spread(len(samples), _PROBED_SAMPLES))
                dtype = getattr(source, "dtype", None)
                options: Any = {"seed": 0, "collate": collate, "dtype": dtype, "shard": False}
                self.batch = next(Loader(Subset(samples, rows), len(rows), **options).batches(0))
            finally:
                self._note_scratch(backup)

    def _fields(self, samples: Any, collate: Any, backup: Backup) -> dict[str, Any]:
        if isinstance(samples, Arrays) and samples.are_numbers:
            return {str(key): of_values([x], _EXACT) for key, x in samples.fields().items()}
        load, jobs = JobLoader(samples, collate, 0).load, [[(n, n)] for n in _spread(len(samples))]
        first = summary(list(map(load, jobs)), _LOADED)
        self._note_scratch(backup)  # The index of a cached part may end where it began.
        second = summary(list(map(load, jobs[::-1]))[::-1], _LOADED)
        self._note_scratch(backup)
        return {key: x for key, x in first.items() if agree(x, second.get(key))}

    def _note_scratch(self, backup: Backup) -> None:
        """A count of the samples loaded is state, unless it goes with a cache or a handle."""
        flat = backup.flat
        changed = [(n, key) for n, key in backup.changed() if flat.path(n) not in backup.generators]
        is_plain = trees.PLAIN.issuperset(type(change.new) for change in flat.diff())
        if self.scratch or not is_plain or any(key is WHOLE for _, key in changed):
            filled = (flat.values[n] for n, _ in changed)
            self.scratch |= backup.identified(changed)
            self.scratch |= {(id(x), WHOLE) for x in filled if isinstance(x, dict)}


def _arguments_of(stream: Any) -> dict[str, Any]:
    is_new = inspect.isgenerator(stream) and inspect.getgeneratorstate(stream) == "GEN_CREATED"
    return dict(inspect.getgeneratorlocals(stream)) if is_new else {}


def _data_in(held: Any) -> dict[str, Any]:
    """Summarise a stream by its arrays, long lists and files. Reading it might use it up."""
    flat, found = _dependencies.flatten(held, _dependencies.DEPENDENCIES), {}
    for n, value in enumerate(flat.values):
        if isinstance(value, np.ndarray) or (
            isinstance(value, Tensor) and not flat.is_in_struct(n)
        ):
            found[n] = [value]
        elif isinstance(value, list | tuple) and len(value) >= _SAMPLES:
            found[n] = [value[k] for k in _spread(len(value))]
        elif _is_path(value) and os.path.isfile(value):
            found[n] = [value]
    chosen, fields = list(found), {}
    for n in (chosen[k] for k in _spread(len(chosen))):
        parts = trees.flatten(found[n], whole=True)
        values = (parts.values[k] for k in parts.leaves())
        with contextlib.suppress(Exception):
            contents = [_start_of(x) if _is_path(x) else x for x in values]
            fields[f"at {flat.path(n)}"] = of_values(contents, _EXACT)
    return fields


def _is_path(value: Any) -> bool:
    if isinstance(value, str):
        return ("/" in value and " " not in value) or os.path.isfile(value)
    return isinstance(value, os.PathLike)


def _start_of(path: Any) -> str:
    """A file is known by its content, since another machine may keep it elsewhere."""
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return f"{os.path.getsize(path)} {zlib.crc32(file.read(2**16))}"


def difference(saved: Fingerprint, live: Fingerprint) -> str | None:
    """Say how the data differs, if it does in something that both fingerprints have."""
    if None not in (sizes := (saved["size"], live["size"])) and sizes[0] != sizes[1]:
        return "had {} and now has {}".format(*sizes)
    fields = [x for x in saved["fields"] if x in live["fields"]]
    pairs = [(saved["fields"][x], live["fields"][x]) for x in fields]
    # A run that stopped at a NaN goes on once the data is mended.
    if all(agree(old, new) or has_non_finite(old) > has_non_finite(new) for old, new in pairs):
        return None
    return "has other samples, or the same in another order"


def _spread(count: int, most: int = _SAMPLES) -> list[int]:
    return sorted({(count - 1) * n // (most - 1) for n in range(most)}) if count else []
