"""Pullback: ordinary, mutable Python, run as one compiled program for each training step.

This module is a namespace of the Array API standard, version 2025.12. A function that has no
description here does what the standard says. `Tensor` describes when work runs and how tensors
differ from NumPy's arrays, `result_type` describes the dtypes, and `device` describes devices.

Write `import pullback as pb`. A star import would hide built-ins such as `print` and `sum`.

## Special functions

These are formulas that fuse with the ops around them, and are the same on every device. Their
errors are given in epsilons of the dtype, as tested against mpmath in float32 and float64.

- `lgamma` is within 8 of its value. For negative `x`, it is within 16 of its value or of 1, and at
  a pole it is infinite.
- `digamma` is within 16 of its value or of 1. It is `-inf` at 0, and NaN at the other poles.
- `erfc` and `erfinv` are within 6 of their value, in the tails too.

## Complex numbers

Make complex tensors with `x + 1j * y` or `astype`. A Python complex number takes the precision of
the float tensor that it meets, or else that of the default float. Branch cuts are NumPy's. `vecdot`
conjugates its first operand, while `@`, `einsum` and `.mT` do not conjugate. Where an input or a
result is infinite, a part may be NaN where it would not be in C.

Converting a complex tensor to a real dtype is an error, and so is anything that needs an order,
such as `<`, `max`, `sort` or `relu`. The special functions take only real numbers. Of the losses,
only `mse_loss` and `l1_loss` take complex ones.

The gradient of a complex argument has the gradients of its real and imaginary parts as its own two
parts. A Python complex number that is differentiated becomes `complex128`. Optimizers treat the
parts as two real parameters, and `Muon` takes them only with `orthogonalize=False`.
"""

import importlib.util
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from pullback import data, nn, optim, random, train
from pullback._base import habits, settings
from pullback._base.counters import counters
from pullback._base.errors import DtypeError, PullbackError, PullbackWarning, ShapeError
from pullback._graph.types import (
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from pullback._graph.types import boolean as bool
from pullback._pytorch.entry import from_torch
from pullback._runtime.context import eager
from pullback._runtime.pending import barrier
from pullback._runtime.profile import profile
from pullback._tensor.contraction import matmul, vecdot
from pullback._tensor.creation import (
    arange,
    asarray,
    astype,
    empty,
    empty_like,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from pullback._tensor.cumulative import cumulative_prod, cumulative_sum, prod
from pullback._tensor.devices import device, to_device
from pullback._tensor.dtypes import set_default_float
from pullback._tensor.einsum import einsum, tensordot
from pullback._tensor.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    conj,
    cos,
    cosh,
    digamma,
    divide,
    equal,
    erf,
    erfc,
    erfinv,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    imag,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    lgamma,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    pow,
    real,
    reciprocal,
    remainder,
    round,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from pullback._tensor.float_bits import copysign, nextafter, signbit
from pullback._tensor.indexing import nonzero, take, take_along_axis
from pullback._tensor.inspection import (
    __array_api_version__,
    __array_namespace_info__,
    can_cast,
    finfo,
    iinfo,
    isdtype,
    result_type,
)
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.numerics import allclose, interp, nan_to_num, quantile
from pullback._tensor.ordering import argsort, isin, searchsorted, sort, top_k
from pullback._tensor.padding import pad
from pullback._tensor.patterns import diag, diff, meshgrid, one_hot, repeat, roll, tile, tril, triu
from pullback._tensor.precision import precision
from pullback._tensor.printing import print
from pullback._tensor.reduction import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    max,
    mean,
    min,
    std,
    sum,
    var,
)
from pullback._tensor.scattering import scatter_add, segment_sum
from pullback._tensor.shape import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    split,
    squeeze,
    stack,
    unstack,
)
from pullback._tensor.sparse import SparseGradient
from pullback._tensor.tensor import Tensor
from pullback._tensor.unique import unique_all, unique_counts, unique_inverse, unique_values
from pullback._transforms.autodiff.checking import check_gradient
from pullback._transforms.autodiff.custom import custom_derivative, derivative_of
from pullback._transforms.autodiff.derivatives import (
    gradient,
    value_with_gradient,
    value_with_pullback,
    without_derivative,
)
from pullback._transforms.autodiff.moves import move
from pullback._transforms.autodiff.nans import find_nans
from pullback._transforms.autodiff.structs import differentiable, no_derivative
from pullback._transforms.batching.vmap import vmap
from pullback._transforms.compiled import compile
from pullback._transforms.control.branches import checkpoint, cond, switch
from pullback._transforms.control.loops import scan, while_loop
from pullback._transforms.fixed_points import fixed_point
from pullback._transforms.jacobians import hessian, jacobian, jvp

newaxis = None

__all__ = [
    "DtypeError",
    "PullbackError",
    "PullbackWarning",
    "ShapeError",
    "SparseGradient",
    "Tensor",
    "__array_api_version__",
    "__array_namespace_info__",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "allclose",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "barrier",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil",
    "check_gradient",
    "checkpoint",
    "clip",
    "compile",
    "complex64",
    "complex128",
    "concat",
    "cond",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "counters",
    "cumulative_prod",
    "cumulative_sum",
    "custom_derivative",
    "data",
    "derivative_of",
    "device",
    "diag",
    "diff",
    "differentiable",
    "digamma",
    "divide",
    "e",
    "eager",
    "einsum",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "find_nans",
    "finfo",
    "fixed_point",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "from_torch",
    "full",
    "full_like",
    "gradient",
    "greater",
    "greater_equal",
    "hessian",
    "hypot",
    "iinfo",
    "imag",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "interp",
    "isdtype",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "jacobian",
    "jvp",
    "leaves",
    "less",
    "less_equal",
    "lgamma",
    "linspace",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "map_leaves",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "move",
    "moveaxis",
    "multiply",
    "nan",
    "nan_to_num",
    "negative",
    "newaxis",
    "nextafter",
    "nn",
    "no_derivative",
    "nonzero",
    "not_equal",
    "one_hot",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "precision",
    "print",
    "prod",
    "profile",
    "quantile",
    "random",
    "real",
    "reciprocal",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "round",
    "scan",
    "scatter_add",
    "searchsorted",
    "segment_sum",
    "set_default_float",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "switch",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "to_device",
    "top_k",
    "train",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "value_with_gradient",
    "value_with_pullback",
    "var",
    "vecdot",
    "vmap",
    "where",
    "while_loop",
    "without_derivative",
    "zeros",
    "zeros_like",
]

_LAZY = ("config", "distributed", "fft", "graph", "linalg", "models", "onnx", "plan")

if TYPE_CHECKING:
    from pullback import config as config
    from pullback import distributed as distributed
    from pullback import fft as fft
    from pullback import graph as graph
    from pullback import linalg as linalg
    from pullback import models as models
    from pullback import onnx as onnx
    from pullback import plan as plan
else:  # A type checker would take any misspelt name as defined.

    def __getattr__(name):
        """Import the less used modules when they are first named."""
        if name in _LAZY:
            return importlib.import_module(f"{__name__}.{name}")
        return habits.module_getattr(__name__, __all__)(name)


def __dir__() -> list[str]:
    # Tools fetch all that is listed, so `onnx` is there only if it can be imported.
    modules = [name for name in _LAZY if name != "onnx" or importlib.util.find_spec("onnx")]
    return [*__all__, *modules, *(name for name in globals() if name.startswith("__"))]


settings.configure_logging()
