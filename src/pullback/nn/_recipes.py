"""Copies of a module with new weights. Only a constructor knows how to draw them."""

import contextlib
import copy
import functools
import pickle
from collections.abc import Callable, Sized
from typing import Any, Self, TypeVar

from pullback._backends import devices
from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._graph.places import place_of
from pullback._tensor.applying import beside
from pullback._tensor.creation import astype
from pullback._tensor.tensor import Tensor
from pullback.nn._buffer import Buffer
from pullback.nn._deferred import Deferred
from pullback.nn._hidden import refuse_hidden_layers
from pullback.nn._occurrences import Occurrence, occurrences

Model = TypeVar("Model")


class _Part(str):
    """The path at which a module keeps another that it was given. It keeps no weights alive."""


class _Recipe:
    """A constructor's `(args, kwargs)`, or None if they were lost. Copies of a module share it."""

    def __init__(self, arguments: Any) -> None:
        self.arguments = arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Arguments may be anything, and must neither stop a model's pickling nor swell it."""
        with contextlib.suppress(Exception):
            pickle.dumps(trees.transform(self.arguments, _small))
            return _Recipe, (self.arguments,)
        return _Recipe, (None,)


def _small(value: Any) -> Any:
    if isinstance(value, Sized) and not isinstance(value, str):
        raise pickle.PicklingError
    return value


def recording(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        if type(self).__init__ is not __init__:
            return
        refuse_hidden_layers(self, (args, kwargs))
        if given := trees.walk(arguments := (args, kwargs), trees.Struct):
            kept = {id(x): _Part(path) for path, x in trees.walk(self, trees.Struct).items()}
            replacements = {id(x): kept.get(id(x), x) for x in given.values()}
            arguments = trees.replaced(arguments, replacements)
        object.__setattr__(self, "_recipe", _Recipe(arguments))

    return __init__


def fresh(model: Model) -> Model:
    """Return a copy whose tensors are what the constructors of its modules now give."""
    drawn: dict[int, Any] = {}
    # An outer constructor comes first, because it may change what an inner one drew.
    for module in trees.walk(model, trees.Struct).values():
        stale = {
            path: old for path, old in occurrences(module).items() if id(old.value) not in drawn
        }
        for path, new in occurrences(_rebuilt(module) if stale else None).items():
            if (old := stale.get(path)) and _is_alike(old, new):
                drawn.setdefault(id(old.value), _kept_like(old.value, new.value))
    for path, old in occurrences(model).items():
        if id(old.value) not in drawn and not isinstance(old.value, Buffer):
            raise _refusal(f"{path} anew, because no known constructor makes it")
    return copy.deepcopy(model, drawn)


def _rebuilt(module: Any) -> Any:
    """Call the constructor again, on fresh modules. None if the module has no constructor."""
    if not (recipe := getattr(module, "_recipe", None)):
        return None
    parts = {path: occurrence.value for path, occurrence in occurrences(module, object).items()}
    if recipe.arguments is None or {*trees.walk(recipe.arguments, _Part).values()} - parts.keys():
        raise _refusal(f"a {type(module).__name__} anew, because its first arguments are lost")
    arguments = trees.transform(recipe.arguments, lambda x: parts[x] if type(x) is _Part else x)
    given = trees.walk(arguments, trees.Struct).values()
    replacements = dict(zip(map(id, given), fresh(list(given)), strict=True))
    args, kwargs = trees.replaced(arguments, replacements)
    return type(module)(*args, **kwargs)


def _refusal(reason: str) -> ArgumentError:
    return ArgumentError(
        f"Cannot draw {reason}.",
        hint="Build the copies yourself: nn.Sequential(*[make() for _ in range(n)]).",
    )


def _is_alike(old: Occurrence, new: Occurrence) -> bool:
    is_lazy = isinstance(new.value, Deferred)
    return type(old.owner) is type(new.owner) and (is_lazy or old.value.shape == new.value.shape)


def _kept_like(old: Tensor | Deferred, new: Tensor | Deferred) -> Tensor | Deferred:
    """Return `new`, frozen if `old` is, and on its device and in its dtype."""
    is_frozen = old.frozen if isinstance(old, Deferred) else old._frozen
    if isinstance(new, Tensor):
        new = type(new)(beside(astype(new, old.dtype), old) if isinstance(old, Tensor) else new)
        new._frozen = is_frozen
        return new
    new = copy.copy(new)
    new.frozen = is_frozen
    if isinstance(old, Deferred):
        new._device = getattr(old, "_device", None)
    elif devices.in_use:
        new._device = place_of(old._node)
    return new
