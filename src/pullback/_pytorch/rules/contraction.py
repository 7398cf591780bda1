"""Products, convolutions and linear algebra."""

from typing import Any

from pullback import linalg
from pullback._graph import ops
from pullback._graph.ops import Geometry
from pullback._graph.types import boolean
from pullback._importing.windows import transposed_convolution
from pullback._pytorch.rules.window import each_axis, on_images, windows_of
from pullback._pytorch.table import Ints, converts
from pullback._tensor.applying import apply
from pullback._tensor.creation import arange, eye, promote
from pullback._tensor.einsum import einsum
from pullback._tensor.elementwise import conj, where
from pullback._tensor.ordering import searchsorted
from pullback._tensor.patterns import tril
from pullback._tensor.shape import moveaxis
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import without_derivative

converts("mm bmm matmul mv dot")(lambda x, y: x @ y)
converts("einsum")(lambda equation, tensors, path=None: einsum(equation.replace(" ", ""), *tensors))


@converts("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.T if bias is None else x @ weight.T + bias


@converts("addmm baddbmm addmv")
def _added_product(
    bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = x @ y if alpha == 1 else x @ y * alpha
    return product + (bias if beta == 1 else bias * beta) if beta else product


@converts("bilinear")
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = einsum("...i,oij,...j->...o", x, weight, y)
    return product if bias is None else product + bias


@converts(
    "_grouped_mm transformers.grouped_mm_fallback",
    only_if=lambda x, weight, *_: (x.ndim, weight.ndim) == (2, 3),
)
def _by_experts(x: Tensor, weight: Tensor, offs: Tensor, *unused: None) -> Tensor:
    """The rows up to each offset have a matrix of their own.

    Every expert takes all the rows, so that no shape depends on the routing.
    """
    experts = searchsorted(offs, arange(x.shape[0], dtype=offs.dtype), side="right")
    is_own = (arange(len(weight))[:, None] == experts)[..., None]
    return where(is_own, x @ weight, 0).sum(0)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    windows = windows_of(weight.ndim - 2, weight.shape[2:], stride, padding, dilation)
    operands = promote(x, moveaxis(weight, (0, 1), (-1, -2)))
    y = apply(ops.convolution, *operands, geometry=Geometry(windows, groups))
    return y if bias is None else y + bias


def _transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    rank, (x, weight) = weight.ndim - 2, promote(x, weight)
    geometry = Geometry(windows_of(rank, weight.shape[2:], stride, 0, dilation), groups)
    crops = [(width, width) for width in each_axis(padding, rank)]
    y = transposed_convolution(x, weight, geometry, crops, each_axis(output_padding, rank))
    return y if bias is None else y + bias


for _rank in (1, 2, 3):
    on_images(f"conv{_rank}d conv{_rank}d.padding", _rank)(_convolution)
    on_images(f"conv_transpose{_rank}d" + ".input" * (_rank > 1), _rank)(_transposed)


@on_images("convolution")
def _either(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    if transposed:
        return _transposed(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolution(x, weight, bias, stride, padding, dilation, groups)


converts("linalg_inv inverse")(lambda x: linalg.inv(x))
converts("linalg_det det")(lambda x: linalg.det(x))
converts("linalg_slogdet slogdet")(lambda x: list(linalg.slogdet(x)))
converts("linalg_cholesky")(lambda x, upper=False: linalg.cholesky(x, upper=upper))
converts("linalg_cross")(lambda x, y, dim=-1: linalg.cross(x, y, axis=dim))
converts("linalg_qr", only_if=lambda x, mode="reduced": mode != "r")(
    lambda x, mode="reduced": list(linalg.qr(x, mode=mode))
)
converts("linalg_matrix_exp matrix_exp")(lambda x: linalg.expm(x))
converts("linalg_svdvals")(lambda x, driver=None: linalg.svdvals(x))


@converts("linalg_svd")
def _svd(x: Tensor, full_matrices: bool = True, *, driver: None = None) -> list[Tensor]:
    return list(linalg.svd(x, full_matrices=full_matrices))


@converts("linalg_eigh")
def _eigh(x: Tensor, triangle: str = "L") -> list[Tensor]:
    lower = tril(x if triangle == "L" else conj(x.mT))
    read = lower + conj(tril(lower, k=-1).mT)
    # PyTorch reads one triangle, but gives a symmetric gradient.
    symmetric = (x + conj(x.mT)) / 2
    return list(linalg.eigh(without_derivative(read - symmetric) + symmetric))


@converts("linalg_solve_triangular")
def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = where(eye(a.shape[-1], dtype=boolean), 1, a) if unitriangular else a
    if left:
        return linalg.solve_triangular(a, b, upper=upper)
    return linalg.solve_triangular(a.mT, b.mT, upper=not upper).mT


@converts("linalg_solve")
def _solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        return linalg.solve(a.mT, b.mT).mT
    return linalg.solve(a, b[..., None])[..., 0] if b.shape == a.shape[:-1] else linalg.solve(a, b)
