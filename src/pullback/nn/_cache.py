"""The keys and values that an attention layer has seen so far."""

import contextlib
from collections.abc import Iterator

import numpy as np

from pullback._base.errors import ShapeError
from pullback._graph import ops
from pullback._graph.traced_sizes import is_free
from pullback._graph.types import Dtype, Shape
from pullback._runtime.context import node_of, rebind
from pullback._tensor.applying import apply, assign, beside, from_array
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import arange, constant, stored_as, zeros_like
from pullback._tensor.indexing import checked
from pullback._tensor.shape import moveaxis
from pullback._tensor.tensor import Tensor
from pullback.nn._buffer import Buffer
from pullback.nn._module import Module


class KeyValueCache(Module):
    """Stores the keys and values of up to `capacity` tokens, for one attention layer.

    It takes its other sizes from its first use. After that its shapes never change, and `length` is
    a tensor, so one compiled program serves every token.

    Each call appends to the cache, and attends to all that it holds. Exceeding the capacity raises
    an `IndexError` and changes nothing. The cost of a step depends on the capacity and not on the
    length, so make it no larger than you need.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = as_integer(capacity, "capacity", least=1)
        self.length: Tensor = Buffer(0)
        # Places come first, so that appending writes whole rows.
        self.keys: Tensor | None = None
        self.values: Tensor | None = None

    def positions(self, count: int) -> Tensor:
        """Return the positions that the next `count` tokens will have."""
        return self.length + arange(count)

    def _room(self, shape: Shape, dtype: Dtype) -> Tensor:
        """Return a store for places of `(batch, heads, width)`."""
        if any(map(is_free, shape)):
            return Buffer(constant(0, dtype, (self.capacity, *shape)))
        return Buffer(from_array(np.zeros((self.capacity, *shape), dtype)))

    @contextlib.contextmanager
    def _appending(self, keys: Tensor, values: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield all `capacity` keys and values, and the length, with these added to them.

        All are `(batch, heads, time, width)`. The cache changes only if the block succeeds.
        """
        if keys.shape[:-1] != values.shape[:-1]:
            raise ShapeError(f"Values of shape {values.shape} do not fit keys of {keys.shape}.")
        rows = [moveaxis(x, -2, 0) for x in (keys, values)]
        if self.keys is None or self.values is None:
            self.keys, self.values = (self._room(x.shape[1:], x.dtype) for x in rows)
        stores = self.keys, self.values
        if [x.shape[1:] for x in stores] != [x.shape[1:] for x in rows]:
            raise ShapeError(
                f"This cache holds keys of shape {moveaxis(self.keys, 0, -2).shape}, so it cannot "
                f"take keys of {keys.shape} and values of {values.shape}.",
                hint="Make a new cache for another batch size, and one for each layer.",
            )
        places = checked(self.positions(keys.shape[-2]), self.capacity, "cache position")
        # It depends on the check, so that an overflow undoes it together with the rest.
        length = places[-1] + constant(1, places.dtype) if places.size else +self.length
        written = [
            apply(ops.scatter, store, places, stored_as(new, store.dtype))
            for store, new in zip(stores, rows, strict=True)
        ]
        yield moveaxis(written[0], 0, -2), moveaxis(written[1], 0, -2), length
        for tensor, value in zip((*stores, self.length), (*written, length), strict=True):
            rebind(tensor, node_of(beside(value, keys)))  # The cache goes where the model is.

    def reset(self) -> None:
        """Empty the cache, to start another sequence."""
        for tensor in (self.length, self.keys, self.values):
            if tensor is not None:
                assign(tensor, zeros_like(tensor))
