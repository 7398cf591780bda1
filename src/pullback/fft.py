"""Discrete Fourier transforms of any length, with the Array API's names and arguments.

`n`, or `s` for several axes, is the length of the signal. A longer input is cut, and a shorter one
is padded with zeros. `norm` names the direction that divides by the length: "backward", "forward",
or "ortho" for its square root in both.

Every transform is differentiable to any order, and half-precision inputs give `complex64`.

On `cpu`, a transform is compiled into the step if its length has no prime factor above 23 and is at
most 2,048, or at most 8,192 for four or more rows. Other lengths call NumPy's FFT on one thread.
Other devices use XLA's FFT.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._base.habits import checks_keywords
from pullback._graph import ops
from pullback._graph.ops import fourier
from pullback._graph.sizes import span
from pullback._graph.types import Shape, float64, is_complex, is_float
from pullback._tensor import dtypes
from pullback._tensor.applying import apply, apply_several
from pullback._tensor.arguments import as_axes, as_axis, as_integer, as_integers
from pullback._tensor.creation import arange, as_float, as_tensor, astype, constant, widened
from pullback._tensor.elementwise import complex, conj, imag, real, where
from pullback._tensor.following import followed
from pullback._tensor.ordering import require_choice
from pullback._tensor.patterns import roll
from pullback._tensor.shape import along, moveaxis
from pullback._tensor.tensor import Axes, Operand, Tensor

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

_Norm: TypeAlias = Literal["backward", "ortho", "forward"]
_Sizes: TypeAlias = Sequence[int] | None
_OPPOSITE: dict[str, _Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


@followed
def fft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """Return, for each `k`, the sum over `j` of `x[j] * exp(-2j * pi * j * k / n)`."""
    z = _rows(x, n, axis)
    return _result(apply_several(fourier.fft, real(z), imag(z)), z.shape[-1], axis, norm)


@followed
def ifft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """Return the inverse of `fft`."""
    z = _rows(x, n, axis)
    parts = apply_several(fourier.fft, imag(z), real(z))[::-1]
    return _result(parts, z.shape[-1], axis, _opposite(norm))


@followed
def rfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """Return the first `n // 2 + 1` terms of a real signal's `fft`. The rest mirror them."""
    x = _rows(x, n, axis)
    if is_complex(x.dtype):
        raise DtypeError(f"A real transform cannot take {x.dtype}.", hint="Use fft or fftn.")
    return _result(apply_several(fourier.rfft, x), x.shape[-1], axis, norm)


@followed
def irfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """Return the inverse of `rfft`. Unless `n` says otherwise, the signal's length is even."""
    x = as_tensor(x)
    length = _length(2 * (x.shape[as_axis(axis, x.shape)] - 1) if n is None else n)
    z = _rows(x, length // 2 + 1, axis)
    signal = apply(fourier.irfft, real(z), imag(z), length=length)
    return _result([signal], length, axis, _opposite(norm))


@checks_keywords
def hfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """Return the real `fft` of a Hermitian signal, given its first `n // 2 + 1` points."""
    return irfft(conj(x), n=n, axis=axis, norm=_opposite(norm))


@checks_keywords
def ihfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """Return the inverse of `hfft`."""
    return conj(rfft(x, n=n, axis=axis, norm=_opposite(norm)))


@followed
def fftn(x: Operand, /, *, s: _Sizes = None, axes: Axes = None, norm: _Norm = "backward") -> Tensor:
    """Return the `fft` along several axes: by default the last `len(s)`, or all."""
    z = as_tensor(x)
    for axis, n in reversed(_lengths(z.shape, s, axes)):
        z = fft(z, n=n, axis=axis, norm=norm)
    return z


@followed
def ifftn(
    x: Operand, /, *, s: _Sizes = None, axes: Axes = None, norm: _Norm = "backward"
) -> Tensor:
    """Return the inverse of `fftn`."""
    z = as_tensor(x)
    for axis, n in _lengths(z.shape, s, axes):
        z = ifft(z, n=n, axis=axis, norm=norm)
    return z


@followed
def rfftn(
    x: Operand, /, *, s: _Sizes = None, axes: Axes = None, norm: _Norm = "backward"
) -> Tensor:
    """Return the `rfft` along the last of the `axes`, and the `fft` along the others."""
    z = as_tensor(x)
    for place, (axis, n) in enumerate(reversed(_lengths(z.shape, s, axes))):
        z = (fft if place else rfft)(z, n=n, axis=axis, norm=norm)
    return z


@followed
def irfftn(
    x: Operand, /, *, s: _Sizes = None, axes: Axes = None, norm: _Norm = "backward"
) -> Tensor:
    """Return the inverse of `rfftn`."""
    z = as_tensor(x)
    *others, (last, length) = _lengths(z.shape, s, axes)
    for axis, n in others:
        z = ifft(z, n=n, axis=axis, norm=norm)
    return irfft(z, n=length, axis=last, norm=norm)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: str | None = None) -> Tensor:
    """Return the frequency of each term of an `fft`, for samples that are `d` apart."""
    terms = arange(n := _length(n))
    return _frequencies(where(2 * terms < n, terms, terms - n), n, d, dtype, device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: str | None = None) -> Tensor:
    """Return the frequency of each term of an `rfft`."""
    return _frequencies(arange(_length(n) // 2 + 1), n, d, dtype, device)


@checks_keywords
def fftshift(x: Operand, /, *, axes: Axes = None) -> Tensor:
    """Move the term of frequency zero to the middle of some axes, or of all."""
    return _shifted(as_tensor(x), axes, 1)


@checks_keywords
def ifftshift(x: Operand, /, *, axes: Axes = None) -> Tensor:
    """Undo `fftshift`."""
    return _shifted(as_tensor(x), axes, -1)


def _length(n: Any) -> int:
    return as_integer(n, "The length of a Fourier transform", least=1)


def _opposite(norm: _Norm) -> _Norm:
    require_choice("norm", norm, *_OPPOSITE)
    return _OPPOSITE[norm]


def _rows(x: Operand, n: int | None, axis: int) -> Tensor:
    """Return `x` with `axis` last, and of length `n`."""
    x = moveaxis(widened(as_float(x)), as_integer(axis, "axis"), -1)
    length = _length(x.shape[-1] if n is None else n)
    if length <= x.shape[-1]:
        return x if length == x.shape[-1] else along(x, x.ndim - 1, slice(length))
    ranges, shape = tuple(map(span, x.shape)), (*x.shape[:-1], length)
    return apply(ops.pad, x, constant(0, x.dtype), ranges=ranges, shape=shape)


def _result(parts: list[Tensor], length: int, axis: int, norm: _Norm) -> Tensor:
    """Scale the parts as those of a forward transform, and put their axis back."""
    if _opposite(norm) != "forward":
        divisor = constant(length**0.5 if norm == "ortho" else length, parts[0].dtype)
        parts = [x / divisor for x in parts]
    return moveaxis(parts[0] if len(parts) == 1 else complex(*parts), -1, axis)


def _lengths(shape: Shape, s: _Sizes, axes: Axes) -> list[tuple[int, int | None]]:
    """Pair each axis with its length. None is the default, and -1 in `s` is the axis's own."""
    sizes = None if s is None else as_integers(s, "A length in s")
    chosen = as_axes(range(-len(sizes), 0) if axes is None and sizes is not None else axes, shape)
    if not chosen:
        raise ShapeError(f"There is no axis of shape {shape} to transform.")
    if sizes is None:
        return [(axis, None) for axis in chosen]
    if len(sizes) != len(chosen):
        raise ArgumentError(f"s must have a length for each of the axes {chosen}, but is {s}.")
    return [(axis, shape[axis] if n == -1 else n) for axis, n in zip(chosen, sizes, strict=True)]


def _frequencies(terms: Tensor, n: int, d: float, dtype: Any, device: str | None) -> Tensor:
    if not is_float(dtype := dtypes.as_dtype(float if dtype is None else dtype)):
        raise DtypeError(f"Frequencies are real floats, not {dtype}.")
    return astype(astype(terms, float64) / (n * d), dtype, device=device)


def _shifted(x: Tensor, axes: Axes, direction: int) -> Tensor:
    for axis in as_axes(axes, x.shape):
        x = roll(x, direction * (x.shape[axis] // 2), axis=axis)
    return +x
