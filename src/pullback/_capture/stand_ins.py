"""Calling a function on stand-ins for its arguments, and writing back what it did to them."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._graph.types import DTYPES, Array
from pullback._runtime.context import node_of, rebind
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor

_SEARCHED = (np.ndarray, tuple, list, dict)


class StandIns:
    """A copy of a tree, with `new` tensors. It copies `only` some containers, or all."""

    def __init__(
        self, flat: trees.Flat, new: Mapping[int, Tensor], only: Iterable[int] | None = None
    ) -> None:
        self._copies = copies = flat.copies(new, only)
        values = flat.values
        self.tree: Any = copies.get(0, values[0])
        self._originals = {id(copy): values[n] for n, copy in copies.items()}
        self._nodes = {x: x._node for n, x in new.items() if x is not values[n]}
        self._contents = [
            (copy, trees.children(copy))
            for n in flat.contents
            if (copy := copies.get(n)) is not None and not isinstance(copy, tuple)
        ]

    def write_back(self, but: Container[Tensor] = frozenset()) -> None:
        """Do to the original tensors, arrays and containers what was done to their stand-ins."""
        originals, numbers = self._originals, set()
        for tensor, node in self._nodes.items():
            if tensor._node is node or tensor in but:
                continue
            if isinstance(original := originals[id(tensor)], Tensor):
                rebind(original, node_of(tensor))
            elif isinstance(original, np.ndarray):
                original[...] = np.asarray(tensor)
            else:  # A number cannot change, so the tensor takes its place.
                numbers.add(id(tensor))
        for copy, before in self._contents:
            after = trees.children(copy)
            if numbers or not trees.is_same(before, after):
                kept = {key: x for key, x in originals.items() if key not in numbers}
                before = {key: originals.get(id(x), x) for key, x in before.items()}
                trees.update(originals[id(copy)], before, trees.replace_in(after, kept))


def for_arrays(arguments: tuple[Any, ...]) -> StandIns | None:
    """Return tensors for the NumPy arrays in some lists, tuples and dicts, if there are any."""
    if not _may_hold_arrays(arguments, 4):
        return None
    flat, tensors = trees.flatten(arguments, _array_readers, whole=True), dict[int, Tensor]()
    new = {
        n: tensors[id(x)] if id(x) in tensors else tensors.setdefault(id(x), asarray(x))
        for n, x in enumerate(flat.values)
        if is_array(x)
    }
    return StandIns(flat, new, flat.holders(new)) if new else None


def _may_hold_arrays(values: Any, depth: int) -> bool:
    """A quick look, since every followed call takes it."""
    for x in values:
        if isinstance(x, _SEARCHED) and (
            isinstance(x, np.ndarray)
            or not depth
            or len(x) > 16
            or _may_hold_arrays(x.values() if isinstance(x, dict) else x, depth - 1)
        ):
            return True
    return False


def arrays_in(arguments: tuple[Any, ...]) -> list[Array]:
    return list(filter(is_array, trees.flatten(arguments, _array_readers, whole=True).values))


def is_array(value: Any) -> bool:
    """Whether this is a NumPy array that a tensor can stand for."""
    return isinstance(value, np.ndarray) and value.dtype.newbyteorder("=") in DTYPES


_array_readers = trees.stopping_at(
    trees.is_large_and_plain,
    trees.Readers(lambda kind: trees.readers[kind] if issubclass(kind, _SEARCHED) else None),
)
