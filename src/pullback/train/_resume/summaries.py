"""Short summaries of values, which tell them from others but forgive rounding."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._graph.pairs import packed_array
from pullback._graph.types import kind_of
from pullback._tensor.tensor import Tensor
from pullback.train._checksums import checksum, sampled

_MOST_BYTES = 2**20


def summary(batches: list[Any], tolerance: float) -> dict[str, Any]:
    fields: dict[str, list[Any]] = {}
    for batch in batches:
        flat = trees.flatten(dict(batch) if isinstance(batch, Mapping) else batch)
        for n in flat.leaves():
            top = n
            while flat.owners[top] > 0:
                top = flat.owners[top]
            fields.setdefault(str(flat.keys[top]), []).append(flat.values[n])
    return {key: of_values(values, tolerance) for key, values in fields.items()}


def has_non_finite(field: Any) -> bool:
    return isinstance(field, dict) and not field.get("finite", True)


def agree(first: Any, second: Any, tolerance: float | None = None) -> bool:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return bool(first == second)
    tolerance, floor = tolerance or first["tolerance"], 1e-6 * first["sums"][0][0]
    return first["count"] == second["count"] and all(
        np.abs(np.subtract(ours, theirs)).max() <= tolerance * ours[0] + floor
        for ours, theirs in zip(first["sums"], second["sums"], strict=True)
    )


def of_values(values: list[Any], tolerance: float) -> Any:
    """Return a checksum of labels and texts, or a sketch of measurements."""
    arrays = []
    for value in values:
        if isinstance(value, Tensor | np.ndarray | int | float | list) or hasattr(value, "numpy"):
            value = np.atleast_1d(packed_array(np.asarray(value)))
            is_numbers = kind_of(value.dtype) in "biuf"
            value = sampled(value, _MOST_BYTES // len(values)) if is_numbers else value
        arrays.append(value)
    if not all(isinstance(x, np.ndarray) and kind_of(x.dtype) in "biuf" for x in arrays):
        items = (sampled(x, 2**12).ravel() if isinstance(x, np.ndarray) else [x] for x in arrays)
        texts = [x if isinstance(x, str | bytes) else type(x).__name__ for y in items for x in y]
        return zlib.crc32(ascii(list(map(str, texts))).encode())
    if all(kind_of(x.dtype) != "f" and x.dtype != np.uint8 for x in arrays):
        return checksum(np.concatenate([x.ravel() for x in arrays]).astype(np.int64))
    is_table = len(arrays) == 1 and arrays[0].size
    matrix = arrays[0] if is_table else np.concatenate([x.ravel() for x in arrays])
    return _sketch(matrix.reshape(len(matrix), -1 if is_table else 1), tolerance)


def _sketch(matrix: Any, tolerance: float) -> dict[str, Any]:
    """The norm and three random projections: of the values, and of their spread in each column."""
    values = np.nan_to_num(matrix.astype(np.float64), posinf=0, neginf=0)
    # The numbers of this generator are the same in every release of NumPy.
    left, right = (
        np.random.RandomState(n).uniform(-2, 2, (3, x)) for n, x in enumerate(values.shape)
    )
    parts = values, values - values.sum(0) / max(len(values), 1)
    sums = [[np.linalg.norm(x), *((left @ x) * right).sum(1)] for x in parts]
    sketch = {"count": values.size, "tolerance": tolerance, "sums": np.array(sums).tolist()}
    return sketch | {"finite": bool(np.isfinite(matrix).all())}
