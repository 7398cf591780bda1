"""Giving a second source the columns and the class numbers of the training data, by name."""

import copy
import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._graph.types import Array
from pullback.data._column import recode
from pullback.data._errors import DataError
from pullback.data._image_folder import ImageFolder
from pullback.data._loader import Loader
from pullback.data._names import Categories, Names, names_of, positions
from pullback.data._provenance import require_agreement
from pullback.data._sources import Arrays, OnField, layers_of, transforms_of, with_base
from pullback.data._table import Table

_SAME_NUMBERS = (
    "Give both the same list: ImageFolder(..., classes=training.classes), or "
    "table.encode(name, training.categories(name))."
)
_MOST_PARTS, _MOST_LEVELS = 32, 6

_checked: weakref.WeakKeyDictionary[Arrays, Any] = weakref.WeakKeyDictionary()


def matched(batches: Any, training: Any, targets: str | None = None) -> Any:
    """Return `batches`, or a loader like it whose source agrees with that of `training`.

    With `targets`, their key in a dict, the targets are not used and so need not agree.
    """
    if not isinstance(batches, Loader) or not isinstance(training, Loader):
        _Matcher(_layers(batches), _layers(training), targets, can_change=False).base()
        return batches
    if (source := agreeing(batches._source, training._source, targets)) is batches._source:
        return batches
    loader = copy.copy(batches)
    loader._source = source
    return loader


def agreeing(source: Any, training: Any, targets: str | None = None) -> Any:
    """Return a source itself if it agrees with `training`, and otherwise one like it that does."""
    layers = layers_of(source)
    base = _Matcher(layers, layers_of(training), targets, can_change=True).base()
    return source if base is layers[-1] else with_base(source, base)


def _layers(batches: Any) -> list[Any]:
    return layers_of(batches._source if isinstance(batches, Loader) else batches)


