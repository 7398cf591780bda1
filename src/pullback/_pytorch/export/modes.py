"""Modules with a `train` of their own, such as one that keeps its batch norms frozen."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pullback._base.errors import UnsupportedError
from pullback._pytorch.export.gradients import is_in_place


def with_own_train(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    for path, part in module.named_modules():
        if getattr(part.train, "__func__", None) is not torch.nn.Module.train:
            yield path, part


def enter_mode(part: torch.nn.Module, mode: bool) -> tuple[str, ...]:
    """Call `train(mode)`, and return the paths within that it leaves in the other mode."""
    # That of transformers would fetch kernels for the new mode, and none is run here.
    with_kernels = [inner for inner in part.modules() if vars(inner).get("_use_kernels")]
    for inner in with_kernels:
        vars(inner)["_use_kernels"] = False
    with _ReadOnly(type(part).__name__):
        part.train(mode)
    for inner in with_kernels:
        vars(inner)["_use_kernels"] = True
    return tuple(path for path, inner in part.named_modules() if inner.training != mode)


class _ReadOnly(TorchFunctionMode):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        sets_data = name == "__set__" and func.__self__ is torch._C.TensorBase.data
        if sets_data or is_in_place(name, kwargs):
            raise UnsupportedError(
                f"The train method of {self._kind} changes a tensor, which a converted model's "
                "cannot do.",
                hint="For adapters that merge themselves, set merge_weights=False.",
            )
        return func(*args, **kwargs)
