"""A copy of a module without its weights, which can be exported again whatever becomes of it."""

import collections
import copy
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from pullback._base import trees
from pullback._base.errors import ArgumentError, UnsupportedError
from pullback._pytorch.export.modes import enter_mode, with_own_train
from pullback._pytorch.tensors import array_of, linear_class, tensors_of


class Skeleton:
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
            self._module = _copied(module, "meta")
        except (TypeError, RuntimeError, copy.Error) as error:
            raise ArgumentError(
                f"This {type(module).__name__} cannot be copied: {error}"
            ) from error
        self.exceptions = {
            path: tuple(
                enter_mode(_copied(self._module, "cpu").get_submodule(path), mode)
                for mode in (False, True)
            )
            for path, _ in with_own_train(module)
        }

    def instance(self, modes: tuple[bool, ...]) -> torch.nn.Module:
        """An export reads no weight, so their memory is never touched."""
        module = _copied(self._module, "cpu")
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


def _copied(module: torch.nn.Module, device: str) -> torch.nn.Module:
    memo: dict[int, Any] = {}
    for _, tensor in tensors_of(module):
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        memo[id(tensor)] = torch.nn.Parameter(blank, requires_grad=False) if is_parameter else blank
    closures = []
    for value in _attributes(module):
        if id(value) in memo:
            continue
        if isinstance(value, torch.Tensor):
            memo[id(value)] = value.detach().to("cpu", copy=True)
        elif isinstance(value, types.FunctionType) and any(_parts_in(value)):
            memo[id(value)] = _with_new_cells(value)
            closures.append(value)
        elif not hasattr(value, "__dict__") and not isinstance(value, set | types.MethodType):
            memo[id(value)] = value  # Such as a lock, which cannot be copied.
    duplicate = copy.deepcopy(module, memo)
    # A lambda that names `self` would still run the original, whose weights we do not train.
    for function in closures:
        for old, new in zip(
            function.__closure__ or (), memo[id(function)].__closure__, strict=True
        ):
            held = old.cell_contents
            is_method = isinstance(held, types.MethodType) and id(held.__self__) in memo
            new.cell_contents = copy.deepcopy(held, memo) if is_method else memo.get(id(held), held)
    return duplicate


def _attributes(module: torch.nn.Module) -> Iterator[Any]:
    flat = trees.flatten([vars(part) for part in module.modules()])
    return (flat.values[n] for n in flat.leaves() if n not in flat.skipped)


def _parts_in(function: types.FunctionType) -> Iterator[bool]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            yield isinstance(cell.cell_contents, torch.nn.Module | torch.Tensor | types.MethodType)


def _with_new_cells(old: types.FunctionType) -> Callable[..., Any]:
    cells = tuple(types.CellType() for _ in old.__closure__ or ())
    new = types.FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
    new.__kwdefaults__ = old.__kwdefaults__
    return new
