"""Ops on each element by itself. Their inputs share a dtype and broadcast together."""

import math

from pullback._base.errors import DtypeError
from pullback._graph.node import Node, Op
from pullback._graph.ops.requirements import (
    ANY,
    ARITHMETIC,
    BITS,
    COMPLEX,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    ORDERED,
    broadcast_shapes,
    require_dtype,
)
from pullback._graph.ops.shape import filled
from pullback._graph.types import (
    HALVES,
    Dtype,
    TensorType,
    boolean,
    complex_dtype,
    is_complex,
    real_dtype,
    uint64,
)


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
    if is_complex(x.dtype) and dtype.kind not in "bc":
        raise DtypeError(
            f"Converting {x} to {dtype} would drop the imaginary part.",
            hint="Take pb.real, pb.imag or pb.abs of it first.",
        )
    return TensorType(x.shape, dtype)


def _part(name: str) -> Op:
    def schema(z: TensorType) -> TensorType:
        require_dtype(name, COMPLEX, z)
        return TensorType(z.shape, real_dtype(z.dtype))

    return Op(name, schema, exact=True)


def _complex(real: TensorType, imag: TensorType) -> TensorType:
    require_dtype("complex", FLOATS, real, imag)
    if real.dtype in HALVES:
        raise DtypeError(f"complex takes float32 or float64, but got {real}.")
    shape = broadcast_shapes("complex", real.shape, imag.shape)
    return TensorType(shape, complex_dtype(real.dtype))


def _bitcast(x: TensorType, *, dtype: Dtype) -> TensorType:
    if x.dtype.itemsize != dtype.itemsize or {x.dtype.kind, dtype.kind} & {"b", "c"}:
        raise DtypeError(f"bitcast cannot read {x} as {dtype}.")
    return TensorType(x.shape, dtype)


def _threefry(key: TensorType, counter: TensorType) -> TensorType:
    if key.dtype != uint64 or counter.dtype != uint64:
        raise DtypeError(f"threefry takes uint64, but got {key} and {counter}.")
    return TensorType(broadcast_shapes("threefry", key.shape, counter.shape), uint64)


identity = _unary("identity", ANY, moves=True)
without_derivative = _unary("without_derivative", ANY, moves=True)
negative = _unary("negative", ARITHMETIC)
absolute = _unary("absolute", NUMBERS)
sign = _unary("sign", NUMBERS)
sqrt = _unary("sqrt", INEXACT)
floor = _unary("floor", FLOATS)
ceil = _unary("ceil", FLOATS)
round = _unary("round", FLOATS)
trunc = _unary("trunc", FLOATS)
exp = _unary("exp", INEXACT, exact=False)
expm1 = _unary("expm1", INEXACT, exact=False)
log = _unary("log", INEXACT, exact=False)
log2 = _unary("log2", FLOATS, exact=False)
log10 = _unary("log10", FLOATS, exact=False)
log1p = _unary("log1p", INEXACT, exact=False)
tanh = _unary("tanh", INEXACT, exact=False)
erf = _unary("erf", FLOATS, exact=False)
sin = _unary("sin", INEXACT, exact=False)
cos = _unary("cos", INEXACT, exact=False)
tan = _unary("tan", INEXACT, exact=False)
asin = _unary("asin", INEXACT, exact=False)
acos = _unary("acos", INEXACT, exact=False)
atan = _unary("atan", INEXACT, exact=False)
sinh = _unary("sinh", INEXACT, exact=False)
cosh = _unary("cosh", INEXACT, exact=False)
asinh = _unary("asinh", INEXACT, exact=False)
acosh = _unary("acosh", INEXACT, exact=False)
atanh = _unary("atanh", INEXACT, exact=False)

add = _binary("add", ARITHMETIC)
subtract = _binary("subtract", ARITHMETIC)
multiply = _binary("multiply", ARITHMETIC)
divide = _binary("divide", INEXACT)
# An integer divided by zero is zero, and so is its remainder.
floor_divide = _binary("floor_divide", NUMBERS, exact=False)
remainder = _binary("remainder", NUMBERS, exact=False)
# An integer to a negative power is truncated towards zero.
power = _binary("power", ARITHMETIC, exact=False)
atan2 = _binary("atan2", FLOATS, exact=False)
hypot = _binary("hypot", FLOATS, exact=False)
logaddexp = _binary("logaddexp", FLOATS, exact=False)
maximum = _binary("maximum", ORDERED)
minimum = _binary("minimum", ORDERED)
# The chain rule's product of a cotangent and a slope: zero where the cotangent is zero, even if
# the slope is infinite or NaN. Written as a `where`, it would get second derivatives wrong.
chain = _binary("chain", INEXACT)

equal = _binary("equal", ANY, gives=boolean)
not_equal = _binary("not_equal", ANY, gives=boolean)
less = _binary("less", ORDERED, gives=boolean)
less_equal = _binary("less_equal", ORDERED, gives=boolean)

bitwise_invert = _unary("bitwise_invert", BITS)
bitwise_and = _binary("bitwise_and", BITS)
bitwise_or = _binary("bitwise_or", BITS)
bitwise_xor = _binary("bitwise_xor", BITS)
left_shift = _binary("left_shift", INTEGERS)
right_shift = _binary("right_shift", INTEGERS)

real, imag = _part("real"), _part("imag")
complex = Op("complex", _complex, exact=True)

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
