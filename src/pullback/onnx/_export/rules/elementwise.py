"""Ops on each element by itself, which work in whatever layout their operands have."""

import functools
import math
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.types import (
    HALVES,
    Dtype,
    boolean,
    extremes,
    float32,
    int64,
    is_float,
    kind_of,
    uint64,
)
from pullback._tensor.elementwise import atan, ceil, exp, floor, isinf, log, tanh, where
from pullback._tensor.tensor import Tensor
from pullback.onnx._export.builder import Builder, Permuted, Value
from pullback.onnx._export.table import EXPANSIONS, REFUSED, RULES, WIDENED, expands

_SAME_NAME = """
    Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Floor Less Log Round Sign Sin
    Sinh Sqrt Tan Tanh Where
"""
_NAMES = {
    **{getattr(ops, name.lower()): name for name in _SAME_NAME.split()},
    ops.absolute: "Abs",
    ops.divide: "Div",
    ops.less_equal: "LessOrEqual",
    ops.maximum: "Max",
    ops.minimum: "Min",
    ops.multiply: "Mul",
    ops.negative: "Neg",
    ops.power: "Pow",
    ops.subtract: "Sub",
}
_ON_BITS = {
    ops.bitwise_and: "And",
    ops.bitwise_invert: "Not",
    ops.bitwise_or: "Or",
    ops.bitwise_xor: "Xor",
}


def each(name: str, builder: Builder, *operands: Value, **attributes: Any) -> Permuted:
    """Write a node in the layout of its largest operand."""
    layout = max(operands, key=lambda x: (x.rank, x.weight)).layout
    return Permuted(
        builder(name, *[builder.laid(x, layout) for x in operands], **attributes), layout
    )


def _on_bits(name: str, builder: Builder, *operands: Value) -> Permuted:
    return each(name if operands[0].dtype == boolean else f"Bitwise{name}", builder, *operands)


RULES.update({op: functools.partial(each, name) for op, name in _NAMES.items()})
RULES.update({op: functools.partial(_on_bits, name) for op, name in _ON_BITS.items()})
RULES[ops.left_shift] = functools.partial(each, "BitShift", direction="LEFT")
RULES[ops.right_shift] = functools.partial(each, "BitShift", direction="RIGHT")
WIDENED.update(_NAMES, [ops.remainder, ops.floor_divide])
REFUSED[ops.threefry] = REFUSED[ops.attention.dropout_mask] = "ONNX would draw other random numbers"
REFUSED[ops.bitcast] = "behind signbit, copysign and nextafter; this opset has no such op"
EXPANSIONS[ops.attention.dropout_mask] = lambda *_, **__: None  # So it is refused by its own name.
EXPANSIONS[ops.identity] = EXPANSIONS[ops.without_derivative] = lambda x: x
EXPANSIONS[ops.not_equal] = lambda x, y: ops.bitwise_invert(ops.equal(x, y))


@EXPANSIONS.of(ops.convert)
def _unless_unchanged(x: Node, *, dtype: Dtype) -> Node | None:
    return x if x.dtype == dtype else None


@RULES.of(ops.convert)
def _convert(builder: Builder, x: Value, *, dtype: Dtype) -> Permuted:
    if not is_float(x.dtype) or kind_of(dtype) not in "iu":
        return Permuted(builder.cast(x.name, dtype), x.layout)
    # We saturate, where ONNX leaves the result open.
    wide = float32 if x.dtype in HALVES else x.dtype
    name = x.name if wide == x.dtype else builder.cast(x.name, wide)
    lowest, highest = extremes(dtype)
    limit = wide.type(highest)
    limits = lowest, limit if int(limit) == highest else np.nextafter(limit, wide.type(0))
    name = builder("Where", builder("IsNaN", name), builder.constant(0, wide), name)
    name = builder("Clip", name, *[builder.constant(each, wide) for each in limits])
    return Permuted(builder.cast(name, dtype), x.layout)


@expands(ops.negative)
def _negative(x: Tensor) -> Tensor | None:
    return 0 - x if x.dtype == uint64 else None


@expands(ops.power)
def _power(x: Tensor, y: Tensor) -> Tensor | None:
    return (x.astype(int64) ** y.astype(int64)).astype(uint64) if x.dtype == uint64 else None


@expands(ops.chain)
def _chain(seed: Tensor, slope: Tensor) -> Tensor:
    return where(seed == 0, 0, seed * slope)


