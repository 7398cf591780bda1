"""Which dtypes there are, and how they combine."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._base.errors import DtypeError
from pullback._base.thread_state import guard
from pullback._graph.ops.requirements import listed
from pullback._graph.types import (
    DTYPES,
    HALVES,
    Dtype,
    TensorType,
    boolean,
    complex_dtype,
    float32,
    float64,
    int64,
    is_complex,
    is_float,
    is_inexact,
    real_dtype,
)

_BY_IDENTITY = {id(dtype): dtype for dtype in DTYPES}
default: Dtype = float32
guard(sys.modules[__name__], "default")


def default_float() -> Dtype:
    return default


def set_default_float(dtype: Any) -> None:
    """Choose the dtype that Python floats make: `float32`, as at the start, or `float64`."""
    global default
    chosen = as_dtype(dtype)
    if chosen not in (float32, float64):
        raise DtypeError(f"The default float must be float32 or float64, not {chosen}.")
    default = chosen


def as_dtype(dtype: Any) -> Dtype:
    if dtype is float:
        return default
    if dtype is complex:
        return complex_dtype(default)
    if id(dtype) in _BY_IDENTITY:
        return _BY_IDENTITY[id(dtype)]
    if dtype is None:  # NumPy would take it for float64.
        raise DtypeError("None is not a dtype.")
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
    return boolean if isinstance(number, bool) else int64 if isinstance(number, int) else default


@functools.cache
def promoted(first: Dtype, second: Dtype) -> Dtype | None:
    """The Array API's promotion. Across kinds, as in PyTorch, a float keeps its own width."""
    if is_complex(first) or is_complex(second):
        return complex_dtype(float64 if float64 in map(real_dtype, (first, second)) else float32)
    if is_float(first) != is_float(second):
        return as_dtype(first if is_float(first) else second)
    if first != second and (first in HALVES or second in HALVES):
        return float64 if float64 in (first, second) else float32
    dtype = as_dtype(np.promote_types(first, second))
    return dtype if is_float(dtype) == is_float(first) else None


def with_number(dtype: Dtype, number: complex) -> Dtype:
    """A Python number takes the dtype of the tensor that it meets, unless its kind is higher."""
    if isinstance(number, bool) or (isinstance(number, int) and dtype.kind != "b"):
        return dtype
    if not is_inexact(dtype):
        return dtype_of_number(number)
    return dtype if isinstance(number, float) else complex_dtype(dtype)


def common(types: Sequence[TensorType | Dtype], numbers: Sequence[complex]) -> Dtype:
    """Return the dtype in which tensors of these types meet these Python numbers."""
    dtypes = [each.dtype if isinstance(each, TensorType) else each for each in types]
    dtype = dtypes[0] if dtypes else dtype_of_number(numbers[0])
    for other in dtypes:
        if (both := promoted(dtype, other)) is None:
            raise DtypeError(
                f"No dtype holds both {listed(types)}.", hint="Convert one with astype."
            )
        dtype = both
    return functools.reduce(with_number, numbers, dtype)
