"""Updating in place: the commit point, and a safe order for the steps after it.

An output that may overwrite an input is written only after the commit point, and only once the
input's old value is no longer needed. Where that cannot be arranged, the output is staged: it is
computed in the arena and copied last. The steps are right whether or not the two share memory.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from pullback._backends.cpu.copies import copied
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.regions import Chunks, Jump, Region, Step
from pullback._backends.cpu.terms import Storage, Term, members, storages
from pullback._backends.cpu.tiles import Contraction
from pullback._graph.sizes import typical

# Storages of so few elements, such as settings, count for nothing.
_SMALL = 16


class Overwrites:
    """`pairs` maps positions in `outputs` to the inputs that they may overwrite.

    Staging an output puts a new storage in its position.
    """

    def __init__(
        self, inputs: Sequence[Storage], outputs: Sequence[Storage], pairs: Mapping[int, int]
    ) -> None:
        self.outputs, self._outside = list(outputs), set(inputs)
        self._old = {position: inputs[source] for position, source in pairs.items()}
        self._staged: list[Step] = []
        self._patched: set[Storage] = set()

    def split(self, steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
        """Return the steps before the commit point, and those after it."""
        steps = self._with_patches(steps)
        in_place = {self.outputs[position] for position in self._old}
        results = set(self.outputs) - in_place
        self._outside |= results
        early, needed = self._needed_early(steps, results, in_place)
        for position in list(self._old):
            if self.outputs[position] in needed:
                in_place.remove(self.outputs[position])
                self._stage(position)
        late = set[int]()
        for number, step in enumerate(steps):
            if not in_place.isdisjoint(storages(step.terms)):
                late.add(number)
                in_place.update(step.written)
        # Each step that sinks runs just before the first that needs it.
        order = {number: number for number in late}
        self._sink(steps, early, order)
        return (
            [step for number, step in enumerate(steps) if number not in order],
            [steps[number] for number in sorted(order, key=lambda n: (order[n], n))],
        )

    @property
    def staged(self) -> list[Storage]:
        return storages(term for step in self._staged for term in step.terms)

    def ordered(self, steps: Sequence[Step]) -> list[Step]:
        """Order the steps after the commit point, so that none reads what is overwritten."""
        writers, users = defaultdict[Storage, list[int]](list), defaultdict[Storage, set[int]](set)
        follows: list[set[int]] = []
        for number, step in enumerate(steps):
            used = storages(step.terms)
            follows.append({writer for storage in used for writer in writers[storage]})
            for storage in used:
                users[storage].add(number)
            for storage in dict.fromkeys(step.written):
                writers[storage].append(number)
        order = list(range(len(steps)))
        # One step may update all the weights, so it is searched once and not for each.
        parts_of = functools.cache(lambda number: _parts_by_storage(steps[number]))
        for position, old in list(self._old.items()):
            if not writers[new := self.outputs[position]]:
                continue
            first = writers[new][0]
            readers, delayed = users[old] - {first}, {first}
            if any(order.index(reader) > order.index(first) for reader in readers):
                for number in order:
                    if not delayed.isdisjoint(follows[number]):
                        delayed.add(number)
                order.sort(key=delayed.__contains__)
            if readers.isdisjoint(delayed) and (
                first not in users[old]
                or isinstance(steps[first], Region)  # That only copies.
                or _reads_before_it_writes(steps[first], parts_of(first), old, new)
            ):
                follows[first] |= readers
            else:
                self._stage(position)
        return [steps[number] for number in order] + self._staged

    def _stage(self, position: int) -> None:
        del self._old[position]
        value = self.outputs[position]
        self.outputs[position] = output = Storage(value.size, value.dtype)
        self._staged.append(_copy(output, value))

    def _with_patches(self, steps: Sequence[Step]) -> list[Step]:
        """Write an output that is its input, with some rows scattered in, as those rows alone.

        Steps that read the output keep their own version. If there are none, that is dead code.
        """
        writers = defaultdict[Storage, list[Step]](list)
        for step in steps:
            for storage in step.written:
                writers[storage].append(step)
        added: list[Step] = []
        for position, old in self._old.items():
            value, patches = self.outputs[position], list[Step]()
            while writers[value] and (pair := copied(writers[value][0])):
                value, patches = pair[1], writers[value][1:] + patches
            scatters = [step for step in patches if isinstance(step, FusedLoop)]
            if value is old and len(scatters) == len(patches):
                self.outputs[position] = new = Storage(old.size, old.dtype)
                self._patched.add(new)
                skip = Jump([new, old], 2, lambda code: code.argument(0).equals(code.argument(1)))
                added.append(Region([skip, _copy(new, old)], [new, old], [new]))
                added += [_redirected(scatter, new) for scatter in scatters]
        return [*steps, *added]

    def _needed_early(
        self, steps: Sequence[Step], results: set[Storage], in_place: set[Storage]
    ) -> tuple[set[int], set[Storage]]:
        """Return the steps that must run before the commit point, and the storages they use."""
        early, needed = set[int](), set(results)
        for number, step in reversed(list(enumerate(steps))):
            if isinstance(step, FusedLoop | Contraction):
                # A small result, such as a convolution's gradient, must not keep its operands.
                reduces = isinstance(step, Contraction) or bool(step.totals)
                is_early = reduces and step.written[0] in in_place and not self._frees(step, ())
            else:
                is_early = self._patched.isdisjoint(step.written)
            if is_early or not needed.isdisjoint(step.written):
                early.add(number)
                needed.update(storages(step.terms))
        return early, needed

    def _sink(self, steps: Sequence[Step], early: set[int], late: dict[int, int]) -> None:
        """Add to `late` the steps that only it needs, where that keeps no more memory alive.

        A weight's gradient then lives only until its update, and may never leave the cache.
        """
        olds, kept = set(self._old.values()), dict[Storage, int]()
        needed = set(self.staged)
        for number, step in reversed(list(enumerate(steps))):
            used = storages(step.terms)
            if number not in late and number not in early and needed.isdisjoint(step.written):
                if kept.keys().isdisjoint(step.written):
                    continue  # Dead code.
                if isinstance(step, FusedLoop):
                    may_sink = not step.totals and copied(step) is None
                else:
                    may_sink = olds.isdisjoint(used)
                if may_sink and self._frees(step, kept):
                    late[number] = min(kept[x] for x in step.written)
            if number in late:
                kept.update({x: min(late[number], kept.get(x, len(steps))) for x in used})
            else:
                needed.update(used)

    def _frees(self, step: Step, kept: Collection[Storage]) -> bool:
        """Whether a step's operands in the arena, beyond `kept`, are no larger than its result."""
        operands = [x for x in storages(step.terms) if x not in step.written and x not in kept]
        size = sum(
            x.typical_bytes for x in operands if x not in self._outside and typical(x.size) > _SMALL
        )
        return size <= sum(x.typical_bytes for x in step.written)


