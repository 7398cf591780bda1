"""A group of steps that share their chunks, and the guess at what each count of chunks costs."""

import math
from typing import NamedTuple, TypeGuard

from pullback._backends.cpu import loops
from pullback._backends.cpu.copies import copied
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.regions import Chunks, Step
from pullback._backends.cpu.splitting import Split, first_chunk, one_chunk_of, splits
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, storages
from pullback._backends.cpu.tiles import Contraction
from pullback._graph.sizes import common_factor

# A rough model of a core, in cycles and bytes. It affects speed alone.
_CACHE, _CYCLES_A_FAR_BYTE = 512 * 1024, 1 / 12
_SHARED_CACHE = 32 * 2**20
_CALL, _WAIT, _LEAST_WORK = 100, 1000, 20_000
# A tiny step may cost a little, since what it leads to may save a lot.
_SLACK = 1.02
_MOST_CHUNKS = 512


class _Chunking(NamedTuple):
    """A group's steps in so many `chunks`."""

    chunks: int
    cycles: float
    splits: tuple[Split, ...]
    strides: dict[Storage, int]
    shared: frozenset[Storage]  # What some chunk reads beyond its own part.


class Group:
    """Steps from the last to the first, with a plan for each count of chunks that suits them."""

    def __init__(self, last: Step, target: Target, threads: int) -> None:
        self.steps, self.plans = [last], list[_Chunking]()
        self._target, self._threads = target, threads
        if _can_split(last) and (cycles := self._alone(last)) > _LEAST_WORK:
            size = last.size if isinstance(last, FusedLoop) else math.prod(last.sizes[:2])
            size = common_factor(size)
            counts = [count for count in range(2, _MOST_CHUNKS + 1) if size % count == 0]
            empty = [_Chunking(count, _WAIT * threads, (), {}, frozenset()) for count in counts]
            self.plans, self._cycles = self._extended(empty, last), cycles

    def took(self, step: Step) -> bool:
        """Add an earlier step, if that is possible and seems to pay."""
        if not _can_split(step) or not (plans := self._extended(self.plans, step)):
            return False
        cycles = min(plan.cycles for plan in plans)
        if cycles > _SLACK * (self._cycles + self._alone(step)):
            return False
        self.steps.append(step)
        self.plans, self._cycles = [plan for plan in plans if plan.cycles < 1.5 * cycles], cycles
        return True

    def finished(self, private: set[Storage]) -> Step:
        """Return the group as one step. No other uses the `private` storages."""
        if len(self.steps) == 1:
            return self.steps[0]
        count, _, found, strides, _ = min(self.plans, key=lambda plan: plan.cycles)
        written = dict.fromkeys(x for step in self.steps for x in step.written)
        small = {x: one_chunk_of(x, strides[x], count) for x in written if x in private}
        steps = [
            first_chunk(step, count, split, small, self._target)
            for step, split in zip(self.steps, found, strict=True)
            if isinstance(step, FusedLoop | Contraction)
        ]
        outer = {x: stride for x, stride in strides.items() if x not in small}
        return Chunks(steps[::-1], count, outer, [x for x in written if x not in small])

    def _extended(self, plans: list[_Chunking], step: FusedLoop | Contraction) -> list[_Chunking]:
        extended, written, work = [], set(step.written), _work(step)
        for plan in plans:
            for split in splits(step, plan.chunks):
                own = {x.storage: x.stride for x in split.accesses}
                shared = plan.shared | {x.storage for x in split.accesses if not x.is_own}
                strides = own | plan.strides
                agrees = all(strides[x.storage] == x.stride for x in split.accesses)
                if agrees and written.isdisjoint(shared):
                    cycles = work * self._edges(step, plan.chunks, split) + self._traffic(plan, own)
                    cycles = plan.cycles + (cycles + _CALL * plan.chunks) * self._unevenness(plan)
                    found = (*plan.splits, split)
                    extended.append(_Chunking(plan.chunks, cycles, found, strides, shared))
                    break
        return extended

    def _alone(self, step: FusedLoop | Contraction) -> float:
        traffic = sum(x.typical_bytes for x in storages(step.terms)) * _CYCLES_A_FAR_BYTE
        return _work(step) + traffic + _WAIT * self._threads

    def _edges(self, step: FusedLoop | Contraction, count: int, split: Split) -> float:
        """Return how many times as long a product takes when its rows are cut."""
        if isinstance(step, FusedLoop) or split.axis < len(step.batch):
            return 1
        rows = (step.rows[0]._replace(size=step.rows[0].size // count), *step.rows[1:])
        return step.slowdown_with(rows, self._target)

    def _traffic(self, plan: _Chunking, strides: dict[Storage, int]) -> float:
        footprint = sum(x.typical_bytes for x, stride in strides.items() if stride) / plan.chunks
        spilt, total = min(0.5, max(0.0, footprint / _CACHE - 0.5) / 2), 0.0
        spilt += min(0.5, footprint / _SHARED_CACHE)
        for storage, stride in strides.items():
            if stride:
                times = spilt if storage in plan.strides else 1
            else:  # A weight is read again for each chunk, from afar unless it is small.
                times = max(self._threads, plan.chunks * min(0.5, storage.typical_bytes / _CACHE))
            total += times * storage.typical_bytes
        return total * _CYCLES_A_FAR_BYTE

    def _unevenness(self, plan: _Chunking) -> float:
        """Threads wait for the last chunk."""
        iterations = math.ceil(plan.chunks / self._threads) + 0.2 * (self._threads > 1)
        return iterations * self._threads / plan.chunks


def _work(step: FusedLoop | Contraction) -> float:
    """A core does about two vector operations in a cycle."""
    return (loops.cycles(step) if isinstance(step, FusedLoop) else step.cycles) / 2


def _can_split(step: Step) -> TypeGuard[FusedLoop | Contraction]:
    return isinstance(step, FusedLoop | Contraction) and copied(step) is None
