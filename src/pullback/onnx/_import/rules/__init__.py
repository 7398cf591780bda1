"""What each ONNX op does, by family. An op that ONNX defines by a body of others needs no rule."""

# ruff: noqa: F401
from pullback.onnx._import.rules import (
    composite,
    contraction,
    control,
    elementwise,
    grid,
    indexing,
    ordering,
    quantization,
    random,
    recurrent,
    reduction,
    resampling,
    shape,
    signal,
    window,
)
