"""Discrete Fourier transforms along the last axis. None of them divides by the length.

A complex operand or result is its real and its imaginary part, so these ops are real and linear.
Exchanging the two parts, both before and after `fft`, gives the inverse transform.
"""

from pullback._base.errors import ShapeError
from pullback._graph.node import op_with
from pullback._graph.ops.requirements import FLOATS, require_dtype, require_shape
from pullback._graph.types import TensorType


def _length(name: str, *parts: TensorType) -> int:
    require_dtype(name, FLOATS, *parts)
    require_shape(name, parts[-1], shape := parts[0].shape)
    if not shape or shape[-1] < 1:
        raise ShapeError(f"{name} needs at least one point on the last axis of shape {shape}.")
    return shape[-1]


@op_with(on_host=True, has_several_results=True)
def fft(real: TensorType, imag: TensorType) -> tuple[TensorType, ...]:
    """For each `k`, the sum over `j` of `z[j] * exp(-2j * pi * j * k / n)`."""
    _length("fft", real, imag)
    return real, imag


@op_with(on_host=True, has_several_results=True)
def rfft(x: TensorType) -> tuple[TensorType, ...]:
    """The first `n // 2 + 1` terms of the transform of real numbers. The rest mirror them."""
    half = TensorType((*x.shape[:-1], _length("rfft", x) // 2 + 1), x.dtype)
    return half, half


@op_with(on_host=True)
def irfft(real: TensorType, imag: TensorType, *, length: int) -> TensorType:
    """`length` times the inverse of `rfft`. Terms that mirror themselves are taken to be real."""
    if length < 1 or _length("irfft", real, imag) != length // 2 + 1:
        raise ShapeError(f"irfft cannot make {length} points from shape {real.shape}.")
    return TensorType((*real.shape[:-1], length), real.dtype)
