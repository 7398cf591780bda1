"""NumPy's functions, called on tensors.

They read the values and return arrays. Where that would lose a gradient, or in a body that has no
values, ours run in their place.
"""

import collections
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pullback._base.bytecode import listing
from pullback._graph.types import Array, kind_of
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor import conversions, numpy_functions
from pullback._tensor.lost_writes import REPAIR, LostWriteError, require_array_is_kept
from pullback._tensor.tensor import Tensor

_SEQUENCES = (list, tuple, collections.deque)
# These change their first argument.
_WRITERS = {"copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal", "at"}
# These use only a shape and a dtype.
_LIKE = {"empty_like", "zeros_like", "ones_like"}


def array_function(x: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    require_array_is_kept(sys._getframe(1))
    return _call(function, numpy_functions.counterpart(function), args, kwargs)


def array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    ours = numpy_functions.counterpart(ufunc) if method == "__call__" else None
    if ours and ufunc.__name__ in numpy_functions.OPERATORS and not isinstance(inputs[0], Tensor):
        # NumPy runs `array + x` as `np.add(array, x)`, and `array += x` with `out=array`.
        caller = sys._getframe(1)
        code, offset = listing(caller.f_code), caller.f_lasti
        if not options and code.callee(offset) != ufunc.__name__:
            return ours(_as_written(inputs[0], ufunc), x)
        if options and code.operator(offset) and conversions.must_stay_tensors([x]):
            result = ours(*inputs)
            if not conversions.is_symbolic():
                np.copyto(inputs[0], result._array())
            return result
    return _call(ufunc if method == "__call__" else getattr(ufunc, method), ours, inputs, options)


def _as_written(left: Any, ufunc: np.ufunc) -> Any:
    """NumPy makes an array of the scalar in `scalar < x`, but ours must count it as a number."""
    is_scalar = isinstance(left, np.ndarray) and not left.ndim
    return left[()] if is_scalar and ufunc.__name__ in numpy_functions.COMPARISONS else left


def _call(theirs: Any, ours: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
    name = theirs.__name__
    written = [kwargs.get("out"), [*args, *kwargs.values()][0] if name in _WRITERS else None]
    if list(_tensors_in(written)):
        raise _cannot_write(name)
    tensors = _tensors_in([args, [*kwargs.values()]])
    if ours and conversions.must_stay_tensors(tensors) and _takes(ours, args, kwargs):
        return ours(*args, **kwargs)

    copies: list[tuple[Tensor, Array]] = []

    def read(value: Any) -> Any:
        if isinstance(value, _SEQUENCES):
            return (tuple if isinstance(value, tuple) else list)(map(read, value))
        if isinstance(value, Tensor):
            copies.append((value, value._array()))
            return copies[-1][1]
        return value

    result = theirs(*read(args), **{key: read(value) for key, value in kwargs.items()})
    for tensor, array in copies:
        if not kwargs.get("overwrite_input") and _has_changed(tensor, array):
            raise _cannot_write(name)
        if context.tapes and name not in _LIKE and (name in _WRITERS or _has_floats(result)):
            conversions.require_constant(tensor, f"NumPy's {name}")
    return result


def _takes(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _SEQUENCES):
        for item in value:
            yield from _tensors_in(item)


def _has_floats(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_has_floats, result))
    if isinstance(result, np.ndarray | np.generic):
        return kind_of(result.dtype) in "fc"
    return isinstance(result, float | complex)


def _has_changed(tensor: Tensor, copy: Array) -> bool:
    bits = f"V{copy.itemsize}" if copy.itemsize > 8 else f"u{copy.itemsize}"
    return not np.array_equal(copy.view(bits), pending.read(tensor).view().view(bits))


def _cannot_write(name: str) -> LostWriteError:
    return LostWriteError(f"NumPy's {name} cannot write into a tensor.", hint=REPAIR)
