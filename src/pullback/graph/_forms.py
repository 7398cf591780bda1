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


_MUTABLE: dict[str, type] = {"list": list, "dict": dict, "record": Record, "tangent": Tangent}


class Form(NamedTuple):
    """A "tensor" by name, a "fixed" string or None, an "unused" place, or one of `CONTAINERS`.

    A container's content is pairs of a key and a form. A result may also have a "link" back to
    the container that is so many levels further up.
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

    def filled(self, tensors: Mapping[str, Tensor], above: tuple[Any, ...] = ()) -> Any:
        """Return a tree of this form."""
        if self.kind == "link":
            return above[self.content]
        if self.kind not in CONTAINERS:
            return tensors[self.content] if self.kind == "tensor" else self.content
        made = _MUTABLE.get(self.kind, dict)()
        parts = {key: part.filled(tensors, (made, *above)) for key, part in self.content}
        if self.kind in _MUTABLE:
            trees.update(made, {}, parts)
            return made
        is_named = self.kind == "fields"
        return _named_tuple(tuple(parts))(*parts.values()) if is_named else tuple(parts.values())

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
                part.match(parts[key], trees.joined(path, key), found)


def by_name(names: Iterable[str]) -> Form:
    return Form("dict", tuple((name, Form("tensor", name)) for name in names))


def form_of(tree: Any, path: str, found: dict[str, Any], *, is_result: bool = False) -> Form:
    """Return a tree's form, and add its tensors, arrays and numbers to `found` by their paths."""
    flat = trees.flatten({path: tree}, whole=trees.outside_structs, ties_in=())
    forms, ties = dict[int, Form](), dict[int, Form]()
    parts = collections.defaultdict(list)
    for n, value in enumerate(flat.values):
        parts[flat.owners[n]].append(n)
        if n in flat.contents:
            continue
        name, in_module = flat.path(n), flat.is_in_struct(n)
        # Of a module only the tensors count. Its numbers and functions are settings.
        if isinstance(value, Tensor if in_module else NUMERIC):
            if in_module and not is_result and id(value) in ties:
                forms[n] = ties[id(value)]
                continue
            if name in found:
                raise ArgumentError(f"Two different values have the name {name!r}.")
            found[name], forms[n] = value, Form("tensor", name)
            ties.setdefault(id(value), forms[n])
        elif in_module or (n in flat.repeats and not is_result):
            forms[n] = Form("unused")
        elif n in flat.repeats:
            forms[n] = Form("link", [id(owner) for owner, _ in flat.above(n)].index(id(value)))
        elif value is None or type(value) is str:
            forms[n] = Form("fixed", value)
        else:
            raise ArgumentTypeError(
                f"A graph cannot take or return {name or 'this value'}, a {type(value).__name__}.",
                hint="It takes tensors, arrays, numbers, strings and None, in any nesting. "
                "Bind anything else with a lambda.",
            )
    for n in flat.inner_first[:-1]:
        in_module = isinstance(flat.values[n], trees.Struct) or flat.is_in_struct(n)
        forms[n] = _container(flat.values[n], {flat.keys[m]: forms[m] for m in parts[n]}, in_module)
    return forms[1]


def _container(value: Any, forms: dict[Any, Form], in_module: bool) -> Form:
    kind, parts = _kind_of(value), []
    for key, part in forms.items():
        is_setting = in_module and not part.names()
        if type(key) not in (str, int):
            if is_setting:
                return Form("unused")
            raise ArgumentTypeError(f"A graph's keys are strings or integers, not {key!r}.")
        if not (is_setting and kind == "record"):
            parts.append((key, Form("unused") if is_setting else part))
    return Form(kind, tuple(parts))


def _kind_of(value: Any) -> str:
    if isinstance(value, tuple):
        return "fields" if hasattr(value, "_fields") else "tuple"
    kinds = ((list, "list"), (dict, "dict"), (Tangent, "tangent"))
    return next((name for kind, name in kinds if isinstance(value, kind)), "record")


@functools.lru_cache(maxsize=256)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)
