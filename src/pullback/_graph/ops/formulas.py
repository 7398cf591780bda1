"""Nodes with Python's operators, so that a long decomposition reads like its mathematics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from pullback._graph.node import Node, Op
from pullback._graph.ops import elementwise
from pullback._graph.ops.shape import filled

Number: TypeAlias = "Formula | float"


def _nodes(*numbers: Number) -> list[Node]:
    """A Python number takes the dtype of the last formula beside it."""
    dtype = [x.node.dtype for x in numbers if isinstance(x, Formula)][-1]
    with np.errstate(over="ignore"):
        return [x.node if isinstance(x, Formula) else filled(x, dtype) for x in numbers]


def _function(op: Op) -> Callable[..., Formula]:
    return lambda *numbers: Formula(op(*_nodes(*numbers)))


def _operator(op: Op) -> tuple[Callable[[Formula, Number], Formula], ...]:
    function = _function(op)
    return function, lambda x, y: function(y, x)


class Formula:
    """Real floats or booleans, element by element."""

    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __radd__ = _operator(elementwise.add)
    __sub__, __rsub__ = _operator(elementwise.subtract)
    __mul__, __rmul__ = _operator(elementwise.multiply)
    __truediv__, __rtruediv__ = _operator(elementwise.divide)
    __lt__, __gt__ = _operator(elementwise.less)
    __le__, __ge__ = _operator(elementwise.less_equal)
    __and__ = _operator(elementwise.bitwise_and)[0]
    __or__ = _operator(elementwise.bitwise_or)[0]
    equals = _operator(elementwise.equal)[0]

    def __neg__(self) -> Formula:
        return Formula(elementwise.negative(self.node))

    def __abs__(self) -> Formula:
        return Formula(elementwise.absolute(self.node))

    def __invert__(self) -> Formula:
        return Formula(elementwise.bitwise_invert(self.node))

    @property
    def is_double(self) -> bool:
        return self.node.dtype.itemsize == 8


sqrt, exp, expm1 = map(_function, (elementwise.sqrt, elementwise.exp, elementwise.expm1))
log, log1p, erf = map(_function, (elementwise.log, elementwise.log1p, elementwise.erf))
sin, cos, tan = map(_function, (elementwise.sin, elementwise.cos, elementwise.tan))
sinh, cosh, asinh = map(_function, (elementwise.sinh, elementwise.cosh, elementwise.asinh))
atan2, hypot, nearest = map(_function, (elementwise.atan2, elementwise.hypot, elementwise.round))
maximum, minimum = map(_function, (elementwise.maximum, elementwise.minimum))


def where(condition: Formula, x: Number, y: Number) -> Formula:
    return Formula(elementwise.where(condition.node, *_nodes(x, y)))


def negated_by(sign: Formula, x: Formula) -> Formula:
    """Return `-x` where `sign` is negative or -0, and elsewhere `x`."""
    return where((sign < 0) | (1 / sign < 0), -x, x)


def polynomial(x: Formula, coefficients: Sequence[float]) -> Formula:
    """The first coefficient is the constant."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total
