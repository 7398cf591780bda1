"""What a call assigns to the attributes of its modules, which `torch.export` forgets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

_NUMBERS = (bool, int, float)


class Assignments(TorchFunctionMode):
    """Call the module inside this. It notes which tensors depend on the inputs' values."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._varying = {id(x): x for x in inputs}
        self._before = {
            path: (part, dict(part._buffers), dict(vars(part)))
            for path, part in module.named_modules()
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It reads the branches of `torch.cond`.
            return func(*args, **kwargs or {})
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if not (name.startswith("new_") or name.endswith("_like")):
            operands = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
            if self._varies(operands):
                made = _pytree.tree_leaves(args[0] if name == "__setitem__" else result)
                self._varying |= {id(x): x for x in made if isinstance(x, torch.Tensor)}
        return result

    def _varies(self, value: Any) -> bool:
        return any(id(x) in self._varying for x in _pytree.tree_leaves(value))

    def undone(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Put the buffers back, and return by path their new values and whatever else may be state.

        A cache, which no input's value enters, is not state.
        """
        buffers, state = {}, {}
        for path, (part, old_buffers, old_attributes) in self._before.items():
            prefix, old = path and f"{path}.", old_attributes | old_buffers
            changed = {k: x for k, x in (vars(part) | part._buffers).items() if x is not old.get(k)}
            has_cache = any(isinstance(x, torch.Tensor) for x in changed.values())
            for name, new in changed.items():
                if _fits(new, old_buffers.get(name)):
                    buffers[prefix + name] = new
                elif self._varies(new):
                    state[prefix + name] = _pytree.tree_map_only(torch.Tensor, _Type, new)
                elif type(new) in _NUMBERS and not has_cache and repr(new) != repr(old.get(name)):
                    state[prefix + name] = new
            part._buffers.clear()
            part._buffers.update(old_buffers)
        return buffers, state


class _Type:
    """Stands for a tensor of a trace, after that trace."""

    def __init__(self, like: torch.Tensor) -> None:
        self.shape = [(n.node.hint or 1) if isinstance(n, torch.SymInt) else n for n in like.shape]
        self.dtype = like.dtype

    def filled(self) -> torch.Tensor:
        """Any values will do that a state is unlikely to start with."""
        return torch.full(self.shape, 7).to(self.dtype)


def with_state(module: torch.nn.Module, state: dict[str, Any]) -> torch.nn.Module:
    """Make a module as its first call left it, but for the values of the tensors."""
    for path, value in state.items():
        owner, _, name = path.rpartition(".")
        value = _pytree.tree_map_only(_Type, _Type.filled, value)
        setattr(module.get_submodule(owner), name, value)
    return module


def _fits(new: Any, old: Any) -> bool:
    if not (isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor)):
        return False
    is_fixed = all(type(size) is int for size in new.shape)
    return is_fixed and (new.shape, new.dtype) == (old.shape, old.dtype)
