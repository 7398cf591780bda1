"""Drawing batches from any iterable, and taking them apart."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError
from pullback._graph.types import kind_of
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor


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


def as_tensors(batch: Any) -> Any:
    """Turn a batch's arrays of numbers, PyTorch's among them, into tensors."""
    if type(batch) is tuple:
        for item in batch:
            if type(item) is not Tensor:
                break
        else:
            return batch
    return trees.transform(dict(batch) if isinstance(batch, Mapping) else batch, _as_tensor)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Tensor) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    return asarray(array) if kind_of(array.dtype) in "biuf" else array.tolist()


def samples_in(batch: Any) -> int | None:
    """Return the length of a batch's first array."""
    first = batch[0] if type(batch) is tuple and batch else batch
    shape = first._node.type.shape if type(first) is Tensor else getattr(first, "shape", None)
    if shape and (shape[0] or first is batch):
        return shape[0]
    shapes = (getattr(x, "shape", None) for x in trees.flatten(batch, whole=True).values)
    return next((shape[0] for shape in shapes if shape and shape[0]), None)


def split(batch: Any, key: str, has_targets: bool = True) -> tuple[Any, Any]:
    """Return a batch's inputs and its targets, or None. One input by position stands alone."""
    if isinstance(batch, dict):
        return {name: item for name, item in batch.items() if name != key}, batch.get(key)
    items = tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)
    if has_targets and len(items) == 2 and type(items[0]) is Tensor:
        return items
    inputs, targets = (items[:-1], items[-1]) if has_targets and items[1:] else (items, None)
    is_alone = len(inputs) == 1 and not isinstance(inputs[0], (tuple, dict))
    return inputs[0] if is_alone else inputs, targets
