"""Our counterparts of NumPy's functions, with NumPy's arguments."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._runtime.context import context
from pullback._tensor.elementwise import angle
from pullback._tensor.inspection import namespace

COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
OPERATORS = COMPARISONS | {
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "matmul"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
}
_TRANSFORMS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
_UFUNC_NAMES = {
    "absolute": "abs",
    "fabs": "abs",
    "conjugate": "conj",
    "power": "pow",
    "rint": "round",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    **{f"arc{x}": f"a{x}" for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}


def counterpart(function: Any) -> Callable[..., Any] | None:
    pb = namespace(None)
    if isinstance(function, np.ufunc):
        name = _UFUNC_NAMES.get(function.__name__, function.__name__)
        return getattr(pb, name) if name in pb.__all__ else None
    return _counterparts(pb).get(function) if context.tapes else None


@functools.cache
def _counterparts(pb: Any) -> dict[Any, Callable[..., Any]]:
    """A call with an argument that is not listed here is left to NumPy."""

    def reduction(ours: Any) -> Callable[..., Any]:
        return lambda a, axis=None, *, keepdims=False: ours(a, axis=axis, keepdims=keepdims)

    def spread(ours: Any) -> Callable[..., Any]:
        return lambda a, axis=None, *, ddof=0, keepdims=False: ours(
            a, axis=axis, correction=ddof, keepdims=keepdims
        )

    def dot(a: Any, b: Any) -> Any:
        a, b = pb.asarray(a), pb.asarray(b)
        return pb.tensordot(a, b, axes=([-1], [-min(2, b.ndim)])) if a.ndim and b.ndim else a * b

    def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
        is_pair = isinstance(axis, tuple) and len(axis) == 2
        if ord is None or not (is_pair or (axis is None and x.ndim == 2)):
            order = 2 if ord is None else ord
            return pb.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=order)
        axes = axis or (0, 1)
        norms = pb.linalg.matrix_norm(pb.moveaxis(x, axes, (-2, -1)), ord=ord)
        return pb.expand_dims(norms, axes) if keepdims else norms

    def along_one(name: str) -> Callable[..., Any]:
        return lambda a, n=None, axis=-1, norm=None: getattr(pb.fft, name)(
            a, n=n, axis=axis, norm=norm or "backward"
        )

    def along_many(name: str, usual: Any = None) -> Callable[..., Any]:
        return lambda a, s=None, axes=usual, norm=None: getattr(pb.fft, name)(
            a, s=s, axes=axes, norm=norm or "backward"
        )

    def flat(a: Any, axis: int | None = None) -> Any:
        return pb.reshape(a, -1) if axis is None else a

    def at_least(count: int, a: Any) -> Any:
        a = pb.asarray(a)
        return a.reshape((1,) * (count - a.ndim) + a.shape)

    return {
        np.sum: reduction(pb.sum),
        np.prod: reduction(pb.prod),
        np.mean: reduction(pb.mean),
        np.max: reduction(pb.max),
        np.amax: reduction(pb.max),
        np.min: reduction(pb.min),
        np.amin: reduction(pb.min),
        np.var: spread(pb.var),
        np.std: spread(pb.std),
        np.cumsum: lambda a, axis=None: pb.cumulative_sum(flat(a, axis), axis=axis),
        np.cumprod: lambda a, axis=None: pb.cumulative_prod(flat(a, axis), axis=axis),
        np.diff: lambda a, n=1, axis=-1: pb.diff(a, n=n, axis=axis),
        np.sort: lambda a, axis=-1: pb.sort(flat(a, axis), axis=axis or 0),
        np.clip: lambda a, a_min=None, a_max=None: pb.clip(a, a_min, a_max),
        np.round: lambda a: pb.round(a),
        np.where: lambda condition, x, y: pb.where(pb.astype(condition, pb.bool), x, y),
        np.copy: lambda a: +a,
        np.reshape: lambda a, shape: pb.reshape(a, shape),
        np.ravel: lambda a: flat(a),
        np.squeeze: lambda a, axis=None: pb.squeeze(a, axis),
        np.expand_dims: lambda a, axis: pb.expand_dims(a, axis),
        np.transpose: lambda a, axes=None: a.T if axes is None else pb.permute_dims(a, axes),
        np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
        np.moveaxis: lambda a, source, destination: pb.moveaxis(a, source, destination),
        np.broadcast_to: lambda array, shape: pb.broadcast_to(array, shape),
        np.flip: lambda m, axis=None: pb.flip(m, axis=axis),
        np.roll: lambda a, shift, axis=None: pb.roll(a, shift, axis=axis),
        np.tile: lambda A, reps: pb.tile(A, reps),
        np.repeat: lambda a, repeats, axis=None: pb.repeat(a, repeats, axis=axis),
        np.tril: lambda m, k=0: pb.tril(m, k=k),
        np.triu: lambda m, k=0: pb.triu(m, k=k),
        np.pad: lambda array, pad_width, mode="constant", *, constant_values=0: pb.pad(
            array, pad_width, mode, constant_values=constant_values
        ),
        np.concatenate: lambda arrays, axis=0: pb.concat(arrays, axis=axis),
        np.stack: lambda arrays, axis=0: pb.stack(arrays, axis=axis),
        np.vstack: lambda tup: pb.concat([at_least(2, a) for a in tup]),
        np.hstack: lambda tup: pb.concat(
            [at_least(1, a) for a in tup], axis=int(pb.asarray(tup[0]).ndim > 1)
        ),
        np.take: lambda a, indices, axis=None: pb.take(a, indices, axis=axis),
        np.take_along_axis: lambda arr, indices, axis=-1: pb.take_along_axis(
            flat(arr, axis), indices, axis=axis or 0
        ),
        np.dot: dot,
        np.outer: lambda a, b: flat(a)[:, None] * flat(b),
        np.tensordot: lambda a, b, axes=2: pb.tensordot(a, b, axes=axes),
        np.einsum: lambda subscripts, *operands: pb.einsum(subscripts, *operands),
        np.trace: lambda a, offset=0: pb.linalg.trace(
            pb.moveaxis(a, (0, 1), (-2, -1)), offset=offset
        ),
        np.real: lambda val: pb.real(val),
        np.imag: lambda val: pb.imag(val),
        np.angle: lambda z: angle(z),
        np.diag: lambda v, k=0: pb.diag(v, k),
        np.interp: lambda x, xp, fp, left=None, right=None: pb.interp(x, xp, fp, left, right),
        **{getattr(np.fft, name): along_one(name) for name in _TRANSFORMS},
        **{getattr(np.fft, f"{name}n"): along_many(f"{name}n") for name in _TRANSFORMS[:4]},
        **{getattr(np.fft, f"{x}2"): along_many(f"{x}n", (-2, -1)) for x in _TRANSFORMS[:4]},
        np.linalg.norm: norm,
        np.linalg.solve: lambda a, b: pb.linalg.solve(a, b),
        np.linalg.inv: lambda a: pb.linalg.inv(a),
        np.linalg.det: lambda a: pb.linalg.det(a),
        np.linalg.slogdet: lambda a: pb.linalg.slogdet(a),
        np.linalg.cholesky: lambda a: pb.linalg.cholesky(a),
    }
