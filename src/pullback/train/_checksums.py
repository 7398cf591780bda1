"""Checksums of arrays, at a bounded cost."""

import zlib
from typing import Any

import numpy as np

MOST_BYTES = 2**22


def sampled(array: Any, most_bytes: int) -> Any:
    """Return evenly spaced rows of an array, or parts of them, with about so many bytes."""
    for axis in range(array.ndim):
        step = min(-(-array.nbytes // most_bytes), array.shape[axis] // (1 if axis else 16))
        array = array[(slice(None),) * axis + (slice(None, None, max(step, 1)),)]
    return array


def checksum(array: Any, most_bytes: int = MOST_BYTES) -> int:
    return zlib.crc32(sampled(np.asarray(array), most_bytes).tobytes())
