"""Checks of callbacks' settings."""

import math
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError


def as_number(
    value: Any, name: str, *, low: float = 0, high: float = math.inf, may_be_low: bool = False
) -> float:
    """Return a number between `low` and `high`."""
    if not isinstance(value, int | float | np.integer | np.floating):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}.")
    if not (low < value < high or (may_be_low and value == low)):
        limits = f"{'at least' if may_be_low else 'above'} {low:g}"
        limits += " and finite" if high == math.inf else f" and below {high:g}"
        raise ArgumentError(f"{name} must be {limits}, but is {value}.")
    return float(value)


def part_of(run: Any, name: str, callback: object, hint: str = "") -> Any:
    """Return something that a `Learner` has and a plain `Run` lacks."""
    if not hasattr(run, name):
        raise ArgumentError(f"{type(callback).__name__} needs the {name} of a Learner.", hint=hint)
    return getattr(run, name)
