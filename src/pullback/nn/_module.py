"""The base of all layers and models."""

import contextlib
import functools
import reprlib
import textwrap
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from pullback._errors import ArgumentTypeError
from pullback._source import scope
from pullback._tensor import trees
from pullback._tensor.context import context, node_of, rebind
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor, beside
from pullback.nn._buffer import Buffer
from pullback.nn._deferred import Deferred
from pullback.nn._descriptions import settings_of
from pullback.nn._layouts import Stored
from pullback.nn._recipes import recording


class Module(trees.Struct):
    """A layer or a model. Set attributes in `__init__`, and compute in `__call__`.

    Every float tensor among the attributes, at any depth, is trained unless it is a `Buffer`.
    """

    __slots__ = ("_recipe",)  # Outside of `vars`, so that it is no part of the tree.
    training = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__call__" in vars(cls):
            cls.__call__ = _with_path(vars(cls)["__call__"])  # type: ignore[method-assign]
        if "__init__" in vars(cls):
            cls.__init__ = recording(vars(cls)["__init__"])  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentTypeError(
            f"{type(self).__name__} does not define __call__.",
            hint="Rename `forward` to `__call__`." if hasattr(self, "forward") else "",
        )

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Buffer) and isinstance(value, _VALUES) and not isinstance(value, Buffer):
            dtype = None if isinstance(value, Tensor) else old.dtype
            rebind(old, node_of(beside(asarray(value, dtype=dtype), old)))
            return
        if isinstance(value, Deferred) and value is not old:
            value.claim(f"{type(self).__name__}.{name}")
        if context.tapes and not isinstance(old, Tensor):
            for tensor in trees.leaves(value).values():
                for tape in context.tapes if tensor._is_parameter else ():
                    tape.adopt(node_of(tensor))
        if _running.replaced is not None and vars(self).get(name, value) is not value:
            _running.replaced.append((self, name, old))
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        """Put this module and all within it in training mode, or in evaluation mode."""
        for module in trees.walk(self, Module).values():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def freeze(self) -> Self:
        """Stop training these parameters. Running statistics go on until `eval()`."""
        return self._set_frozen(True)

    def unfreeze(self) -> Self:
        return self._set_frozen(False)

    def _set_frozen(self, frozen: bool) -> Self:
        for tensor in trees.leaves(self).values():
            tensor._frozen = frozen
        for deferred in trees.walk(self, Deferred).values():
            deferred.frozen = frozen
        return self

    def _settings(self) -> str:
        """The text between the brackets of a layer's `repr`."""
        return settings_of(self)

    def _torch_layout(self) -> list[Stored]:
        """The tensors within that PyTorch names or arranges in another way."""
        return []

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [f"{name}: {text}\n" for name, text in _described("", vars(self))]
        inside = "\n" + textwrap.indent("".join(lines), "  ") if lines else ""
        return f"{type(self).__name__}({self._settings()}{inside})"


def _described(prefix: str, children: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    """The path and text of each module and function, reaching into lists and dicts of modules."""
    for name, child in children.items():
        if callable(child):
            yield f"{prefix}{name}", getattr(child, "__name__", None) or repr(child)
        elif trees.walk(child, Module):
            yield from _described(f"{prefix}{name}.", trees.children(child))


_VALUES = (Tensor, np.ndarray, np.generic, int, float)


class _Running(threading.local):
    module: Module | None = None
    observer: Callable[[Module, Any], None] | None = None
    replaced: list[tuple[Module, str, Any]] | None = None


_running = _Running()


@contextlib.contextmanager
def observed_by(observer: Callable[[Module, Any], None]) -> Iterator[None]:
    """Inside this block, pass each module that is called, and its result, to `observer`."""
    previous, _running.observer = _running.observer, observer
    try:
        yield
    finally:
        _running.observer = previous


@contextlib.contextmanager
def noting_replacements(notes: list[tuple[Module, str, Any]]) -> Iterator[None]:
    """Inside this block, note each attribute of a module that is replaced, with its old value."""
    previous, _running.replaced = _running.replaced, notes
    try:
        yield
    finally:
        _running.replaced = previous


def _with_path(call: Callable[..., Any]) -> Callable[..., Any]:
    """Let the ops that a module makes know its path, for errors and profiles."""

    @functools.wraps(call)
    def __call__(self: Module, *args: Any, **kwargs: Any) -> Any:
        owner, path = _running.module, scope.module_path
        try:
            if owner is not self:
                scope.module_path = "model" if owner is None else f"{path}.{_name(owner, self)}"
                _running.module = self
            result = call(self, *args, **kwargs)
            if _running.observer is not None:
                _running.observer(self, result)
            return result
        finally:
            _running.module, scope.module_path = owner, path

    return __call__


def _name(owner: Module, module: Module) -> str:
    for name, child in vars(owner).items():
        if child is module:
            return name
        if not isinstance(child, Module):
            for key, item in trees.children(child).items():
                if item is module:
                    return f"{name}.{key}"
    return type(module).__name__