class _Matcher:
    def __init__(
        self, ours: list[Any], theirs: list[Any], targets: str | None, can_change: bool
    ) -> None:
        self._ours, self._theirs = ours[-1], theirs[-1]
        self._targets, self._can_change = targets, can_change
        self._edited: set[Any] = set()  # The fields whose arrays were changed in place.
        in_training = set(map(_identity, transforms_of(theirs)))
        self._own_transforms = [x for x in transforms_of(ours) if _identity(x) not in in_training]

    def base(self) -> Any:
        """Return the innermost source: as it is if it agrees, and otherwise a copy that does."""
        ours, theirs = self._ours, self._theirs
        if isinstance(ours, Arrays) and isinstance(theirs, Arrays):
            return self._arrays(ours, theirs)
        if isinstance(ours, Table) and isinstance(theirs, Table):
            return self._rows(ours, theirs)
        if self._targets is not None:
            return ours
        if not (_classes(ours) and _classes(theirs)):
            self._can_change = False
            for own, other in itertools.product(_held_classes(ours), _held_classes(theirs)[:1]):
                if set(own) <= set(other):  # With new classes, a wrapper has labels of its own.
                    self._codes(own, other, np.arange(len(own)), "The classes", 1)
            return ours
        is_folder = isinstance(ours, ImageFolder)
        used = np.array(ours.labels) if is_folder else np.arange(len(ours.classes))
        self._can_change &= is_folder
        codes = self._codes(_classes(ours), _classes(theirs), used, "The classes", 1)
        if codes is None:
            return ours
        folder = copy.copy(ours)
        folder.classes, folder.labels = list(theirs.classes), codes[used].tolist()
        return folder

    def _arrays(self, ours: Arrays, theirs: Arrays) -> Arrays:
        fields, wanted = ours.fields(), theirs.fields()
        if self._targets is not None and len(wanted) > 1:
            wanted.pop(
                self._targets if isinstance(next(iter(wanted)), str) else len(wanted) - 1, None
            )
        # A learner asks before each validation, and this may take longer than a short epoch.
        if _checked.get(ours) != (weakref.ref(theirs), list(wanted)):
            require_agreement(fields, wanted)
            _checked[ours] = weakref.ref(theirs), list(wanted)
        changed = {}
        for key, array in fields.items():
            own, other = names_of(array), names_of(wanted.get(key))
            if own and other and (new := self._array(array, own, other, key)) is not array:
                changed[key] = new
        # A model or a transform may stack the values of a dict as they come.
        order = (
            _in_order_of(wanted, fields) if isinstance(next(iter(fields)), str) else list(fields)
        )
        if not changed and order == list(fields):
            return ours
        return ours.with_fields({key: changed.get(key, fields[key]) for key in order})

    def _array(self, array: Array, own: Names, other: Names, key: Any) -> Array:
        matrix, names = array.reshape(len(array), -1), list(own.columns)
        wanted = other.columns
        if len(names) == len(wanted) == 1:  # One column cannot be out of order.
            wanted = dict(zip(names, wanted.values(), strict=True))
        elif array.ndim == 1:
            return array
        if absent := [name for name in wanted if name not in names]:
            raise DataError(
                f"The training data has the columns {absent!r:.300}, but this data has only "
                f"{names!r:.300}.",
                hint="Columns are matched by name. If only the names differ, use table.rename.",
            )
        if not (is_intact := own.still_fit(array)):
            self._edited.add(key)
        changed = None
        if list(wanted) != names:
            self._require_freedom(
                f"The columns are {names!r:.300}",
                list(wanted),
                key,
                "Choose them in one order: table[training.columns].",
            )
            changed = matrix[:, [names.index(name) for name in wanted]]
        for place, (name, categories) in enumerate(wanted.items()):
            ours, column = own.columns[name], matrix[:, names.index(name)]
            if ours is not None and categories is not None and ours != categories:
                used = column if is_intact else np.arange(len(ours))
                codes = self._codes(ours, categories, used, f"The categories of {name!r}", key)
                if codes is not None:
                    changed = matrix.copy() if changed is None else changed
                    changed[:, place] = recode(column, codes)
        return array if changed is None else changed.reshape(-1, *[len(wanted)][: array.ndim - 1])

    def _rows(self, ours: Table, theirs: Table) -> Table:
        """A table under a transform, which sees its rows as dicts."""
        table = ours
        for name in filter(theirs.__contains__, ours.columns):
            own, other = ours._columns[name], theirs._columns[name].categories
            if own.categories is not None and other is not None and name != self._targets:
                what = f"The categories of {name!r}"
                if self._codes(own.categories, other, own.numbers, what, name) is not None:
                    table = table._with({name: own.recoded(other)})
        order = _in_order_of(theirs.columns, ours.columns)
        return table if order == ours.columns else table[order]

    def _codes(
        self, ours: Categories, theirs: Categories, used: Array, what: str, key: Any
    ) -> Array | None:
        """Return the training data's number for each of our categories, unless they have it."""
        found, is_used = positions(ours, theirs), np.isin(np.arange(len(ours)), used)
        if unknown := [ours[code] for code in np.flatnonzero(is_used) if found[code] is None]:
            raise DataError(
                f"{what} include {unknown!r:.200}, but those of the training data are "
                f"{list(theirs)!r:.200}.",
                hint="Leave those samples out, or give both sources one list of them all, as "
                "classes= or categories=.",
            )
        codes = np.array([-1 if place is None else place for place in found])
        if (codes == np.arange(len(ours)))[is_used].all():
            return None
        self._require_freedom(f"{what} are {list(ours)!r:.200}", theirs, key, _SAME_NUMBERS)
        return codes

    def _require_freedom(self, ours: str, theirs: Sequence[Any], key: Any, hint: str) -> None:
        """An edit, or a transform that the training data lacks, may already make up for it."""
        touches = any(not isinstance(x, OnField) or x.field == key for x in self._own_transforms)
        if touches or key in self._edited or not self._can_change:
            raise DataError(
                f"{ours} in this data, but {list(theirs)!r:.300} in the training data.", hint=hint
            )


def _in_order_of(theirs: Collection[str], ours: Collection[str]) -> list[str]:
    return [name for name in theirs if name in ours] + [x for x in ours if x not in theirs]


def _identity(transform: Any) -> tuple[int, Any]:
    if isinstance(transform, OnField):
        return id(transform.transform), transform.field
    return id(transform), None


def _classes(source: Any) -> Categories:
    """An `ImageFolder` has them, and so do most of torchvision's data sets."""
    classes = getattr(source, "classes", None)
    is_names = isinstance(classes, list | tuple) and all(isinstance(x, str) for x in classes)
    return tuple(classes or ()) if is_names else ()


def _held_classes(source: Any) -> list[Categories]:
    """Find them in the data sets that a wrapper of the user's, or a concatenation, holds."""
    flat = trees.flatten(source, _WRAPPERS, levels=_MOST_LEVELS)
    return [_classes(x) for x in flat.values if _WRAPPERS[type(x)] and _classes(x)]


def _reader_of(kind: type) -> trees.Reader | None:
    if issubclass(kind, list | tuple):
        return lambda value: dict(enumerate(value)) if len(value) <= _MOST_PARTS else None
    if hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"):
        return lambda value: dict(getattr(value, "__dict__", {}))
    return None


_WRAPPERS = trees.Readers(_reader_of)
