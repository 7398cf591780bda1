"""Modules made of other modules."""

from collections.abc import Callable, Iterator
from typing import Any

from pullback._errors import ArgumentTypeError, IndexRangeError
from pullback.nn._module import Module


class Sequential(Module):
    """Layers and plain functions, each applied to the result of the one before."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for position, layer in enumerate(layers):
            if isinstance(layer, type) or not callable(layer):
                raise ArgumentTypeError(
                    f"Sequential's item {position} must be a layer or a function, not {layer!r}.",
                    hint=f"Make one, as in {layer.__name__}()." if isinstance(layer, type) else "",
                )
            setattr(self, str(position), layer)

    def __call__(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter([layer for name, layer in vars(self).items() if name.isdecimal()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        """Return one layer, or a `Sequential` that shares some of the layers."""
        if isinstance(index, slice):
            return Sequential(*list(self)[index])
        if not -len(self) <= index < len(self):
            raise IndexRangeError(f"Index {index} is out of range for {len(self)} layers.")
        return list(self)[index]
