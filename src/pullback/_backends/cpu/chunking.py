"""Grouping steps that can run one chunk at a time, so that their data stays in a core's own cache.

A thread takes a few samples through a product, its bias and activation, a norm, a softmax and so
on, and waits for nobody in between. What only the group reads needs room for just one chunk.
"""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeGuard

from pullback._backends.cpu import loops
from pullback._backends.cpu.copies import copied
from pullback._backends.cpu.nests import Loop
from pullback._backends.cpu.regions import Chunks, Step
from pullback._backends.cpu.splitting import Split, first_chunk, one_chunk_of, splits
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, storages
from pullback._backends.cpu.tiles import Contraction, best_tile

# A rough model of a core, in cycles and bytes. It affects speed alone.
_CACHE, _CYCLES_A_FAR_BYTE = 512 * 1024, 1 / 12
_CALL, _WAIT, _LEAST_WORK = 100, 1000, 20_000
# A tiny step may cost a little, since what it leads to may save a lot.
_SLACK = 1.02
_MOST_CHUNKS, _MOST_MISSES, _MOST_DELAYED = 512, 16, 4


def in_chunks(
    steps: list[Step], outputs: Iterable[Storage], target: Target, threads: int
) -> list[Step]:
    used = {id(step): set(storages(step.terms)) for step in steps}
    users = collections.Counter([*outputs, *(x for each in used.values() for x in each)])

    def grouped(backwards: Sequence[Step]) -> list[Step]:
        """Grow each group from its last step towards the steps that make its inputs."""
        queue, done = collections.deque(backwards), list[Step]()
        while queue:
            group, passed = _Group(queue.popleft(), target, threads), list[Step]()
            # Steps that the group needs wait to run before it. The others may as well run after.
            waiting, missed = list[Step](), list[tuple[Step, list[Step]]]()
            touched, awaited = set(used[id(group.steps[0])]), set[Storage]()
            delayed = set[Storage]()  # What lives longer because steps have changed places.
            while queue and group.plans and len(missed) < _MOST_MISSES:
                if sum(map(_bytes, delayed)) > _MOST_DELAYED * max(map(_bytes, touched)):
                    break
                step = queue.popleft()
                is_free, needs = awaited.isdisjoint(step.written), used[id(step)]
                feeds = not touched.isdisjoint(step.written)
                shares = not touched.isdisjoint(needs) and delayed.isdisjoint(step.written)
                if is_free and (feeds or shares) and group.took(step):
                    touched |= needs
                    for each, place in missed:
                        place.append(each)
                    missed.clear()
                elif is_free and not feeds and isinstance(step, Loop | Contraction):
                    delayed |= needs
                    missed.append((step, passed))
                else:
                    awaited |= needs
                    missed.append((step, waiting))
            queue.extendleft(reversed([*waiting, *(step for step, _ in missed)]))
            within = collections.Counter(x for step in group.steps for x in used[id(step)])
            done += (
                *grouped(passed),
                group.finished({x for x, n in within.items() if n == users[x]}),
            )
        return done

    return grouped(steps[::-1])[::-1]


class _Plan(NamedTuple):
    """A group's steps in so many `chunks`."""

    chunks: int
    cycles: float
    splits: tuple[Split, ...]
    strides: dict[Storage, int]
    shared: frozenset[Storage]  # What some chunk reads beyond its own part.


