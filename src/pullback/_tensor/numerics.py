"""Comparison within a tolerance, interpolation and quantiles, with NumPy's meanings."""

import math
from typing import Literal

from pullback._base.errors import ShapeError
from pullback._base.habits import checks_keywords
from pullback._graph import ops
from pullback._graph.types import float64, int64, is_complex, is_float, real_dtype
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axes
from pullback._tensor.creation import as_float, as_tensor, asarray, astype, promote, widened
from pullback._tensor.elementwise import (
    abs,
    ceil,
    clip,
    complex,
    floor,
    isfinite,
    isnan,
    round,
    where,
)
from pullback._tensor.indexing import take
from pullback._tensor.inspection import finfo
from pullback._tensor.ordering import require_choice, searchsorted, sort
from pullback._tensor.shape import expand_dims, moveaxis, reshape
from pullback._tensor.tensor import Axes, Operand, Tensor


def isclose(
    a: Operand, b: Operand, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    a, b = (widened(x) if x.dtype.kind not in "biu" else astype(x, float64) for x in promote(a, b))
    is_close = (a == b) | ((abs(a - b) <= atol + rtol * abs(b)) & isfinite(b))
    return is_close | (isnan(a) & isnan(b)) if equal_nan else is_close


def allclose(
    a: Operand, b: Operand, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return whether `abs(a - b) <= atol + rtol * abs(b)` everywhere, as a boolean tensor."""
    return isclose(a, b, rtol, atol, equal_nan).all()


def nan_to_num(
    x: Operand, /, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, which by default become the dtype's finite limits.

    The replaced elements get no gradient.
    """
    x = as_tensor(x)
    if is_complex(x.dtype):
        return complex(*(nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag)))
    if not is_float(x.dtype):
        return +x
    y = where(x == math.inf, finfo(x).max if posinf is None else posinf, x)
    y = where(x == -math.inf, finfo(x).min if neginf is None else neginf, y)
    return where(isnan(x), nan, y)


def interp(
    x: Operand,
    xp: Operand,
    fp: Operand,
    /,
    left: "Operand | None" = None,
    right: "Operand | None" = None,
) -> Tensor:
    """Interpolate linearly at `x` between the values `fp` at the ascending points `xp`.

    Beyond the ends it gives `left` and `right`, or the values there. All have gradients.

    It is an error if `xp` does not ascend.
    """
    fp = as_float(fp)
    dtype = promote(x, xp, fp)[0].dtype
    # Float32 could not tell large integers apart, such as times in seconds.
    is_integral = any(as_tensor(each).dtype.kind in "iu" for each in (x, xp))
    wide = float64 if is_integral else real_dtype(dtype)
    x, xp, fp = asarray(x, dtype=wide), asarray(xp, dtype=wide), astype(fp, dtype)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(
            f"interp needs xp and fp as vectors of one length, not {xp.shape} and {fp.shape}."
        )
    xp = apply(ops.checked, xp, ~(xp[1:] < xp[:-1]), message="interp needs xp in ascending order.")
    after = clip(searchsorted(xp, x, side="right"), 1, xp.shape[0] - 1)
    before, inside = clip(after - 1, 0), clip(x, xp[0], xp[-1])
    start, width = xp[before], xp[after] - xp[before]
    fraction = where(width == 0, 1, (inside - start) / where(width == 0, 1, width))
    y = _between(fp[before], fp[after], astype(fraction, real_dtype(dtype)))
    y = where(isnan(x), math.nan, y)
    y = where(x < xp[0], fp[0] if left is None else left, y)
    return where(x > xp[-1], fp[-1] if right is None else right, y)


@checks_keywords
def quantile(
    x: Operand,
    q: Operand,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    method: Literal["linear", "lower", "higher", "nearest", "midpoint"] = "linear",
) -> Tensor:
    """Return the values below which the fractions `q` of the elements lie. The axes of `q` lead.

    `method` says what to take between two elements. Any NaN among them gives NaN.

    The methods are "linear", "lower", "higher", "nearest" and "midpoint".
    """
    require_choice("method", method, "linear", "lower", "higher", "nearest", "midpoint")
    x, q = as_float(x), asarray(q, dtype=float64)
    axes = as_axes(axis, x.shape)
    if not (count := math.prod(x.shape[each] for each in axes)):
        raise ShapeError(f"quantile has no elements on axes {axes} of shape {x.shape}.")
    x = moveaxis(x, axes, range(len(axes)))
    ordered = sort(widened(reshape(x, (count, *x.shape[len(axes) :]))), axis=0)
    q = apply(ops.checked, q, (q >= 0) & (q <= 1), message="quantile needs q from 0 to 1.")
    place = q * (count - 1)
    place = {"lower": floor, "higher": ceil, "nearest": round}.get(method, asarray)(place)
    fraction = place - floor(place)
    fraction = ceil(fraction) / 2 if method == "midpoint" else fraction
    below, above = (take(ordered, _within(end(place), count), axis=0) for end in (floor, ceil))
    fraction = reshape(astype(fraction, ordered.dtype), q.shape + (1,) * (ordered.ndim - 1))
    y = astype(where(isnan(ordered[-1]), ordered[-1], _between(below, above, fraction)), x.dtype)
    return expand_dims(y, [q.ndim + each for each in axes]) if keepdims else y


def _within(place: Tensor, count: int) -> Tensor:
    """A bad `q` should raise its own error, and not that of an index."""
    return clip(astype(place, int64), 0, count - 1)


def _between(start: Tensor, end: Tensor, fraction: Tensor) -> Tensor:
    """It is exact at both ends, even beside an infinity."""
    gap = end - start
    near = where(fraction < 0.5, start + gap * fraction, end - gap * (1 - fraction))
    far = where(fraction == 0, start, where(fraction == 1, end, start + end))
    return where(isfinite(start) & isfinite(end), near, far)
