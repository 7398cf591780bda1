"""The form of a compiled call's result, from which each replay makes a new one."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from pullback._base import trees
from pullback._capture.proof import Unprovable, is_immutable

# It makes a result from the parts of one replay.
Template = Callable[[Any], Any]


class Lazy(functools.partial[Any]):
    """A part of a result that a replay builds only if someone calls it."""


def template_of(
    tree: Any, slot_of: Callable[[Any], int | None], supply: Callable[[Any, int], Any]
) -> Template:
    """`slot_of` numbers each object that `supply` finds in a replay's parts, and is else None."""
    flat = trees.flatten(tree, trees.stopping_at(lambda x: slot_of(x) is not None), whole=True)
    if any(x is flat.values[n] for n in flat.repeats for x, _ in flat.above(n)):
        raise Unprovable("a result that contains itself")
    # As in the guards, values go in by name, so no text of a user's ever becomes code.
    names, lines = dict[str, Any](Lazy=Lazy, supply=supply), []
    for n in flat.leaves():
        if (slot := slot_of(value := flat.values[n])) is not None:
            lines.append(f"v{n} = supply(parts, {slot})")
        elif type(value) is Lazy:
            names[f"make{n}"] = template_of(value(), slot_of, supply)
            lines.append(f"v{n} = Lazy(make{n}, parts)")
        elif is_immutable(value) or isinstance(value, type):
            names[f"v{n}"] = value
        else:
            raise Unprovable(f"a new {type(value).__name__} in the result")
    within: dict[int, list[tuple[int, int]]] = {n: [] for n in flat.inner_first}
    for n, owner in enumerate(flat.owners[1:], 1):
        within[owner].append((n, flat.repeats.get(n, n)))
        names[f"key{n}"] = flat.keys[n]
        if not is_immutable(flat.keys[n]):
            raise Unprovable("a key in the result that may change")
    for n, parts in within.items():
        if type(flat.values[n]) is dict:
            lines.append(f"v{n} = {{{', '.join(f'key{at}: v{part}' for at, part in parts)}}}")
        else:
            names[f"make{n}"] = _builder(flat.values[n], [*flat.contents[n]])
            lines.append(f"v{n} = make{n}([{', '.join(f'v{part}' for _, part in parts)}])")
    text = "\n    ".join(["def template(parts):", *lines, "return v0"])
    exec(compile(text, "<template>", "exec"), names)
    template: Template = names.pop("template")
    return template


def _builder(container: Any, keys: list[Any]) -> Callable[[Any], Any]:
    """Return what makes such a container from its children. It holds none of this one's."""
    kind = type(container)
    if kind is list or kind is tuple:
        return kind
    if isinstance(container, list | tuple | dict) and getattr(container, "__dict__", None):
        raise Unprovable(f"a {kind.__name__} in the result, with both items and attributes")
    if isinstance(container, tuple):
        return functools.partial(tuple.__new__, kind)
    if isinstance(container, list | dict) and kind is not collections.OrderedDict:
        raise Unprovable(f"a {kind.__name__} in the result")

    def like(original: Any, parts: Any) -> Any:
        copy = trees.shallow_copy(original)
        for key, part in zip(keys, parts, strict=False):
            trees.set_child(copy, key, part)
        return copy

    return functools.partial(like, like(container, [None] * len(keys)))
