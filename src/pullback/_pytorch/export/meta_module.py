"""A copy of a module without its weights, which can be exported again whatever becomes of it."""

import collections
import copy
import inspect
import itertools
from typing import Any

import numpy as np
import torch

from pullback._base.errors import ArgumentError, UnsupportedError
from pullback._pytorch.export.copying import copied
from pullback._pytorch.export.environment import preserved
from pullback._pytorch.export.modes import enter_mode, with_own_train
from pullback._pytorch.tensors import array_of, linear_class, tensors_of


class MetaModule:
    """`weights` gives, for the path of each parameter and buffer, all the paths of that tensor.

    `exceptions` gives, for a module with its own `train`, the paths within it that stay in the
    other mode: after `train(False)`, and after `train(True)`.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        parts = dict(module.named_modules(remove_duplicate=False))
        for path, part in parts.items():
            if part._backward_hooks or part._backward_pre_hooks:
                raise UnsupportedError(f"{path or 'The module'} has a backward hook.")
        self.places = [(path, *path.rpartition(".")[::2]) for path in parts if path]
        self.linears = {path: x for path in parts if path and (x := linear_class(parts[path]))}
        _require_plain(module)
        ties = collections.defaultdict(list)
        for path, tensor in tensors_of(module):
            ties[id(tensor)].append(path)
        self.weights = {path: paths for paths in ties.values() for path in paths}
        self.trained = [path for path, x in module.named_parameters() if x.requires_grad]
        self.signature = _signature_of(module)
        try:
            self.module, self._links = copied(module, "meta")
        except (TypeError, RuntimeError, copy.Error) as error:
            raise ArgumentError(
                f"This {type(module).__name__} cannot be copied: {error}"
            ) from error
        with preserved(self.module):
            self.exceptions = {
                path: tuple(enter_mode(self._blank().get_submodule(path), x) for x in (False, True))
                for path, _ in with_own_train(module)
            }

    def refresh(self) -> None:
        """Take over what the user has set on an object that had to be copied."""
        for original, duplicate, own_keys in self._links:
            duplicate.update({key: x for key, x in original.items() if key not in own_keys})

    def __getstate__(self) -> dict[str, Any]:
        self.refresh()
        return vars(self) | {"_links": []}

    def _blank(self) -> torch.nn.Module:
        """An export reads no weight, so their memory is never touched."""
        return copied(self.module, "cpu")[0]

    def instance(self, modes: tuple[bool, ...]) -> torch.nn.Module:
        module = self._blank()
        parts = dict(module.named_modules(remove_duplicate=False))
        wanted = dict(zip(parts, modes, strict=True))
        for path in self.exceptions:  # Such a `train` may set other attributes too.
            if parts[path].training != wanted[path]:
                enter_mode(parts[path], wanted[path])
        for path, part in parts.items():
            part.training = wanted[path]
        return module


def _require_plain(module: torch.nn.Module) -> None:
    """Refuse parameters that would train otherwise as tensors of their own."""
    by_storage = collections.defaultdict(list)
    for path, tensor in module.named_parameters():
        if tensor._backward_hooks:
            raise UnsupportedError(f"{path} has a backward hook.")
        if tensor.is_cpu:
            by_storage[tensor.untyped_storage().data_ptr()].append((path, array_of(tensor)))
    for group in by_storage.values():
        for (first, x), (second, y) in itertools.combinations(group, 2):
            if np.shares_memory(x, y):
                raise UnsupportedError(
                    f"{first} and {second} are two parameters in the same memory.",
                    hint="To tie them, give both modules one Parameter, or use the first in "
                    "forward, as in F.linear(x, weight.T). To part them, clone one.",
                )


def _signature_of(module: torch.nn.Module) -> inspect.Signature:
    """Annotations and defaults may be anything, and only the names matter."""
    return inspect.Signature(
        [
            x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else None)
            for x in inspect.signature(module.forward).parameters.values()
        ]
    )
