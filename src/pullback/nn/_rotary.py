"""Rotary positions (Su et al., 2021)."""

import numpy as np

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph.types import HALVES, float32
from pullback._tensor.creation import arange, as_float, as_tensor, asarray, astype
from pullback._tensor.elementwise import cos, sin
from pullback._tensor.following import followed
from pullback._tensor.shape import broadcast_to, concat, stack
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import as_number


@followed
def rotary(
    x: Operand,
    positions: "Operand | None" = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    frequencies: "Operand | None" = None,
) -> Tensor:
    """Apply rotary position embeddings (RoPE) to `(..., time, width)`.

    Pair `i` of the features is rotated by the angle `position * base ** (-2 * i / width)`. The pair
    consists of features `i` and `i + width / 2`, as in Llama's Hugging Face weights, or of `2 * i`
    and `2 * i + 1` if `interleaved`. `positions` broadcasts to `(..., time)`, and defaults to 0, 1,
    2 and so on. `frequencies` replaces the powers of `base`, as scaled variants need.
    """
    x = as_float(x)
    if x.ndim < 2 or x.shape[-1] % 2:
        raise ShapeError(f"rotary takes (..., time, width) with an even width, not {x.shape}.")
    if as_number(base, "base") <= 0:
        raise ArgumentError(f"base must be positive, not {base}.")
    positions = arange(x.shape[-2]) if positions is None else as_tensor(positions)
    broadcast_to(positions, x.shape[:-1])  # Refuses positions that would enlarge the result.
    half, dtype = x.shape[-1] // 2, float32 if x.dtype in HALVES else x.dtype
    if frequencies is None:
        frequencies = np.geomspace(1, 1 / base, half, endpoint=False)
    if (speeds := asarray(frequencies, dtype=dtype)).shape != (half,):
        raise ShapeError(f"rotary needs {half} frequencies, one for each pair, not {speeds.shape}.")
    angles = astype(positions, dtype)[..., None] * speeds
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    cosines, sines = cos(angles), sin(angles)
    turned = [a * cosines - b * sines, a * sines + b * cosines]
    joined = (stack if interleaved else concat)(turned, axis=-1)
    return astype(joined.reshape(x.shape), x.dtype, copy=False)
