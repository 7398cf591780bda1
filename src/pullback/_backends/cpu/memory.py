"""The memory plan: one arena, in which values that are never alive together share space."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from pullback._backends.buffer import ALIGNMENT


def plan(uses: Sequence[Sequence[int]], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Given the storages that each phase uses, return their offsets and the arena's size."""
    last_use = {storage: phase for phase, used in enumerate(uses) for storage in used}
    offsets, total = [0] * len(sizes), 0
    starts, ends = list[int](), [0]  # Of those alive, in order. A gap is from an end to a start.
    ending: defaultdict[int, list[int]] = defaultdict(list)
    for phase, used in enumerate(uses):
        for storage in used:
            if (last := last_use.pop(storage, None)) is None or not sizes[storage]:
                continue
            size = sizes[storage] + -sizes[storage] % ALIGNMENT
            gaps = [(b - a, a) for a, b in zip(ends, starts, strict=False) if b - a >= size]
            offsets[storage] = start = min(gaps)[1] if gaps else ends[-1]
            starts.insert(position := bisect.bisect(starts, start), start)
            ends.insert(position + 1, start + size)
            ending[last].append(start)
            total = max(total, ends[-1])
        for start in ending.pop(phase, ()):
            del ends[(position := bisect.bisect_left(starts, start)) + 1], starts[position]
    return offsets, total
