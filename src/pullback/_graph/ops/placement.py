"""Ops that say where a value lives. To every back end they are the identity."""

from pullback._graph.node import Node, op_with
from pullback._graph.types import TensorType


@op_with(moves=True)
def to_device(x: TensorType, *, device: str) -> TensorType:
    """`x` on a device."""
    return x


@op_with(moves=True)
def beside(x: TensorType, other: TensorType) -> TensorType:
    """`x`, placed as `other` is. The value of `other` is not used."""
    return x


@to_device.decomposes
@beside.decomposes
def _unplaced(x: Node, *other: Node, **attributes: str) -> Node:
    return x
