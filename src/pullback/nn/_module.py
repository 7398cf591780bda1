"""The base of all layers and models."""

import functools
import reprlib
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError
from pullback._base.habits import refuse_habit
from pullback._graph.types import Array
from pullback._runtime.context import context, node_of, rebind
from pullback._runtime.transaction import on_failure
from pullback._tensor.applying import beside
from pullback._tensor.creation import asarray
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.structs import parameters_of
from pullback.nn._buffer import Buffer
from pullback.nn._computed import forget, note_store, noting_stores
from pullback.nn._deferred import Deferred
from pullback.nn._descriptions import settings_of
from pullback.nn._layouts import TorchTensor
from pullback.nn._recipes import recording
from pullback.nn._running import running, with_path


class Module(trees.Struct):
    """A layer or a model. Set attributes in `__init__`, and compute in `__call__`.

    Every float tensor among the attributes, at any depth, is a parameter unless it is a `Buffer`.
    Modules and tensors may be kept in lists, tuples, dicts and dataclasses, but not in sets, deques
    or other objects. A NumPy array that is assigned in place of a parameter becomes a parameter.
    Anywhere else it is a setting, which is neither trained nor saved with the weights.

    A value that a call computes and stores on the module is not a parameter, and is in neither
    `pb.leaves(model)` nor a weights file. Snapshots do hold it, so state that one step leaves for
    the next survives a resume. The exception is a tensor that the first call creates from numbers,
    arrays and random draws alone, which is a parameter.
    """

    __slots__ = ("_recipe",)  # Outside of `vars`, so that it is no part of the tree.
    training = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__call__" in vars(cls):
            call, is_ours = vars(cls)["__call__"], cls.__module__.startswith("pullback.")
            cls.__call__ = with_path(call if is_ours else noting_stores(call))  # type: ignore[method-assign]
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
        if type(value) not in trees.PLAIN and value is not old:
            value = self._admitted(name, old, value)
        if context.transaction is not None and vars(self).get(name, value) is not value:
            on_failure(functools.partial(vars(self).__setitem__, name, old))
        super().__setattr__(name, value)

    def _admitted(self, name: str, old: Any, value: Any) -> Any:
        if isinstance(old, Tensor | Deferred) and isinstance(value, np.ndarray):
            # As an array it would be a setting, and no longer trained or saved.
            value = _as_parameter(value, old)
        if isinstance(value, Deferred):
            value.claim(f"{type(self).__name__}.{name}")
        is_computed = note_store(self, name, old, value)
        if context.tapes and not is_computed and not isinstance(old, Tensor):
            for tensor in leaves(value).values():
                for tape in context.tapes if tensor._is_parameter else ():
                    tape.adopt(node_of(tensor))
        return value

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        forget(self, name)

    if not TYPE_CHECKING:  # A type checker would take any misspelt name as defined.

        def __getattr__(self, name):
            if not hasattr(type(self), name):
                refuse_habit("Module", name)
            return object.__getattribute__(self, name)  # Python's own error, or a property's.

    def modules(self) -> dict[str, "Module"]:
        """Return this module, under "", and each one within it by its path, outer ones first.

        A module that two paths reach is listed once.
        """
        return trees.walk(self, Module)

    def train(self, mode: bool = True) -> Self:
        """Put this module and all within it in training mode, or in evaluation mode."""
        if not isinstance(mode, int | np.bool_):
            raise ArgumentTypeError(
                f"train takes True or False, not a {type(mode).__name__}.",
                hint="It only sets the mode. To fit a model, use train.Learner.",
            )
        for module in reversed(trees.walk(self, Module).values()):
            module._enter_mode(bool(mode))
        return self

    def _enter_mode(self, mode: bool) -> None:
        """`train` calls this for the modules within first."""
        self.training = mode

    def eval(self) -> Self:
        return self.train(False)

    def freeze(self) -> Self:
        """Stop training these parameters. Running statistics keep updating until `eval()`."""
        set_frozen(self, True)
        return self

    def unfreeze(self) -> Self:
        set_frozen(self, False)
        return self

    def _shallow_copy(self) -> Self:
        duplicate = super()._shallow_copy()
        object.__setattr__(duplicate, "_recipe", getattr(self, "_recipe", None))
        if running.on_copy is not None:
            running.on_copy(self, duplicate)
        return duplicate

    def _settings(self) -> str:
        """The text between the brackets of a layer's `repr`."""
        return settings_of(self)

    def _torch_layout(self) -> list[TorchTensor]:
        """The tensors within that PyTorch names or arranges in another way."""
        return []

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [f"{name}: {text}\n" for name, text in _described(self)]
        inside = "\n" + textwrap.indent("".join(lines), "  ") if lines else ""
        return f"{type(self).__name__}({self._settings()}{inside})"


def set_frozen(tree: Any, frozen: bool) -> None:
    parameters_of(tree)  # This makes tensors of the float fields of structs.
    for tensor in leaves(tree).values():
        tensor._frozen = frozen
    for deferred in trees.walk(tree, Deferred).values():
        deferred.frozen = frozen


def _as_parameter(array: Array, old: Tensor | Deferred) -> Tensor:
    if isinstance(old, Deferred):
        return old.initialised(lambda: asarray(array, dtype=float))
    tensor = beside(asarray(array, dtype=old.dtype), old)
    tensor._frozen = old._frozen
    return tensor


def _described(module: Module) -> Iterator[tuple[str, str]]:
    """The path and text of each module and function, reaching into lists and dicts of modules."""
    readers = trees.stopping_at(
        lambda x: callable(x) or (x is not own and not trees.walk(x, Module))
    )
    flat = trees.flatten(own := vars(module), readers, ties_in=())
    for n, child in enumerate(flat.values):
        if callable(child):
            yield flat.path(n), getattr(child, "__name__", None) or repr(child)


_VALUES = (Tensor, np.ndarray, np.generic, int, float)
