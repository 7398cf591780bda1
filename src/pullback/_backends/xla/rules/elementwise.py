from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.types import Dtype, boolean, is_float, is_inexact

rules = RuleTable(
    {
        ops.negative: lax.neg,
        ops.absolute: jnp.abs,
        ops.sqrt: lax.sqrt,
        ops.floor: lax.floor,
        ops.ceil: lax.ceil,
        ops.round: jnp.rint,
        ops.trunc: jnp.trunc,
        ops.exp: lax.exp,
        ops.expm1: lax.expm1,
        ops.log: lax.log,
        ops.log1p: lax.log1p,
        ops.log10: jnp.log10,
        ops.erf: lax.erf,
        ops.sin: lax.sin,
        ops.cos: lax.cos,
        ops.tan: lax.tan,
        ops.asin: lax.asin,
        ops.acos: lax.acos,
        ops.atan: lax.atan,
        ops.atan2: jnp.atan2,
        ops.cosh: lax.cosh,
        ops.tanh: lax.tanh,
        ops.asinh: lax.asinh,
        ops.acosh: lax.acosh,
        ops.atanh: lax.atanh,
        ops.add: jnp.add,
        ops.subtract: jnp.subtract,
        ops.multiply: jnp.multiply,
        ops.maximum: jnp.maximum,
        ops.minimum: jnp.minimum,
        ops.equal: jnp.equal,
        ops.not_equal: jnp.not_equal,
        ops.less: jnp.less,
        ops.less_equal: jnp.less_equal,
        ops.bitwise_invert: jnp.invert,
        ops.bitwise_and: jnp.bitwise_and,
        ops.bitwise_or: jnp.bitwise_or,
        ops.bitwise_xor: jnp.bitwise_xor,
        ops.left_shift: jnp.left_shift,
        ops.right_shift: jnp.right_shift,
        ops.where: jnp.where,
        ops.real: lax.real,
        ops.imag: lax.imag,
        ops.complex: lambda *parts: lax.complex(*jnp.broadcast_arrays(*parts)),
        ops.bitcast: lambda x, dtype: x.view(dtype),
    }
)


@rules.of(ops.convert)
def _convert(x: Array, *, dtype: Dtype) -> Array:
    return x != 0 if dtype == boolean else lax.convert_element_type(x, dtype)


@rules.of(ops.sinh)
def _sinh(x: Array) -> Array:
    """For complex numbers, XLA's own subtracts two exponentials, and loses a small result."""
    if is_float(x.dtype):
        return lax.sinh(x)
    turned = lax.sin(lax.complex(-x.imag, x.real))
    return lax.complex(turned.imag, -turned.real)


@rules.of(ops.sign)
def _sign(x: Array) -> Array:
    return jnp.where(x == 0, jnp.zeros_like(x), lax.sign(x))


@rules.of(ops.log2)
def _log2(x: Array) -> Array:
    """JAX divides two logarithms, which leaves that of 8192 just short of 13."""
    mantissa, exponent = jnp.frexp(x)
    return jnp.where(mantissa == 0.5, (exponent - 1).astype(x.dtype), jnp.log2(x))


def _zero_for_zero(function: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return jnp.where(y == 0, jnp.zeros_like(x), function(x, y))


@rules.of(ops.divide)
def _divide(x: Array, y: Array) -> Array:
    """XLA would multiply by the reciprocal of a constant or a broadcast, and make 49 / 49 < 1."""
    return x / jnp.where(jnp.isnan(x), x, y)


@rules.of(ops.floor_divide)
def _floor_divide(x: Array, y: Array) -> Array:
    if not is_float(x.dtype):
        return _zero_for_zero(jnp.floor_divide, x, y)
    rest = jnp.fmod(x, y)
    whole = jnp.rint(_divide(x - rest, y)) - ((rest != 0) & ((rest < 0) != (y < 0)))
    return jnp.where(y == 0, _divide(x, y), jnp.copysign(whole, jnp.copysign(1, x) * y))


@rules.of(ops.remainder)
def _remainder(x: Array, y: Array) -> Array:
    if not is_float(x.dtype):
        return _zero_for_zero(jnp.remainder, x, y)
    return jnp.copysign(jnp.remainder(x, y), y)


@rules.of(ops.power)
def _power(x: Array, y: Array) -> Array:
    x, y = jnp.broadcast_arrays(x, y)
    if is_inexact(x.dtype):
        return lax.pow(x, y)

    # JAX's own integer power reads only six bits of the exponent.
    def square(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        product, base, bits = state
        return jnp.where(bits & 1, product * base, product), base * base, bits >> 1

    start = jnp.ones_like(x), x, jnp.where(y < 0, y & 1, y)
    whole: Array = lax.fori_loop(0, 8 * x.dtype.itemsize, square, start)[0]
    return jnp.where((y < 0) & (jnp.abs(x) != 1), jnp.zeros_like(x), whole)


@rules.of(ops.chain)
def _chain(seed: Array, slope: Array) -> Array:
    return jnp.where(seed == 0, jnp.zeros_like(seed), seed * slope)


@rules.of(ops.threefry)
def _threefry(key: Array, counter: Array) -> Array:
    """Written out in simple ops, the cipher takes XLA minutes to compile for a CPU."""
    words = [(x >> bits).astype(jnp.uint32) for x in (key, counter) for bits in (0, 32)]
    low, high = (x.astype(jnp.uint64) for x in threefry2x32_p.bind(*jnp.broadcast_arrays(*words)))
    joined: Array = low | high << 32
    return joined
