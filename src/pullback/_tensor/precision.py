"""Mixed precision: the dtype to which products round their operands."""

import contextlib

from pullback._base.errors import ArgumentError
from pullback._graph.types import Dtype, bfloat16
from pullback._runtime.context import context

_NARROWED = {"float32": None, "bfloat16": bfloat16}


def precision(name: str) -> contextlib.AbstractContextManager[None]:
    """Inside this block, run float32 products, convolutions and attention in this precision.

    "bfloat16" turns mixed precision on, and "float32" exempts part of a model from it.

    On a CPU with bfloat16 instructions, all but small or thin matrix products and convolutions use
    them, while attention stays on ordinary vector instructions. These instructions treat subnormal
    bfloat16 operands as zero.

    Intel's AMX also computes large float32 products, by splitting each number into three bfloat16
    parts. On the software model of the unit this is no less accurate than vector code, but the last
    bits differ, so an exact resume needs the same `PULLBACK_AMX`. Infinities and NaN keep their
    meaning, though they and results above about 1e24 take longer. The sizes at which AMX takes over
    are an estimate. If the system does not grant its use, products run on vector instructions.
    """
    return context.changed(products_in=narrowed_by(name))


def narrowed_by(name: str) -> Dtype | None:
    if (text := str(name)) not in _NARROWED:
        raise ArgumentError(f'precision must be "float32" or "bfloat16", not {name!r}.')
    return _NARROWED[text]
