"""Fourier transforms, as ONNX's DFT along the axis before that of the parts."""

from pullback._graph.ops import fourier
from pullback._graph.types import int64
from pullback._tensor.applying import apply_several
from pullback._tensor.creation import zeros_like
from pullback._tensor.shape import concat, flip
from pullback._tensor.tensor import Tensor
from pullback.onnx._export.builder import Builder, Value
from pullback.onnx._export.table import RULES, WIDENED, expands

WIDENED.update([fourier.fft, fourier.rfft])


@RULES.of(fourier.fft)
@RULES.of(fourier.rfft)
def _transform(builder: Builder, *parts: Value) -> list[str]:
    """onnxruntime wants an axis of batch, so a vector is given one."""
    around = builder.integers([0, -1])
    packed = builder("Concat", *[builder("Unsqueeze", x, around) for x in parts], axis=-1)
    terms = builder("DFT", packed, "", builder.integer(-2), onesided=int(len(parts) == 1))
    terms = builder("Squeeze", terms, builder.integers([0]))
    return [builder("Gather", terms, builder.constant(n, int64), axis=-1) for n in (0, 1)]


@expands(fourier.irfft)
def _irfft(real: Tensor, imag: Tensor, *, length: int) -> Tensor:
    """Few runtimes have the one-sided inverse, so the mirrored terms are written out."""
    twins = slice(1, (length + 1) // 2)
    real = concat([real, flip(real[..., twins], axis=-1)], axis=-1)
    zero, inner = zeros_like(imag[..., :1]), imag[..., twins]
    imag = concat([zero, inner, *[zero] * (1 - length % 2), -flip(inner, axis=-1)], axis=-1)
    return apply_several(fourier.fft, imag, real)[1]
