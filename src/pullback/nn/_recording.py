"""Reading the outputs of a model's inner modules."""

import contextlib
import copy
import weakref
from fnmatch import fnmatchcase
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._runtime.context import context
from pullback._tensor.leaves import map_leaves
from pullback.nn._module import Module
from pullback.nn._occurrences import occurrences
from pullback.nn._running import running


def record(model: Any, *patterns: str) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Inside this block, keep what the modules whose paths match `patterns` return.

    It yields a dict of each one's latest output by its path in `model.modules()`. The outputs are
    differentiable, and part of any compiled function that the block is in.

    Patterns are those of an optimizer's `groups`, and one that matches no module is an error. A
    compiled function that is called inside the block runs its Python at every call. For a module
    that is called in the body of a `scan`, a `cond` or a `checkpoint`, put the block inside that
    body.
    """
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentTypeError(
            f"record takes a model and then patterns of paths, not {patterns!r:.200}.",
            hint='For example, nn.record(model, "body.layer2", "head.*").',
        )
    modules, paths = occurrences(model, Module), dict[str, None]()
    for pattern in patterns:
        if not (found := [path for path in modules if fnmatchcase(path, pattern)]):
            raise ArgumentError(
                f"The pattern {pattern!r} matches no module.",
                hint=f"A pattern matches whole paths of model.modules(): {list(modules)!r:.300}",
            )
        paths |= dict.fromkeys(found)
    recorder = _OutputRecorder()
    for path in paths:
        recorder.watch(modules[path].value, [path])
    return recorder


class _OutputRecorder:
    def __init__(self) -> None:
        self.outputs: dict[str, Any] = {}
        self._watched: dict[int, tuple[weakref.ref[Any], list[str]]] = {}

    def __enter__(self) -> dict[str, Any]:
        self._observer, self._on_copy, self._trace = (
            running.observer,
            running.on_copy,
            context.trace,
        )
        running.observer, running.on_copy = self._called, self._copied
        return self.outputs

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        running.observer, running.on_copy = self._observer, self._on_copy

    def watch(self, module: Any, paths: list[str]) -> None:
        self._watched[id(module)] = weakref.ref(module), self._paths_of(module) + paths

    def _called(self, module: Any, result: Any) -> None:
        if self._observer is not None:
            self._observer(module, result)
        paths, trace = self._paths_of(module), context.trace
        # A replay would leave the dict as it is. A body that is traced once cannot fill it.
        if trace is not None and trace is not self._trace and (paths or not trace.subject):
            trace.refuse("calls a module for an nn.record that began outside of it")
        for path in paths:  # The model may go on to change its own tensor in place.
            self.outputs[path] = map_leaves(copy.copy, result)

    def _copied(self, module: Any, duplicate: Any) -> None:
        if self._on_copy is not None:
            self._on_copy(module, duplicate)
        if paths := self._paths_of(module):
            self.watch(duplicate, paths)

    def _paths_of(self, module: Any) -> list[str]:
        reference, paths = self._watched.get(id(module), (None, []))
        return paths if reference is not None and reference() is module else []
