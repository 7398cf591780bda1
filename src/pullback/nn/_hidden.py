"""Layers in a container that is no tree, which would be neither trained nor saved."""

import collections
import types
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError
from pullback.nn._occurrences import occurrences


def refuse_hidden_layers(module: trees.Struct, arguments: Any) -> None:
    """Check a new module. What its constructor was given may have another owner."""
    for name, value in vars(module).items():
        layers = [x for x in _items(value) if isinstance(x, trees.Struct) and occurrences(x)]
        if layers:
            given = trees.flatten(arguments, whole=True).values
            known = {id(x) for x in (*given, *trees.walk(module, trees.Struct).values())}
            if id(value) not in known and not known.issuperset(map(id, layers)):
                raise ArgumentTypeError(
                    f"{type(module).__name__}.{name} holds layers in a {type(value).__name__}, "
                    "where they would be neither trained nor saved.",
                    hint="Use a list, a tuple or a dict. To leave a layer untrained, freeze it.",
                )


def _items(value: Any) -> Any:
    if isinstance(value, types.SimpleNamespace):
        return vars(value).values()
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    return value if isinstance(value, set | frozenset | collections.deque) else ()
