"""Forms: how a graph's named tensors nest in its arguments and its result."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.algebra import Tangent

NUMERIC = (Tensor, np.ndarray, np.generic, int, float)
CONTAINERS = ("tuple", "list", "dict", "fields", "record", "tangent")


class Record(trees.Struct):
    """Stands for a dataclass or a module in a graph's result, since a file cannot hold a class."""

    def __repr__(self) -> str:
        return f"Record({', '.join(f'{name}={x!r}' for name, x in vars(self).items())})"


class Form(NamedTuple):
    """A "tensor" by name, a "fixed" string or None, an "unused" place, or one of `CONTAINERS`.

    A container's content is pairs of a key and a form.
    """

    kind: str
    content: Any = None

    def names(self) -> list[str]:
        return list(dict.fromkeys(self._names()))

    def _names(self) -> Iterator[str]:
        if self.kind == "tensor":
            yield self.content
        elif self.kind in CONTAINERS:
            for _, part in self.content:
                yield from part._names()

    def mapped(self, replace: Callable[[str], "Form"]) -> "Form":
        """Return the form with `replace(name)` in place of each tensor."""
        if self.kind not in CONTAINERS:
            return replace(self.content) if self.kind == "tensor" else self
        return Form(self.kind, tuple((key, part.mapped(replace)) for key, part in self.content))

    def filled(self, tensors: Mapping[str, Tensor]) -> Any:
        """Return a tree of this form."""
        if self.kind not in CONTAINERS:
            return tensors[self.content] if self.kind == "tensor" else self.content
        parts = {key: part.filled(tensors) for key, part in self.content}
        if self.kind in ("record", "tangent"):
            struct = Record() if self.kind == "record" else Tangent()
            vars(struct).update(parts)
            return struct
        if self.kind == "fields":
            return _named_tuple(tuple(parts))(*parts.values())
        return (
            parts
            if self.kind == "dict"
            else {"tuple": tuple, "list": list}[self.kind](parts.values())
        )

    def refilled(self, example: Any, tensors: Mapping[str, Tensor]) -> Any:
        """Return a copy of a tree of this form, of the same classes, with some tensors replaced."""
        if self.kind not in CONTAINERS:
            return tensors.get(self.content, example) if self.kind == "tensor" else example
        parts = trees.children(example)
        parts |= {key: part.refilled(parts[key], tensors) for key, part in self.content}
        return trees.with_children(example, parts)

    def match(self, value: Any, path: str, found: dict[str, Any]) -> None:
        """Add to `found` what an argument holds at each tensor's place."""
        if self.kind == "tensor":
            if found.setdefault(self.content, value) is not value:
                raise ArgumentError(f"{path} was tied to {self.content} in the traced example.")
        elif self.kind == "fixed":
            if type(value) is not type(self.content) or value != self.content:
                raise ArgumentError(f"This graph was traced with {path} = {self.content!r}.")
        elif self.kind in CONTAINERS:
            parts, keys = trees.children(value), [key for key, _ in self.content]
            if isinstance(value, tuple | list) and self.kind in ("tuple", "list", "fields"):
                parts = dict(zip(keys, value, strict=True)) if len(value) == len(keys) else parts
            is_partial = self.kind in ("record", "tangent")
            if not (parts.keys() >= set(keys) if is_partial else parts.keys() == set(keys)):
                found_text = list(parts) or f"a {type(value).__name__}"
                raise ArgumentError(f"{path} must have the parts {keys}, but got {found_text}.")
            for key, part in self.content:
                part.match(parts[key], joined(path, key), found)


def joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def by_name(names: Iterable[str]) -> Form:
    return Form("dict", tuple((name, Form("tensor", name)) for name in names))


def form_of(tree: Any, path: str, found: dict[str, Any], *, is_result: bool = False) -> Form:
    """Return a tree's form, and add its tensors, arrays and numbers to `found` by their paths."""
    return _Reader(found, keeps_ties=not is_result).form(tree, path, in_module=False)


class _Reader:
    def __init__(self, found: dict[str, Any], keeps_ties: bool) -> None:
        self._found, self._keeps_ties = found, keeps_ties
        self._ties: dict[int, Form] = {}
        self._open: set[int] = set()

    def form(self, value: Any, path: str, in_module: bool) -> Form:
        """Of a module only the tensors count. Its numbers and functions are settings."""
        if isinstance(value, Tensor if in_module else NUMERIC):
            if in_module and self._keeps_ties and id(value) in self._ties:
                return self._ties[id(value)]
            if path in self._found:
                raise ArgumentError(f"Two different values have the name {path!r}.")
            self._found[path] = value
            self._ties.setdefault(id(value), Form("tensor", path))
            return Form("tensor", path)
        if trees.readers[type(value)] and id(value) not in self._open:
            return self._container(value, path, in_module)
        if in_module:
            return Form("unused")
        if value is None or type(value) is str:
            return Form("fixed", value)
        raise ArgumentTypeError(
            f"A graph cannot take or return {path or 'this value'}, a {type(value).__name__}.",
            hint="It takes tensors, arrays, numbers, strings and None, in any nesting. "
            "Bind anything else with a lambda.",
        )

    def _container(self, value: Any, path: str, in_module: bool) -> Form:
        kind = _kind_of(value)
        in_module = in_module or isinstance(value, trees.Struct)
        self._open.add(id(value))
        parts = []
        for key, child in trees.children(value).items():
            part = self.form(child, joined(path, key), in_module)
            if type(key) not in (str, int):
                if in_module and not part.names():
                    return Form("unused")
                raise ArgumentTypeError(f"A graph's keys are strings or integers, not {key!r}.")
            if in_module and not part.names():
                if kind == "record":
                    continue
                part = Form("unused")
            parts.append((key, part))
        self._open.remove(id(value))
        return Form(kind, tuple(parts))


def _kind_of(value: Any) -> str:
    if isinstance(value, tuple):
        return "fields" if hasattr(value, "_fields") else "tuple"
    kinds = ((list, "list"), (dict, "dict"), (Tangent, "tangent"))
    return next((name for kind, name in kinds if isinstance(value, kind)), "record")


@functools.lru_cache(maxsize=256)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)
