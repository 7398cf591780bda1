"""The `Tensor` class."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from pullback._base import habits
from pullback._base.errors import ArgumentError, ArgumentTypeError, DtypeError, ShapeError
from pullback._base.source import library_files
from pullback._graph.types import Array, Dtype, Shape, bfloat16, float32, is_inexact
from pullback._runtime import pending
from pullback._runtime.context import Handle, context, node_of
from pullback._tensor import conversions, dlpack
from pullback._tensor.lost_writes import ViewKind, require_array_is_kept, require_reader

Operand: TypeAlias = "Tensor | Array | np.generic | complex | Sequence[Any]"
Axes: TypeAlias = int | Sequence[int] | None

_VIEW = ViewKind.VIEW


class _Functions:
    """The array functions that the methods call. They need the class, so `operators` adds them."""

    device_of: Callable[[Tensor], str]
    namespace: Callable[[str | None], ModuleType]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Tensor]: ...


functions = _Functions()

if TYPE_CHECKING:

    def _unary(x: Tensor, /) -> Tensor: ...

    def _binary(x: Tensor, y: Operand, /) -> Tensor: ...


class Tensor(Handle):
    """An n-dimensional array, computed when its value is first needed.

    Make tensors with `pb.asarray`, `pb.zeros` and the like. `x[i] = v` and `x += v` change this one
    object, and are differentiable. A slice is an independent value, never a view. Methods such as
    `sum`, `reshape` and `swapaxes` have NumPy's meaning. Tensors work with `pickle`, `copy` and
    libraries that are written for the Array API, such as `einops.array_api`.

    **When work runs.** Reading a value runs the ops that it depends on. Everything pending runs at
    `pb.barrier()`, at the end of a training step, and when 8,192 ops are waiting. Outside of a
    step, calling a compiled function or `optimizer.update` runs what its results depend on, and
    calling a model again runs what its arguments depend on. Work that nothing needs never runs.
    Small amounts of work outside of `compile` and of a run are interpreted with NumPy.

    An index out of range raises an `IndexError` when the work runs, and in-place changes that
    depended on it are undone. A tensor that is larger than the machine's memory raises a
    `MemoryError` at the line that creates it. If several writes go to one element, the last one
    wins and only it gets a gradient.

    **Differences from NumPy.**

    - A write that nothing could read is an error, as in `x[0][1] = 5` or `for row in x: row *= 2`.
      So are NumPy's writes into a tensor, such as `np.copyto(x, 1)` and `out=x`.
    - `x.transpose(0, 1)` is an error, because in PyTorch it means `x.swapaxes(0, 1)`.
    - `copy=False` raises if memory would have to be shared with another library.
    - Storing floats in an integer tensor is an error. `astype` saturates, and turns NaN into 0.
    - An integer raised to a negative power in a tensor is truncated towards zero, and `x ** -1` of
      integers is an error.
    - A tensor has at most 32 axes.

    **With NumPy.** NumPy's functions read a tensor and return arrays, and `array + x` is a tensor.
    For a value that is being differentiated, and in the body of a loop, a NumPy function that
    Pullback also has runs Pullback's version. Functions that return no floats, such as `np.argmax`,
    still work on a differentiated value, as do `item`, `tolist`, `bool`, `int`, `math.isnan` and
    printing. `float(x)`, `math.sin(x)`, `np.asarray(x)`, DLPack and the rest of NumPy and SciPy
    raise an error for it, except in a callback.
    """

    __slots__ = ("_frozen", "_origin")
    _frozen: bool
    _origin: ViewKind  # Most tensors have none.

    def __init__(self, value: Operand) -> None:
        self._node = node_of(functions.asarray(value))
        self._frozen = False
        context.pending.append(weakref.ref(self))

    @property
    def shape(self) -> Shape:
        return self._node.type.shape

    @property
    def dtype(self) -> Dtype:
        return self._node.type.dtype

    @property
    def ndim(self) -> int:
        return len(self._node.type.shape)

    @property
    def size(self) -> int:
        if not library_files[(caller := sys._getframe(1)).f_code.co_filename]:
            habits.refuse_call_of_size(caller)
        return self._node.type.size

    @property
    def device(self) -> str:
        return functions.device_of(self)

    @property
    def _is_parameter(self) -> bool:
        return not self._frozen and is_inexact(self._node.type.dtype)

    @property
    def T(self) -> Tensor:
        return _view(functions.permute_dims(self, tuple(reversed(range(self.ndim)))))

    @property
    def mT(self) -> Tensor:
        return _view(functions.matrix_transpose(self))

    @property
    def real(self) -> Tensor:
        return _view(functions.real(self))

    @property
    def imag(self) -> Tensor:
        return _view(functions.imag(self))

    if TYPE_CHECKING:  # `operators` defines these.
        __add__ = __radd__ = __iadd__ = _binary
        __sub__ = __rsub__ = __isub__ = _binary
        __mul__ = __rmul__ = __imul__ = _binary
        __truediv__ = __rtruediv__ = __itruediv__ = _binary
        __floordiv__ = __rfloordiv__ = __ifloordiv__ = _binary
        __mod__ = __rmod__ = __imod__ = _binary
        __pow__ = __rpow__ = __ipow__ = _binary
        __matmul__ = __rmatmul__ = __imatmul__ = _binary
        __and__ = __rand__ = __iand__ = _binary
        __or__ = __ror__ = __ior__ = _binary
        __xor__ = __rxor__ = __ixor__ = _binary
        __lshift__ = __rlshift__ = __ilshift__ = _binary
        __rshift__ = __rrshift__ = __irshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary
        __eq__ = __ne__ = _binary  # type: ignore[assignment]
        __neg__ = __pos__ = __abs__ = __invert__ = _unary

    __hash__ = Handle.__hash__

    def __getitem__(self, key: Any) -> Tensor:
        part = functions.select(self, key)
        part._origin = _VIEW
        return part

    def __setitem__(self, key: Any, value: Operand) -> None:
        references = sys.getrefcount(self)
        require_reader(self, references)
        functions.store(self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("A tensor of shape () has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return _rows(self, len(self))

    def __contains__(self, value: Operand) -> bool:
        return bool(functions.any(self == value))

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """Return the value on a device. It is differentiable."""
        if stream is not None:
            raise ArgumentError("Pullback orders a device's work itself, and takes no stream.")
        return functions.moved(self, device)

    def copy(self) -> Tensor:
        return +self

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        return functions.clip(self, min, max)

    def conj(self) -> Tensor:
        return functions.conj(self)

    def round(self) -> Tensor:
        return functions.round(self)

    def flatten(self) -> Tensor:
        return functions.reshape(self, self.size)

    def transpose(self, *axes: Any) -> Tensor:
        """Put all the axes in the given order, as in NumPy. `swapaxes` exchanges two."""
        if not axes:
            return self.T
        if len(axes) == 2 and all(isinstance(axis, int) for axis in axes):
            _refuse_exchange(self.ndim, *axes)
        return _view(functions.permute_dims(self, axes[0] if len(axes) == 1 else axes))

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return _view(functions.swap_axes(self, axis1, axis2))

    def astype(self, dtype: Any) -> Tensor:
        return functions.astype(self, dtype)

    def reshape(self, *sizes: Any) -> Tensor:
        return _view(functions.reshape(self, sizes[0] if len(sizes) == 1 else sizes))

    @habits.checks_keywords
    def squeeze(self, axis: Axes = None) -> Tensor:
        return _view(functions.squeeze(self, axis))

    @habits.checks_keywords
    def sum(self, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
        return functions.sum(self, axis=axis, dtype=dtype, keepdims=keepdims)

    @habits.checks_keywords
    def prod(self, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
        return functions.prod(self, axis=axis, dtype=dtype, keepdims=keepdims)

    @habits.checks_keywords
    def cumsum(self, axis: int | None = None, *, dtype: Any = None) -> Tensor:
        x = self.flatten() if axis is None else self
        return functions.cumulative_sum(x, axis=axis, dtype=dtype)

    @habits.checks_keywords
    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return functions.mean(self, axis=axis, keepdims=keepdims)

    @habits.checks_keywords
    def var(self, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
        return functions.var(self, axis=axis, correction=correction, keepdims=keepdims)

    @habits.checks_keywords
    def std(self, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
        return functions.std(self, axis=axis, correction=correction, keepdims=keepdims)

    @habits.checks_keywords
    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return functions.max(self, axis=axis, keepdims=keepdims)

    @habits.checks_keywords
    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return functions.min(self, axis=axis, keepdims=keepdims)

    @habits.checks_keywords
    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return functions.any(self, axis=axis, keepdims=keepdims)

    @habits.checks_keywords
    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return functions.all(self, axis=axis, keepdims=keepdims)

    @habits.checks_keywords
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return functions.argmax(self, axis=axis, keepdims=keepdims)

    @habits.checks_keywords
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return functions.argmin(self, axis=axis, keepdims=keepdims)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        dlpack.refuse_to_share(copy)
        require_array_is_kept(sys._getframe(1))
        if context.tapes:
            conversions.require_constant(self, "another library's array")
        return self._array(dtype)

    def _array(self, dtype: Any = None) -> Array:
        """Return a copy of the value, even if it is being differentiated."""
        buffer = pending.read(self)
        return np.array(buffer.view(), dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        return functions.namespace(api_version)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return dlpack.capsule_of(self.__array__(copy=copy), copy=copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST

    def item(self) -> Any:
        """Return the one element as a Python number."""
        if self.size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is not one number.",
                hint="Reduce it first, with any(), all(), sum() or mean().",
            )
        value = pending.read(self)
        return value.view().item()

    def tolist(self) -> Any:
        return self._array().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        if context.tapes:
            conversions.require_constant_number(self, sys._getframe(1))
        return float(self.item())

    def __complex__(self) -> complex:
        if context.tapes:
            conversions.require_constant_number(self, sys._getframe(1))
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.shape:
            raise DtypeError(f"Expected one integer, but got {self._node.type}.")
        return int(self)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        # NumPy aligns only its own floats in columns.
        array = self._array(float32 if self.dtype == bfloat16 else None)
        elements = np.array2string(array, separator=", ", prefix=prefix)
        hides_shape = "..." in elements or (not self.size and self.ndim > 1)
        return f"{prefix}{elements}{f', shape={self.shape}' * hides_shape}, dtype={self.dtype})"

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if hasattr(type(self), name)]

    def __copy__(self) -> Self:
        duplicate = type(self)(self)
        duplicate._frozen = self._frozen
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._array(),), (None, {"_frozen": self._frozen})


for _name in habits.advice_for("Tensor").keys() - vars(Tensor).keys():
    setattr(Tensor, _name, habits.Absent("Tensor", _name))


def _view(tensor: Tensor) -> Tensor:
    tensor._origin = _VIEW
    return tensor


def _rows(tensor: Tensor, count: int) -> Iterator[Tensor]:
    for position in range(count):
        row = tensor[position]
        row._origin = ViewKind.CURRENT_ROW
        try:
            yield row
        finally:
            row._origin = _VIEW


def _refuse_exchange(ndim: int, first: int, second: int) -> None:
    """In PyTorch `transpose(a, b)` exchanges two axes. NumPy agrees only on `transpose(1, 0)`."""
    if ndim != 2 or (first % 2, second % 2) == (0, 1):
        raise ShapeError(
            f"transpose takes the new order of all {ndim} axes, as in NumPy, so ({first}, "
            f"{second}) does not exchange two.",
            hint=f"Use x.swapaxes({first}, {second}).",
        )
