"""Which module is being called in this thread, and who is watching."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from pullback._base import trees
from pullback._base.source import scope
from pullback._base.thread_state import ThreadState
from pullback._base.trees import Struct


class _Running(ThreadState):
    module: Struct | None = None
    observer: Callable[[Any, Any], None] | None = None
    replaced: list[tuple[Any, str, Any]] | None = None


running = _Running()


def observed_by(observer: Callable[[Any, Any], None]) -> contextlib.AbstractContextManager[None]:
    """Inside this block, pass each module that is called, and its result, to `observer`."""
    return running.changed(observer=observer)


def noting_replacements(
    notes: list[tuple[Any, str, Any]],
) -> contextlib.AbstractContextManager[None]:
    """Inside this block, note each attribute of a module that is replaced, with its old value."""
    return running.changed(replaced=notes)


def with_path(call: Callable[..., Any]) -> Callable[..., Any]:
    """Let the ops that a module makes know its path, for errors and profiles."""

    @functools.wraps(call)
    def __call__(self: Struct, *args: Any, **kwargs: Any) -> Any:
        owner, path = running.module, scope.module_path
        try:
            if owner is not self:
                scope.module_path = "model" if owner is None else f"{path}.{_name(owner, self)}"
                running.module = self
            result = call(self, *args, **kwargs)
            if running.observer is not None:
                running.observer(self, result)
            return result
        finally:
            running.module, scope.module_path = owner, path

    return __call__


def _name(owner: Struct, module: Struct) -> str:
    for name, child in vars(owner).items():
        if child is module:
            return name
        if not isinstance(child, Struct):
            for key, item in trees.children(child).items():
                if item is module:
                    return f"{name}.{key}"
    return type(module).__name__
