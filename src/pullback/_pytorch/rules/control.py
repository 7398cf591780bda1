"""Arithmetic on sizes, values that are read, branches, and hand-written derivatives."""

import math
import operator
from collections.abc import Callable
from typing import Any

from pullback._base.errors import ShapeError
from pullback._graph import ops
from pullback._graph.sizes import larger, smaller
from pullback._importing.values import Value
from pullback._pytorch.table import converts
from pullback._tensor.applying import apply
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.custom import custom_derivative, derivative_of
from pullback._transforms.autodiff.derivatives import without_derivative
from pullback._transforms.control.branches import cond

Body = Callable[..., list[Tensor]]

_OPERATORS = """
    abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg or_ pos pow rshift sub
    truediv xor
"""
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "_sym_sqrt": math.sqrt,
    "sym_sqrt": math.sqrt,
    "_sym_log2": math.log2,
    "round": round,
    "sym_float": float,
    "sym_int": int,
    "sym_max": larger,
    "sym_min": smaller,
    "sym_sum": sum,
    "sym_not": operator.not_,
    "sym_ite": lambda test, yes, no: yes if test else no,
}
for _name, _function in _ON_NUMBERS.items():
    converts(f"python.{_name}", "values")(lambda *xs, _function=_function: _function(*xs))


@converts("sym_size.int", "values")
def _size(x: Value, dim: int) -> int:
    return x.shape[dim]


@converts("sym_numel", "values")
def _count(x: Value) -> int:
    return math.prod(x.shape)


@converts("item _local_scalar_dense")
def _item(x: Tensor) -> Any:
    return x.item()


@converts("_assert_scalar")
def _check(holds: bool, message: str) -> None:
    if not holds:
        raise ShapeError(f"A size that depends on the data fails the module's check: {message}")


@converts("detach detach_", "elements")
def _detach(x: Tensor) -> Tensor:
    return apply(ops.without_derivative, x)


# Neither of these may be folded: a branch may draw, and a seed has no value.
@converts("higher_order.cond", is_random=True)
def _cond(predicate: Any, if_true: Body, if_false: Body, operands: list[Any]) -> list[Tensor]:
    predicate = predicate.reshape(()) if isinstance(predicate, Tensor) else predicate
    return cond(predicate, lambda: if_true(*operands), lambda: if_false(*operands))


@converts("pullback.seed", is_random=True)
def _seed(like: Tensor) -> Tensor:
    return like


@converts("pullback.with_backward", is_random=True)
def _with_backward(results: list[Tensor], inputs: list[Tensor], backward: Body) -> list[Tensor]:
    values = list(map(without_derivative, results))

    @custom_derivative
    def function(*inputs: Tensor) -> list[Tensor]:
        return values

    @derivative_of(function)
    def rule(*inputs: Tensor) -> Any:
        return values, lambda seeds: tuple(backward(*seeds)) if inputs[1:] else backward(*seeds)[0]

    return function(*inputs)
