"""Products, convolutions and linear algebra."""

import math
import operator

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.ops import Geometry, linalg
from pullback._graph.sizes import same, span, vary
from pullback._graph.types import Shape
from pullback._tensor.applying import apply
from pullback._tensor.padding import pad
from pullback._tensor.shape import moveaxis, permute_dims
from pullback._tensor.tensor import Tensor
from pullback.onnx._export.layers import are_fixed, convolution, transposed_convolution, unreached
from pullback.onnx._export.table import EXPANSIONS, REFUSED, RULES, WIDENED, expands

RULES[ops.matmul] = lambda builder, x, y: builder("MatMul", x, y)
RULES[ops.convolution] = convolution
RULES[ops.convolution_input_gradient] = transposed_convolution
RULES[linalg.det] = lambda builder, x: builder("Det", x)
WIDENED.update([ops.matmul, ops.convolution, ops.convolution_input_gradient, linalg.det])
for _op in "cholesky cofactors eig eigh pinv qr slogdet solve svd".split():  # noqa: SIM905
    REFUSED[getattr(linalg, _op)] = "ONNX has no factorisations"
REFUSED[linalg.solve_triangular] = "ONNX has no solvers"


@EXPANSIONS.of(ops.convolution)
def _unless_its_padding_varies(x: Node, weight: Node, *, geometry: Geometry) -> Node | None:
    if same(geometry, unpadded := _unpadded(geometry)) or are_fixed(geometry.windows):
        return None
    return ops.convolution(ops.window.padded(x, geometry.windows), weight, geometry=unpadded)


@EXPANSIONS.of(ops.convolution_input_gradient)
def _unless_its_margins_vary(
    seed: Node, weight: Node, *, geometry: Geometry, shape: Shape
) -> Node | None:
    extra = unreached(geometry.windows, seed.shape, shape)
    if not vary(*extra, *[size for window in geometry.windows for size in window[3:]]):
        return None
    inside, whole = ops.window.padding_of(shape, geometry.windows)
    reached = tuple(map(operator.sub, whole, (0, *extra, 0)))
    y = ops.convolution_input_gradient(seed, weight, geometry=_unpadded(geometry), shape=reached)
    y = ops.pad(y, ops.filled(0, y.dtype), ranges=tuple(map(span, reached)), shape=whole)
    return ops.slice(y, ranges=inside)


def _unpadded(geometry: Geometry) -> Geometry:
    return geometry._replace(windows=tuple(window.unpadded() for window in geometry.windows))


@expands(ops.convolution_weight_gradient)
def _weight_gradient(x: Tensor, seed: Tensor, *, geometry: Geometry, shape: Shape) -> Tensor:
    """For each group, the product of the input's patches with the seed."""
    windows, groups = geometry
    x = pad(x, [(0, 0), *[(each.before, each.after) for each in windows], (0, 0)])
    for number, window in enumerate(windows):
        x = apply(ops.windows, x, axis=1 + 2 * number, window=window.unpadded())
    rows, (*kernel, channels, filters) = math.prod(seed.shape[:-1]), shape
    x = moveaxis(x, range(2, x.ndim - 1, 2), range(-1 - len(kernel), -1))
    patches = x.reshape(rows, math.prod(kernel), groups, channels)
    seeds = moveaxis(seed.reshape(rows, groups, filters // groups), 1, 0)
    products = permute_dims(patches, (2, 1, 3, 0)) @ seeds[:, None]
    return moveaxis(products, 0, 2).reshape(shape)
