"""Modules made of other modules."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from pullback._base.errors import ArgumentTypeError, IndexRangeError, PullbackError
from pullback._base.system import machine
from pullback._tensor.arguments import as_integer
from pullback._tensor.leaves import leaves
from pullback.nn._module import Module
from pullback.nn._recipes import fresh

_BYTES_OF_A_PLACE = 100  # A name, and its entry in a dict.


class Sequential(Module):
    """Layers and plain functions, each applied to the result of the one before."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for position, layer in enumerate(layers):
            self._place(position, layer)

    def __call__(self, x: Any) -> Any:
        for position, layer in enumerate(self):
            try:
                x = layer(x)
            except PullbackError as error:
                if position and isinstance(x, tuple) and not error.hint:
                    error.hint = (
                        f"Item {position} of a Sequential was given a tuple. To pass on only its "
                        "first part, put `lambda result: result[0]` before it."
                    )
                raise
        return x

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter([layer for name, layer in vars(self).items() if name.isdecimal()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        """Return one layer, or a `Sequential` that shares some of the layers."""
        if isinstance(index, slice):
            part = Sequential(*list(self)[index])
            part.training = self.training
            return part
        return list(self)[self._position(index)]

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        self._place(self._position(index), layer)

    def append(self, layer: Callable[..., Any]) -> Self:
        """Add a layer at the end."""
        self._place(len(self), layer)
        return self

    def _position(self, index: int) -> int:
        if not -len(self) <= (index := as_integer(index, "A layer's position")) < len(self):
            raise IndexRangeError(f"Index {index} is out of range for {len(self)} layers.")
        return index % len(self)

    def _place(self, position: int, layer: Callable[..., Any]) -> None:
        if isinstance(layer, type) or not callable(layer):
            raise ArgumentTypeError(
                f"Sequential's item {position} must be a layer or a function, not {layer!r}.",
                hint=f"Make one, as in {layer.__name__}()."
                if isinstance(layer, type)
                else "Unpack a list, as in Sequential(*layers)." * isinstance(layer, list | tuple),
            )
        setattr(self, str(position), layer)

    def repeat(self, count: int, *, share: bool = False) -> "Sequential":
        """Return these layers `count` times over.

        Each copy has new weights, drawn by calling the layers' constructors again. With `share`,
        every round uses these very layers.

        Constructors are called with their original arguments, so they should have no other side
        effects. Copies keep their device, dtype and frozen state, but a lazy layer becomes lazy
        again and takes the default float. A parameter that no constructor creates is an error. So
        is an unpickled layer that was built from an array or a lambda, because pickling drops those
        arguments. In these cases, build the list yourself.
        """
        layers = list(self) if type(self) is Sequential else [self]  # A subclass may add to them.
        rounds = range(count := as_integer(count, "count", least=0))
        copied = 0 if share else sum(x.size * x.dtype.itemsize for x in leaves(self).values())
        machine.require_memory(count * (copied + _BYTES_OF_A_PLACE), f"A repeat of {count}")
        return Sequential(*[each for _ in rounds for each in (layers if share else fresh(layers))])


class Identity(Module):
    """Return the input. It stands in for a layer that is left out."""

    def __call__(self, x: Any) -> Any:
        return x
