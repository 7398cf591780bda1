"""The loader, which cuts a source into batches of tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pullback._errors import ArgumentError, ShapeError
from pullback._graph.types import Array
from pullback._tensor import generator
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor


class Loader:
    """Batches from an array, or from a tuple or dict of arrays, with one sample in each row.

    Each pass is the next epoch, and its shuffle is a function of `seed` and `epoch` alone. Floats
    arrive as the default float unless `dtype` says otherwise.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        self.batch_size = as_integer(batch_size, "batch_size", least=1)
        self.shuffle, self.drop_last, self.dtype = shuffle, drop_last, dtype
        self.seed = int(generator.current.generator.next_key()) if seed is None else seed
        self.epoch = 0
        self._source = source
        fields = source.values() if isinstance(source, dict) else source
        self._arrays = [
            np.asarray(x) for x in (fields if isinstance(source, tuple | dict) else [source])
        ]
        shapes = [array.shape for array in self._arrays]
        if not shapes or () in shapes:
            raise ArgumentError("A loader needs arrays with one sample in each row.")
        if len({shape[0] for shape in shapes}) > 1:
            raise ShapeError(
                f"The arrays differ in their number of rows: their shapes are {shapes}."
            )

    def __len__(self) -> int:
        whole, rest = divmod(len(self._arrays[0]), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        return self.batches(self.epoch - 1)

    def batches(self, epoch: int, start: int = 0) -> Iterator[Any]:
        """Yield one epoch's batches from batch number `start` on, and leave `epoch` as it is."""
        order = np.arange(len(self._arrays[0]))
        if self.shuffle:
            np.random.default_rng([self.seed % 2**64, epoch]).shuffle(order)
        for number in range(start, len(self)):
            rows = order[number * self.batch_size : (number + 1) * self.batch_size]
            fields = [self._tensor(array[rows]) for array in self._arrays]
            if isinstance(self._source, dict):
                yield dict(zip(self._source, fields, strict=True))
            else:
                yield tuple(fields) if isinstance(self._source, tuple) else fields[0]

    def _tensor(self, array: Array) -> Tensor:
        floats = float if self.dtype is None else self.dtype
        return asarray(array, dtype=floats if array.dtype.kind == "f" else None)
