"""The static type of a value: its shape and dtype."""

import math
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]
Dtype: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

boolean = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float32, float64 = np.dtype("float32"), np.dtype("float64")
float16, bfloat16 = np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")

HALVES = (float16, bfloat16)
DTYPES: tuple[Dtype, ...] = (boolean, int8, int16, int32, int64, uint8, uint16, uint32, uint64)
DTYPES += (*HALVES, float32, float64, complex64, complex128)


class TensorType(NamedTuple):
    shape: Shape
    dtype: Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


def kind_of(dtype: Dtype) -> str:
    """Return NumPy's letter for a dtype's kind, except that bfloat16 is a float too."""
    return "f" if dtype.type is ml_dtypes.bfloat16 else dtype.kind


def is_float(dtype: Dtype) -> bool:
    """Whether it is a real float."""
    return dtype.kind == "f" or dtype.type is ml_dtypes.bfloat16


def is_complex(dtype: Dtype) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: Dtype) -> bool:
    """Whether it is a real or a complex float. These are the dtypes that have derivatives."""
    return dtype.kind in "fc" or dtype.type is ml_dtypes.bfloat16


def real_dtype(dtype: Dtype) -> Dtype:
    """Return the dtype of a complex number's parts. Any other dtype is its own."""
    return dtype if dtype.kind != "c" else float32 if dtype == complex64 else float64


def complex_dtype(dtype: Dtype) -> Dtype:
    """Return the narrowest complex dtype that holds a real or complex float."""
    return complex128 if dtype in (float64, complex128) else complex64


def double_dtype(dtype: Dtype) -> Dtype:
    return complex128 if dtype.kind == "c" else float64


def extremes(dtype: Dtype) -> tuple[float, float]:
    """Return the lowest and the highest value of a dtype."""
    if is_float(dtype):
        return -math.inf, math.inf
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
