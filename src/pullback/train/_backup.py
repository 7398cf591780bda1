"""Noticing, and undoing, changes to whatever some objects reach."""

import collections
import contextlib
import functools
import io
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from pullback._base import trees
from pullback._base.shared_generators import SharedGenerator, States
from pullback._runtime.context import rebind
from pullback._tensor.tensor import Tensor
from pullback.data._held_generators import as_generator
from pullback.train import _dependencies
from pullback.train._checksums import MOST_BYTES, checksum

# In place of a key: all of a list, an array or the like.
WHOLE: Any = ...
# Arrays are compared by a sample of their rows, and copied from the smallest up.
_MOST_COMPARED, _MOST_COPIED = 2**25, 2**26

Slot = tuple[int, Any]  # An object's position in the walk, and a key.


class _ChangeDetector(NamedTuple):
    has_changed: Callable[[], bool]
    restore: Callable[[], object] = lambda: None
    items: Collection[Any] = ()  # What a long container held.


class Backup:
    """Without `arrays`, a change of one is seen but cannot be undone.

    With `tensors`, it holds their values, so no step can overwrite those. Else it ignores them.
    """

    def __init__(
        self, roots: Any, readers: trees.Readers, arrays: bool = True, tensors: bool = False
    ) -> None:
        self.flat = flat = _dependencies.flatten(roots, readers)
        leaves = {id(flat.values[n]): n for n in reversed(flat.leaves())}
        values = {n: x for n in leaves.values() if type(x := flat.values[n]) not in trees.PLAIN}
        self.generators: dict[str, SharedGenerator] = {}
        self._watches: dict[int, _ChangeDetector] = {}
        for n, value in values.items():
            if generator := as_generator(value):
                self.generators[flat.path(n)], states = generator, States([generator])
                self._watches[n] = _ChangeDetector(states.have_moved, states.restore)
            elif (tensors or not isinstance(value, Tensor)) and (watch := _watch(value)):
                self._watches[n] = watch
        writable = {n: x for n, x in values.items() if _is_writable_array(x)}
        sample = min(_MOST_COMPARED // max(len(writable), 1), MOST_BYTES)
        room = _MOST_COPIED if arrays else -1
        for n, array in sorted(writable.items(), key=lambda item: item[1].nbytes):
            room -= array.nbytes
            self._watches[n] = _watch_array(array, sample, keeps_copy=room >= 0)

    def changed(self) -> list[Slot]:
        values, slots = self.flat.values, []
        for change in self.flat.diff():
            is_sequence = isinstance(values[change.owner], list | collections.deque)
            slots.append((change.owner, WHOLE if is_sequence else change.key))
        slots += [(n, WHOLE) for n, watch in self._watches.items() if watch.has_changed()]
        return list(dict.fromkeys(slots))

    def items_of(self, position: int) -> list[Any]:
        """Return what a container held."""
        watch = self._watches.get(position)
        return list(watch.items if watch else self.flat.contents.get(position, {}).values())

    def is_complete(self, with_files: bool) -> bool:
        """Whether it reaches no iterator, queue or file, whose use could not be undone."""
        kinds = {type(self.flat.values[n]) for n in self.flat.leaves()}
        others = (kind for kind in kinds if with_files or not issubclass(kind, io.IOBase))
        return not any(hasattr(kind, "__next__") or hasattr(kind, "put_nowait") for kind in others)

    def forget(self, is_known: Callable[[Any], bool]) -> None:
        """Stop watching, and let go of, some tensors."""
        for n in list(self._watches):
            if isinstance(value := self.flat.values[n], Tensor) and is_known(value):
                del self._watches[n]

    def identified(self, slots: list[Slot]) -> set[Slot]:
        """Name objects by their ids, which all walks share."""
        return {(id(self.flat.values[n]), key) for n, key in slots}

    def restore(self, sparing: Collection[Slot] = ()) -> None:
        """Undo all changes, but those that are `identified` in `sparing`."""
        for n, key in self.changed():
            owner = self.flat.values[n]
            if (id(owner), key) in sparing:
                continue
            if n in self._watches:
                self._watches[n].restore()
            elif key is WHOLE:
                trees.update(owner, {}, self.flat.contents[n])
            else:
                trees.set_child(owner, key, self.flat.contents[n].get(key, trees.MISSING))

    @contextlib.contextmanager
    def borrowed(self, keep_changes: bool = False) -> Iterator[None]:
        """Go back for the length of a block. With `keep_changes`, what the block changes stays."""
        present = Backup(self.flat.values[0], _dependencies.DEPENDENCIES)
        self.restore()
        try:
            yield
        finally:
            present.restore(self.identified(self.changed()) if keep_changes else ())


def _is_writable_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.writeable


def _watch_array(array: Any, sample: int, keeps_copy: bool) -> _ChangeDetector:
    watch = _watch_for(lambda: checksum(array, max(sample, 256)))
    if keeps_copy:
        return watch._replace(restore=functools.partial(np.copyto, array, array.copy()))
    return watch


def _watch(value: Any) -> _ChangeDetector | None:
    if isinstance(value, Tensor):
        node = value._node
        return _ChangeDetector(lambda: value._node is not node, lambda: rebind(value, node))
    if isinstance(value, dict | list | set | bytearray | collections.deque):
        return _watch_container(value)
    if hasattr(type(value), "__next__"):
        return _watch_for(lambda: _progress_of(value))
    return None


def _watch_for(mark: Callable[[], Any]) -> _ChangeDetector:
    first = mark()
    return _ChangeDetector(lambda: mark() != first)


def _watch_container(value: Any) -> _ChangeDetector:
    is_dict = isinstance(value, dict)
    before: Any = dict(value) if is_dict else list(value)

    def has_changed() -> bool:
        pairs = (
            [(value, before), (value.values(), before.values())] if is_dict else [(value, before)]
        )
        return len(value) != len(before) or any(any(map(operator.is_not, *x)) for x in pairs)

    def restore() -> None:
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(before)

    return _ChangeDetector(has_changed, restore, before.values() if is_dict else before)


def _progress_of(iterator: Any) -> Any:
    frame = getattr(iterator, "gi_frame", None)
    variables = [x for x in frame.f_locals.values() if type(x) in trees.PLAIN] if frame else ()
    return repr([iterator, operator.length_hint(iterator), frame and frame.f_lasti, variables])
