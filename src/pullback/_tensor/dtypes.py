"""Which dtypes there are, and how they combine."""

import functools
from typing import Any

import numpy as np

from pullback._errors import DtypeError
from pullback._graph.types import DTYPES, Dtype, boolean, float32, int64

_default_float: Dtype = float32


def default_float() -> Dtype:
    return _default_float


def set_default_float(dtype: Any) -> None:
    """Choose the dtype that Python floats make: `float32`, as at the start, or `float64`."""
    global _default_float
    chosen = as_dtype(dtype)
    if chosen.kind != "f":
        raise DtypeError(f"The default float must be a float dtype, not {chosen}.")
    _default_float = chosen


def as_dtype(dtype: Any) -> Dtype:
    if dtype is float:
        return _default_float
    try:
        native: Dtype = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise DtypeError(f"{dtype!r} is not a dtype.") from None
    if native not in DTYPES:
        raise DtypeError(
            f"A tensor cannot hold {native}.",
            hint=f"Convert it to one of {', '.join(map(str, DTYPES))}.",
        )
    return DTYPES[DTYPES.index(native)]


def dtype_of_number(number: complex) -> Dtype:
    if isinstance(number, complex):
        return as_dtype(complex)
    return (
        boolean
        if isinstance(number, bool)
        else int64
        if isinstance(number, int)
        else _default_float
    )


@functools.cache
def promoted(first: Dtype, second: Dtype) -> Dtype | None:
    """The Array API's promotion. Across kinds, as in PyTorch, a float keeps its own width."""
    if (first.kind == "f") != (second.kind == "f"):
        return first if first.kind == "f" else second
    common = np.promote_types(first, second)
    return None if common.kind == "f" and first.kind != "f" else common


def with_number(dtype: Dtype, number: complex) -> Dtype:
    """A Python number takes the dtype of the tensor that it meets, unless its kind is higher."""
    if isinstance(number, bool) or (isinstance(number, int) and dtype.kind != "b"):
        return dtype
    return dtype if dtype.kind == "f" and isinstance(number, float) else dtype_of_number(number)
