"""Reading a choice of rows."""

from typing import Any

import numpy as np

from pullback._base.errors import ArgumentTypeError, IndexRangeError, ShapeError
from pullback._graph.types import Array


def as_rows(choice: Any, length: int) -> Array:
    """Return the indices that a slice, a sequence of indices or a boolean mask picks."""
    if isinstance(choice, slice):
        return np.arange(*choice.indices(length))
    rows = np.asarray(choice)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise ArgumentTypeError(
            f"Rows are picked by a slice, a sequence of indices or a boolean mask, not {choice!r}."
        )
    if rows.dtype.kind == "b":
        if len(rows) != length:
            raise ShapeError(f"The mask has {len(rows)} entries, but there are {length} rows.")
        return np.flatnonzero(rows)
    if (outside := rows[(rows < -length) | (rows >= length)]).size:
        raise IndexRangeError(f"Index {outside[0]} is out of range for {length} rows.")
    return rows.astype(np.int64)
