import numpy as np

from pullback._graph.node import RuleTable
from pullback._graph.ops import fourier
from pullback._graph.types import Array, complex_dtype


def joined(real: Array, imag: Array) -> Array:
    """`real + 1j * imag` would make NaN of an infinity."""
    z = np.empty(np.broadcast_shapes(real.shape, imag.shape), complex_dtype(real.dtype))
    z.real, z.imag = real, imag
    return z


def _parts(z: Array) -> list[Array]:
    return [z.real, z.imag]


rules = RuleTable(
    {
        fourier.fft: lambda *z: _parts(np.fft.fft(joined(*z))),
        fourier.rfft: lambda x: _parts(np.fft.rfft(x)),
        fourier.irfft: lambda *z, length: np.fft.irfft(joined(*z), length, norm="forward"),
    }
)
