"""The gradient of a parameter that a value does not depend on."""

from collections.abc import Callable
from typing import Any

from pullback._tensor.tensor import Tensor


def _keeping(name: str, scales: bool) -> Callable[..., Any]:
    """Scaling keeps the mark. A sum keeps it unless the other term is a gradient that has none."""

    def method(self: Tensor, *others: Any) -> Any:
        result = getattr(Tensor, name)(self, *others)
        is_kept = scales or all(isinstance(x, Unreached | int | float) for x in others)
        return Unreached(result) if is_kept and result is not NotImplemented else result

    return method


class Unreached(Tensor):
    """Zeros that tell an optimizer to leave the parameter alone, as None does in PyTorch.

    The mark is the class, which copies and `map_leaves` keep. It holds only while every element is
    zero, so a gradient that has been given a value since is used like any other.
    """

    __slots__ = ()

    __pos__, __neg__ = _keeping("__pos__", True), _keeping("__neg__", True)
    __mul__, __rmul__ = _keeping("__mul__", True), _keeping("__rmul__", True)
    __truediv__ = _keeping("__truediv__", True)
    __add__, __radd__ = _keeping("__add__", False), _keeping("__radd__", False)
    __sub__, __rsub__ = _keeping("__sub__", False), _keeping("__rsub__", False)

    def __repr__(self) -> str:
        return repr(Tensor(self))
