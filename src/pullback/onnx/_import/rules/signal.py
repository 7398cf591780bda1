"""Fourier transforms. ONNX holds a complex number along a last axis of two."""

from pullback import fft
from pullback._graph import ops
from pullback._graph.ops import Window
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import astype
from pullback._tensor.elementwise import complex
from pullback._tensor.packing import packed
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.table import imports


def _unpacked(x: Tensor) -> Tensor:
    if x.shape[-1] not in (1, 2):
        raise ValueError("Its last axis must hold a real part, or a real and an imaginary one.")
    return x[..., 0] if x.shape[-1] == 1 else complex(x[..., 0], x[..., 1])


@imports("DFT", since=20)
def _dft(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    z, axis = _unpacked(x), as_axis(axis, x.shape)
    if inverse and onesided:
        return astype(fft.irfft(z, n=length, axis=axis), x.dtype)[..., None]
    transform = fft.ifft if inverse else fft.rfft if onesided else fft.fft
    return astype(packed(transform(z, n=length, axis=axis)), x.dtype)


@imports("DFT", since=17)
def _dft_along_an_attribute(
    x: Tensor, length: int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return _dft(x, length, axis, inverse=inverse, onesided=onesided)


@imports("STFT")
def _stft(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    """PyTorch's exporter leaves out a real signal's last axis."""
    signal = x if x.ndim == 2 else _unpacked(x)
    if length is None:
        length = signal.shape[1] if window is None else len(window)
    frames = apply(ops.windows, signal, axis=1, window=Window(length, step))
    frames = frames if window is None else frames * window
    return astype(packed((fft.rfft if onesided else fft.fft)(frames)), x.dtype)
