"""Products, convolutions and linear algebra."""

import math

from pullback._graph import ops
from pullback._graph.ops import Geometry, linalg
from pullback._graph.types import Shape
from pullback._tensor.applying import apply
from pullback._tensor.padding import pad
from pullback._tensor.shape import moveaxis, permute_dims
from pullback._tensor.tensor import Tensor
from pullback.onnx._export.layers import convolution, transposed_convolution
from pullback.onnx._export.table import REFUSED, RULES, WIDENED, expands

RULES[ops.matmul] = lambda builder, x, y: builder("MatMul", x, y)
RULES[ops.convolution] = convolution
RULES[ops.convolution_input_gradient] = transposed_convolution
RULES[linalg.det] = lambda builder, x: builder("Det", x)
WIDENED.update([ops.matmul, ops.convolution, ops.convolution_input_gradient, linalg.det])
for _op in "cholesky cofactors eigh pinv qr slogdet solve svd".split():  # noqa: SIM905
    REFUSED[getattr(linalg, _op)] = "ONNX has no factorisations"
REFUSED[linalg.solve_triangular] = "ONNX has no solvers"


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
