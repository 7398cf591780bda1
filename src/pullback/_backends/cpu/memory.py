"""The memory plan: one arena, in which values that are never alive together share space."""

import bisect
from collections import defaultdict
from collections.abc import Container, Sequence

from pullback._backends.buffer import ALIGNMENT
from pullback._backends.cpu.terms import Storage


def plan(
    uses: Sequence[Sequence[Storage]], outside: Container[Storage]
) -> tuple[dict[Storage, int], int]:
    """Return the offset of each storage that the phases use, and the arena's size in bytes."""
    last_use = {storage: phase for phase, used in enumerate(uses) for storage in used}
    offsets: dict[Storage, int] = {}
    alive: list[tuple[int, int]] = []
    ending: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    total = 0
    for phase, used in enumerate(uses):
        for storage in used:
            if storage not in offsets and storage not in outside:
                size = -(-storage.nbytes // ALIGNMENT) * ALIGNMENT
                offsets[storage] = start = _tightest_gap(alive, size)
                bisect.insort(alive, (start, start + size))
                ending[last_use[storage]].append((start, start + size))
                total = max(total, start + size)
        for extent in ending.pop(phase, ()):
            del alive[bisect.bisect_left(alive, extent)]
    return offsets, total


def _tightest_gap(alive: list[tuple[int, int]], size: int) -> int:
    ends = [0, *(end for _, end in alive)]
    gaps = [
        (start - end, end)
        for (start, _), end in zip(alive, ends, strict=False)
        if start - end >= size
    ]
    return min(gaps)[1] if gaps else ends[-1]
