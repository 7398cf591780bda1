"""A PyTorch module as one of ours."""

import contextlib
import functools
import sys
import types
import uuid
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from pullback._base import trees
from pullback._base.errors import ArgumentError, TracingError
from pullback._base.source import scope
from pullback._graph.sizes import hint_of, is_size
from pullback._graph.traced_sizes import is_free
from pullback._pytorch import (
    rules,  # noqa: F401
    tensors,
)
from pullback._pytorch.arguments import Call, Example
from pullback._pytorch.export.exporting import Shapes, exported
from pullback._pytorch.export.skeleton import Skeleton
from pullback._pytorch.parts import Part
from pullback._pytorch.program import Exported, Frame, Layer, Name, Weight
from pullback._runtime.context import context
from pullback._tensor.applying import assign
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import without_derivative
from pullback.nn._linear import Linear
from pullback.nn._lora import merged_weight
from pullback.nn._module import Module

_MOST_SHAPES, _MOST_EXPORTS = 4096, 64


def converted(module: Any, example: tuple[Any, ...] | Mapping[str, Any]) -> "Converted":
    args, kwargs = (example, {}) if isinstance(example, tuple) else ((), dict(example))
    source = Skeleton(module)
    call = Call(source.signature, args, kwargs, None)
    exports = _Exports(source, Example(call, source.signature))
    modes = tuple(part.training for _, part in module.named_modules(remove_duplicate=False))
    exports.get(call, modes)
    model = tensors.mirrored(module, Converted)
    vars(model)["_exports"] = exports
    for path, exceptions in source.exceptions.items():
        if any(exceptions):
            vars(_parts(model)[path])["_exceptions"] = exceptions
    return model


class Converted(Part):
    """What `from_torch` returns. It takes the arguments of the module's `forward`."""

    _exports: "_Exports"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        exports, parts = self._exports, _parts(self)
        call = Call(exports.skeleton.signature, args, kwargs, exports.example)
        modes = tuple(getattr(part, "training", self.training) for part in parts.values())
        program, changed, result, _ = exports.get(call, modes)
        find = functools.partial(_find, exports.skeleton, parts)
        with context.changed(numbers_are_constants=True):
            outputs = Frame({}, find, scope.module_path).run(program, call.tensors)
        # Each is a tensor of its own, before any weight or input that it may be changes.
        outputs = [x.astype(x.dtype) if isinstance(x, Tensor) else x for x in outputs]
        inputs = dict(zip(program.inputs, call.tensors, strict=True))
        for target, value in zip(changed, outputs, strict=False):
            if type(target) is Name:
                assign(inputs[target], value)
            else:
                owner, _, name = target.rpartition(".")
                assign(vars(parts[owner])[name], without_derivative(value))
        given = outputs[len(changed) :]
        return trees.transform(result, lambda x: given[int(x)] if type(x) is Name else x)

    def copy_to(self, module: Any) -> None:
        """Set a PyTorch module's parameters and buffers to this model's, with adapters merged in.

        If any does not fit, nothing changes.
        """
        tensors.require_module(module, "copy_to")
        find = functools.partial(_find, self._exports.skeleton, _parts(self))
        tensors.copy_into(module, {x: find(Weight(x)) for x in self._exports.skeleton.weights})

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name == "__signature__":  # As a property it would be the class's too.
                return self._exports.skeleton.signature
            return Module.__getattr__(self, name)


def _parts(model: Converted) -> dict[str, Any]:
    """Return what is now in the place of each of PyTorch's modules."""
    parts, skeleton = {"": model}, model._exports.skeleton
    for path, owner, name in skeleton.places:
        parts[path] = part = vars(parts[owner]).get(name)  # type: ignore[assignment]
        if not (callable(part) if path in skeleton.linears else isinstance(part, Part)):
            raise _replaced(path)
    return parts


def _find(skeleton: Skeleton, parts: dict[str, Any], path: Weight | Layer) -> Any:
    if type(path) is Layer:
        return parts[path]
    owner, _, name = path.rpartition(".")
    part = parts[owner]
    is_original = type(part) is skeleton.linears.get(owner, type(part))
    if not (is_original and isinstance(tensor := vars(part).get(name), Tensor)):
        raise _replaced(path if is_original else owner)
    if name == "weight" and isinstance(part, Linear) and part._has_adapter:
        return merged_weight(part)
    return tensor


def _replaced(path: str) -> ArgumentError:
    return ArgumentError(
        f"{path} of this converted model has been replaced or deleted.",
        hint="Change the PyTorch module, and then call pb.from_torch.",
    )


class _Exports:
    """A module's programs, made when first needed. Copies share it, and walks do not enter it."""

    def __init__(self, skeleton: Skeleton, example: Example) -> None:
        self.skeleton, self.example, self._identity = skeleton, example, uuid.uuid4().int
        self._by_form: dict[Hashable, list[Exported]] = {}
        self._by_shapes: dict[Hashable, Exported] = {}

    def get(self, call: Call, modes: tuple[bool, ...]) -> Exported:
        shapes = tuple(x.shape for x in call.tensors)
        if not any(is_size(size) for shape in shapes for size in shape):
            return self._for_shapes(call, modes, shapes)
        # At a size of 1, PyTorch's operators would fix a graph's free axis.
        hints = tuple(tuple(max(hint_of(n), 2 * is_free(n)) for n in shape) for shape in shapes)
        if call.has_free_axes:  # The other exports may have fixed an image's.
            with _unwatched():
                found = exported(self.skeleton, call, modes, hints, has_run=False)
        else:
            found = self._for_shapes(call, modes, hints)
        if not found.accepts(shapes):  # Sizes that vary learn their conditions here.
            raise TracingError(
                "the PyTorch module takes another path at size 1, so give the example a size of 2 "
                "or more"
            )
        return found

    def _for_shapes(self, call: Call, modes: tuple[bool, ...], shapes: Shapes) -> Exported:
        form = call.form, modes
        if (found := self._by_shapes.get((form, shapes))) is None:
            known = self._by_form.setdefault(form, [])
            with _unwatched():
                found = next((each for each in known if each.accepts(shapes)), None)
                if found is None:
                    found = exported(self.skeleton, call, modes, shapes, has_run=bool(known))
                    known[:] = [*known[-_MOST_EXPORTS:], found]
            if len(self._by_shapes) > _MOST_SHAPES:
                self._by_shapes.clear()
            self._by_shapes[form, shapes] = found
        return found

    def _guarded(self) -> dict[str, Any]:
        return {"identity": self._identity}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Exports, (self.skeleton, self.example)


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """An export depends on nothing but its key, so a replay need not account for its code."""
    watcher = sys.getprofile()
    if is_ours := isinstance(watcher, types.FunctionType) and context.trace is not None:
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_ours:
            sys.setprofile(watcher)
