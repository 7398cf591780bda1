"""Arithmetic, comparisons, conversions and activations."""

import functools
from collections.abc import Callable
from typing import Any

from pullback._graph import ops
from pullback._graph.types import Dtype, boolean, is_float, is_inexact
from pullback._importing.arithmetic import truncated_quotient, truncated_remainder
from pullback._pytorch.table import Number, converts
from pullback._tensor import elementwise as each
from pullback._tensor.applying import apply
from pullback._tensor.creation import constant, stored_as
from pullback._tensor.elementwise import where
from pullback._tensor.float_bits import copysign, nextafter, signbit
from pullback._tensor.numerics import nan_to_num
from pullback._tensor.shape import broadcast_to
from pullback._tensor.tensor import Tensor
from pullback.nn import _activations as activations

_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh ceil cos cosh digamma erf erfc erfinv exp expm1 floor
    hypot lgamma log log10 log1p log2 logaddexp polygamma reciprocal round sign sin sinh sqrt square
    tan tanh trunc
"""
_ACTIVATIONS = "hardsigmoid hardswish leaky_relu log_sigmoid mish relu relu6 selu sigmoid silu"


def _both(*names: str) -> str:
    return " ".join(f"{name}.{operand}" for name in names for operand in ("Tensor", "Scalar"))


def _truths(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *xs: function(*[x.astype(boolean) for x in xs])


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(each, name) for name in _SAME_NAME.split()},
    **{name: getattr(activations, name) for name in _ACTIVATIONS.split()},
    "neg _neg_view": each.negative,
    "sgn": each.sign,
    "rsqrt": lambda x: 1 / each.sqrt(x),
    "exp2": lambda x: 2.0**x,
    "bitwise_not": each.bitwise_invert,
    "maximum max.other": each.maximum,
    "minimum min.other": each.minimum,
    "fmax": lambda x, y: where((x >= y) | (y != y), x, y),
    "fmin": lambda x, y: where((x <= y) | (y != y), x, y),
    "nextafter": nextafter,
    "floor_divide floor_divide.Scalar": each.floor_divide,
    _both("copysign"): copysign,
    _both("div", "true_divide"): each.divide,
    _both("remainder") + " remainder.Scalar_Tensor": each.remainder,
    _both("bitwise_and", "__and__"): each.bitwise_and,
    _both("bitwise_or", "__or__"): each.bitwise_or,
    _both("bitwise_xor", "__xor__"): each.bitwise_xor,
    _both("__lshift__") + " bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": (
        each.bitwise_left_shift
    ),
    _both("__rshift__") + " bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": (
        each.bitwise_right_shift
    ),
}
# These need not give the dtype of their operands.
_OTHERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(each, name) for name in ("isfinite", "isinf", "isnan")},
    **{f"logical_{x}": _truths(getattr(each, f"logical_{x}")) for x in ("and", "not", "or", "xor")},
    "abs": each.abs,
    "signbit": signbit,
    _both("eq"): each.equal,
    _both("ne"): each.not_equal,
    _both("lt"): each.less,
    _both("le"): each.less_equal,
    _both("gt"): each.greater,
    _both("ge"): each.greater_equal,
}
for _table, _takes in ((_ARITHMETIC, "operands"), (_OTHERS, "elements")):
    for _names, _function in _table.items():
        converts(_names, _takes)(_function)


@converts(
    "alias clone contiguous lift_fresh_copy _to_copy to.dtype to.device to.dtype_layout to.other "
    "type_as prims.convert_element_type resolve_conj resolve_neg positive",
    "values",
)
def _same(x: Any, *others: Any, copy: bool = False) -> Any:
    return x


@converts("view.dtype", only_if=lambda x, dtype: x.itemsize == dtype.itemsize)
def _bitcast(x: Tensor, _: None, *, dtype: Dtype) -> Tensor:
    return apply(ops.bitcast, x, dtype=dtype)


@converts("copy")
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return broadcast_to(source, x.shape)


@converts(_both("add"), "operands")
def _add(x: Tensor, y: Number, alpha: float = 1, *, dtype: Dtype) -> Tensor:
    return each.logical_or(x, y) if dtype == boolean else x + (y if alpha == 1 else y * alpha)


@converts(_both("sub"), "operands")
def _subtract(x: Number, y: Number, alpha: float = 1) -> Number:
    return x - (y if alpha == 1 else y * alpha)


@converts(_both("rsub"), "operands")
def _subtract_from(x: Tensor, y: Number, alpha: float = 1) -> Number:
    return _subtract(y, x, alpha)


@converts(_both("mul"), "operands")
def _multiply(x: Tensor, y: Number, *, dtype: Dtype) -> Tensor:
    return each.logical_and(x, y) if dtype == boolean else x * y


@converts("div.Tensor_mode div.Scalar_mode", "operands")
def _divide(x: Number, y: Number, *, rounding_mode: str | None, dtype: Dtype) -> Tensor:
    x, y = stored_as(x, dtype), stored_as(y, dtype)
    if rounding_mode == "trunc":
        return each.trunc(x / y) if is_float(dtype) else truncated_quotient(x, y)
    return x // y if rounding_mode else x / y


@converts(_both("fmod"), "operands")
def _fmod(x: Tensor, y: Number) -> Tensor:
    return truncated_remainder(x, stored_as(y, x.dtype))


@converts("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", "operands")
def _power(x: Number, exponent: Number) -> Tensor:
    if isinstance(exponent, Tensor):
        return each.pow(x, exponent)
    if exponent in (0.5, -0.5):
        return each.sqrt(x) if exponent > 0 else 1 / each.sqrt(x)
    return each.pow(x, int(exponent) if exponent in (2, 3, 4) else exponent)


@converts("round.decimals", "operands")
def _round(x: Tensor, *, decimals: int) -> Tensor:
    return each.round(x * 10.0**decimals) / 10.0**decimals


@converts("where.self where.Scalar where.ScalarSelf where.ScalarOther", "elements")
def _where(condition: Tensor, x: Number, y: Number, *, dtype: Dtype) -> Tensor:
    return where(condition.astype(boolean), as_dtype(x, dtype), as_dtype(y, dtype))


def as_dtype(x: Number, dtype: Dtype) -> Tensor:
    """As in PyTorch, a number of any kind may fill a tensor."""
    if isinstance(x, Tensor):
        return x.astype(dtype)
    return constant(x if is_inexact(dtype) else bool(x) if dtype == boolean else int(x), dtype)


@converts(_both("masked_fill"), "elements")
def _masked_fill(x: Tensor, mask: Tensor, value: Number) -> Tensor:
    return _where(mask, value, x, dtype=x.dtype)


@converts("clamp clamp.Tensor clamp_min clamp_min.Tensor clip clip.Tensor", "operands")
def _clamp(x: Tensor, min: Number | None = None, max: Number | None = None) -> Tensor:
    """At a bound, the gradient goes to `x`."""
    if min is not None:
        x = where(x < min, as_dtype(min, x.dtype), x)
    return x if max is None else where(x > max, as_dtype(max, x.dtype), x)


@converts("clamp_max clamp_max.Tensor", "operands")
def _clamp_above(x: Tensor, max: Number) -> Tensor:
    return _clamp(x, None, max)


@converts("hardtanh", "operands")
def _hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    """At a bound, there is no gradient."""
    limit = functools.partial(as_dtype, dtype=x.dtype)
    return where(x <= min_val, limit(min_val), where(x >= max_val, limit(max_val), x))


@converts("nan_to_num", "operands")
def _finite(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    return nan_to_num(x, nan or 0.0, posinf, neginf)


@converts("gelu", "operands")
def _gelu(x: Tensor, *, approximate: Any = "none") -> Tensor:
    return activations.gelu(x, approximate)


@converts("elu", "operands")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    y = where(x > 0, x, each.expm1(where(x > 0, 0, x) * input_scale) * alpha)
    return y if scale == 1 else y * scale


@converts("softplus", "operands")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return where(x * beta > threshold, x, activations.softplus(x * beta) / beta)
