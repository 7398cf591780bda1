import jax.numpy as jnp
from jax import Array, lax

from pullback._graph.node import RuleTable
from pullback._graph.ops import fourier


def _parts(z: Array) -> list[Array]:
    return [z.real, z.imag]


def _irfft(real: Array, imag: Array, *, length: int) -> Array:
    """cuFFT's result is undefined unless the terms that mirror themselves are real."""
    imag = jnp.where(2 * jnp.arange(imag.shape[-1]) % length == 0, 0, imag)
    return jnp.fft.irfft(lax.complex(real, imag), length, norm="forward")


rules = RuleTable(
    {
        fourier.fft: lambda *z: _parts(jnp.fft.fft(lax.complex(*z))),
        fourier.rfft: lambda x: _parts(jnp.fft.rfft(x)),
        fourier.irfft: _irfft,
    }
)
