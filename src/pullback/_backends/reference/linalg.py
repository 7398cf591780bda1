import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pullback._base.system import processes
from pullback._graph.node import RuleTable
from pullback._graph.ops import linalg
from pullback._graph.types import Array, double_dtype

# The limit on threads is the whole process's, so one caller at a time may set and restore it.
_limiting = threading.Lock()
processes.hold_over_forks(_limiting)


@functools.cache
def _thread_pools() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """LAPACK's bits depend on its thread count, and a resumed run may have other cores."""
    with _limiting, _thread_pools().limit(limits=1):
        yield


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give NaN for each matrix that `function` refuses, and for those on which it might hang."""

    def rule(a: Array, *others: Array, **attributes: Any) -> Any:
        a, attempt = a.astype(double_dtype(a.dtype)), functools.partial(function, **attributes)
        bad = np.asarray(~np.isfinite(a).all(axis=(-2, -1)))
        a[bad] = stand_in = np.eye(*a.shape[-2:])
        with _one_thread():
            try:
                found = attempt(a, *others)
            except np.linalg.LinAlgError:  # NumPy does not say which matrices were at fault.
                for place in np.ndindex(bad.shape):
                    try:
                        attempt(a[place], *(x[place] for x in others))
                    except np.linalg.LinAlgError:
                        a[place], bad[place] = stand_in, True
                found = attempt(a, *others)
        return [_spoilt(x, bad) for x in found] if isinstance(found, tuple) else _spoilt(found, bad)

    return rule


def _spoilt(x: Array, bad: Array) -> Array:
    return np.where(np.expand_dims(bad, tuple(range(bad.ndim, x.ndim))), np.nan, x)


def _symmetric(a: Array) -> Array:
    return a / 2 + a.mT.conj() / 2


def _cofactors(a: Array) -> Array:
    u, values, vh = np.linalg.svd(a)
    is_own = np.eye(a.shape[-1], dtype=bool)
    others = np.where(is_own, 1, values[..., None]).prod(axis=-2, keepdims=True)
    orientation = np.sign(np.linalg.det(u) * np.linalg.det(vh))
    return np.asarray(orientation[..., None, None] * np.conj((u * others) @ vh))


def _substituted(a: Array, b: Array, *, upper: bool) -> Array:
    """NumPy has no triangular solver."""
    a, x = (each.astype(double_dtype(each.dtype)) for each in (a, b))
    with _one_thread():
        for row in range(a.shape[-1])[:: -1 if upper else 1]:
            known = slice(row + 1, None) if upper else slice(row)
            x[..., row, :] -= (a[..., row : row + 1, known] @ x[..., known, :])[..., 0, :]
            x[..., row, :] /= a[..., row, row, None]
    return _spoilt(x, np.asarray((np.linalg.diagonal(a) == 0).any(axis=-1)))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    linalg.solve: lambda a, b, transposed=False: np.linalg.solve(a.mT if transposed else a, b),
    linalg.det: np.linalg.det,
    linalg.cofactors: _cofactors,
    linalg.slogdet: np.linalg.slogdet,
    linalg.pinv: lambda a, rtol: np.linalg.pinv(a, rtol=rtol),
    linalg.cholesky: lambda a: np.linalg.cholesky(_symmetric(a)),
    linalg.eigh: lambda a: np.linalg.eigh(_symmetric(a)),
    linalg.eig: np.linalg.eig,
    linalg.qr: lambda a, complete: np.linalg.qr(a, "complete" if complete else "reduced"),
    linalg.svd: lambda a, complete: np.linalg.svd(a, full_matrices=complete),
}
rules = RuleTable({op: _total(function) for op, function in _FUNCTIONS.items()})
rules[linalg.solve_triangular] = _substituted
