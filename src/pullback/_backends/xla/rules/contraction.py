"""Products. Their operands may be halves where the node's own dtype is float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.ops import Geometry
from pullback._graph.types import HALVES, Shape

rules = RuleTable()


def _precision(*operands: Array) -> lax.Precision | None:
    """Unless told otherwise, XLA rounds float32 to TF32 on a GPU, and to bfloat16 on a TPU."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return None if chosen or any(x.dtype in HALVES for x in operands) else lax.Precision.HIGHEST


@rules.of(ops.matmul)
def _matmul(x: Array, y: Array) -> Array:
    batch = tuple(range(x.ndim - 2))
    wide = jnp.float32 if x.dtype in HALVES else x.dtype
    axes = ((x.ndim - 1,), (y.ndim - 2,)), (batch, batch)
    return lax.dot_general(x, y, axes, _precision(x, y), wide)


@rules.of(ops.convolution)
def _convolution(x: Array, weight: Array, *, geometry: Geometry) -> Array:
    windows, last = geometry.windows, x.ndim - 1
    channels_last = (0, last, *range(1, last))
    layouts = lax.ConvDimensionNumbers(
        channels_last, (last, last - 1, *range(last - 1)), channels_last
    )
    # cuDNN gives halves for halves, though it adds them up in float32.
    return lax.conv_general_dilated(
        x,
        weight,
        [window.stride for window in windows],
        [(window.before, window.after) for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=layouts,
        feature_group_count=geometry.groups,
        precision=_precision(x, weight),
    )


# JAX writes these two in the form that XLA recognises as cuDNN's backward convolutions.
@rules.of(ops.convolution_input_gradient)
def _input_gradient(seed: Array, weight: Array, *, geometry: Geometry, shape: Shape) -> Array:
    return _transposed(lambda x: _convolution(x, weight, geometry=geometry), shape, seed)


@rules.of(ops.convolution_weight_gradient)
def _weight_gradient(x: Array, seed: Array, *, geometry: Geometry, shape: Shape) -> Array:
    gradient = _transposed(functools.partial(_convolution, x, geometry=geometry), shape, seed)
    # cuDNN's is a transpose. An update that is fused with that cannot be in place, and copies.
    flat: Array = lax.optimization_barrier(gradient.reshape(-1))
    return flat.reshape(shape)


def _transposed(linear: Callable[[Array], Array], shape: Shape, seed: Array) -> Array:
    gradient: Array = jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, seed.dtype))(seed)[0]
    return gradient
