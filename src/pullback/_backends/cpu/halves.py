"""Conversions between float32 and the 16-bit floats, which kernels hold as plain bits.

They are integer arithmetic, so they need no instruction that only some processors have.
"""

import functools
from collections.abc import Iterable

from pullback._backends.cpu.code import Code, Value
from pullback._graph.types import HALVES, Dtype, bfloat16, float32, int32, uint16

_INFINITY, _SIGN = 0x7F800000, 0x8000
# float16 has 13 fewer bits of fraction, and its exponent's bias is less by 112.
_DROPPED, _REBIAS = 13, 112 << 23
_FLOAT16_INFINITY, _FLOAT16_NAN, _FLOAT16_LEAST_NORMAL = 0x7C00, 0x7E00, 0x0400
_BFLOAT16_NAN = 0x7FC0


def convert(code: Code, x: Value, dtype: Dtype) -> Value:
    """Like `Code.convert`. Where one side is a 16-bit float, the other must be float32."""
    if x.dtype in HALVES:
        bits = code.convert(code.reinterpret(x, uint16), int32)
        wide = bits << 16 if x.dtype == bfloat16 else _from_float16(code, bits)
        return code.reinterpret(wide, float32)
    if dtype in HALVES:
        bits = code.reinterpret(x, int32)
        if dtype == bfloat16:  # Rounding never carries into the sign.
            nan = bits & -(_SIGN << 16) | _BFLOAT16_NAN << 16
            narrow = code.select(x.differs(x), nan, _rounded_up(bits, 16)) >> 16
        else:
            narrow = _to_float16(code, bits & 0x7FFFFFFF) | (bits >> 16 & _SIGN)
        return code.reinterpret(code.convert(narrow, uint16), dtype)
    return code.convert(x, dtype)


def converted(x: Value, dtypes: Iterable[Dtype]) -> Value:
    """Convert to each of some dtypes in turn."""
    return functools.reduce(functools.partial(convert, x.code), dtypes, x)


def _from_float16(code: Code, bits: Value) -> Value:
    size = bits & (_SIGN - 1)
    subnormal = code.reinterpret(code.convert(size, float32) * 2.0**-24, int32)
    normal = (size << _DROPPED) + _REBIAS
    wide = code.select(size < _FLOAT16_INFINITY, normal, normal | _INFINITY)
    return code.select(size < _FLOAT16_LEAST_NORMAL, subnormal, wide) | (bits & _SIGN) << 16


def _to_float16(code: Code, size: Value) -> Value:
    # Floats from a half to one are as far apart as float16's subnormals, so the addition rounds.
    subnormal = code.reinterpret(code.reinterpret(size, float32) + 0.5, int32) & (_SIGN - 1)
    normal = code.intrinsic(
        "smin", _rounded_up(size - _REBIAS, _DROPPED) >> _DROPPED, _FLOAT16_INFINITY
    )
    is_subnormal = size < (_FLOAT16_LEAST_NORMAL << _DROPPED) + _REBIAS
    return code.select(size > _INFINITY, _FLOAT16_NAN, code.select(is_subnormal, subnormal, normal))


def _rounded_up(bits: Value, dropped: int) -> Value:
    """Dropping the low bits of this rounds to the nearest, and to the even one of two."""
    return bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)
