"""The order of an epoch's samples: shuffled, drawn by weight, or in batches of similar lengths."""

from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph.types import Array
from pullback.data._fields import fields_of, has_fields, holds_numbers

# Samples are sorted within pools of so many batches, so that a batch differs in each epoch.
_POOL, _SMALLEST_POOL = 50, 8


def per_sample(values: Any, count: int, name: str) -> Array:
    """Return a copy of one finite number for each of `count` samples."""
    array = np.array(values)
    if not holds_numbers(array):
        raise ArgumentTypeError(f"{name} must give numbers, not {values!r:.80}.")
    if array.shape != (count,):
        raise ShapeError(
            f"{name} must give one number for each of the {count} samples, not {array.shape}.",
            hint="From a weight for each class, make class_weights[labels]." * (name == "weights"),
        )
    if not (is_finite := np.isfinite(array := array.astype(np.float64))).all():
        sample = int(np.argmin(is_finite))
        raise ArgumentError(
            f"{name} must be finite, but gives {array[sample]} for sample {sample}."
        )
    return array


def as_weights(values: Any, count: int) -> Array:
    weights = per_sample(values, count, "weights")
    if weights.min() < 0 or weights.max() == 0:
        raise ArgumentError(
            f"weights must not be negative or all zero, but are from {weights.min()} to "
            f"{weights.max()}."
        )
    return weights


def lengths_of(measure: Callable[[Any], Any], samples: list[Any]) -> Array:
    return np.array([(_total_length if measure is len else measure)(x) for x in samples])


def _total_length(sample: Any) -> int:
    """`len` itself would count the fields. One of fixed size adds the same to every sample."""
    if has_fields(sample):
        return sum(map(_total_length, fields_of(sample).values()))
    return len(sample) if isinstance(sample, Sized) and getattr(sample, "shape", None) != () else 0


def shuffled(count: int, weights: Array | None, generator: np.random.Generator) -> Array:
    if weights is None:
        return generator.permutation(count)
    ends = np.cumsum(weights / weights.max())
    return np.searchsorted(ends / ends[-1], generator.random(count), side="right")


def by_length(order: Array, lengths: Array) -> Array:
    return order[np.argsort(lengths[order], kind="stable")]


def grouped(order: Array, lengths: Array, size: int, generator: np.random.Generator) -> Array:
    """Arrange a random order in batches of similar lengths, which come in random order.

    The short last batch keeps its random samples, or `drop_last` would always drop the longest.
    """
    count = len(order) // size
    pools = max(-(-count // _POOL), 1 + (count >= 2 * _SMALLEST_POOL))
    parts = np.array_split(order[: count * size].reshape(count, size), pools)
    batches = np.concatenate([by_length(x.ravel(), lengths) for x in parts]).reshape(count, size)
    return np.concatenate([generator.permutation(batches).ravel(), order[count * size :]])
