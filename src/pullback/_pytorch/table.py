"""The table of what each of PyTorch's operators does.

A rule has the operator's own arguments, names and defaults, without those for devices and memory.
If it has the keyword `dtype`, that is the dtype which PyTorch gives the result. Results are
converted to PyTorch's dtypes afterwards.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from pullback._graph.types import Shape
from pullback._tensor.arguments import as_axes
from pullback._tensor.tensor import Tensor
from pullback.nn._module import Module

Function = TypeVar("Function", bound=Callable[..., Any])
Layer = TypeVar("Layer", bound=Module)
Ints = list[int]
Number = Tensor | float


@dataclasses.dataclass(frozen=True)
class AtenRule:
    """`takes` says in what form the function gets tensors:

    - "tensors": in PyTorch's layout.
    - "values": as they are held, which may be as arrays or with the channels last.
    - "elements": all in one layout, whichever needs no copy.
    - "operands": as "elements", and in the result's dtype.

    An operator whose arguments fail `only_if` is left to PyTorch's decomposition.
    """

    function: Callable[..., Any]
    takes: Literal["tensors", "values", "elements", "operands"] = "tensors"
    is_random: bool = False
    only_if: Callable[..., Any] | None = None
    wants_dtype: bool = False


RULES: dict[str, AtenRule] = {}


def converts(names: str, takes: Any = "tensors", **options: Any) -> Callable[[Function], Function]:
    """Register a rule for overloads such as "add.Tensor". A bare name is the default overload."""

    def register(function: Function) -> Function:
        dtype = inspect.signature(function).parameters.get("dtype")
        wants_dtype = dtype is not None and dtype.kind is dtype.KEYWORD_ONLY
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = AtenRule(function, takes, wants_dtype=wants_dtype, **options)
        return function

    return register


def axes_of(x: Tensor, dim: int | Ints | None) -> Shape:
    """No axes means all of them, and a single number may be said to have an axis."""
    return as_axes(None if dim is None or dim == [] or not x.ndim else dim, x.shape)


def layer_with(kind: type[Layer], **attributes: Any) -> Layer:
    """Return a module around tensors that exist, without the draws of its constructor."""
    layer = object.__new__(kind)
    vars(layer).update(attributes)
    return layer
