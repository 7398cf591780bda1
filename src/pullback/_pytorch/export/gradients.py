"""What `torch.export` forgets about gradients, written into the graph as operators.

It keeps `detach`, but loses `no_grad`, `.data` and the `backward` of an `autograd.Function`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.autograd.function import _is_setup_context_defined, _SingleLevelFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils.checkpoint import CheckpointFunction

from pullback._pytorch.export.environment import by_id

_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
_NOT_VALUES = {"requires_grad_", "detach_", "share_memory_", "squeeze_", "unsqueeze_", "t_"}
_NOT_VALUES |= {"transpose_", "resize_", "resize_as_"}


@torch.library.custom_op("pullback::seed", mutates_args=())
def _seed(like: torch.Tensor) -> torch.Tensor:
    """Stands for the gradient of a result, in a backward pass."""
    return torch.empty_like(like)


@torch.library.custom_op("pullback::with_backward", mutates_args=())
def _with_backward(
    results: list[torch.Tensor],
    inputs: list[torch.Tensor],
    seeds: list[torch.Tensor],
    gradients: list[torch.Tensor],
) -> list[torch.Tensor]:
    """Return `results`. The inputs' `gradients` follow from their `seeds`."""
    return [x.clone() for x in results]


_seed.register_fake(torch.empty_like)
_with_backward.register_fake(lambda results, *_: list(map(torch.empty_like, results)))


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a function of PyTorch changes the values of its first argument."""
    is_marked = name in _IN_PLACE or name[-1:] == "_" != name[-2:-1] or kwargs.get("inplace")
    return bool(is_marked) and name not in _NOT_VALUES


class _Detaching(TorchFunctionMode):
    """Detaches what is computed without gradients, and answers `requires_grad` as PyTorch would."""

    def __init__(self, trained: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._trained = by_id(list(trained))
        # By id: a detached tensor, which keeps the id its own, and how to get the same elements
        # without the `detach`.
        self._origins: dict[int, tuple[torch.Tensor, Callable[[], torch.Tensor]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch._C._set_grad_enabled:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        attribute = getattr(func, "__self__", None)
        if attribute is torch._C.TensorBase.requires_grad and name == "__get__":
            return id(args[0]) in self._trained or func(*args)
        is_data = attribute is torch._C.TensorBase.data
        if name == "detach" or (is_data and name == "__get__"):
            return self._detached(args[0])
        if is_data:
            return self._overwrite(args[0], lambda new: new.copy_(args[1]))
        if name == "register_hook":
            raise NotImplementedError("a backward hook on a tensor. Use an autograd.Function.")
        if args and is_in_place(name, kwargs) and self._is_unseen(args[0]):
            return self._overwrite(args[0], lambda new: func(new, *args[1:], **kwargs))
        if self._is_unseen(kwargs.get("out")):
            return self._overwrite(kwargs["out"], lambda new: func(*args, **kwargs | {"out": new}))
        result = func(*args, **kwargs)
        if args and id(args[0]) in self._origins:
            self._note_views(result, args[0], lambda x: func(x, *args[1:], **kwargs))
        if torch.is_grad_enabled() and by_id((args, kwargs)).keys() & self._trained.keys():
            self._trained |= {key: x for key, x in by_id(result).items() if _is_float(x)}
        if torch.is_grad_enabled() or not any(map(_is_float, _pytree.tree_leaves(result))):
            return result
        given = set(map(id, args))
        return _pytree.tree_map_only(
            lambda x: _is_float(x) and id(x) not in given, self._detached, result
        )

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        view = tensor.detach()
        self._origins[id(view)] = view, lambda: self._origin(tensor)
        return view

    def _note_views(self, result: Any, base: torch.Tensor, function: Callable[[Any], Any]) -> None:
        """A change through a view, as in `w.data[0].zero_()`, must not detach all of `w`."""

        def origin(number: int) -> Any:
            return _pytree.tree_leaves(function(self._origin(base)))[number]

        for number, x in enumerate(_pytree.tree_leaves(result)):
            if _is_float(x) and id(x) not in self._origins and torch._C._is_alias_of(x, base):
                self._origins[id(x)] = x, functools.partial(origin, number)

    def _origin(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._origins[id(tensor)][1]() if id(tensor) in self._origins else tensor

    def _is_unseen(self, target: Any) -> bool:
        return _is_float(target) and (id(target) in self._origins or not torch.is_grad_enabled())

    def _overwrite(self, tensor: torch.Tensor, change: Callable[[torch.Tensor], Any]) -> Any:
        """A change that autograd does not see: the gradient passes as if there were none."""
        target = self._origin(tensor)
        new = target.detach().clone()
        change(new)
        target.copy_(new.detach() + (target - target.detach()).nan_to_num())
        return tensor


class _Context:
    """What an `autograd.Function` may ask of its `ctx`."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(map(_is_float, arguments))
        self.saved_tensors: tuple[Any, ...] = ()
        self._constants: tuple[torch.Tensor, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        self._constants = tensors

    def _ignore(self, *_: Any) -> None:
        pass

    mark_dirty = save_for_forward = set_materialize_grads = _ignore


def _applied(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace the forward pass, and at once the backward pass too."""
    if function is CheckpointFunction:
        return args[0](*args[2:])
    ctx, is_differentiated = _Context(args), torch.is_grad_enabled()
    with torch.no_grad():
        if _is_setup_context_defined(function.setup_context):
            function.setup_context(ctx, args, result := function.forward(*args, **kwargs))
        else:
            result = function.forward(ctx, *args, **kwargs)
    results = list(result) if isinstance(result, tuple) else [result]
    constants = set(map(id, ctx._constants))
    varying = [n for n, x in enumerate(results) if _is_float(x) and id(x) not in constants]
    if not (is_differentiated and varying and any(ctx.needs_input_grad)):
        return result
    seeds = {n: _seed(results[n]) for n in varying}
    gradients = function.backward(ctx, *map(seeds.get, range(len(results))))
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    pairs = [
        (x, y) for x, y in zip(args, gradients, strict=False) if _is_float(x) and y is not None
    ]
    attached = _with_backward(
        [results[n] for n in varying],
        [x for x, _ in pairs],
        list(seeds.values()),
        [y.sum_to_size(x.shape).to(x.dtype) for x, y in pairs],
    )
    for n, value in zip(varying, attached, strict=True):
        results[n] = value
    return tuple(results) if isinstance(result, tuple) else results[0]


@contextlib.contextmanager
def keeping_gradients(trained: Iterable[torch.Tensor]) -> Iterator[None]:
    """Trace a module inside this. Only one thread at a time may."""
    thread, base = threading.get_ident(), _SingleLevelFunction

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        plain: Callable[..., Any] = super(base, function).apply
        if threading.get_ident() != thread:
            return plain(*args, **kwargs)
        return _applied(function, *args, **kwargs)

    # `Function.apply` calls this, also where a module has kept it as `reverse = Reverse.apply`.
    base.apply = classmethod(apply)
    try:
        with _Detaching(trained):
            yield
    finally:
        del base.apply
