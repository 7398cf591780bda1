"""Questions about dtypes, and about what this namespace can do."""

import sys
from types import ModuleType
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from pullback._base.errors import ArgumentError, DtypeError
from pullback._graph.types import DTYPES, HALVES, Dtype, int64, is_inexact, kind_of, real_dtype
from pullback._tensor import devices, dtypes
from pullback._tensor.applying import MOST_AXES
from pullback._tensor.tensor import Tensor

# A program that was written for an earlier version of the standard runs under this one.
VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
__array_api_version__ = VERSIONS[-1]

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: Dtype


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: Dtype


class NamespaceInfo:
    """The standard's inspection API. Every device has every dtype."""

    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MOST_AXES,
        }

    def default_device(self) -> str:
        return devices.current_device()

    def devices(self) -> tuple[str, ...]:
        return devices.available_devices()

    def default_dtypes(self, *, device: str | None = None) -> dict[str, Dtype]:
        floats = {
            "real floating": dtypes.default_float(),
            "complex floating": dtypes.as_dtype(complex),
        }
        return floats | {"integral": int64, "indexing": int64}

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, Dtype]:
        """Return the dtypes that the standard names, which leaves out half precision."""
        named = [dtype for dtype in DTYPES if dtype not in HALVES]
        return {dtype.name: dtype for dtype in named if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    return NamespaceInfo()


def namespace(api_version: str | None) -> ModuleType:
    if api_version not in (None, *VERSIONS):
        raise ArgumentError(
            f"api_version must be one of {', '.join(VERSIONS)}, not {api_version!r}."
        )
    return sys.modules["pullback"]


def finfo(type: Any, /) -> FloatInfo:
    """Return the limits of a float dtype, or of a tensor's, as Python numbers.

    Those of a complex dtype are its parts'.
    """
    if not is_inexact(dtype := real_dtype(_dtype_of(type))):
        raise DtypeError(f"finfo takes a float dtype, not {dtype}.")
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    sizes = limits.eps, limits.max, limits.min, limits.smallest_normal
    eps, highest, lowest, smallest_normal = map(float, sizes)
    return FloatInfo(limits.bits, eps, highest, lowest, smallest_normal, dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """Return the limits of an integer dtype, or of a tensor's."""
    if (dtype := _dtype_of(type)).kind not in "iu":
        raise DtypeError(f"iinfo takes an integer dtype, not {dtype}.")
    limits = np.iinfo(dtype)
    return IntegerInfo(limits.bits, limits.max, limits.min, dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "integral", or any of a tuple of them."""
    dtype = dtypes.as_dtype(dtype)
    if isinstance(kind, tuple):
        return any([isdtype(dtype, each) for each in kind])  # noqa: C419 (each must be valid)
    if not isinstance(kind, str):
        return bool(dtype == dtypes.as_dtype(kind))
    if kind not in _KINDS:
        raise ArgumentError(f"{kind!r} is no kind of dtype. The kinds are {', '.join(_KINDS)}.")
    return kind_of(dtype) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> Dtype:
    """Return the dtype that these tensors, dtypes and Python numbers are promoted to.

    The dtypes are NumPy's dtype objects, and that of ml_dtypes for `bfloat16`. Promotion follows
    the Array API standard, and these rules where the standard has none:

    - A float tensor with an integer or boolean one gives the float's dtype. A boolean tensor with
      an integer one gives the integer's.
    - `float16` with `bfloat16` gives `float32`, and `uint64` with a signed integer is an error.
    - A complex tensor with an integer or half-precision one gives the complex dtype.
    - An integer tensor with a Python float gives the default float, as do `/`, `mean` and `exp` of
      integers.
    - An integer tensor with a Python integer that it cannot hold is an error, except in `/`, `clip`
      and comparisons.
    - A NumPy scalar is treated as a Python number.

    An op on `float16` or `bfloat16`, including a whole sum, matrix product, convolution or softmax,
    computes in `float32` and rounds its result once. A Python number is first rounded to the
    tensor's dtype, unless it is a factor or a divisor outside the range of `float16`.
    """
    if not arrays_and_dtypes:
        raise ArgumentError("result_type needs a tensor or a dtype.")
    values = [x.item() if isinstance(x, np.generic) else x for x in arrays_and_dtypes]
    numbers = [x for x in values if isinstance(x, int | float | complex)]
    others = [_dtype_of(x) for x in values if not isinstance(x, int | float | complex)]
    return dtypes.common(others, numbers)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion takes `from_` to `to`, within booleans, integers or floats."""
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    groups = {kind_of(dtype).replace("u", "i").replace("c", "f") for dtype in (source, target)}
    return len(groups) == 1 and dtypes.promoted(source, target) is target


def _dtype_of(value: Any) -> Dtype:
    return dtypes.as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray) else value)
