import math

import numpy as np

from pullback._backends.reference.fourier import joined
from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.types import HALVES, Array, Dtype, float32

rules = RuleTable(
    {
        ops.identity: np.asarray,
        ops.without_derivative: np.asarray,
        ops.negative: np.negative,
        ops.absolute: np.absolute,
        ops.sign: np.sign,
        ops.sqrt: np.sqrt,
        ops.floor: np.floor,
        ops.ceil: np.ceil,
        ops.round: np.rint,
        ops.trunc: np.trunc,
        ops.exp: np.exp,
        ops.expm1: np.expm1,
        ops.log: np.log,
        ops.tanh: np.tanh,
        ops.erf: np.vectorize(math.erf, otypes=[float]),
        ops.sin: np.sin,
        ops.cos: np.cos,
        ops.tan: np.tan,
        ops.asin: np.arcsin,
        ops.acos: np.arccos,
        ops.atan: np.arctan,
        ops.sinh: np.sinh,
        ops.cosh: np.cosh,
        ops.asinh: np.arcsinh,
        ops.acosh: np.arccosh,
        ops.atanh: np.arctanh,
        ops.log2: np.log2,
        ops.log10: np.log10,
        ops.atan2: np.arctan2,
        ops.hypot: np.hypot,
        ops.logaddexp: np.logaddexp,
        ops.add: np.add,
        ops.subtract: np.subtract,
        ops.multiply: np.multiply,
        ops.divide: np.divide,
        ops.floor_divide: np.floor_divide,
        ops.remainder: np.remainder,
        ops.equal: np.equal,
        ops.not_equal: np.not_equal,
        ops.less: np.less,
        ops.less_equal: np.less_equal,
        ops.bitwise_invert: np.invert,
        ops.bitwise_and: np.bitwise_and,
        ops.bitwise_or: np.bitwise_or,
        ops.bitwise_xor: np.bitwise_xor,
        ops.left_shift: np.left_shift,
        ops.right_shift: np.right_shift,
        ops.where: np.where,
        ops.real: np.real,
        ops.imag: np.imag,
        ops.complex: joined,
        ops.bitcast: lambda x, dtype: x.view(dtype),
    }
)


# NumPy's own maximum and minimum choose between 0 and -0 differently on different processors.
@rules.of(ops.maximum)
def _maximum(x: Array, y: Array) -> Array:
    return np.where((x > y) | (x != x), x, y)


@rules.of(ops.minimum)
def _minimum(x: Array, y: Array) -> Array:
    return np.where((x < y) | (x != x), x, y)


@rules.of(ops.log1p)
def _log1p(x: Array) -> Array:
    """For complex numbers, NumPy's own adds the 1 first."""
    y = np.asarray(np.log1p(x))
    return np.where(abs(x) < 0.5, 2 * np.arctanh(x / (2 + x)), y) if x.dtype.kind == "c" else y


@rules.of(ops.power)
def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind in "fc":
        # With a single exponent NumPy takes short cuts, such as sqrt for 0.5, that differ at -inf.
        x, y = np.broadcast_arrays(x, y)
        return np.asarray(np.power(x.flatten(), y.flatten())).reshape(x.shape)
    whole = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, whole)


@rules.of(ops.chain)
def _chain(seed: Array, slope: Array) -> Array:
    return np.where(seed == 0, 0, seed * slope)


@rules.of(ops.convert)
def _convert(x: Array, *, dtype: Dtype) -> Array:
    converted = (x.astype(float32) if dtype in HALVES else x).astype(dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        converted = np.where(x <= float(limits.min), limits.min, converted)
        converted = np.where(x >= float(limits.max), limits.max, converted)
        return np.where(np.isnan(x), 0, converted)
    return converted


@rules.of(ops.threefry)
def _threefry(key: Array, counter: Array) -> Array:
    keys: list[Array] = [key.astype(np.uint32), (key >> 32).astype(np.uint32)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    low: Array = counter.astype(np.uint32) + keys[0]
    high: Array = (counter >> 32).astype(np.uint32) + keys[1]
    for block in range(1, 6):
        for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            low = low + high
            high = (high << bits | high >> (32 - bits)) ^ low
        low, high = low + keys[block % 3], high + keys[(block + 1) % 3] + block
    return np.asarray(high.astype(np.uint64) << 32 | low)
