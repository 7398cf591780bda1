"""Joining a model's outputs over batches."""

from typing import Any

import numpy as np

from pullback._base.errors import ShapeError
from pullback._graph.types import Array
from pullback._tensor.creation import asarray
from pullback._tensor.leaves import map_leaves
from pullback._tensor.tensor import Tensor
from pullback.distributed import _messages


class JoinedOutputs:
    def __init__(self) -> None:
        self._batches: list[Any] = []
        self._own: list[int] = []  # The numbers of the batches that were not stand-ins.

    def add(self, outputs: Any, is_own: bool) -> None:
        self._own += [len(self._batches)] * is_own
        self._batches.append(outputs)

    def joined(self, is_sharded: bool) -> Any:
        """Join on the host: a program with an input for each batch would compile for nothing."""
        if not self._batches:
            return None
        return map_leaves(self._gathered if is_sharded else _joined, *self._batches)

    def _gathered(self, *parts: Tensor) -> Tensor:
        """Join the parts of all ranks, in the order of a single process."""
        messages = _messages.gather("predict", None, {str(n): parts[n] for n in self._own})
        names = map(str, range(len(parts)))
        return _joined(*(x.arrays[name] for name in names for x in messages if name in x.arrays))


def _joined(*parts: Tensor | Array) -> Tensor:
    shapes = list(dict.fromkeys(part.shape[1:] for part in parts))
    if len(shapes) > 1:
        raise ShapeError(
            f"Outputs for samples of shapes {shapes[0]} and {shapes[1]} cannot be joined.",
            hint="Pad all batches to one length, or call the model on each batch yourself.",
        )
    return asarray(np.concatenate([np.atleast_1d(np.asarray(part)) for part in parts]))
