"""Making one source of another: by transforming its samples, or by choosing some."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._tensor.arguments import as_integer
from pullback.data._image_transforms import Geometric, Photometric
from pullback.data._randomness import key_of
from pullback.data._rows import as_rows
from pullback.data._sources import Arrays, Mapped, OnField, Stream, Subset, Transform, as_source
from pullback.data._table import Table


def map(
    source: Any,
    *transforms: Transform,
    field: int | str | None = None,
    mask: int | str | Sequence[int | str] = (),
) -> Any:
    """Return a source whose samples go through each of `transforms` as they are loaded.

    A transform takes a sample and returns one; the items of a tuple or dict are its fields. With
    `field`, a position or a key, it takes and returns only that field. `mask` names one or more
    other fields that the image transforms move together with it.

    Masks are resampled by nearest pixel, and `ColorJitter`, `RandomErasing` and `Normalize` leave
    them alone. Two separate calls of `map` would draw different random numbers for the two fields.
    A function of your own needs a `map` without `mask`.
    """
    source, masks = as_source(source), (mask,) if isinstance(mask, int | str) else tuple(mask)
    if masks and (field is None or len({field, *masks}) <= len(masks)):
        raise ArgumentError("With mask=, name the image as another field, as in field=0, mask=1.")
    for transform in transforms:
        if not callable(transform):
            raise ArgumentTypeError(f"A transform must be a function, not {transform!r}.")
        if masks and not isinstance(transform, Geometric | Photometric):
            raise ArgumentTypeError(
                f"With mask=, it is not known what {transform!r} should do to the mask.",
                hint="Give it a data.map of its own: with field= if it moves no pixel, and else "
                "as a function of the whole sample.",
            )
        moved = masks if isinstance(transform, Geometric) else ()
        whole = transform if field is None else OnField(transform, field, moved)
        if isinstance(source, Stream):
            source = Stream(source.items, [*source.transforms, whole])
        else:
            source = Mapped(source, whole)
    return source


def subset(source: Any, rows: Any) -> Any:
    """Return the samples that `rows` picks: a slice, a sequence of indices, or a boolean mask.

    Arrays give arrays and a table gives a table. Any other data set gives a view of itself.
    """
    source = _indexable(source)
    rows = as_rows(rows, len(source))
    if isinstance(source, Arrays):
        return source.gather(rows)
    return source[rows] if isinstance(source, Table) else Subset(source, rows)


def split(source: Any, sizes: Sequence[float], *, seed: int = 0) -> list[Any]:
    """Split the samples at random. `sizes` are counts, or fractions that sum to 1.

    The parts depend only on `seed` and the length, so a restarted script gets the same ones. Arrays
    and tables are copied, any other data set gives views, and a stream is an error.
    """
    source = _indexable(source)
    total, given = len(source), np.asarray(sizes)
    if given.ndim != 1 or given.dtype.kind not in "iuf" or not (given > 0).all():
        raise ArgumentError(f"sizes must list positive sizes, such as [0.8, 0.2], not {sizes!r}.")
    ends = np.cumsum(given)
    if given.dtype.kind == "f" and math.isclose(given.sum(), 1):
        ends = np.rint(ends * total).astype(int)
    elif given.dtype.kind == "f" or given.sum() != total:
        raise ArgumentError(
            f"The sizes {given.tolist()} must sum to 1, or be counts that sum to {total}."
        )
    order = np.random.default_rng(key_of(as_integer(seed, "seed"), "split")).permutation(total)
    parts = np.split(order, ends[:-1])
    if not all(len(part) for part in parts):
        raise ArgumentError(f"Splitting {total} samples as {given.tolist()} leaves a part empty.")
    return [subset(source, np.sort(part)) for part in parts]


def _indexable(source: Any) -> Any:
    source = as_source(source)
    if isinstance(source, Stream):
        raise ArgumentTypeError(
            "A stream has no length and no indices, so samples cannot be picked from it.",
            hint="If it fits in memory, pass list(stream).",
        )
    return source
