"""A PyTorch module as one of ours."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._base.source import scope
from pullback._pytorch import (
    rules,  # noqa: F401
    tensors,
)
from pullback._pytorch.arguments import Call, ExampleCall
from pullback._pytorch.export.cache import Exports
from pullback._pytorch.export.meta_module import MetaModule
from pullback._pytorch.parts import Part
from pullback._pytorch.program import Interpreter, LinearPath, Name, WeightPath
from pullback._runtime.context import context
from pullback._tensor.applying import assign
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import without_derivative
from pullback.nn._linear import Linear
from pullback.nn._lora import merged_weight
from pullback.nn._module import Module


def converted(module: Any, example: tuple[Any, ...] | Mapping[str, Any]) -> "Converted":
    args, kwargs = (example, {}) if isinstance(example, tuple) else ((), dict(example))
    source = MetaModule(module)
    call = Call(source.signature, args, kwargs, None)
    exports = Exports(source, ExampleCall(call, source.signature))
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

    _exports: Exports

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        exports, parts = self._exports, _parts(self)
        call = Call(exports.meta.signature, args, kwargs, exports.example)
        modes = tuple(getattr(part, "training", self.training) for part in parts.values())
        program, changed, result, _ = exports.get(call, modes)
        find = functools.partial(_find, exports.meta, parts)
        with context.changed(numbers_are_constants=True):
            outputs = Interpreter({}, find, scope.module_path).run(program, call.tensors)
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
        find = functools.partial(_find, self._exports.meta, _parts(self))
        tensors.copy_into(module, {x: find(WeightPath(x)) for x in self._exports.meta.weights})

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name == "__signature__":  # As a property it would be the class's too.
                return self._exports.meta.signature
            return Module.__getattr__(self, name)


def _parts(model: Converted) -> dict[str, Any]:
    """Return what is now in the place of each of PyTorch's modules."""
    parts, meta = {"": model}, model._exports.meta
    for path, owner, name in meta.places:
        parts[path] = part = vars(parts[owner]).get(name)  # type: ignore[assignment]
        if not (callable(part) if path in meta.linears else isinstance(part, Part)):
            raise _replaced(path)
    return parts


def _find(meta: MetaModule, parts: dict[str, Any], path: WeightPath | LinearPath) -> Any:
    if type(path) is LinearPath:
        return parts[path]
    owner, _, name = path.rpartition(".")
    part = parts[owner]
    is_original = type(part) is meta.linears.get(owner, type(part))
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
