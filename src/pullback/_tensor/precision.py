"""Mixed precision: the dtype to which products round their operands."""

import contextlib

from pullback._base.errors import ArgumentError
from pullback._graph.types import Dtype, bfloat16
from pullback._runtime.context import context

_NARROWED = {"float32": None, "bfloat16": bfloat16}


def precision(name: str) -> contextlib.AbstractContextManager[None]:
    """Inside this block, float32 products, convolutions and attention are done in this precision.

    "float32" exempts part of a model from a learner's mixed precision. "bfloat16" turns it on.
    """
    return context.changed(products_in=narrowed_by(name))


def narrowed_by(name: str) -> Dtype | None:
    if str(name) not in _NARROWED:
        raise ArgumentError(f'precision must be "float32" or "bfloat16", not {name!r}.')
    return _NARROWED[str(name)]
