"""The loader, which cuts a source into batches of tensors."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from pullback import _cluster
from pullback._base.errors import ArgumentError, ArgumentTypeError, DtypeError, warn
from pullback._base.shared_generators import SharedGenerator, preserved, shared_generators
from pullback._graph.types import Array, is_float
from pullback._runtime.context import eager
from pullback._tensor import dtypes, generator
from pullback._tensor.applying import from_array, from_rows
from pullback._tensor.arguments import as_integer
from pullback._tensor.tensor import Tensor
from pullback.data import _randomness, _sharding, _workers
from pullback.data._collate import Collate, stack
from pullback.data._errors import DataError
from pullback.data._fields import map_arrays
from pullback.data._randomness import key_of
from pullback.data._sources import Arrays, Stream, as_source
from pullback.data._stream import StreamPass
from pullback.data._table import Table
from pullback.distributed._shards import own_rows

# One batch to load: each sample's index and, for a stream, the item that was read there.
Job = list[tuple[int, Any]]


class Loader:
    """Batches of tensors from arrays, an indexable data set, or a stream.

    Each pass is the next epoch. Its shuffle, and whatever each sample draws at random, are
    functions of `seed`, the epoch and the sample's index.

    Args:
        source: An array or a tuple or dict of arrays, with one sample in each row; anything with
            `__len__` and `__getitem__`; or any other iterable, which is a stream.
        seed: Drawn from `pb.random` if None.
        drop_last: Leave out a last batch that is short.
        workers: How many processes load batches ahead of their use. Arrays need none, and get none.
        threads: Make the workers threads instead.
        prefetch: How many batches each worker may be ahead.
        collate: Joins a list of samples into a batch of arrays. By default they are stacked.
        dtype: The dtype that floats arrive in. By default it is the default float.
        shard: With several processes, give each its part of every batch. Parts may be empty.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        workers: int = 0,
        *,
        threads: bool = False,
        prefetch: int = 2,
        collate: Collate | None = None,
        dtype: Any = None,
        shard: bool = True,
    ) -> None:
        self.batch_size = as_integer(batch_size, "batch_size", least=1)
        self.workers = as_integer(workers, "workers", least=0)
        self.prefetch = as_integer(prefetch, "prefetch", least=1)
        self.shuffle, self.drop_last, self.threads = shuffle, drop_last, threads
        self.collate, self.dtype = collate, dtype
        if collate is not None and not callable(collate):
            raise ArgumentTypeError(f"collate must be a function, not {collate!r}.")
        if dtype is not None and not is_float(dtypes.as_dtype(dtype)):
            raise DtypeError(f"A loader's dtype is for floats, so it cannot be {np.dtype(dtype)}.")
        self._source = source = as_source(source)
        if isinstance(source, Table):
            self._source = Arrays({name: source[name] for name in source.columns})
        if isinstance(source, Stream):
            if shuffle:
                raise ArgumentError(
                    "A stream has no indices, so it cannot be shuffled.",
                    hint="Shuffle inside its __iter__, or pass list(stream).",
                )
        elif len(self) == 0:
            raise self._no_batches(f"The source has {len(source)} samples")
        self.seed = as_integer(
            int(generator.current.generator.next_key()) if seed is None else seed, "seed"
        )
        self._is_sharded = shard and _cluster.size > 1
        if self._is_sharded:
            self.seed = _sharding.common_seed(self.seed, self._source, self.batch_size)
        # If the latest batch was empty on this rank, a sample of another rank's in its place.
        self._stand_in: Any = None
        self.epoch = 0
        self._pass: StreamPass | None = None

    def __len__(self) -> int:
        if isinstance(self._source, Stream):
            raise ArgumentTypeError("A loader over a stream has no length.")
        whole, rest = divmod(len(self._source), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __bool__(self) -> bool:
        return True  # Without this, `if loader` would ask a stream for its length.

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        return self.batches(self.epoch - 1)

    def batches(self, epoch: int, start: int = 0) -> Generator[Any]:
        """Yield one epoch's batches from batch number `start` on, and leave `self.epoch` as it is.

        Earlier samples are not loaded, though a stream is read up to there. Closing or dropping
        the iterator stops its workers.
        """
        if not self._is_sharded:
            return self._batches(epoch, start, lambda samples: samples)
        return self._parts(epoch, start)

    def _parts(self, epoch: int, start: int) -> Generator[Any]:
        are_own: collections.deque[bool] = collections.deque()

        def pick(samples: Any) -> Any:
            own = samples[own_rows(len(samples))]
            are_own.append(len(own) > 0)
            return own if len(own) else samples[:1]

        with contextlib.closing(self._batches(epoch, start, pick)) as batches:
            for batch in batches:
                self._stand_in = None if are_own.popleft() else batch
                yield batch if self._stand_in is None else _sharding.emptied(batch)

    def _batches(self, epoch: int, start: int, pick: Callable[[Any], Any]) -> Generator[Any]:
        """`pick` chooses which of a batch's samples to load."""
        key = key_of(self.seed, as_integer(epoch, "epoch", least=0))
        start = as_integer(start, "start", least=0)
        floats = dtypes.as_dtype(float if self.dtype is None else self.dtype)

        def as_tensor(array: Array, rows: Array | None = None) -> Tensor:
            dtype = floats if is_float(array.dtype) else dtypes.as_dtype(array.dtype)
            return from_array(array, dtype) if rows is None else from_rows(array, rows, dtype)

        source = self._source
        if isinstance(source, Arrays) and source.are_numbers and self.collate is None:
            for rows in self._rows(key, start):
                yield source.gather(pick(rows), as_tensor)
            return
        if isinstance(source, Stream):
            jobs = self._stream_jobs(key, start)
        else:
            jobs = ([(index, index) for index in rows.tolist()] for rows in self._rows(key, start))
        with contextlib.closing(self._loaded(key, map(pick, jobs))) as batches:
            for batch in batches:
                yield map_arrays(as_tensor, batch)

    def _rows(self, key: int, start: int) -> Iterator[Array]:
        order = np.arange(len(self._source))
        if self.shuffle:
            np.random.default_rng(key).shuffle(order)
        for number in range(start, len(self)):
            yield order[number * self.batch_size : (number + 1) * self.batch_size]

    def _stream_jobs(self, key: int, start: int) -> Iterator[Job]:
        items, reading = self._source.items, self._pass
        one_shot = isinstance(items, Iterator)
        if not (one_shot and start and reading and reading.key == key):
            kept = self.workers * self.prefetch + 2
            reading = self._pass = StreamPass(items, key, self.batch_size, kept)
        for number, chunk in reading.chunks(start):
            if len(chunk) == self.batch_size or not self.drop_last:
                yield list(enumerate(chunk, number * self.batch_size))
            elif number == 0:
                raise self._no_batches(f"The stream has {len(chunk)} samples")
        if reading.is_empty:
            raise DataError(
                "The stream is empty in this epoch.",
                hint="A generator can be read only once. For several epochs, pass an object whose "
                "__iter__ starts afresh.",
            )

    def _loaded(self, key: int, jobs: Iterator[Job]) -> Generator[Any]:
        load = functools.partial(self._load, key, shared_generators())
        ahead = self.workers * self.prefetch
        if self.workers and not self.threads:
            yield from _workers.in_processes(load, jobs, self.workers, ahead)
        elif self.workers:
            # Threads cannot seed what they share with the training loop. The first batch is
            # loaded here, to find out whether samples need that.
            drew: list[bool] = []
            yield from (load(job, drew.append) for job in itertools.islice(jobs, 1))
            if any(drew):
                warn(
                    "This loader runs without its threads, because its samples draw from a global "
                    "generator such as `random` or `np.random`. Use processes, or pb.random."
                )
                yield from map(load, jobs)
            else:
                load = functools.partial(self._load, key, [])
                yield from _workers.in_threads(load, jobs, self.workers, ahead)
        else:
            yield from map(load, jobs)

    def _load(
        self,
        key: int,
        shared: list[SharedGenerator],
        job: Job,
        observe: Callable[[bool], None] | None = None,
    ) -> Any:
        """Return a batch of NumPy arrays. `observe` is told of each use of `shared`."""

        def call(function: Callable[[Any], Any], argument: Any, what: str) -> Any:
            own_key = key_of(key, what)
            try:
                with _randomness.keyed(own_key, shared):
                    result = function(argument)
            except Exception as error:
                error.add_note(f"The loader was at {what}.")
                raise
            if observe:
                observe(_randomness.has_drawn(shared, own_key))
            return result

        source = self._source
        fetch = source.transformed if isinstance(source, Stream) else source.__getitem__
        # On NumPy, a transform's tensor ops give the same bits in every thread and process.
        with preserved(shared), eager():
            samples = [call(fetch, item, f"sample {index}") for index, item in job]
            batch = call(
                self.collate or stack, samples, f"the batch that begins with sample {job[0][0]}"
            )
            return map_arrays(np.array if self.collate else np.asarray, batch)

    def _no_batches(self, count: str) -> DataError:
        dropped = f" of {self.batch_size} with drop_last=True" if self.drop_last else ""
        return DataError(f"{count}, which makes no batch{dropped}.")
