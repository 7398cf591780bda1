"""The kinds of source, and the layers that a source is made of."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph.types import Array
from pullback.data._errors import DataError
from pullback.data._fields import fields_of, holds_numbers, with_fields
from pullback.data._image_transforms import with_masks
from pullback.data._names import rows_with_names
from pullback.data._table import Table

Transform = Callable[[Any], Any]


class Arrays:
    """An array, or a tuple or dict of them, with one sample in each row."""

    def __init__(self, source: Any) -> None:
        fields = fields_of(source)
        self._structure = with_fields(source, [None] * len(fields))
        self._fields = [_as_field(field) for field in fields.values()]
        self.are_numbers = all(holds_numbers(field) for field in self._fields)
        if not self._fields:
            raise ArgumentError("The source is empty: it needs arrays with a sample in each row.")
        if len(set(lengths := [len(field) for field in self._fields])) > 1:
            raise ShapeError(f"The arrays differ in their number of rows: they have {lengths}.")

    def __len__(self) -> int:
        return len(self._fields[0])

    def __getitem__(self, index: int) -> Any:
        row = [field[index] for field in self._fields]
        # A row is a view, through which a transform that works in place would change the source.
        return with_fields(
            self._structure, [each.copy() if isinstance(each, np.ndarray) else each for each in row]
        )

    def fields(self) -> dict[Any, Any]:
        return dict(zip(fields_of(self._structure), self._fields, strict=True))

    def with_fields(self, fields: dict[Any, Any]) -> "Arrays":
        is_dict = isinstance(self._structure, dict)
        return Arrays(fields if is_dict else with_fields(self._structure, list(fields.values())))

    def joiner(self) -> Callable[[list[Any]], Any]:
        """Return the function that puts a value for each field into the source's structure."""
        is_plain = type(self._structure) is tuple
        return tuple if is_plain else functools.partial(with_fields, self._structure)

    def gather(self, rows: Array) -> Any:
        parts = [
            rows_with_names(field, rows) if isinstance(field, np.ndarray) else Subset(field, rows)
            for field in self._fields
        ]
        return with_fields(self._structure, parts)


def _as_field(field: Any) -> Any:
    if hasattr(field, "columns"):
        # As a table, a data frame's empty cells are errors and not NaN. The loader rounds.
        field = np.asarray(Table(field), np.float64)
    elif np.ma.is_masked(field):
        raise DataError(
            "A masked array would give whatever lies under its mask.",
            hint="Pass array.filled(value), or only the rows that are whole.",
        )
    elif hasattr(field, "__array__"):
        field = np.asarray(field)
    elif isinstance(field, list | range) and all(isinstance(each, int | float) for each in field):
        field = np.array(field)
    if not is_indexable(field) or isinstance(field, str) or getattr(field, "ndim", 1) == 0:
        raise ArgumentTypeError(f"Expected an array with a sample in each row, not {field!r}.")
    return field


class Subset:
    def __init__(self, source: Any, rows: Array) -> None:
        self._source, self._rows = source, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._source[int(self._rows[index])]


class Mapped:
    def __init__(self, source: Any, transform: Transform) -> None:
        self._source, self._transform = source, transform

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        return self._transform(self._source[index])


class Stream:
    """An iterable and its transforms, kept apart because only the transforms can run in workers."""

    def __init__(self, items: Iterable[Any], transforms: Sequence[Transform] = ()) -> None:
        self.items, self.transforms = items, transforms

    def __iter__(self) -> Iterator[Any]:
        return (self.transformed(item) for item in self.items)

    def transformed(self, item: Any) -> Any:
        for transform in self.transforms:
            item = transform(item)
        return item


def is_indexable(source: Any) -> bool:
    return hasattr(source, "__len__") and hasattr(source, "__getitem__")


def _only_iterates(source: Any) -> bool:
    """PyTorch's streams inherit a `__getitem__` that does nothing but raise."""
    for kind in type(source).__mro__:
        if "__getitem__" in vars(kind):
            return (
                kind.__module__.startswith("torch.")
                and kind.__name__ == "Dataset"
                and isinstance(source, Iterable)
            )
    return False


def layers_of(source: Any) -> list[Any]:
    """Return a source and those that it is made of, from the outside in."""
    name = _inner(source)
    return [source, *layers_of(getattr(source, name))] if name else [source]


def with_base(source: Any, base: Any) -> Any:
    """Return a source like this one with another innermost layer."""
    if not (name := _inner(source)):
        return base
    outer = copy.copy(source)
    vars(outer)[name] = with_base(getattr(source, name), base)
    return outer


def _inner(source: Any) -> str | None:
    """Return the attribute that holds the source which this one wraps."""
    if isinstance(source, Subset | Mapped):
        return "_source"
    if isinstance(source, Stream):
        return "items"
    is_torchs = type(source).__module__.startswith("torch.")  # Its DataLoader or Subset.
    return "dataset" if is_torchs and hasattr(source, "dataset") else None


def transforms_of(layers: list[Any]) -> list[Transform]:
    mapped = [layer._transform for layer in layers if isinstance(layer, Mapped)]
    return mapped + [x for layer in layers if isinstance(layer, Stream) for x in layer.transforms]


def announce_epoch(source: Any, epoch: int) -> None:
    """Hugging Face's streams and PyTorch's samplers shuffle by what `set_epoch` last told them."""
    batch_sampler = getattr(source, "batch_sampler", None)
    samplers: list[Any] = [
        getattr(source, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    ]
    for each in {id(each): each for each in [*layers_of(source), *samplers]}.values():
        if callable(getattr(type(each), "set_epoch", None)):
            each.set_epoch(epoch)


def as_source(source: Any) -> Any:
    """Return a `Stream`, or something that has a length and gives a sample for an index."""
    if isinstance(source, Stream | Table):
        return source
    if isinstance(source, str | bytes) or hasattr(source, "__fspath__"):
        raise ArgumentTypeError(
            f"{source!r} is a path or a text, not a source of samples.",
            hint="Open it with data.Table or data.ImageFolder.",
        )
    if hasattr(source, "columns") and hasattr(source, "__array__"):
        return Table(source)
    if isinstance(source, tuple | Mapping) or hasattr(source, "__array__"):
        return Arrays(source)
    if is_indexable(source) and not _only_iterates(source):
        return source
    if isinstance(source, Iterable):
        return Stream(source)
    raise ArgumentTypeError(
        f"Cannot take samples from a {type(source).__name__}.",
        hint="Pass arrays, an object with __len__ and __getitem__, or one with __iter__.",
    )


@dataclasses.dataclass(eq=False)
class OnField:
    transform: Any
    field: int | str
    masks: tuple[int | str, ...] = ()

    def __call__(self, sample: Any) -> Any:
        fields = fields_of(sample)
        for key in (keys := (self.field, *self.masks)):
            if key not in fields:
                raise ArgumentError(f"The sample has no field {key!r}, only {list(fields)}.")
        value, *masks = (fields[key] for key in keys)
        new = with_masks(self.transform, value, masks) if masks else [self.transform(value)]
        fields.update(zip(keys, new, strict=True))
        return with_fields(sample, list(fields.values()))
