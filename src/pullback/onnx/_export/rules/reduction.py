"""Ops that combine the elements along some axes."""

import functools

from pullback._graph import ops
from pullback._graph.types import Shape
from pullback.onnx._export.builder import Builder, Permuted, Value
from pullback.onnx._export.layers import reduced, without
from pullback.onnx._export.table import RULES, WIDENED

_REDUCTIONS = {ops.sum: "ReduceSum", ops.max: "ReduceMax", ops.min: "ReduceMin"}
_NORMALISATIONS = {ops.softmax: "Softmax", ops.log_softmax: "LogSoftmax"}


def _reduce(name: str, builder: Builder, x: Value, *, axes: Shape) -> Permuted:
    return reduced(builder, name, x, axes)


def _normalise(name: str, builder: Builder, x: Value, *, axis: int) -> Permuted:
    return Permuted(builder(name, x.name, axis=x.layout.index(axis)), x.layout)


RULES.update({op: functools.partial(_reduce, name) for op, name in _REDUCTIONS.items()})
RULES.update({op: functools.partial(_normalise, name) for op, name in _NORMALISATIONS.items()})
WIDENED.update(_REDUCTIONS, _NORMALISATIONS, [ops.argmax])


@RULES.of(ops.argmax)
def _argmax(builder: Builder, x: Value, *, axis: int) -> Permuted:
    positions = builder("ArgMax", x.name, axis=x.layout.index(axis), keepdims=0)
    return Permuted(positions, without(x.layout, (axis,)))
