"""Ops that combine the elements along some axes."""

import functools

from pullback._graph import ops
from pullback._graph.types import Shape
from pullback.onnx._export.builder import Builder, Laid, Value
from pullback.onnx._export.layers import reduced, without
from pullback.onnx._export.table import RULES, WIDENED

_REDUCTIONS = {ops.sum: "ReduceSum", ops.max: "ReduceMax", ops.min: "ReduceMin"}
_NORMALISATIONS = {ops.softmax: "Softmax", ops.log_softmax: "LogSoftmax"}


def _reduce(name: str, builder: Builder, x: Value, *, axes: Shape) -> Laid:
    return reduced(builder, name, x, axes)


def _normalise(name: str, builder: Builder, x: Value, *, axis: int) -> Laid:
    return Laid(builder(name, x.name, axis=x.layout.index(axis)), x.layout)


RULES.update({op: functools.partial(_reduce, name) for op, name in _REDUCTIONS.items()})
RULES.update({op: functools.partial(_normalise, name) for op, name in _NORMALISATIONS.items()})
WIDENED.update(_REDUCTIONS, _NORMALISATIONS, [ops.argmax])


@RULES.of(ops.argmax)
def _argmax(builder: Builder, x: Value, *, axis: int) -> Laid:
    positions = builder("ArgMax", x.name, axis=x.layout.index(axis), keepdims=0)
    return Laid(positions, without(x.layout, (axis,)))
