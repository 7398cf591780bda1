"""Grouping steps that can run one chunk at a time, so that their data stays in a core's own cache.

A thread takes a few samples through a product, its bias and activation, a norm, a softmax and so
on, and waits for nobody in between. What only the group reads needs room for just one chunk.
"""

import collections
from collections.abc import Iterable, Sequence

from pullback._backends.cpu.groups import Group
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.regions import Step
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, storages
from pullback._backends.cpu.tiles import Contraction

# A group stops looking after so many steps in a row that it cannot take, or when the steps that it
# has overtaken keep so many times its largest storage alive.
_MOST_MISSES, _MOST_DELAYED = 16, 4


def in_chunks(
    steps: list[Step], outputs: Iterable[Storage], target: Target, threads: int
) -> list[Step]:
    """Grow each group from its last step towards the steps that make its inputs."""
    used = {id(step): set(storages(step.terms)) for step in steps}
    users = collections.Counter([*outputs, *(x for each in used.values() for x in each)])

    def grouped(backwards: Sequence[Step]) -> list[Step]:
        queue, done = collections.deque(backwards), list[Step]()
        while queue:
            group = Group(queue.popleft(), target, threads)
            done += grouped(_grow(group, queue, used))
            within = collections.Counter(x for step in group.steps for x in used[id(step)])
            done.append(group.finished({x for x, count in within.items() if count == users[x]}))
        return done

    return grouped(steps[::-1])[::-1]


def _grow(
    group: Group, queue: collections.deque[Step], used: dict[int, set[Storage]]
) -> list[Step]:
    """Take steps from the queue into the group, and return the ones that it overtakes.

    Those run after it. A step that it needs and cannot take stays in the queue, to run before it.
    """
    overtaken, waiting, missed = list[Step](), list[Step](), list[tuple[Step, list[Step]]]()
    touched, awaited, delayed = set(used[id(group.steps[0])]), set[Storage](), set[Storage]()
    while queue and group.plans and len(missed) < _MOST_MISSES:
        if sum(x.typical_bytes for x in delayed) > _MOST_DELAYED * max(
            x.typical_bytes for x in touched
        ):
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
        elif is_free and not feeds and isinstance(step, FusedLoop | Contraction):
            delayed |= needs
            missed.append((step, overtaken))
        else:
            awaited |= needs
            missed.append((step, waiting))
    queue.extendleft(reversed([*waiting, *(step for step, _ in missed)]))
    return overtaken
