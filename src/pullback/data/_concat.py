"""Several sources as one."""

import bisect
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, IndexRangeError
from pullback.data._errors import DataError
from pullback.data._image_folder import ImageFolder
from pullback.data._matching import agreeing
from pullback.data._names import stacked_with_names
from pullback.data._sources import Arrays, Stream, announce_epoch, as_source
from pullback.data._table import Table


def concat(*sources: Any) -> Any:
    """Return a source with the samples of each of `sources` in turn.

    Columns, categories and classes are matched by name. Arrays give arrays, tables a table and
    image folders an image folder. With a stream among them, the result is a stream.
    """
    if not sources:
        raise ArgumentError("concat needs at least one source.")
    if len(sources) == 1 and isinstance(sources[0], list):
        raise ArgumentError(
            "concat was given one list, which is a single source of samples.",
            hint="Unpack a list of sources, as in data.concat(*sources).",
        )
    first, *others = parts = [as_source(each) for each in sources]
    if all(isinstance(each, Table) for each in parts):
        return first.concat(*others)
    if all(type(each) is ImageFolder and each.channels == first.channels for each in parts):
        return _one_folder(parts)
    parts = [first, *(agreeing(each, first) for each in others)]
    if any(isinstance(each, Stream) for each in parts):
        return Chained(parts)
    if all(isinstance(each, Arrays) and each.are_numbers for each in parts):
        return _one_set_of_arrays(parts)
    return Concatenated(parts)


class Concatenated:
    def __init__(self, parts: list[Any]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexRangeError(f"Index {index} is out of range for {len(self)} samples.")
        part = bisect.bisect_right(self._starts, index := index % len(self)) - 1
        return self._parts[part][index - self._starts[part]]

    def set_epoch(self, epoch: int) -> None:
        for part in self._parts:
            announce_epoch(part, epoch)


class Chained:
    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[Any]:
        for number, part in enumerate(self._parts):
            if not isinstance(part, Stream):
                yield from map(part.__getitem__, range(len(part)))
                continue
            samples = iter(part)
            if not (first := list(itertools.islice(samples, 1))):
                raise DataError(
                    f"Source {number} of this concatenation is empty in this epoch.",
                    hint="A generator can be read only once. For several epochs, pass an object "
                    "whose __iter__ starts afresh.",
                )
            yield from itertools.chain(first, samples)

    set_epoch = Concatenated.set_epoch


def _one_folder(parts: list[ImageFolder]) -> ImageFolder:
    """The first keeps its labels, and new classes come after its own."""
    whole = copy.copy(parts[0])
    whole.classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    labels = {name: label for label, name in enumerate(whole.classes)}
    whole.paths = [path for part in parts for path in part.paths]
    whole.labels = [labels[part.classes[label]] for part in parts for label in part.labels]
    return whole


def _one_set_of_arrays(parts: list[Arrays]) -> Any:
    fields = [part.fields() for part in parts]
    shapes = [{key: x.shape[1:] for key, x in each.items()} for each in fields]
    if any(each.keys() != shapes[0].keys() for each in shapes):
        raise DataError(f"The sources have different fields: {[list(each) for each in shapes]}.")
    if any(each != shapes[0] for each in shapes):  # A transform or `collate` may even them out.
        return Concatenated(parts)
    columns: list[list[np.ndarray]] = [[each[key] for each in fields] for key in fields[0]]
    return parts[0].joiner()(list(map(stacked_with_names, columns)))
