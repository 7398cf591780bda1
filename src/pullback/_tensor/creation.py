"""Making tensors, and bringing operands to one dtype."""

import functools
import math
import reprlib
from collections.abc import Callable
from numbers import Real
from typing import Any, cast

import numpy as np

from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._base.system import machine
from pullback._graph import ops
from pullback._graph.ops.requirements import listed
from pullback._graph.sizes import is_size, larger, same
from pullback._graph.traced_sizes import TracedSize, at_least
from pullback._graph.types import (
    HALVES,
    Array,
    Dtype,
    complex128,
    double_dtype,
    extremes,
    float32,
    float64,
    int64,
    is_complex,
    is_inexact,
    kind_of,
    uint64,
)
from pullback._runtime.context import context, node_of
from pullback._tensor import dlpack, dtypes
from pullback._tensor.applying import apply, beside, from_array, storable, wrap
from pullback._tensor.arguments import as_integer, as_number, as_shape
from pullback._tensor.tensor import Operand, Tensor
from pullback._tensor.weak import unrounded


def asarray(
    obj: Any, /, *, dtype: Any = None, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """Return `obj` as a tensor. An array keeps its dtype; Python floats make the default float."""
    if not isinstance(obj, Tensor):
        dlpack.refuse_to_share(copy)
        return _on(device, _new(obj, dtype))
    x = astype(obj, obj.dtype if dtype is None else dtype, copy=bool(copy), device=device)
    if x is not obj:
        dlpack.refuse_to_share(copy)
    return x


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Return a copy of another library's array, such as NumPy's, JAX's or PyTorch's."""
    return asarray(x if isinstance(x, Tensor) else dlpack.array_of(x), device=device, copy=copy)


def astype(x: Tensor, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Convert to `dtype`. A float becomes an integer by truncation, and saturates."""
    x, dtype = as_tensor(x), dtypes.as_dtype(dtype)
    if x.dtype != dtype:
        return _on(device, _in_dtype(x, dtype))
    # A traced function may be replayed with `x` elsewhere.
    if device is None or (not copy and not context.trace and device == x.device):
        return wrap(node_of(x)) if copy else x
    return _on(device, x)


def full(
    shape: Any, fill_value: Operand, *, dtype: Any = None, device: str | None = None
) -> Tensor:
    fill = asarray(fill_value, dtype=dtype, device=device)
    return apply(ops.broadcast, fill, shape=as_shape(shape))


def zeros(shape: Any, *, dtype: Any = None, device: str | None = None) -> Tensor:
    return _on(device, constant(0, _or_float(dtype), as_shape(shape)))


def ones(shape: Any, *, dtype: Any = None, device: str | None = None) -> Tensor:
    return _on(device, constant(1, _or_float(dtype), as_shape(shape)))


def empty(shape: Any, *, dtype: Any = None, device: str | None = None) -> Tensor:
    """Return zeros, which cost nothing until they are needed."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Operand, /, fill_value: Operand, *, dtype: Any = None, device: str | None = None
) -> Tensor:
    return _like(functools.partial(full, fill_value=fill_value), x, dtype, device)


def zeros_like(x: Operand, /, *, dtype: Any = None, device: str | None = None) -> Tensor:
    return _like(zeros, x, dtype, device)


def ones_like(x: Operand, /, *, dtype: Any = None, device: str | None = None) -> Tensor:
    return _like(ones, x, dtype, device)


def empty_like(x: Operand, /, *, dtype: Any = None, device: str | None = None) -> Tensor:
    return _like(empty, x, dtype, device)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: str | None = None
) -> Tensor:
    """Return `start`, `start + step` and so on, up to but without `stop`."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (as_number(each, "A bound or step of arange") for each in bounds)
    whole = all(isinstance(each, int) for each in (start, stop, step))
    try:
        count = -((start - stop) // step) if whole else math.ceil((stop - start) / step)
    except (ArithmeticError, ValueError):
        raise ArgumentError(
            f"arange cannot go from {start} to {stop} in steps of {step}."
        ) from None
    exact = float64 if not whole else uint64 if start >= 2**63 and dtype == uint64 else int64
    values = astype(apply(ops.iota, shape=(at_least(count, 0),)), exact)
    if not same((start, step), (0, 1)):
        values = start + values * step if step > 0 else start - values * -step
    return astype(values, (int64 if whole else float) if dtype is None else dtype, device=device)


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """Return `num` evenly spaced numbers from `start` to `stop`."""
    num = as_integer(num, "num", least=0)
    places, intervals = arange(num, dtype=float64), larger(1, num - endpoint)
    is_real = not any(map(np.iscomplexobj, (start, stop)))
    start, stop = (asarray(x, dtype=float64 if is_real else complex128) for x in (start, stop))
    dtype = dtype if is_real or dtype is not None else complex
    if start.shape or stop.shape:
        raise ShapeError(f"linspace takes two numbers, not shapes {start.shape} and {stop.shape}.")
    values = start + places * ((stop - start) / intervals)
    values = apply(ops.where, places == intervals, stop, values)  # Exactly, despite rounding.
    return astype(values, _or_float(dtype), device=device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: str | None = None,
) -> Tensor:
    rows = apply(ops.iota, shape=as_shape((n_rows, 1)))
    columns = apply(ops.iota, shape=as_shape(n_rows if n_cols is None else n_cols))
    return astype(columns - rows == as_integer(k, "k"), _or_float(dtype), device=device)


def constant(value: complex, dtype: Dtype, shape: tuple[int, ...] = ()) -> Tensor:
    """Return a number that is part of the program, where any other number is an input to it."""
    if is_size(value):
        lowest, highest = extremes(dtype) if dtype.kind in "iu" else (None, None)
        if lowest is None or lowest <= cast(Any, value) <= highest:
            return apply(ops.size, value=value, dtype=dtype, shape=shape)
    with np.errstate(over="ignore"):
        bits = np.asarray(value, dtype).tobytes()
    return apply(ops.constant, bits=bits, dtype=dtype, shape=shape)


def as_tensor(value: Operand) -> Tensor:
    return value if isinstance(value, Tensor) else asarray(value)


def as_float(value: Operand) -> Tensor:
    """Return integers and booleans as the default float. Complex numbers stay as they are."""
    x = as_tensor(value)
    return x if is_inexact(x.dtype) else astype(x, float)


def widened(x: Tensor) -> Tensor:
    """Return half precision as float32, for a formula that should round only at its end."""
    return astype(x, float32) if x.dtype in HALVES else x


def promote(*operands: Operand) -> list[Tensor]:
    """Return the operands as tensors of one dtype. NumPy's scalars count as Python numbers."""
    match operands:
        case Tensor() as x, Tensor() as y if x._node.type.dtype == y._node.type.dtype:
            return [x, y]
    values = [
        each.item()
        if isinstance(each, np.generic)
        else each
        if isinstance(each, Tensor | int | float | complex)
        else asarray(each)
        for each in operands
    ]
    tensors = [each for each in values if isinstance(each, Tensor)]
    numbers = [each for each in values if not isinstance(each, Tensor)]
    if 0 < len(strong := [x for x in tensors if unrounded(x) is None]) < len(tensors):
        tensors, numbers = strong, [*numbers, 0.0]
    dtype = dtypes.common([each._node.type for each in tensors], numbers)
    return [_in_dtype(each, dtype) for each in values]


def stored_as(value: Operand, dtype: Dtype) -> Tensor:
    """Convert a value that is about to be stored in a tensor, unless that would change its kind."""
    if isinstance(value, Tensor):
        exact = unrounded(value)
        return storable(value if exact is None else +exact, dtype)
    if isinstance(value, int | float) and dtypes.with_number(dtype, value) == dtype:
        return _in_dtype(value, dtype)
    return storable(asarray(value, dtype=dtype if is_inexact(dtype) else None), dtype)


def _new(obj: Any, dtype: Any) -> Tensor:
    if type(obj) is TracedSize:
        number: Any = obj
        # The identity tells it from a constant of ours, as being data does for a plain number.
        return apply(ops.identity, constant(number, _new(number.hint, dtype).dtype))
    if _holds_tensors(obj):
        return asarray(_stacked(obj), dtype=dtype)
    try:
        array = np.asarray(obj)
    except ValueError as error:
        raise ShapeError(f"These nested sequences have no one shape: {error}") from None
    if dtype is None:
        dtype = _implied_dtype(obj, array)
    dtype = dtypes.as_dtype(dtype)
    kind = kind_of(array.dtype)
    is_lossy = kind == "c" and dtype.kind not in "bc"
    if (
        is_lossy
        or kind in "mMSUV"
        or (kind == "O" and not all(isinstance(x, Real) for x in array.flat))
    ):
        raise DtypeError(f"Cannot make a tensor of {dtype} from {reprlib.repr(obj)}.")
    machine.require_memory(array.size * dtype.itemsize, f"A tensor of {dtype} {array.shape}")
    if array.dtype == dtype:
        return from_array(array, dtype)
    if kind == "f" and dtype.kind in "iu" and _holds_arrays(obj):  # NumPy would not saturate.
        return astype(from_array(array, float64), dtype)
    try:
        with np.errstate(all="ignore"):
            return from_array(np.asarray(obj, dtype))
    except (OverflowError, TypeError, ValueError) as error:
        raise DtypeError(f"Cannot make a tensor of {dtype}: {error}") from None


def _like(make: Callable[..., Tensor], x: Operand, dtype: Any, device: str | None) -> Tensor:
    x = as_tensor(x)
    made = make(x.shape, dtype=x.dtype if dtype is None else dtype, device=device)
    return beside(made, x) if device is None else made


def _on(device: str | None, x: Tensor) -> Tensor:
    return x if device is None else x.to_device(device)


def _or_float(dtype: Any) -> Dtype:
    return dtypes.as_dtype(float if dtype is None else dtype)


def _in_dtype(value: Any, dtype: Dtype) -> Tensor:
    if isinstance(value, Tensor):
        if value.dtype != dtype and (exact := unrounded(value)) is not None:
            value = +exact
        return value if value.dtype == dtype else apply(ops.convert, value, dtype=dtype)
    return constant(value, dtype) if context.numbers_are_constants else asarray(value, dtype=dtype)


def _implied_dtype(obj: Any, array: Array) -> Any:
    if array.dtype != double_dtype(array.dtype) or _holds_arrays(obj):
        return array.dtype
    if is_complex(array.dtype):
        return complex
    # NumPy turns integers into floats if one is too large for int64, and another is not.
    is_large = array.size > 1 and (array >= 2**63).any()
    return int64 if is_large and all(type(x) is int for x in np.array(obj, object).flat) else float


def _holds_tensors(obj: Any, depth: int = 0) -> bool:
    if not isinstance(obj, list | tuple) or depth > 64:
        return isinstance(obj, Tensor)
    kinds = set(map(type, obj))
    if TracedSize in kinds and not depth and all(x.__class__ is int for x in obj):
        return True
    return not kinds <= {int, float, bool, complex} and any(
        _holds_tensors(x, depth + 1) for x in obj
    )


def _holds_arrays(obj: Any) -> bool:
    """Whether the elements have a dtype of their own, going by the first."""
    while isinstance(obj, list | tuple) and obj:
        obj = obj[0]
    return not isinstance(obj, int | float | complex | list | tuple) or isinstance(obj, np.generic)


def require_one_shape(parts: list[Tensor]) -> None:
    if any(part.shape != parts[0].shape for part in parts):
        shapes = list(dict.fromkeys(part.shape for part in parts))
        raise ShapeError(f"Cannot stack shapes {listed(shapes)}.")


def _stacked(items: Any) -> Tensor:
    parts = promote(*items)
    require_one_shape(parts)
    parts = [apply(ops.reshape, x, shape=(1, *x.shape)) for x in parts]
    return apply(ops.concatenate, *parts, axis=0)
