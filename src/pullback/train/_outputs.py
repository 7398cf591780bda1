"""Joining a model's outputs over batches."""

from typing import Any

import numpy as np

from pullback._errors import ShapeError
from pullback._tensor import trees
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor


class Outputs:
    def __init__(self) -> None:
        self._batches: list[Any] = []

    def add(self, outputs: Any) -> None:
        self._batches.append(outputs)

    def joined(self) -> Any:
        """Join on the host: a program with an input for each batch would compile for nothing."""
        return trees.map_leaves(_joined, *self._batches) if self._batches else None


def _joined(*parts: Tensor) -> Tensor:
    shapes = list(dict.fromkeys(part.shape[1:] for part in parts))
    if len(shapes) > 1:
        raise ShapeError(
            f"Outputs for samples of shapes {shapes[0]} and {shapes[1]} cannot be joined.",
            hint="Pad all batches to one length, or call the model on each batch yourself.",
        )
    return asarray(np.concatenate([np.atleast_1d(np.asarray(part)) for part in parts]))
