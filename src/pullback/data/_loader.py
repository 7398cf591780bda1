"""The loader, which cuts a source into batches of tensors."""

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sized
from typing import Any

import numpy as np

from pullback import _cluster
from pullback._base.errors import ArgumentError, ArgumentTypeError, DtypeError
from pullback._graph.types import Array, Dtype, is_float
from pullback._tensor import dtypes, generator
from pullback._tensor.applying import from_array, row_taker
from pullback._tensor.arguments import as_integer
from pullback.data import _sampling, _sharding
from pullback.data._collate import Collate
from pullback.data._errors import DataError
from pullback.data._fields import map_arrays
from pullback.data._jobs import Job, JobLoader
from pullback.data._randomness import key_of
from pullback.data._sources import Arrays, Stream, announce_epoch, as_source
from pullback.data._stream import StreamPass
from pullback.data._table import Table
from pullback.data._workers.ahead import in_processes
from pullback.data._workers.threads import load_in_threads
from pullback.distributed._shards import batch as current_batch
from pullback.distributed._shards import own_rows

_MEASURED_AT_ONCE = 64


class Loader:
    """Batches of tensors from arrays, an indexable data set, or a stream.

    Each pass is the next epoch. Its shuffle, and whatever each sample draws at random, are
    functions of `seed`, the epoch and the sample's index.

    A loader over a stream has a `len` only if the stream has one. A source with a `set_epoch`
    method is told each epoch. A callback may change `weights`, which the next epoch then uses.

    **Grouping by length.** With `group_by`, each epoch is shuffled, sorted within pools of up to 50
    batches, and cut into batches that come in random order. Without `shuffle`, the whole source is
    sorted, shortest first. `len` of a tuple or a dict adds up the lengths of its fields. The
    function is called on every sample when the loader is created, so pass an array of lengths if
    samples are slow to load.

    **Workers.** Each epoch's workers get the data set as it then is, and what they change in it
    stays with them. A worker's exception is raised in the training loop with its traceback and the
    sample's index, and a worker that dies is an error too. Workers stop when the iterator is closed
    or dropped, and when the training process ends or is killed. A thread first finishes its batch.

    On Linux, workers are forked. On Windows and macOS they are new interpreters, which stay idle
    between epochs and never run your script, so it needs no `__main__` guard. They get the data set
    pickled, with its lambdas, a notebook's classes and the globals that your own code names. Arrays
    are shared through one temporary file, and memory-mapped ones through their own. An attribute
    that cannot be pickled, such as a database connection, is an error that names it. Installed
    libraries are imported afresh, without what your script has set in them. Python hashes text
    differently in each process, unless it is started with `PYTHONHASHSEED`. So `hash` of a string
    is an error in such a worker. A set that the data set holds keeps its order, but one that a
    sample makes does not: use `sorted`.

    **Randomness.** For each sample, the loader seeds `pb.random` and the global generators of
    Python, NumPy and PyTorch. It also seeds any generator of those libraries that the data set, a
    transform or `collate` keeps in an attribute, a closure, an iterator or a global, and the
    children that such a generator or a `SeedSequence` spawns. A stream's own code is seeded once
    for each epoch. Loading leaves all these generators as they were. A thread of your own must not
    draw from them while the training process is loading a batch.

    Threads can seed only `pb.random` and the image transforms, so with `threads` the loader watches
    the other generators. If a sample in the epoch's first batch draws from one, you get a warning
    and the epoch is loaded without threads. If the training loop draws from one, or the source is a
    stream, the threads load only while the loop waits. If only a later sample draws from one, the
    epoch continues without threads if the loop was waiting, and otherwise it is an error.

    Args:
        source: An array or a tuple or dict of arrays, with one sample in each row; anything with
            `__len__` and `__getitem__`; or any other iterable, which is a stream.
        seed: Drawn from `pb.random` if None.
        drop_last: Leave out a last batch that is short.
        workers: How many processes load batches ahead of their use. Arrays need none, and get none.
        weights: A number for each sample. An epoch then draws as many samples as the source has,
            with replacement, each with a chance in proportion to its weight.
        group_by: A function that gives a sample's length, such as `len`, or the lengths
            themselves. Each batch then holds samples of similar lengths.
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
        weights: Any = None,
        group_by: Any = None,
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
        self._skipped = 0  # How many samples of an epoch's order come before the first batch.
        self._source = source = as_source(source)
        if isinstance(source, Table):
            self._source = Arrays({name: source[name] for name in source.columns})
        if isinstance(source, Stream):
            if shuffle or weights is not None or group_by is not None:
                raise ArgumentError(
                    "A stream has no indices, so it cannot be shuffled, weighted or grouped.",
                    hint="Shuffle inside its __iter__, or pass list(stream).",
                )
        elif len(self) == 0:
            raise self._no_batches(f"The source has {len(source)} samples")
        if weights is not None and not shuffle:
            raise ArgumentError("With weights the samples are drawn at random: pass shuffle=True.")
        self.weights = None if weights is None else _sampling.as_weights(weights, len(source))
        self._lengths = None if group_by is None else self._measured(group_by)
        # The batch size and the weights with which the latest epoch began, if its order has either.
        self._epoch_start: tuple[int, Array | None] | None = None
        self.seed = as_integer(
            int(generator.current.generator.next_key()) if seed is None else seed, "seed"
        )
        self._chosen_seed = None if seed is None else self.seed
        self._is_sharded = shard and _cluster.size > 1
        if self._is_sharded:
            self.seed = _sharding.common_seed(
                self.seed, self._source, self.batch_size, [self.weights, self._lengths]
            )
        # If the latest batch was empty on this rank, a sample of another rank's in its place.
        self._stand_in: Any = None
        self.epoch = 0
        self._pass: StreamPass | None = None

    def __len__(self) -> int:
        samples = self._source.items if isinstance(self._source, Stream) else self._source
        if not isinstance(samples, Sized):
            raise ArgumentTypeError("A loader has no length if its stream has none.")
        whole, rest = divmod(max(len(samples) - self._skipped, 0), self.batch_size)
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
        if not self._is_split:
            return self._batches(epoch, start, lambda samples: samples)
        return self._parts(epoch, start)

    @property
    def _is_split(self) -> bool:
        """Whether it gives this rank only a part of each batch, just now."""
        return self._is_sharded and current_batch.parts > 1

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

        def dtype_of(array: Array) -> Dtype:
            return floats if is_float(array.dtype) else dtypes.as_dtype(array.dtype)

        source = self._source
        if isinstance(source, Arrays) and source.are_numbers and self.collate is None:
            takers = [row_taker(array, dtype_of(array)) for array in source.fields().values()]
            join = source.joiner()
            for rows in self._rows(key, start):
                rows = pick(rows)
                yield join([take(rows) for take in takers])
            return
        announce_epoch(source, epoch)
        if isinstance(source, Stream):
            jobs = self._stream_jobs(key, start)
        else:
            jobs = ([(index, index) for index in rows.tolist()] for rows in self._rows(key, start))
        with contextlib.closing(self._loaded(key, map(pick, jobs), self.collate)) as batches:
            for batch in batches:
                yield map_arrays(lambda array: from_array(array, dtype_of(array)), batch)

    def _rows(self, key: int, start: int) -> Iterator[Array]:
        order = self._order(key, is_under_way=bool(start or self._skipped))
        order, size = order[self._skipped :], self.batch_size
        for first in range(start * size, len(self) * size, size):
            yield order[first : first + size]

    def _order(self, key: int, is_under_way: bool) -> Array:
        count, lengths = len(self._source), self._lengths
        if lengths is not None and len(lengths) != count:
            raise DataError(f"The source had {len(lengths)} samples to group, and now has {count}.")
        if not self.shuffle:
            order = np.arange(count)
            return order if lengths is None else _sampling.by_length(order, lengths)
        size, weights = self.batch_size, self.weights
        if is_under_way and self._epoch_start:
            size, weights = self._epoch_start
        elif weights is not None or lengths is not None:
            weights = None if weights is None else _sampling.as_weights(weights, count)
            self._epoch_start = size, weights
        else:
            self._epoch_start = None
        order = _sampling.shuffled(count, weights, random := np.random.default_rng(key))
        return order if lengths is None else _sampling.grouped(order, lengths, size, random)

    def _measured(self, group_by: Any) -> Array:
        """A function sees each sample once, with draws that are the same for any seed."""
        count = len(self._source)
        if callable(group_by):
            parts = np.array_split(np.arange(count), -(-count // _MEASURED_AT_ONCE))
            jobs = ([(index, index) for index in part.tolist()] for part in parts)
            measure = functools.partial(_sampling.lengths_of, group_by)
            group_by = np.concatenate(list(self._loaded(key_of("lengths"), jobs, measure)))
        return _sampling.per_sample(group_by, count, "group_by")

    def _stream_jobs(self, key: int, start: int) -> Iterator[Job]:
        items, reading = self._source.items, self._pass
        one_shot = isinstance(items, Iterator)
        if not (one_shot and start and reading and reading.key == key):
            kept = self.workers * self.prefetch + 2
            reading = self._pass = StreamPass(items, key, self.batch_size, kept, self._skipped)
        for number, chunk in reading.chunks(start):
            if len(chunk) == self.batch_size or not self.drop_last:
                yield list(enumerate(chunk, self._skipped + number * self.batch_size))
            elif number == 0 and not self._skipped:
                raise self._no_batches(f"The stream has {len(chunk)} samples")
        if reading.is_empty and not self._skipped:
            raise DataError(
                "The stream is empty in this epoch.",
                hint="A generator can be read only once. For several epochs, pass an object whose "
                "__iter__ starts afresh.",
            )

    def _loaded(self, key: int, jobs: Iterator[Job], collate: Collate | None) -> Generator[Any]:
        loader, ahead = JobLoader(self._source, collate, key), self.workers * self.prefetch
        if not self.workers:
            yield from map(loader.load, jobs)
        elif self.threads:
            is_stream = isinstance(self._source, Stream)
            yield from load_in_threads(loader, jobs, self.workers, ahead, is_stream)
        else:
            yield from in_processes(loader, jobs, self.workers, ahead, self)

    def _no_batches(self, count: str) -> DataError:
        dropped = f" of {self.batch_size} with drop_last=True" if self.drop_last else ""
        return DataError(f"{count}, which makes no batch{dropped}.")
