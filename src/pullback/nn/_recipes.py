"""Copies of a module with new weights. Only a constructor knows how to draw them."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

from pullback._errors import ArgumentError
from pullback._tensor import trees
from pullback._tensor.tensor import Tensor
from pullback.nn._buffer import Buffer
from pullback.nn._deferred import Deferred
from pullback.nn._places import Place, places

Model = TypeVar("Model")


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """A constructor's arguments. They may be anything, so they are never copied or pickled."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def recording(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if type(self).__init__ is __init__:
            object.__setattr__(self, "_recipe", _Recipe(args, kwargs))
        constructor(self, *args, **kwargs)

    return __init__


def forget_recipe(module: Any) -> None:
    object.__setattr__(module, "_recipe", None)


def fresh(model: Model) -> Model:
    """Return a copy whose tensors are what the constructors of its modules now give."""
    drawn: dict[int, Any] = {}
    # An outer constructor comes first, because it may change what an inner one drew.
    for module in trees.walk(model, trees.Struct).values():
        stale = {path: old for path, old in places(module).items() if id(old.value) not in drawn}
        for path, new in places(_rebuilt(module) if stale else None).items():
            if (old := stale.get(path)) and _is_alike(old, new):
                drawn.setdefault(id(old.value), _frozen_like(old.value, copy.copy(new.value)))
    for path, old in places(model).items():
        if id(old.value) not in drawn and not isinstance(old.value, Buffer):
            raise ArgumentError(
                f"Cannot draw {path} anew, because no known constructor makes it.",
                hint="Build the copies yourself: nn.Sequential(*[make() for _ in range(n)]).",
            )
    return copy.deepcopy(model, drawn)


def _rebuilt(module: Any) -> Any:
    """Call the constructor again, on fresh modules. None if its arguments are not known."""
    if not (recipe := getattr(module, "_recipe", None)):
        return None
    given = trees.walk(arguments := (recipe.args, recipe.kwargs), trees.Struct).values()
    replacements = dict(zip(map(id, given), fresh(list(given)), strict=True))
    args, kwargs = trees.transform(arguments, lambda leaf: leaf, replacements)
    return type(module)(*args, **kwargs)


def _is_alike(old: Place, new: Place) -> bool:
    is_lazy = isinstance(new.value, Deferred)
    return type(old.owner) is type(new.owner) and (is_lazy or old.value.shape == new.value.shape)


def _frozen_like(old: Tensor | Deferred, new: Tensor | Deferred) -> Tensor | Deferred:
    is_frozen = old.frozen if isinstance(old, Deferred) else old._frozen
    setattr(new, "frozen" if isinstance(new, Deferred) else "_frozen", is_frozen)
    return new
