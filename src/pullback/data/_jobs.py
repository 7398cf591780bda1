"""Loading one batch, with every draw a function of the epoch's key and the sample's index."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._base.shared_generators import States, preserved, shared_generators
from pullback._runtime.context import eager
from pullback.data import _randomness
from pullback.data._collate import Collate, stack
from pullback.data._fields import map_arrays
from pullback.data._randomness import Generators, key_of
from pullback.data._sources import Stream

# One batch to load: each sample's index and, for a stream, the item that was read there.
Job = list[tuple[int, Any]]


class JobLoader:
    """Turns the jobs of one epoch into batches of NumPy arrays."""

    def __init__(self, source: Any, collate: Collate | None, key: int) -> None:
        is_stream = isinstance(source, Stream)
        # A stream's items come with the jobs, so a worker needs only its transforms.
        self._source = Stream((), source.transforms) if is_stream else source
        self.roots = {"source": source.transforms if is_stream else source, "collate": collate}
        self._collate, self._key = collate, key
        self._is_first = True
        self._has_items_ready = is_stream and not source.transforms  # No code to seed for each.

    @functools.cached_property
    def _generators(self) -> Generators:
        """They are found in the process that loads."""
        return _randomness.generators_of(self.roots)

    def _fetch(self, item: Any) -> Any:
        source = self._source
        return source.transformed(item) if isinstance(source, Stream) else source[item]

    def states(self) -> States:
        return States(list(self._generators.values()))

    def load(self, job: Job, draws: list[bool] | None = None) -> Any:
        libraries = len(shared_generators())
        batch = self._load(job, self._generators, draws)
        # A data set may make its generator, or import PyTorch, when it first needs to.
        if self._is_first or len(shared_generators()) > libraries:
            self._is_first, known = False, self._generators
            self._generators = _randomness.generators_of(self.roots)
            if self._generators.keys() - known.keys():
                return self._load(job, self._generators, draws)
        return batch

    def load_and_check(self, job: Job) -> tuple[Any, bool]:
        """Also say whether the batch does without the generators that threads share."""
        draws: list[bool] = []
        return self.load(job, draws), not any(draws)

    def load_unseeded(self, job: Job) -> Any:
        """Seed only what each thread has to itself."""
        return self._load(job, {}, None)

    def _load(self, job: Job, generators: Generators, draws: list[bool] | None) -> Any:
        def call(function: Callable[[Any], Any], argument: Any, what: str) -> Any:
            key = key_of(self._key, what)
            try:
                with _randomness.keyed(key, generators):
                    result = function(argument)
            except Exception as error:
                error.add_note(f"The loader was at {what}.")
                raise
            if draws is not None:
                draws.append(_randomness.has_drawn(generators, key))
            return result

        # On NumPy, a transform's tensor ops give the same bits in every thread and process.
        with preserved(list(generators.values())), eager():
            samples = [
                item if self._has_items_ready else call(self._fetch, item, f"sample {index}")
                for index, item in job
            ]
            whole = f"the batch that begins with sample {job[0][0]}"
            batch = call(self._collate or stack, samples, whole)
            return map_arrays(np.array if self._collate else np.asarray, batch)
