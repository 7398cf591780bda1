"""The rows that a metric keeps of each batch, until its pass has ended.

They are a tuple of chunks, each a dict of arrays with a row for each sample. Adding gives a new
tuple, so a failed step can keep the old one. Chunks merge as the digits of a counter carry, so
there are few of them, and each row is copied only a few times.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from pullback._base.errors import ShapeError
from pullback._graph.types import Array

Chunks: TypeAlias = tuple[Mapping[str, Any], ...]

WHICH = "rows"  # A metric may give this mask of the rows to keep.
_BATCH = "<batch>"  # With it, the ranks' rows can be put in the order of a single process.


def plus(chunks: Chunks, new: Mapping[str, Any], batch: int) -> Chunks:
    """The newest chunk stays as tensors, since its batch's program has yet to run."""
    if len({x.shape[:1] for x in new.values()}) != 1 or not all(x.shape for x in new.values()):
        raise ShapeError(
            "What a metric keeps must have one row for each sample, but has the shapes "
            f"{', '.join(str(x.shape) for x in new.values())}."
        )
    done = [*chunks[:-1], *map(_on_host, chunks[-1:])]
    while len(done) > 1 and len(done[-2][_BATCH]) <= 2 * len(done[-1][_BATCH]):
        done[-2:] = [joined(done[-2:])]
    return *done, {**new, _BATCH: np.array(batch, np.int32)}


def joined(chunks: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    parts = list(map(_on_host, chunks))
    forms = [{key: x.shape[1:] for key, x in part.items() if key != _BATCH} for part in parts]
    for form in forms:
        if form != forms[0]:
            raise ShapeError(
                f"A metric cannot join samples of the shapes {list(forms[0].values())} and "
                f"{list(form.values())}.",
                hint="Pad all batches to one length.",
            )
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def in_order(chunks: Chunks) -> dict[str, Array]:
    """Return all rows, as the metric's `result` takes them."""
    whole = joined(chunks)
    order = np.argsort(whole.pop(_BATCH), kind="stable")
    return {key: x[order] for key, x in whole.items()}


def _on_host(chunk: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {key: np.asarray(x) for key, x in chunk.items()}
    if not arrays[_BATCH].shape:
        arrays[_BATCH] = np.full(len(next(iter(arrays.values()))), arrays[_BATCH])
    if (which := arrays.pop(WHICH, None)) is None or which.all():
        return arrays
    return {key: x[which] for key, x in arrays.items()}
