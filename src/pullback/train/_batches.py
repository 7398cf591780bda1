"""Drawing batches from any iterable, and taking them apart."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._graph.types import kind_of
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor
from pullback.data._sources import announce_epoch
from pullback.train import _generators


def is_loader(source: Any) -> bool:
    """Whether a source can seek, as a `Loader` does."""
    return hasattr(source, "batches") and hasattr(source, "seed")


def checked_source(source: Any, name: str) -> Iterable[Any]:
    is_arrays = isinstance(source, tuple) and all(hasattr(each, "shape") for each in source)
    can_iterate = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if is_arrays or isinstance(source, np.ndarray | Tensor | Mapping | str) or not can_iterate:
        raise ArgumentTypeError(
            f"{name} must be an iterable of batches, but is a {type(source).__name__}.",
            hint="Wrap the data: data.Loader((inputs, labels), batch_size=64).",
        )
    batches: Iterable[Any] = source
    return batches


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:
        return None


class Reader:
    """Opens a source of batches at a position."""

    def __init__(self) -> None:
        # A generator that a pause has left partly used, and how many batches it has given.
        self._partly_used: tuple[Any, int] = None, 0
        self._source: Any = None

    @property
    def stand_in(self) -> Any:
        """A batch to work on for show, if this rank has no sample of the latest. Else None."""
        return getattr(self._source, "_stand_in", None)

    @contextlib.contextmanager
    def opened(
        self, source: Any, epoch: int, start: int, generators: Any
    ) -> Iterator[Iterator[Any]]:
        """`generators` is the random state in which this pass began, for a replay."""
        self._source = source
        if is_loader(source):
            batches = source.batches(epoch, start)
        elif isinstance(source, Iterator):
            used = self._partly_used[1] if self._partly_used[0] is source else 0
            batches = _replayed(self._counted(source, used), max(0, start - used), generators)
        else:
            announce_epoch(source, epoch)
            batches = _replayed(source, start, generators)
        try:
            yield batches
        finally:
            if hasattr(batches, "close"):  # This stops a loader's workers.
                batches.close()

    def _counted(self, source: Iterator[Any], used: int) -> Iterator[Any]:
        for count, batch in enumerate(source, used + 1):
            self._partly_used = source, count
            yield batch
        self._partly_used = None, 0


def _replayed(source: Iterable[Any], skip: int, generators: Any) -> Iterator[Any]:
    """Skip batches with the random state that they first had, so that a shuffle comes out equal."""
    with _generators.borrowed(generators) if skip else contextlib.nullcontext():
        batches = iter(source)
        skipped = sum(1 for _ in itertools.islice(batches, skip))
    if skipped < skip:
        raise ArgumentError(
            f"The run stopped after batch {skip} of an epoch, but the data now has only {skipped}."
        )
    for batch in batches:  # noqa: UP028, because `yield from` would close the user's generator.
        yield batch


def as_tensors(batch: Any) -> Any:
    """Turn a batch's arrays of numbers, PyTorch's among them, into tensors."""
    if type(batch) is tuple and all(type(item) is Tensor for item in batch):
        return batch
    return trees.transform(dict(batch) if isinstance(batch, Mapping) else batch, _as_tensor)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Tensor) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    return asarray(array) if kind_of(array.dtype) in "biuf" else array.tolist()


def samples_in(batch: Any) -> int | None:
    """Return the length of a batch's first array."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    return next(filter(None, map(samples_in, trees.children(batch).values())), None)


def split(batch: Any, key: str, has_targets: bool = True) -> tuple[Any, Any]:
    """Return a batch's inputs and its targets, or None. One input by position stands alone."""
    if isinstance(batch, dict):
        return {name: item for name, item in batch.items() if name != key}, batch.get(key)
    items = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    inputs, targets = (items[:-1], items[-1]) if has_targets and items[1:] else (items, None)
    is_alone = len(inputs) == 1 and not isinstance(inputs[0], tuple | dict)
    return inputs[0] if is_alone else inputs, targets
