"""Whether the matrix unit may be used: the system must lend its tiles, and it must be right."""

import ctypes
import functools

import numpy as np

from pullback._backends.buffer import Block
from pullback._backends.cpu.machine_code import load
from pullback._backends.cpu.matrix_products import MatrixContraction, gains
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage
from pullback._backends.cpu.tiles import Axis, Method, best_tile
from pullback._base import settings
from pullback._base.system import native
from pullback._graph.sizes import call, decided
from pullback._graph.types import Shape, bfloat16, float32

_Kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2, ctypes.c_void_p)
# With edges on every side, and more than one block of the summed axis.
_ROWS, _LENGTH, _COLUMNS = 37, 530, 41


def suits(method: Method, left: Shape, right: Shape, target: Target) -> bool:
    """Whether the matrix unit is to multiply operands of these shapes."""
    sizes = left[-2], left[-1], right[-1]
    return target.has_matrix_unit and decided(call(gains, method, *sizes)) and is_usable(target)


@functools.cache
def is_usable(target: Target) -> bool:
    if not settings.uses_matrix_unit():
        return False
    if not (target.models_matrix_unit or native.request_matrix_tiles()):
        settings.logger.info("The system does not lend AMX's tiles, so products use vectors.")
        return False
    if not all(_is_right(x, target) for x in (Method.ONE_PIECE, Method.THREE_PIECES)):
        settings.logger.warning("AMX got a known product wrong, so products use vectors.")
        return False
    return True


def _is_right(method: Method, target: Target) -> bool:
    """Run a known product through the emitter that all the others use."""
    random = np.random.default_rng(0)
    left, right = (random.standard_normal((x, _LENGTH), np.float32) for x in (_ROWS, _COLUMNS))
    if method is Method.ONE_PIECE:
        left, right = (x.astype(bfloat16).astype(float32) for x in (left, right))
    arrays = left, right, np.zeros((_ROWS, _COLUMNS), float32)
    one, other, out = (Storage(x.size, float32).whole() for x in arrays)
    rows = (Axis(_ROWS, left=_LENGTH, out=_COLUMNS),)
    product = MatrixContraction(
        one, other, out, [Axis(1)], rows, [Axis(_LENGTH, 1, 1)], _COLUMNS,
        panel_stride=_LENGTH, tile=best_tile(rows, _COLUMNS, float32, target), method=method,
    )  # fmt: skip
    kernel = product.emit(target, {})
    function, scratch = (
        load([kernel.text], target)[kernel.text],
        Block.allocate(kernel.scratch_bytes),
    )
    bases, places = np.array([x.ctypes.data for x in arrays]), np.array([0, 0, 1, 0, 2, 0])
    _Kernel(function.address)(
        bases.ctypes.data, places.ctypes.data, 0, kernel.units, scratch.address
    )
    exact = np.einsum("ik,jk", left, right, dtype=float)
    return bool(abs(arrays[2] - exact).max() < 2.0**-20 * abs(exact).max())