@expands(ops.trunc)
def _trunc(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), floor(x))


@expands(ops.expm1)
def _expm1(x: Tensor) -> Tensor:
    """This form cancels nothing near zero."""
    return tanh(x / 2) * (exp(x) + 1)


@expands(ops.log1p)
def _log1p(x: Tensor) -> Tensor:
    """The quotient corrects for the rounding of `1 + x`."""
    rounded = 1 + x
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


@expands(ops.log2)
def _log2(x: Tensor) -> Tensor:
    return log(x) / math.log(2)


@expands(ops.log10)
def _log10(x: Tensor) -> Tensor:
    return log(x) / math.log(10)


@expands(ops.atan2)
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    def direction(z: Tensor) -> Tensor:
        return where((z < 0) | (1 / z < 0), -1.0, 1.0).astype(z.dtype)

    slope = where(isinf(x) & isinf(y), 1, where((x == 0) & (y == 0), 0, abs(y / x)))
    return direction(y) * where(direction(x) < 0, math.pi - atan(slope), atan(slope))


@expands(ops.left_shift)
def _left_shift(x: Tensor, y: Tensor) -> Tensor | None:
    """ONNX shifts only unsigned integers."""
    return None if x.dtype == uint64 else (x.astype(uint64) << y.astype(uint64)).astype(x.dtype)


@expands(ops.right_shift)
def _right_shift(x: Tensor, y: Tensor) -> Tensor | None:
    if x.dtype == uint64:
        return None
    signs = 0 - (x < 0).astype(x.dtype)
    return ((x ^ signs).astype(uint64) >> y.astype(uint64)).astype(x.dtype) ^ signs


@RULES.of(ops.remainder)
def _remainder(builder: Builder, x: Value, y: Value) -> Permuted:
    if not is_float(x.dtype):
        return each("Mod", builder, x, _harmless(builder, y))
    (rest, layout), differ = _truncated_remainder(builder, x, y)
    return Permuted(
        builder("Where", differ, builder("Add", rest, builder.laid(y, layout)), rest), layout
    )


def _truncated_remainder(builder: Builder, x: Value, y: Value) -> tuple[Permuted, str]:
    """Return the remainder that has the sign of `x`, and where `y` has the other sign."""
    rest = each("Mod", builder, x, y, fmod=1)
    signs = builder(
        "Mul", builder("Sign", rest.name), builder("Sign", builder.laid(y, rest.layout))
    )
    return rest, builder("Less", signs, builder.constant(0, x.dtype))


@RULES.of(ops.floor_divide)
def _floor_divide(builder: Builder, x: Value, y: Value) -> Permuted:
    """A quotient that is rounded towards zero is one too high where the two remainders differ."""
    rest, layout = _remainder(builder, x, y)
    dividend, divisor = builder.laid(x, layout), builder.laid(y, layout)
    if is_float(x.dtype):
        (rest, _), differ = _truncated_remainder(builder, x, y)
        by_zero = builder("Equal", divisor, builder.constant(0, x.dtype))
        whole = builder("Where", by_zero, dividend, builder("Sub", dividend, rest))
        quotient = builder("Round", builder("Div", whole, divisor))
        return Permuted(builder("Sub", quotient, builder.cast(differ, x.dtype)), layout)
    harmless = builder.laid(_harmless(builder, y), layout)
    quotient = builder("Div", dividend, harmless)
    agree = builder("Equal", builder("Sub", dividend, builder("Mul", quotient, harmless)), rest)
    quotient = builder("Sub", quotient, builder.cast(builder("Not", agree), x.dtype))
    return Permuted(builder("Mul", quotient, builder("Div", divisor, harmless)), layout)


def _harmless(builder: Builder, y: Value) -> Value:
    """Replace 0 and -1, by which a runtime may crash, with 1, which gives the same remainder."""
    if y.number not in (None, 0, -1):
        return y
    one = builder.constant(1, y.dtype)
    if y.dtype == uint64:
        return Value(builder("Max", y.name, one), y.shape, y.dtype, y.layout)
    is_zero, is_minus_one = (
        builder("Equal", y.name, builder.constant(n, y.dtype)) for n in (0, -1)
    )
    replaced = builder("Where", builder("Or", is_zero, is_minus_one), one, y.name)
    return Value(replaced, y.shape, y.dtype, y.layout)
