"""Calls that `torch.export` would refuse, unroll or take long over."""

import time
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from pullback._base.errors import UnsupportedError

# A draw of `torch.rand` compared with zero or less, as LayerDrop does when it is off.
_DRAW_AGAINST_ZERO = {"lt": False, "__lt__": False, "ge": True, "__ge__": True}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# The seconds that a trace with free sizes may take: at first, and more for each call.
_ALLOWED, _ALLOWED_A_CALL = 10.0, 0.02


class TooSlow(Exception):
    """PyTorch's algebra on some free sizes has run away."""


@torch.library.custom_op("pullback::recurrent", mutates_args=())
def _recurrent(
    kind: str,
    x: torch.Tensor,
    state: list[torch.Tensor],
    params: list[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[torch.Tensor]:
    """PyTorch's own operators trace every step, which fixes the length."""
    settings = has_biases, num_layers, dropout, train, bidirectional, batch_first
    return list(getattr(torch, kind)(x, state if state[1:] else state[0], params, *settings))


@_recurrent.register_fake
def _(kind: str, x: Any, state: Any, params: Any, *settings: Any) -> list[torch.Tensor]:
    width = state[0].shape[-1] * (1 + settings[4])
    return [x.new_empty((*x.shape[:2], width)), *[x.new_empty(each.shape) for each in state]]


class Substitutes(TorchFunctionMode):
    """If it `is_timed`, the trace ends in `TooSlow` when it has used up its time."""

    def __init__(self, is_timed: bool) -> None:
        super().__init__()
        self._deadline = time.thread_time() + (_ALLOWED if is_timed else float("inf"))
        self._draws: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It reads the branches of `torch.cond`.
            return func(*args, **kwargs or {})
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        self._deadline += _ALLOWED_A_CALL
        if time.thread_time() > self._deadline:
            raise TooSlow
        is_draw = bool(args) and id(args[0]) in self._draws
        if (
            is_draw
            and name in _DRAW_AGAINST_ZERO
            and type(args[1]) in (int, float)
            and args[1] <= 0
        ):
            return _DRAW_AGAINST_ZERO[name]
        if name in ("squeeze", "squeeze_"):  # Asking makes a condition, which PyTorch leaves out.
            _ = [bool(size == 1) for size in _squeezed(*args, **kwargs)]
        if name == "_pack_padded_sequence":
            raise UnsupportedError(
                "pack_padded_sequence cannot be exported.", hint="Use padded batches and a mask."
            )
        if name in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):
            x, state, params, *settings = args
            state = _pytree.tree_leaves(state)
            if state[0].shape[-1] == state[-1].shape[-1]:  # Ours have no projection.
                return tuple(_recurrent(name, x, state, list(params), *settings))
        result = func(*args, **kwargs)
        if (func is torch.rand and not result.ndim) or (is_draw and name == "detach"):
            self._draws[id(result)] = result
        return result


def _squeezed(input: torch.Tensor, *dims: Any, dim: Any = ()) -> list[Any]:
    axes = _pytree.tree_leaves((dims, dim)) if input.ndim else []
    return [input.shape[axis] for axis in axes] or list(input.shape)
