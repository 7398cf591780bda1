"""The fields of samples and batches."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pullback._base.trees import like_tuple
from pullback._graph.types import Array, kind_of


def has_fields(value: Any) -> bool:
    return isinstance(value, tuple | Mapping)


def fields_of(value: Any) -> dict[Any, Any]:
    """Return the items of a tuple or mapping. Anything else is its own only field."""
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, tuple) else {0: value}


def with_fields(like: Any, fields: list[Any]) -> Any:
    if isinstance(like, tuple):
        return like_tuple(like, fields)
    return dict(zip(like, fields, strict=True)) if isinstance(like, Mapping) else fields[0]


def map_arrays(function: Callable[[Array], Any], batch: Any) -> Any:
    """Apply `function` to each array of numbers, whichever library it is from."""
    if has_fields(batch):
        return with_fields(batch, [map_arrays(function, x) for x in fields_of(batch).values()])
    if isinstance(batch, list):
        return [map_arrays(function, each) for each in batch]
    if hasattr(batch, "__array__") and holds_numbers(array := np.asarray(batch)):
        return function(array)
    return batch


def holds_numbers(field: Any) -> bool:
    return isinstance(field, np.ndarray) and kind_of(field.dtype) in "biuf"