class _Group:
    """Steps from the last to the first, with a plan for each count of chunks that suits them."""

    def __init__(self, last: Step, target: Target, threads: int) -> None:
        self.steps, self.plans = [last], list[_Plan]()
        self._target, self._threads = target, threads
        if _can_split(last) and (cycles := self._alone(last)) > _LEAST_WORK:
            size = last.size if isinstance(last, Loop) else math.prod(last.sizes[:2])
            counts = [n for n in range(2, _MOST_CHUNKS + 1) if size % n == 0]
            self.plans = self._extended(
                [_Plan(n, _WAIT * threads, (), {}, frozenset()) for n in counts], last
            )
            self._cycles = cycles

    def took(self, step: Step) -> bool:
        if not _can_split(step) or not (plans := self._extended(self.plans, step)):
            return False
        cycles, apart = min(plan.cycles for plan in plans), self._cycles + self._alone(step)
        if cycles > _SLACK * apart:
            return False
        self.steps.append(step)
        self.plans, self._cycles = [plan for plan in plans if plan.cycles < 1.5 * cycles], cycles
        return True

    def finished(self, private: set[Storage]) -> Step:
        if len(self.steps) == 1:
            return self.steps[0]
        count, _, found, strides, _ = min(self.plans, key=lambda plan: plan.cycles)
        written = dict.fromkeys(x for step in self.steps for x in step.written)
        small = {x: one_chunk_of(x, strides[x], count) for x in written if x in private}
        steps = [
            first_chunk(step, count, split, small, self._target)
            for step, split in zip(self.steps, found, strict=True)
            if isinstance(step, Loop | Contraction)
        ]
        outer = {x: stride for x, stride in strides.items() if x not in small}
        return Chunks(steps[::-1], count, outer, [x for x in written if x not in small])

    def _extended(self, plans: list[_Plan], step: Loop | Contraction) -> list[_Plan]:
        extended, written = [], set(step.written)
        work = loops.cycles(step) / 2 if isinstance(step, Loop) else None
        for plan in plans:
            for split in splits(step, plan.chunks):
                own = {x.storage: x.stride for x in split.accesses}
                shared = plan.shared | {x.storage for x in split.accesses if not x.is_own}
                strides = own | plan.strides
                if written.isdisjoint(shared) and all(
                    strides[x.storage] == x.stride for x in split.accesses
                ):
                    cycles = self._in_chunks(step, work, plan, split, own)
                    extended.append(
                        _Plan(
                            plan.chunks,
                            plan.cycles + cycles,
                            (*plan.splits, split),
                            strides,
                            shared,
                        )
                    )
                    break
        return extended

    def _alone(self, step: Loop | Contraction) -> float:
        work = loops.cycles(step) if isinstance(step, Loop) else step.cycles
        traffic = sum(map(_bytes, storages(step.terms))) * _CYCLES_A_FAR_BYTE
        return work / 2 + traffic + _WAIT * self._threads

    def _in_chunks(
        self,
        step: Loop | Contraction,
        work: float | None,
        plan: _Plan,
        split: Split,
        strides: dict[Storage, int],
    ) -> float:
        count, threads = plan.chunks, self._threads
        if isinstance(step, Contraction):
            work = step.cycles / 2
            if split.axis == len(step.batch):
                rows = (step.rows[0]._replace(size=step.rows[0].size // count), *step.rows[1:])
                tile = best_tile(
                    rows, step.columns, step.left.dtype, self._target, step.tile.vectors
                )
                work *= count * tile.cycles / step.tile.cycles
        footprint = sum(_bytes(x) for x, stride in strides.items() if stride) / count
        spilt = min(0.5, max(0.0, footprint / _CACHE - 0.5) / 2)
        traffic = 0.0
        for storage, stride in strides.items():
            if stride:
                traffic += _bytes(storage) * (spilt if storage in plan.strides else 1)
            else:  # A weight is read again for each chunk, from afar unless it is small.
                traffic += _bytes(storage) * max(
                    threads, count * min(0.5, _bytes(storage) / _CACHE)
                )
        # Threads wait for the last chunk.
        uneven = (math.ceil(count / threads) + 0.2 * (threads > 1)) * threads / count
        return ((work or 0) + traffic * _CYCLES_A_FAR_BYTE + _CALL * count) * uneven


def _can_split(step: Step) -> TypeGuard[Loop | Contraction]:
    return isinstance(step, Loop | Contraction) and copied(step) is None


def _bytes(storage: Storage) -> int:
    return storage.size * storage.dtype.itemsize
