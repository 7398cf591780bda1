"""Calling a learner's model and loss."""

import functools
import inspect
from types import FunctionType
from typing import Any

from pullback._runtime.context import context
from pullback._transforms.autodiff.structs import Differentiable
from pullback._transforms.compiled import Compiled
from pullback.nn import Module


def call_model(model: Any, inputs: Any) -> Any:
    with context.changed(products_in=context.precision):
        if isinstance(inputs, dict):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def with_targets(model: Any, inputs: Any, targets: Any, key: str) -> Any:
    """A model that returns its own loss is given the targets too, if it takes them."""
    if targets is None:
        return inputs
    if isinstance(inputs, dict):
        whole: Any = {**inputs, key: targets}
    else:
        whole = (*inputs, targets) if isinstance(inputs, tuple) else (inputs, targets)
    return whole if accepts(model, whole) else inputs


def owner_of(loss: Any) -> Module | Differentiable | None:
    """Return the module whose call a loss is. Its parameters are trained with the model's.

    What is merely passed to a loss, such as class weights or a teacher, is not.
    """
    if type(loss) is FunctionType:
        return None
    if isinstance(loss, Module | Differentiable):
        return loss
    if isinstance(loss, functools.partial):
        return owner_of(loss.func)
    if isinstance(loss, Compiled):
        return owner_of(loss.function)
    return owner_of(loss.__self__) if inspect.ismethod(loss) else None


def accepts(model: Any, inputs: Any) -> bool:
    try:
        call_model(inspect.signature(model).bind, inputs)
    except TypeError:
        return False
    return True
