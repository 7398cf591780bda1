"""Gives `Tensor` its operators, and the functions that its methods call."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._runtime.context import node_of
from pullback._tensor import (
    contraction,
    creation,
    cumulative,
    devices,
    elementwise,
    indexing,
    inspection,
    numpy_dispatch,
    reduction,
    shape,
)
from pullback._tensor.applying import assign, wrap
from pullback._tensor.following import followed, followed_like
from pullback._tensor.lost_writes import require_reader
from pullback._tensor.sparse import dense
from pullback._tensor.tensor import Operand, Tensor, functions

_Function = Callable[[Operand, Operand], Tensor]
_Method = Callable[[Tensor, Any], Any]

_OPERAND_TYPES: tuple[type[Any], ...] = (
    Tensor,
    int,
    float,
    complex,
    np.ndarray,
    np.generic,
    list,
    tuple,
)
_ARITHMETIC: dict[str, _Function] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "pow": elementwise.pow,
    "matmul": contraction.matmul,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "lshift": elementwise.bitwise_left_shift,
    "rshift": elementwise.bitwise_right_shift,
}


def _forward(function: _Function) -> _Method:
    def method(x: Tensor, y: Any) -> Any:
        return function(x, y) if isinstance(y, _OPERAND_TYPES) else NotImplemented

    return followed_like(function, method)


def _reflected(function: _Function) -> _Method:
    def method(x: Tensor, y: Any) -> Any:
        return function(y, x) if isinstance(y, _OPERAND_TYPES) else NotImplemented

    return method


def _in_place(function: _Function) -> _Method:
    def method(x: Tensor, y: Any) -> Any:
        if not isinstance(y := dense(y), _OPERAND_TYPES):
            return NotImplemented
        references = sys.getrefcount(x)
        result = function(x, y)
        require_reader(x, references)
        return assign(x, result)

    return method


def _positive(x: Tensor) -> Tensor:
    return wrap(node_of(x))


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _forward(function) for name, function in _ARITHMETIC.items()},
    **{f"r{name}": _reflected(function) for name, function in _ARITHMETIC.items()},
    **{f"i{name}": _in_place(function) for name, function in _ARITHMETIC.items()},
    "lt": _forward(elementwise.less),
    "gt": _reflected(elementwise.less),
    "le": _forward(elementwise.less_equal),
    "ge": _reflected(elementwise.less_equal),
    "eq": _forward(elementwise.equal),
    "ne": _forward(elementwise.not_equal),
    "neg": elementwise.negative,
    "pos": _positive,
    "abs": elementwise.abs,
    "invert": elementwise.bitwise_invert,
    "array_function": numpy_dispatch.array_function,
    "array_ufunc": numpy_dispatch.array_ufunc,
}

for _name, _operator in _OPERATORS.items():
    setattr(Tensor, f"__{_name}__", _operator)

vars(functions).update(
    asarray=creation.asarray,
    astype=followed(creation.astype),
    cumulative_sum=cumulative.cumulative_sum,
    prod=cumulative.prod,
    device_of=devices.device_of,
    moved=devices.moved,
    clip=elementwise.clip,
    real=elementwise.real,
    imag=elementwise.imag,
    conj=elementwise.conj,
    round=elementwise.round,
    store=indexing.store,
    select=indexing.select,
    namespace=inspection.namespace,
    all=reduction.all,
    any=reduction.any,
    argmax=reduction.argmax,
    argmin=reduction.argmin,
    max=reduction.max,
    mean=reduction.mean,
    min=reduction.min,
    std=reduction.std,
    sum=reduction.sum,
    var=reduction.var,
    matrix_transpose=shape.matrix_transpose,
    permute_dims=shape.permute_dims,
    reshape=shape.reshape,
    squeeze=shape.squeeze,
    swap_axes=shape.swap_axes,
)
