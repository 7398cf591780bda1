"""The rules of every op, by family."""

# ruff: noqa: F401
from pullback.onnx._export.rules import (
    composite,
    contraction,
    control,
    elementwise,
    fourier,
    indexing,
    ordering,
    recurrent,
    reduction,
    shape,
    window,
)
