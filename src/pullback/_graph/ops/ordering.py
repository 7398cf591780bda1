"""Ops that follow the order along an axis: sorts and running totals."""

from pullback._graph.node import Op
from pullback._graph.ops.requirements import NUMBERS, require_axes, require_dtype
from pullback._graph.types import TensorType, int64


def _argsort(x: TensorType, *, axis: int) -> TensorType:
    require_axes("argsort", x, [axis])
    return TensorType(x.shape, int64)


def _running(name: str) -> Op:
    def schema(x: TensorType, *, axis: int) -> TensorType:
        require_dtype(name, NUMBERS, x)
        require_axes(name, x, [axis])
        return x

    return Op(name, schema, on_host=True)


# The positions in ascending order. Equal elements keep their order, -0 equals 0, and NaN is last.
argsort = Op("argsort", _argsort, on_host=True)
# Each total includes its own element.
cumulative_sum = _running("cumulative_sum")
cumulative_prod = _running("cumulative_prod")
