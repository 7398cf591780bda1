"""Ops on each element by itself. Their inputs share a dtype and broadcast together."""

import math

from pullback._base.errors import DtypeError
from pullback._graph.node import Node, Op
from pullback._graph.ops.requirements import (
    ANY,
    BITS,
    FLOATS,
    INTEGERS,
    NUMBERS,
    broadcast_shapes,
    require_dtype,
)
from pullback._graph.ops.shape import filled
from pullback._graph.types import Dtype, TensorType, boolean, uint64


def _unary(name: str, kinds: str, exact: bool = True, moves: bool = False) -> Op:
    def schema(x: TensorType) -> TensorType:
        require_dtype(name, kinds, x)
        return x

    return Op(name, schema, exact, moves=moves)


def _binary(name: str, kinds: str, gives: Dtype | None = None, exact: bool = True) -> Op:
    def schema(x: TensorType, y: TensorType) -> TensorType:
        require_dtype(name, kinds, x, y)
        shape = broadcast_shapes(name, x.shape, y.shape)
        return TensorType(shape, x.dtype if gives is None else gives)

    return Op(name, schema, exact)


def _where(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    if condition.dtype != boolean:
        raise DtypeError(f"where needs a boolean condition, but got {condition}.")
    require_dtype("where", ANY, x, y)
    return TensorType(broadcast_shapes("where", condition.shape, x.shape, y.shape), x.dtype)


def _convert(x: TensorType, *, dtype: Dtype) -> TensorType:
    return TensorType(x.shape, dtype)


def _bitcast(x: TensorType, *, dtype: Dtype) -> TensorType:
    if x.dtype.itemsize != dtype.itemsize or boolean in (x.dtype, dtype):
        raise DtypeError(f"bitcast cannot read {x} as {dtype}.")
    return TensorType(x.shape, dtype)


def _threefry(key: TensorType, counter: TensorType) -> TensorType:
    if key.dtype != uint64 or counter.dtype != uint64:
        raise DtypeError(f"threefry takes uint64, but got {key} and {counter}.")
    return TensorType(broadcast_shapes("threefry", key.shape, counter.shape), uint64)


identity = _unary("identity", ANY, moves=True)
without_derivative = _unary("without_derivative", ANY, moves=True)
negative = _unary("negative", NUMBERS)
absolute = _unary("absolute", NUMBERS)
sign = _unary("sign", NUMBERS)
sqrt = _unary("sqrt", FLOATS)
floor = _unary("floor", FLOATS)
ceil = _unary("ceil", FLOATS)
round = _unary("round", FLOATS)
trunc = _unary("trunc", FLOATS)
exp = _unary("exp", FLOATS, exact=False)
expm1 = _unary("expm1", FLOATS, exact=False)
log = _unary("log", FLOATS, exact=False)
log2 = _unary("log2", FLOATS, exact=False)
log10 = _unary("log10", FLOATS, exact=False)
log1p = _unary("log1p", FLOATS, exact=False)
tanh = _unary("tanh", FLOATS, exact=False)
erf = _unary("erf", FLOATS, exact=False)
sin = _unary("sin", FLOATS, exact=False)
cos = _unary("cos", FLOATS, exact=False)
tan = _unary("tan", FLOATS, exact=False)
asin = _unary("asin", FLOATS, exact=False)
acos = _unary("acos", FLOATS, exact=False)
atan = _unary("atan", FLOATS, exact=False)
sinh = _unary("sinh", FLOATS, exact=False)
cosh = _unary("cosh", FLOATS, exact=False)
asinh = _unary("asinh", FLOATS, exact=False)
acosh = _unary("acosh", FLOATS, exact=False)
atanh = _unary("atanh", FLOATS, exact=False)

add = _binary("add", NUMBERS)
subtract = _binary("subtract", NUMBERS)
multiply = _binary("multiply", NUMBERS)
divide = _binary("divide", FLOATS)
# An integer divided by zero is zero, and so is its remainder.
floor_divide = _binary("floor_divide", NUMBERS, exact=False)
remainder = _binary("remainder", NUMBERS, exact=False)
# An integer to a negative power is truncated towards zero.
power = _binary("power", NUMBERS, exact=False)
atan2 = _binary("atan2", FLOATS, exact=False)
hypot = _binary("hypot", FLOATS, exact=False)
logaddexp = _binary("logaddexp", FLOATS, exact=False)
maximum = _binary("maximum", ANY)
minimum = _binary("minimum", ANY)
# The chain rule's product of a cotangent and a slope: zero where the cotangent is zero, even if
# the slope is infinite or NaN. Written as a `where`, it would get second derivatives wrong.
chain = _binary("chain", FLOATS)

equal = _binary("equal", ANY, gives=boolean)
not_equal = _binary("not_equal", ANY, gives=boolean)
less = _binary("less", ANY, gives=boolean)
less_equal = _binary("less_equal", ANY, gives=boolean)

bitwise_invert = _unary("bitwise_invert", BITS)
bitwise_and = _binary("bitwise_and", BITS)
bitwise_or = _binary("bitwise_or", BITS)
bitwise_xor = _binary("bitwise_xor", BITS)
left_shift = _binary("left_shift", INTEGERS)
right_shift = _binary("right_shift", INTEGERS)

where = Op("where", _where, exact=True, moves=True)
# A float becomes an integer by truncation. It saturates, and NaN becomes zero.
convert = Op("convert", _convert, exact=True)
# The same bits, as another number of the same width.
bitcast = Op("bitcast", _bitcast, exact=True, moves=True)
# The Threefry-2x32 cipher with 20 rounds. The first word of each pair is the low half.
threefry = Op("threefry", _threefry, exact=True)


@hypot.decomposes
def _hypot(x: Node, y: Node) -> Node:
    x, y = absolute(x), absolute(y)
    zero, one, infinity = (filled(value, x.dtype) for value in (0, 1, math.inf))
    larger = maximum(x, y)
    ratio = where(equal(larger, zero), zero, divide(minimum(x, y), larger))
    length = multiply(larger, sqrt(add(one, multiply(ratio, ratio))))
    return where(bitwise_or(equal(x, infinity), equal(y, infinity)), infinity, length)


@logaddexp.decomposes
def _logaddexp(x: Node, y: Node) -> Node:
    larger = maximum(x, y)
    gap = where(equal(x, y), filled(0, x.dtype), subtract(minimum(x, y), larger))
    return add(larger, log1p(exp(gap)))