def _copy(copy: Storage, original: Storage) -> FusedLoop:
    return FusedLoop(copy.size, {copy.whole(): original.whole()})


def _redirected(loop: FusedLoop, storage: Storage) -> FusedLoop:
    stores = {
        Term.of(x.op, x.dtype, x.inputs, storage, x.layout, x.detail): value
        for x, value in loop.stores.items()
    }
    return dataclasses.replace(loop, stores=stores)


def _parts_by_storage(step: Step) -> dict[Storage, list[tuple[int, Step]]]:
    """Return for each storage the numbered parts of a step that use it."""
    found = defaultdict[Storage, list[tuple[int, Step]]](list)
    parts: Sequence[Step] = step.steps if isinstance(step, Chunks) else [step]
    for number, part in enumerate(parts):
        for storage in {*storages(part.terms), *part.written}:
            found[storage].append((number, part))
    return found


def _reads_before_it_writes(
    step: Step, parts: dict[Storage, list[tuple[int, Step]]], old: Storage, new: Storage
) -> bool:
    """Whether a step reads `old` only at the very elements of `new` that it is about to write."""
    if isinstance(step, Chunks) and step.strides[old] != step.strides[new]:
        return False
    last, writer = next((n, part) for n, part in parts[new] if new in part.written)
    if not isinstance(writer, FusedLoop) or writer.written.count(new) > 1:
        return False
    (place,) = (x for x in writer.stores if x.storage is new)
    if not place.is_load or place in writer.totals:
        return False
    return all(
        number <= last and isinstance(part, FusedLoop) and x.is_load and x.layout == place.layout
        for number, part in parts[old]
        for x in members(part.terms)
        if x.storage is old
    )
