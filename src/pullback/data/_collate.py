"""Joining samples into a batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._graph.types import Array, is_float
from pullback._tensor.arguments import as_integer
from pullback.data._errors import DataError
from pullback.data._fields import fields_of, has_fields, holds_numbers, with_fields

Collate = Callable[[list[Any]], Any]


def stack(samples: list[Any]) -> Any:
    """Stack each field along a new first axis. Text stays a list of strings."""
    return _joined(samples, 1, None)


def pad(multiple: int = 1, value: Any = 0) -> Collate:
    """Return a `collate` function that pads each field at the end of its first axis.

    Each field is padded to the longest in the batch, rounded up to a multiple of `multiple`.
    `value` is the padding value, or a tuple or dict with one for each field. A field that it omits
    is padded with 0. Give None for a field of fixed size, such as an image, to leave it unpadded.
    """
    multiple = as_integer(multiple, "multiple", least=1)
    return functools.partial(_joined, multiple=multiple, value=value)


def _joined(samples: Sequence[Any], multiple: int, value: Any, path: str = "") -> Any:
    name = f"field {path}" if path else "the sample"
    first = samples[0]
    require_alike(samples, name)
    fields = fields_of(first)
    if has_fields(value) and not (has_fields(first) and fields_of(value).keys() <= fields.keys()):
        raise ArgumentError(f"pad has the values {value!r}, but {name} is {_layout(first)}.")
    if has_fields(first):
        values = fields_of(value) if has_fields(value) else dict.fromkeys(fields, value)
        parts = [
            _joined([x[key] for x in samples], multiple, values.get(key, 0), f"{path}[{key!r}]")
            for key in fields
        ]
        return with_fields(first, parts)
    if isinstance(first, str | bytes):
        return list(samples)
    arrays = [as_array(sample, name) for sample in samples]
    padded = value is not None and all(array.ndim for array in arrays)
    for array in arrays:
        if array.shape[padded:] != arrays[0].shape[padded:]:
            raise ShapeError(
                f"The samples of one batch differ: {name} has shape {arrays[0].shape} in one, and "
                f"{array.shape} in another.",
                hint="Crop or resize them. collate=data.pad() evens out the first axis.",
            )
    return _padded(arrays, multiple, value, name) if padded else np.array(arrays)


def require_alike(samples: Sequence[Any], name: str) -> None:
    first = _layout(samples[0])
    for sample in samples:
        if _layout(sample) != first:
            raise DataError(
                f"The samples of one batch differ: {name} is {first} in one, and "
                f"{_layout(sample)} in another."
            )


def _layout(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"a dict of {sorted(map(str, sample))}"
    if isinstance(sample, tuple):
        return f"a tuple of {len(sample)}"
    if sample is None:
        return "None"
    return "text" if isinstance(sample, str | bytes) else "one value"


def as_array(sample: Any, name: str) -> Array:
    try:
        array = np.asarray(sample)
    except ValueError:
        raise ShapeError(
            f"Cannot make one array of {name}: its items differ in shape.",
            hint="A list stands for an array. Return a tuple or dict for several fields.",
        ) from None
    if not holds_numbers(array):
        raise DtypeError(
            f"Cannot make a batch of {name}, which holds {sample!r:.80} and not numbers.",
            hint="Convert or remove it with data.map, or pass your own collate function.",
        )
    return array


def _padded(arrays: list[Array], multiple: int, value: Any, name: str) -> Array:
    # An empty list makes an array of floats, which must not decide the batch's dtype.
    dtype = np.result_type(*{array.dtype for array in arrays if len(array)} or [np.int64])
    filling = np.asarray(value)
    if not holds_numbers(filling) or (not is_float(dtype) and filling.astype(dtype) != filling):
        raise DtypeError(f"Cannot pad {name}, which holds {dtype}, with {value!r}.")
    length = -(-max(1, *map(len, arrays)) // multiple) * multiple
    batch = np.full((len(arrays), length, *arrays[0].shape[1:]), filling, dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch
