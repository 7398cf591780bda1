"""Complex numbers and Fourier transforms."""

import functools
from collections.abc import Callable

from pullback import fft
from pullback._graph import ops
from pullback._graph.ops import Window
from pullback._graph.types import is_float
from pullback._importing.indexing import resized
from pullback._pytorch.table import Ints, converts
from pullback._tensor import elementwise as each
from pullback._tensor.applying import apply
from pullback._tensor.creation import ones
from pullback._tensor.shape import stack
from pullback._tensor.tensor import Tensor

for _name in ("real", "imag", "angle", "complex"):
    converts(_name, "elements")(getattr(each, _name))
converts("conj _conj conj_physical _conj_physical", "elements")(each.conj)
converts("polar", "elements")(
    lambda r, angle: each.complex(r * each.cos(angle), r * each.sin(angle))
)
converts("view_as_complex view_as_complex_copy")(lambda x: each.complex(x[..., 0], x[..., 1]))
converts("view_as_real view_as_real_copy")(lambda x: stack([x.real, x.imag], axis=-1))

Transform = Callable[..., Tensor]


def _along_an_axis(
    transform: Transform, x: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
) -> Tensor:
    return transform(x, n=n, axis=dim, norm=norm or "backward")


def _along_axes(
    transform: Transform,
    usual: Ints | None,
    x: Tensor,
    s: Ints | None = None,
    dim: Ints | None = None,
    norm: str | None = None,
) -> Tensor:
    axes = dim or usual or range(-len(s or x.shape), 0)
    return transform(x, s=s, axes=list(axes), norm=norm or "backward")


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    converts(f"fft_{_name}")(functools.partial(_along_an_axis, getattr(fft, _name)))
for _name in ("fft", "ifft", "rfft", "irfft"):
    converts(f"fft_{_name}2")(functools.partial(_along_axes, getattr(fft, f"{_name}n"), [-2, -1]))
    converts(f"fft_{_name}n")(functools.partial(_along_axes, getattr(fft, f"{_name}n"), None))


@converts("stft")
def _spectrogram(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    window = ones(win_length or n_fft, dtype=x.dtype) if window is None else window
    margin = n_fft - len(window)
    before, after = margin // 2, margin - margin // 2
    x = resized(x, [(0, 0)] * (x.ndim - 1) + [(before, before)]) if align_to_window else x
    frames = apply(ops.windows, x, axis=x.ndim - 1, window=Window(n_fft, hop_length or n_fft // 4))
    frames = frames * resized(window, [(before, after)])
    is_real = is_float(frames.dtype)
    transform = fft.rfft if (is_real if onesided is None else onesided) else fft.fft
    y = transform(frames, norm="ortho" if normalized else "backward").mT
    return y if return_complex or not is_real else stack([y.real, y.imag], axis=-1)
