"""Free sizes as ONNX tensors, computed from the shapes of the inputs. Each has one element."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from pullback._graph.bounds import lower_bound
from pullback._graph.sizes import decided, hint_of, is_size, quotient
from pullback._graph.traced_sizes import power
from pullback._graph.types import Dtype, float64, int64
from pullback.graph._sizes import Condition, atom_of


class SizeBuilder(Protocol):
    """What these functions need of the builder, which calls them."""

    axes: dict[Any, tuple[str, int]]

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str: ...

    def named(self, name: str, op: str, *inputs: str) -> str: ...

    def constant(self, value: Any, dtype: Dtype) -> str: ...

    def cast(self, x: str, dtype: Dtype) -> str: ...

    def size(self, size: Any) -> str: ...


_NAMES: dict[Any, str] = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.truediv: "Div",
    min: "Min",
    max: "Max",
    power: "Pow",
    math.floor: "Floor",
    math.ceil: "Ceil",
    round: "Round",
}
_RELATIONS = {">=": "GreaterOrEqual", ">": "Greater", "==": "Equal", "!=": "Equal"}


def computed(builder: SizeBuilder, size: Any) -> str:
    """Return a vector of int64, or of float64 for a number such as `1 / size`."""
    if not is_size(size):
        return builder.constant([size], _dtype_of(size))
    if atom := atom_of(size):
        return _of_atom(builder, size, atom.function, atom.arguments)
    terms = []
    for monomial, factor in reversed(size.terms.items()):
        factors = [size.sizes.of({(number,): 1}) for number in monomial]
        factors += [factor] * (factor != 1 or not monomial)
        terms.append(_joined(builder, "Mul", list(map(builder.size, factors))))
    return _joined(builder, "Add", terms)


def guard(builder: SizeBuilder, condition: Condition) -> str:
    """Return an empty shape. ONNX cannot assert, so a broken condition indexes out of range."""
    zero = builder.constant([0], _dtype_of(condition.size))
    answer = builder(_RELATIONS[condition.relation], builder.size(condition.size), zero)
    is_broken = answer if condition.relation == "!=" else builder("Not", answer)
    row = builder("Squeeze", builder.cast(is_broken, int64))
    table = builder.constant(np.zeros((1, 0)), int64)
    return builder.named(f"This model needs {condition}", "Gather", table, row)


def _of_atom(
    builder: SizeBuilder, size: Any, function: Callable[..., Any] | None, arguments: tuple[Any, ...]
) -> str:
    if function is None:
        input, axis = builder.axes[size]
        return builder("Shape", input, start=axis, end=axis + 1)
    if function is quotient:
        return _quotient(builder, *arguments)
    if function not in _NAMES:
        return builder.size(decided(size))
    dtype = float64 if float64 in map(_dtype_of, (size, *arguments)) else int64
    operands = [_as(builder, builder.size(x), _dtype_of(x), dtype) for x in arguments]
    return _as(builder, builder(_NAMES[function], *operands), dtype, _dtype_of(size))


def _quotient(builder: SizeBuilder, dividend: Any, divisor: Any) -> str:
    """`Div` rounds towards zero, and may crash at a divisor of zero."""
    top, bottom = builder.size(dividend), builder.size(divisor)
    if lower_bound(divisor) < 1 and lower_bound(-divisor) < 1:
        is_zero = builder("Equal", bottom, builder.size(0))
        bottom = builder("Add", bottom, builder.cast(is_zero, int64))
    if lower_bound(dividend) < 0 or lower_bound(divisor) < 0:
        top = builder("Sub", top, builder("Mod", top, bottom))
    return builder("Div", top, bottom)


def _joined(builder: SizeBuilder, op: str, names: list[str]) -> str:
    return functools.reduce(functools.partial(builder, op), names)


def _as(builder: SizeBuilder, name: str, dtype: Dtype, wanted: Dtype) -> str:
    return name if dtype == wanted else builder.cast(name, wanted)


def _dtype_of(size: Any) -> Dtype:
    return float64 if type(hint_of(size)) is float else int64
