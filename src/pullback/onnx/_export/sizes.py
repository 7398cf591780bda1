"""Sizes that follow the batch.

A model is traced at several batch sizes. A number that differs between the traces is kept as its
value in each, and is written as the polynomial of the batch size that goes through them all.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pullback.onnx._types import UnsupportedError


class NotFollowingError(UnsupportedError):
    """Traces at different batch sizes that no one ONNX graph describes."""

    def __init__(self, difference: str, **where: Any) -> None:
        super().__init__(
            f"The batch axis cannot stay free: {difference}.",
            hint="Pass free_batch=False to fix it, or list the inputs that have a batch axis.",
            **where,
        )


def _lifted(function: Callable[[int, int], int]) -> Callable[[Size, Length], Length]:
    def method(self: Size, other: Length) -> Length:
        theirs = other.values if isinstance(other, Size) else [other] * len(self.values)
        return length_of(list(map(function, self.values, theirs)))

    return method


@dataclasses.dataclass(frozen=True)
class Size:
    """An integer's value in each trace."""

    values: tuple[int, ...]

    __add__ = __radd__ = _lifted(operator.add)
    __mul__ = __rmul__ = _lifted(operator.mul)
    __sub__ = _lifted(operator.sub)
    __rsub__ = _lifted(lambda ours, theirs: theirs - ours)

    def coefficients(self, batch: Length) -> list[int]:
        """Return those of `batch ** 2`, `batch` and 1. Three traces set them, and one checks."""
        assert isinstance(batch, Size)
        found = [round(each) for each in np.polyfit(batch.values[:3], self.values[:3], 2)]
        if (found[0] * batch + found[1]) * batch + found[2] != self:
            pairs = dict(sorted(zip(batch.values, self.values, strict=True)))
            raise NotFollowingError(
                f"by batch size, a number here is {pairs}, which is no polynomial"
            )
        return found


Length: TypeAlias = int | Size
Lengths: TypeAlias = tuple[Length, ...]


def length_of(values: Sequence[int]) -> Length:
    return values[0] if len(set(values)) == 1 else Size(tuple(values))


def typical(length: Length) -> int:
    return length.values[0] if isinstance(length, Size) else length


class Span(NamedTuple):
    """A range of positions."""

    start: Length
    length: Length
    step: Length

    @property
    def last(self) -> Length:
        return self.start + (self.length - 1) * self.step


class Differing(NamedTuple):
    """An attribute that is no integer, as it is in each trace."""

    values: Sequence[Any]


def merged(values: Sequence[Any]) -> Any:
    """Return one attribute that stands for its value in each trace."""
    first = values[0]
    if isinstance(first, range):
        return Span(*merged([(each.start, len(each), each.step) for each in values]))
    if isinstance(first, tuple) and all(len(each) == len(first) for each in values):
        return getattr(first, "_make", tuple)(map(merged, zip(*values, strict=True)))
    if all(type(each) is int for each in values):
        return length_of(values)
    return first if all(each == first for each in values) else Differing(values)
