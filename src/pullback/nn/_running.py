"""Which module is being called in this thread, and who is watching."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from pullback._base import trees
from pullback._base.source import scope
from pullback._base.thread_state import ThreadState, guard
from pullback._base.trees import Struct
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor.leaves import leaves


class _ModuleCalls(ThreadState):
    def __init__(self) -> None:
        self.module: Struct | None = None
        self.observer: Callable[[Any, Any], None] | None = None
        # It hears of each copy of a module, which a transform such as `gradient` then calls.
        self.on_copy: Callable[[Any, Any], None] | None = None


running = _ModuleCalls()
guard(running, "observer")

# For a module and its owner's path: the attribute and the key at which it was last, and its path.
_paths: dict[tuple[int, str], tuple[str, Any, str]] = {}
_MOST_PATHS = 2**14


def observed_by(observer: Callable[[Any, Any], None]) -> contextlib.AbstractContextManager[None]:
    """Inside this block, pass each module that is called, and its result, to `observer`."""
    return running.changed(observer=observer)


def is_observed() -> bool:
    return running.observer is not None


def with_path(call: Callable[..., Any]) -> Callable[..., Any]:
    """Let the ops that a module makes know its path, for errors and profiles."""

    @functools.wraps(call)
    def __call__(self: Struct, *args: Any, **kwargs: Any) -> Any:
        state, place = running.__dict__, scope.__dict__
        owner, path = state["module"], place["module_path"]
        if owner is None and context.is_outermost:
            _end_iteration(self, args, kwargs)
        try:
            if owner is not self:
                place["module_path"] = "model" if owner is None else _path(owner, self, path)
                state["module"] = self
            result = call(self, *args, **kwargs)
            if state["observer"] is not None:
                state["observer"](self, result)
            return result
        finally:
            state["module"], place["module_path"] = owner, path

    return __call__


def _end_iteration(model: Struct, args: Any, kwargs: Any) -> None:
    """A model that is called again is in a loop, as in a sampler. Each call is one program."""
    if id(model) in context.called:
        pending.evaluate([tensor._node for tensor in leaves((args, kwargs)).values()])
    context.called.add(id(model))


def _path(owner: Struct, module: Struct, above: str) -> str:
    if (known := _paths.get((id(module), above))) is not None:
        name, key, path = known
        try:
            if module is (owner.__dict__[name] if key is None else owner.__dict__[name][key]):
                return path
        except (LookupError, TypeError):
            pass
    for name, child in vars(owner).items():
        is_searched = not (isinstance(child, Struct) or trees.is_large_and_plain(child))
        for key, item in trees.children(child).items() if is_searched else [(None, child)]:
            if item is module:
                if len(_paths) > _MOST_PATHS:
                    _paths.clear()
                path = f"{above}.{name}" if key is None else f"{above}.{name}.{key}"
                _paths[id(module), above] = name, key, path
                return path
    return f"{above}.{type(module).__name__}"
