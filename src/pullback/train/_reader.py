"""Opening a source of batches where a run stands, by seeking or by replaying it."""

import contextlib
import copy
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from pullback._base.errors import ArgumentError
from pullback.data._loader import Loader
from pullback.data._sources import Stream, announce_epoch
from pullback.train import _dependencies, _generators
from pullback.train._backup import Backup
from pullback.train._batches import is_loader, length_of
from pullback.train._position import Batching, Position


def is_replayed(source: Any) -> bool:
    """Whether a source reaches a position only by running from its start."""
    if isinstance(source, Loader):
        return isinstance(source._source, Stream)
    return not (is_loader(source) or isinstance(source, Sequence | None))


class BatchReader:
    def __init__(self) -> None:
        self.source: Any = None  # That of the latest pass.
        self.unfinished: Any = None  # One that was replaced during the pass that is to resume.
        self.pass_start: Backup | None = None  # A replayed source as this pass found it.
        # A generator that a pause has left partly used, and how many batches it has given.
        self._partly_used: tuple[Any, int] = None, 0
        self._reading: Any = None  # That source, or a copy that gives the rest of its pass.

    @property
    def stand_in(self) -> Any:
        """A batch to work on for show, if this rank has no sample of the latest. Else None."""
        return getattr(self._reading, "_stand_in", None)

    def begin_pass(self, source: Any, position: Position) -> None:
        position.generators, position.batching = _generators.capture(), None
        self.back_up(source)

    def back_up(self, source: Any) -> None:
        self.pass_start = (
            Backup([source], _dependencies.DEPENDENCIES) if is_replayed(source) else None
        )

    def opened(self, source: Any, position: Position) -> Generator[Any]:
        """Yield the rest of the pass. Closing this stops a loader's workers."""
        if self.unfinished is not None:
            source, self.unfinished = self.unfinished, None
        self.source = self._reading = source
        start = position.batch
        if isinstance(source, Loader):
            return self._loaded(source, position)
        position.batch_count = length_of(source)  # A pause may have changed it.
        if isinstance(size := getattr(source, "batch_size", None), int):
            position.batching = position.batching or Batching(size, False, None)
            if start and position.batching.size != size:
                raise ArgumentError(
                    f"This epoch began with batches of {position.batching.size}, so going on with "
                    f"{size} would repeat or skip samples.",
                    hint="Finish the epoch first, or use a data.Loader, which can change its size.",
                )
        if is_loader(source):
            return (batch for batch in source.batches(position.epoch, start))
        if isinstance(source, Iterator):
            used = self._partly_used[1] if self._partly_used[0] is source else 0
            return self._replayed(self._counted(source, used), max(0, start - used), position)
        announce_epoch(source, position.epoch)
        return self._replayed(source, start, position)

    def _loaded(self, loader: Loader, position: Position) -> Generator[Any]:
        """Give each sample once, even if the batch size changes on the way."""
        stream = loader._source if isinstance(loader._source, Stream) else None
        is_one_shot = stream is not None and isinstance(stream.items, Iterator)
        while True:
            size = loader.batch_size
            cut = position.batching or Batching(size, loader.shuffle, loader.seed)
            if cut.seed != loader.seed:  # Another loader has taken over.
                cut = cut._replace(shuffle=loader.shuffle, seed=loader.seed)
            if cut.size != size and not (is_one_shot and loader._pass):  # That cannot go back.
                samples = cut.samples + (position.batch - cut.batches) * cut.size
                cut = cut._replace(size=size, batches=position.batch, samples=samples)
            position.batching, start = cut, position.batch - cut.batches
            is_whole = cut.shuffle == loader.shuffle and not cut.samples
            rest = self._reading = loader if is_whole or is_one_shot else copy.copy(loader)
            rest.shuffle, rest._skipped = cut.shuffle, cut.samples
            count = length_of(rest)
            position.batch_count = count if count is None else cut.batches + count
            batches = rest.batches(position.epoch, start)
            if stream is not None and not is_one_shot and (start or cut.samples):
                batches = self._stream_from(rest, start, position)
            with contextlib.closing(batches):
                for batch in batches:
                    yield batch
                    if loader.batch_size != size:
                        break
                else:
                    return

    def _stream_from(self, loader: Loader, start: int, position: Position) -> Generator[Any]:
        with contextlib.closing(loader.batches(position.epoch, max(start - 1, 0))) as batches:
            with self._at_pass_start():
                first = list(itertools.islice(batches, 1))
            yield from () if start else first
            yield from batches

    def _counted(self, source: Iterator[Any], used: int) -> Iterator[Any]:
        for count, batch in enumerate(source, used + 1):
            self._partly_used = source, count
            yield batch
        self._partly_used = None, 0

    def _replayed(self, source: Iterable[Any], skip: int, position: Position) -> Generator[Any]:
        """Skip batches from the state that they first had, so that a shuffle comes out equal."""
        with contextlib.ExitStack() as stack:
            if skip:
                stack.enter_context(_generators.borrowed(position.generators))
                stack.enter_context(self._at_pass_start())
            batches = iter(source)
            skipped = sum(1 for _ in itertools.islice(batches, skip))
        if skipped < skip:
            raise ArgumentError(
                f"The run stopped after batch {skip} of an epoch, but the data now has only "
                f"{skipped}."
            )
        for batch in batches:  # noqa: UP028, because `yield from` would close the user's generator.
            yield batch

    def _at_pass_start(self) -> contextlib.AbstractContextManager[None]:
        start = self.pass_start
        return start.borrowed(keep_changes=True) if start else contextlib.nullcontext()
