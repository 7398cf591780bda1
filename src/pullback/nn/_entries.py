"""The tensors that a file of weights must hold for a model, in either layout."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._base.trees import joined
from pullback._graph.types import Array
from pullback.nn._layouts import TorchTensor
from pullback.nn._module import Module
from pullback.nn._occurrences import occurrences

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None


def entries_of(model: Any, layout: str) -> dict[str, TorchTensor]:
    """Return each tensor of the file by its name, with whole paths. A tie gives several."""
    unclaimed, entries = dict.fromkeys(occurrences(model)), {}
    for path, occurrence in occurrences(model, Module).items() if layout == "torch" else ():
        for name, inner_paths, arrangement in occurrence.value._torch_layout():
            paths = tuple(joined(path, each) for each in inner_paths)
            if all(each in unclaimed for each in paths):
                if name:
                    entries[joined(path, name)] = TorchTensor(
                        joined(path, name), paths, arrangement
                    )
                for each in paths:
                    del unclaimed[each]
    return entries | {path: TorchTensor(path, (path,)) for path in unclaimed}


def packed(entry: TorchTensor, arrays: Mapping[str, Array]) -> Array:
    parts = [entry.layout.to_torch(arrays[path]) for path in entry.paths]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def unpacked(entry: TorchTensor, array: Array) -> dict[str, Array]:
    """Raises `ValueError` if the array's shape cannot be split or arranged."""
    count = len(entry.paths)
    parts = [array] * count if count < 2 else np.split(np.atleast_1d(array), count)
    return dict(zip(entry.paths, map(entry.layout.from_torch, parts), strict=True))


def renamed(values: Mapping[str, Any], rename: Rename) -> dict[str, Any]:
    """Apply a function of each name, or replace the longest prefix of whole parts. None drops."""
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise ArgumentTypeError(f"rename must be a dict or a function, not {rename!r}.")
    sources: dict[str, str] = {}
    for name in values:
        new = rename(name) if callable(rename) else _with_new_prefix(name, rename or {})
        if new is not None and not isinstance(new, str):
            raise ArgumentTypeError(f"rename must give a name or None, but gave {new!r}.")
        if new is not None and sources.setdefault(new, name) != name:
            raise ArgumentError(
                f"rename gives both {sources[new]!r} and {name!r} the name {new!r}."
            )
    return {new: values[name] for new, name in sources.items()}


def _with_new_prefix(name: str, prefixes: Mapping[str, str | None]) -> str | None:
    parts = name.split(".")
    for count in reversed(range(len(parts) + 1)):
        prefix = ".".join(parts[:count])
        for key in {prefix, f"{prefix}."} & prefixes.keys():
            if not isinstance(new := prefixes[key], str):
                return new
            return ".".join(filter(None, [new.rstrip("."), *parts[count:]]))
    return name
