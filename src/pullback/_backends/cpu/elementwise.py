"""The instructions for each elementwise op, as `rule(code, *values)`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._backends.cpu import angles, halves, polynomials, powers
from pullback._backends.cpu.code import Code, Value, Variable
from pullback._backends.cpu.terms import Term
from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.sizes import is_size
from pullback._graph.types import HALVES, uint32, uint64

_Rule = Callable[..., Value]

# Each function has the name of its op, and takes about so many cycles for one vector.
_TRANSCENDENTAL = {
    polynomials: {
        **dict.fromkeys([ops.exp, ops.log, ops.tanh, ops.erf], 20),
        **dict.fromkeys([ops.expm1, ops.log1p, ops.sinh, ops.cosh], 30),
        **dict.fromkeys([ops.asinh, ops.acosh, ops.atanh], 50),
    },
    angles: {
        **dict.fromkeys([ops.sin, ops.cos], 30),
        **dict.fromkeys([ops.tan, ops.asin, ops.acos, ops.atan, ops.atan2], 50),
    },
    powers: dict.fromkeys([ops.log2, ops.log10], 50),
}


def _chain(code: Code, seed: Value, slope: Value) -> Value:
    """LLVM hoists the test of a vector out of a loop, but it repeats that of a number."""
    seed, slope = code.alike(seed, slope)
    return code.select(seed.equals(0), 0, seed * slope)


def _plain(function: Callable[..., Any]) -> _Rule:
    return lambda code, *values: function(*values)


def _intrinsic(name: str) -> _Rule:
    return lambda code, x: code.intrinsic(name, x)


rules = RuleTable(
    {
        ops.identity: _plain(lambda x: x),
        ops.without_derivative: _plain(lambda x: x),
        ops.negative: _plain(operator.neg),
        ops.add: _plain(operator.add),
        ops.subtract: _plain(operator.sub),
        ops.multiply: _plain(operator.mul),
        ops.divide: _plain(operator.truediv),
        ops.equal: _plain(Value.equals),
        ops.not_equal: _plain(Value.differs),
        ops.less: _plain(operator.lt),
        ops.less_equal: _plain(operator.le),
        ops.bitwise_invert: _plain(operator.invert),
        ops.bitwise_and: _plain(operator.and_),
        ops.bitwise_or: _plain(operator.or_),
        ops.bitwise_xor: _plain(operator.xor),
        ops.sqrt: _intrinsic("sqrt"),
        ops.floor: _intrinsic("floor"),
        ops.ceil: _intrinsic("ceil"),
        ops.round: _intrinsic("rint"),
        ops.trunc: _intrinsic("trunc"),
        **{op: getattr(file, op.name) for file, its in _TRANSCENDENTAL.items() for op in its},
        ops.where: Code.select,
        ops.convert: halves.convert,
        ops.bitcast: Code.reinterpret,
        ops.maximum: lambda code, x, y: code.select((x > y) | x.differs(x), x, y),
        ops.minimum: lambda code, x, y: code.select((x < y) | x.differs(x), x, y),
        ops.chain: _chain,
        ops.floor_divide: lambda code, x, y: _floor_division(code, x, y)[0],
        ops.remainder: lambda code, x, y: _floor_division(code, x, y)[1],
    }
)

# Rough cycles for one vector. Every other op takes about one.
_COSTS = {
    **dict.fromkeys([ops.parameter, ops.constant, ops.iota], 0),
    **dict.fromkeys([ops.divide, ops.sqrt, ops.gather], 8),
    **dict.fromkeys([ops.threefry, ops.floor_divide, ops.remainder, ops.power], 80),
    **{op: cycles for its in _TRANSCENDENTAL.values() for op, cycles in its.items()},
}
_ROUNDING = 6  # To a 16-bit float.


def cost(term: Term) -> int:
    is_rounding = term.op is ops.convert and term.dtype in HALVES
    return _ROUNDING if is_rounding else _COSTS.get(term.op, 1)


def compute(code: Code, term: Term, inputs: list[Value]) -> Value:
    if term.op is ops.constant and is_size(term.detail):
        bits = code.constant(term.detail, np.dtype(f"i{term.dtype.itemsize}"))
        return bits.differs(0) if term.dtype.kind == "b" else code.reinterpret(bits, term.dtype)
    if term.op is ops.constant:
        return code.constant(np.frombuffer(term.detail, term.dtype)[0], term.dtype)
    dtype = [term.dtype] if term.op in (ops.convert, ops.bitcast) else []
    value: Value = rules[term.op](code, *inputs, *dtype)
    return value


@rules.of(ops.absolute)
def _absolute(code: Code, x: Value) -> Value:
    return code.intrinsic("fabs", x) if x.dtype.kind == "f" else code.select(x < 0, -x, x)


@rules.of(ops.sign)
def _sign(code: Code, x: Value) -> Value:
    return code.select(x > 0, 1, code.select(x < 0, -1, code.select(x.equals(0), 0, x)))


@rules.of(ops.left_shift)
def _left_shift(code: Code, x: Value, bits: Value) -> Value:
    return code.select(_is_shift(bits), x << bits, 0)


@rules.of(ops.right_shift)
def _right_shift(code: Code, x: Value, bits: Value) -> Value:
    return code.select(_is_shift(bits), x >> bits, x >> (8 * x.dtype.itemsize - 1) >> 1)


def _is_shift(bits: Value) -> Value:
    return (bits >= 0) & (bits < 8 * bits.dtype.itemsize)


@rules.of(ops.power)
def _power(code: Code, x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return powers.power(code, x, y)
    result, square, bits = map(Variable, code.alike(1, x, code.select(y < 0, y & 1, y)))
    with code.loop(0, 8 * x.dtype.itemsize):
        result.set(
            code.select((bits.get() & 1).differs(0), result.get() * square.get(), result.get())
        )
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return code.select((y < 0) & _absolute(code, x).differs(1), 0, result.get())


def _floor_division(code: Code, x: Value, y: Value) -> tuple[Value, Value]:
    """Return Python's `divmod`, with NumPy's answers where Python would raise."""
    if x.dtype.kind == "f":
        rest = code.library("fmod", x, y)
        quotient = (x - rest) / y
    else:
        # Dividing by zero, or the lowest integer by -1, would end the process.
        negates = y.equals(-1) & (y < 0)
        divisor = code.select(y.equals(0) | negates, 1, y)
        quotient, rest = code.select(negates, -x, x / divisor), x % divisor
    is_above = rest.differs(0) & (rest < 0).differs(y < 0)
    quotient, rest = (
        code.select(is_above, quotient - 1, quotient),
        code.select(is_above, rest + y, rest),
    )
    if x.dtype.kind != "f":
        return code.select(y.equals(0), 0, quotient), rest
    whole = code.intrinsic("floor", quotient)
    whole = code.select(quotient - whole > 0.5, whole + 1, whole)
    whole = code.select(quotient.equals(0), code.intrinsic("copysign", 0, x / y), whole)
    rest = code.select(rest.equals(0), code.intrinsic("copysign", 0, y), rest)
    return code.select(y.equals(0), x / y, whole), rest


@rules.of(ops.threefry)
def _threefry(code: Code, key: Value, counter: Value) -> Value:
    keys = [code.convert(key, uint32), code.convert(key >> 32, uint32)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    low, high = (
        code.convert(counter, uint32) + keys[0],
        code.convert(counter >> 32, uint32) + keys[1],
    )
    for block in range(1, 6):
        for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            low = low + high
            high = code.intrinsic("fshl", high, high, bits) ^ low
        low, high = low + keys[block % 3], high + (keys[(block + 1) % 3] + block)
    return code.convert(high, uint64) << 32 | code.convert(low, uint64)
