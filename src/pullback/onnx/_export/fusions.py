"""Layers that are several ops here and one in ONNX. Each is recognised at its last op."""

import math
from typing import Any

from pullback._graph import ops
from pullback._graph.node import Op
from pullback._graph.ops import Window, composite
from pullback._graph.sizes import same
from pullback._graph.types import Shape, float16, float32
from pullback.onnx._export.builder import Builder, Permuted, Value
from pullback.onnx._export.layers import (
    are_fixed,
    channels_first,
    convolution,
    layer_norm,
    reduced,
    transposed_convolution,
    window_attributes,
)

# Runtimes have the fused ops for these, where they lack some for float64.
_USUAL = (float16, float32)


def fused(
    builder: Builder, op: Op, inputs: list[Value], attributes: dict[str, Any]
) -> str | Permuted | None:
    if not inputs or inputs[-1].dtype not in _USUAL:
        return None
    match op:
        case ops.where:
            return _activation(builder, *inputs)
        case ops.add:
            return _with_bias(builder, *inputs) or _with_bias(builder, *inputs[::-1])
        case ops.multiply:
            return _with_scale(builder, *inputs)
        case ops.divide:
            return _mean(builder, *inputs)
        case ops.sum:
            return _sum_pool(builder, *inputs, **attributes)
        case ops.reshape:
            return _product_of_rows(builder, *inputs, **attributes)
    return None


def _activation(builder: Builder, condition: Value, yes: Value, no: Value) -> Permuted | None:
    match condition, no:
        case Value(ops.less_equal, [x, Value(number=0, shape=())]), _ if x is no and _is(yes, 0):
            return Permuted(builder("Relu", x.name), x.layout)
        case (
            Value(ops.less, [Value(number=0, shape=()), x]),
            Value(ops.multiply, [y, Value(number=float() as alpha, shape=())]),
        ) if x is yes is y:
            return Permuted(builder("LeakyRelu", x.name, alpha=alpha), x.layout)
    return None


def _is(x: Value, number: Any) -> bool:
    return not x.shape and x.number is not None and x.number == number


def _with_bias(builder: Builder, y: Value, bias: Value) -> str | Permuted | None:
    if y.is_shared or not bias.shape or not same(y.shape[-bias.rank :], bias.shape):
        return None
    match y, bias.rank:
        case Value(ops.convolution, [x, weight]), 1:
            return convolution(builder, x, weight, bias, **y.attributes)
        case Value(ops.convolution_input_gradient, [x, weight]), 1:
            return transposed_convolution(builder, x, weight, bias, **y.attributes)
        case Value(ops.matmul, [x, weight]), 1 if y.rank == 2:
            return builder("Gemm", x, weight.name, bias, transB=weight.layout[0])
        case Value(ops.multiply, [z, scale]), _ if same(scale.shape, bias.shape):
            return _with_scale(builder, z, scale, bias) or _batch_norm(builder, z, scale, bias)
    return None


def _with_scale(builder: Builder, y: Value, scale: Value, *bias: Value) -> str | None:
    match y:
        case Value(composite.normalize, [x], attributes={"axes": axes}, is_shared=False):
            if same(scale.shape, x.shape[axes[0] :]):
                return layer_norm(builder, x, scale, *bias, axes=axes, eps=y.attributes["eps"])
    return None


def _batch_norm(builder: Builder, centred: Value, factor: Value, bias: Value) -> Permuted | None:
    match centred, factor:
        case (
            Value(ops.subtract, [x, mean]),
            Value(ops.divide, [scale, Value(ops.sqrt, [Value(ops.add, [variance, eps])])]),
        ) if x.rank > 1 and not eps.shape and eps.number is not None:
            if all(same(each.shape, x.shape[-1:]) for each in (mean, variance, scale)):
                inputs = builder.laid(x, layout := channels_first(x)), scale, bias, mean, variance
                return Permuted(builder("BatchNormalization", *inputs, epsilon=eps.number), layout)
    return None


def _mean(builder: Builder, total: Value, count: Value) -> Permuted | None:
    if total.op is not ops.sum:
        return None
    [x], axes = total.inputs, total.attributes["axes"]
    number = count.attributes["value"] if count.op is ops.size else count.number
    if count.shape or same(number, 0) or not same(number, math.prod(x.shape[n] for n in axes)):
        return None
    return _average_pool(builder, x, axes) or reduced(builder, "ReduceMean", x, axes)


def _sum_pool(builder: Builder, patches: Value, *, axes: Shape) -> Permuted | None:
    if (means := _average_pool(builder, patches, axes)) is None:
        return None
    count = builder.constant(math.prod(patches.shape[axis] for axis in axes), patches.dtype)
    return Permuted(builder("Mul", means.name, count), means.layout)


def _average_pool(builder: Builder, patches: Value, axes: Shape) -> Permuted | None:
    x, windows = patches, list[Window]()
    for axis in reversed(axes):
        if x.op is ops.windows and x.attributes["axis"] == axis - 1:
            x, windows = x.inputs[0], [x.attributes["window"], *windows]
    if (
        axes != tuple(range(2, patches.rank - 1, 2))
        or not 0 < len(axes) == len(windows) == x.rank - 2 <= 3
        or not are_fixed(windows)
    ):
        return None
    image = builder.laid(x, layout := channels_first(x))
    return Permuted(builder("AveragePool", image, **window_attributes(windows)), layout)


def _product_of_rows(builder: Builder, y: Value, *, shape: Any) -> str | None:
    """Our matmul joins the leading axes of its input into one, which ONNX's does not need."""
    match y:
        case Value(ops.matmul, [Value(ops.reshape, [x]) as rows, weight], is_shared=False):
            if (
                y.rank == 2
                and same((*shape[:-1], rows.shape[1]), x.shape)
                and same(shape[-1:], y.shape[1:])
            ):
                return builder("MatMul", x, weight)
    return None
