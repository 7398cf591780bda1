"""A made-up batch like a real one, to probe a run whose data cannot be read without using it up."""

from typing import Any

import numpy as np

from pullback._graph.types import is_inexact
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor
from pullback.train._batches import samples_in

_SAMPLES = 4


def outline_of(batch: Any) -> Any:
    """Return as JSON the structure, the types and the integers' ranges, but none of the data."""
    samples = samples_in(batch)

    def outline(value: Any) -> Any:
        if isinstance(value, dict):
            return {"dict": {key: outline(x) for key, x in value.items() if type(key) is str}}
        if isinstance(value, tuple | list):
            return {"tuple": list(map(outline, value))}
        if not isinstance(value, Tensor):
            return None
        shape = [min(x, _SAMPLES) if x == samples else x for x in value.shape[:1]]
        highest = None if is_inexact(value.dtype) else int(np.asarray(value).max(initial=0))
        return {"shape": [*shape, *value.shape[1:]], "dtype": value.dtype.name, "highest": highest}

    return outline(batch) if samples else None


def batch_like(outline: Any) -> Any:
    random = np.random.RandomState(0)  # Its numbers are the same in every release of NumPy.

    def made(part: Any) -> Any:
        match part:
            case {"dict": parts}:
                return {key: made(x) for key, x in parts.items()}
            case {"tuple": parts}:
                return tuple(map(made, parts))
            case {"shape": shape, "dtype": dtype, "highest": highest}:
                values = np.asarray(random.random_sample(shape))
                values = values if highest is None else np.floor(values * (highest + 1))
                return asarray(values.astype(dtype), dtype=np.dtype(dtype))
        return None

    return made(outline)
