"""Telling the values that a call stores on its module from the parameters that it creates.

A module lists both kinds by name, in `_computed` and `_created`. These are ordinary attributes, so
that copies, snapshots and a failed step treat them as they do the values.
"""

import functools
from collections.abc import Callable
from typing import Any

from pullback._base import trees
from pullback._graph.node import next_serial
from pullback._runtime.context import context
from pullback._runtime.origins import call, origins
from pullback._tensor.conversions import is_differentiated
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.nn._buffer import Buffer
from pullback.nn._deferred import Deferred
from pullback.nn._running import running

_CONTAINERS = frozenset({list, dict})
_LARGE = 64


def noting_stores(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's `__call__`, which may also store into a list or a dict."""

    @functools.wraps(method)
    def __call__(self: trees.Struct, *args: Any, **kwargs: Any) -> Any:
        state = call.__dict__
        outer, state["start"] = state["start"], next_serial()
        if outer is None:
            state["arguments"] = (*args, *kwargs.values()) if kwargs else args
        filled, created = _filled(self), self._created
        try:
            return method(self, *args, **kwargs)
        finally:
            for name in _filled(self):
                if name not in filled:
                    _note_container(self, name, vars(self)[name], name in created)
            state["start"] = outer
            if outer is None:
                state["arguments"] = ()
                state["parameters"].clear()
                state["inputs"].clear()

    return __call__


def note_store(module: trees.Struct, name: str, old: Any, value: Any) -> bool:
    """Note an assignment, and return whether its value is a computed one."""
    tensors = _bare_tensors(value)
    if name in module._computed:
        if tensors is None:
            forget(module, name)
        return tensors is not None
    if not tensors or isinstance(old, Deferred):
        return False
    if running.module is not module and getattr(module, "_recipe", None) is None:
        is_computed = False  # Its constructor is running.
    elif call.start is None:
        is_computed = bool(
            context.tapes and not leaves(old) and any(map(is_differentiated, tensors))
        )
    else:
        is_computed = _is_computed(tensors, list(leaves(old).values()), name in module._created)
        if not is_computed and not leaves(old) and name not in module._created:
            module._created += (name,)
    if is_computed:
        module._computed += (name,)
    elif call.start is not None:
        call.parameters.update(x._node.serial for x in tensors)
    return is_computed


def forget(module: trees.Struct, name: str) -> None:
    for kind in ("_computed", "_created"):
        if name in (names := getattr(module, kind)):
            setattr(module, kind, tuple(each for each in names if each != name))


def _is_computed(new: list[Tensor], old: list[Tensor], was_created: bool) -> bool:
    before = {x._node.serial for x in old}
    used = set().union(*(origins(x._node) for x in new))
    if not old:
        return bool(used)
    if was_created:  # A parameter is created once. A state starts afresh, or goes on at once.
        return used.isdisjoint(before) or (not used <= before and before <= call.parameters)
    # A parameter may be clipped, or set from a first batch. A placeholder has another shape.
    return not used <= before and [x._node.type for x in new] != [x._node.type for x in old]


def _note_container(module: trees.Struct, name: str, value: Any, was_created: bool) -> None:
    if tensors := _bare_tensors(value):
        fresh = [x for x in tensors if x._node.serial not in call.parameters]
        if (fresh and was_created) or any(origins(x._node) for x in fresh):
            module._computed += (name,)
        elif name not in module._created:
            module._created += (name,)


def _filled(module: trees.Struct) -> list[str]:
    """Name the lists and dicts that hold more than plain values, other than layers or results."""
    names = []
    for name, value in module.__dict__.items():
        if type(value) in _CONTAINERS and value:
            holds_layers = type(value) is list and isinstance(value[0], trees.Struct)
            if not (holds_layers or name in module._computed or _is_plain(value, 3)):
                names.append(name)
    return names


def _is_plain(value: Any, depth: int) -> bool:
    if type(value) not in _CONTAINERS or not depth:
        return type(value) in trees.PLAIN
    items = value.values() if type(value) is dict else value
    if len(items) >= _LARGE and (first := next(iter(items))) is not None:
        items = [first]  # A vocabulary must cost nothing.
    return all(type(x) in trees.PLAIN or _is_plain(x, depth - 1) for x in items)


def _bare_tensors(value: Any) -> list[Tensor] | None:
    """Return a value's tensors, or None if it has a module, a buffer or a parameter to be."""
    values = [value] if isinstance(value, Tensor) else trees.flatten(value).values
    if any(isinstance(x, trees.Struct | Buffer | Deferred) for x in values):
        return None
    return [x for x in values if isinstance(x, Tensor)]
