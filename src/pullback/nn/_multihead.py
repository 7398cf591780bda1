"""Multi-head attention."""

import math
from collections.abc import Callable

from pullback import random
from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph.types import int64
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import arange, as_float, as_tensor, constant, zeros
from pullback._tensor.following import followed
from pullback._tensor.shape import moveaxis
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import as_number, as_size, require_batch_first
from pullback.nn._attention import attention, either_batch_or_heads
from pullback.nn._cache import KeyValueCache
from pullback.nn._deferred import Deferred, sized
from pullback.nn._layouts import TRANSPOSED, TorchTensor
from pullback.nn._linear import Linear
from pullback.nn._module import Module

_INPUTS = ("query", "key", "value")


class Projection(Linear):
    """A linear layer whose output size, too, may be unknown until its owner's first input."""

    def __init__(self, bias: bool) -> None:
        self.weight = Deferred((None, None))
        self.bias = Deferred((None,)) if bias else None

    @property
    def out_features(self) -> int | None:  # type: ignore[override]
        return self.weight.shape[1] if isinstance(self.weight, Tensor) else None

    def _start(self, inputs: int, outputs: int, bound: float | None = None) -> None:
        """Size it as a `Linear`, or with weights up to `bound` and a bias of zero."""
        if bound is not None and isinstance(self.weight, Deferred):
            shape = inputs, outputs
            self.weight = self.weight.initialised(lambda: random.uniform(shape, -bound, bound))
        if bound is not None and isinstance(self.bias, Deferred):
            self.bias = self.bias.initialised(lambda: zeros(outputs))
        if isinstance(self.weight, Deferred):
            self.weight = sized(self.weight, (inputs, outputs), inputs)
        if isinstance(self.bias, Deferred):
            self.bias = sized(self.bias, (outputs,), inputs)

    def _settings(self) -> str:
        return f"{self.in_features}, {self.out_features}" + ", bias=False" * (self.bias is None)


class MultiheadAttention(Module):
    """Attention with `num_heads` heads between linear layers, on `(batch, time, features)`.

    With `num_kv_heads`, groups of heads share their keys and values. `rotary` is a function of the
    queries or keys and their positions, such as `nn.rotary`.
    """

    def __init__(
        self,
        embed_dim: int | None,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        num_kv_heads: int | None = None,
        rotary: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        require_batch_first(batch_first)
        self.num_heads = as_integer(num_heads, "num_heads", least=1)
        self.num_kv_heads = as_size(num_kv_heads, "num_kv_heads") or self.num_heads
        if self.num_heads % self.num_kv_heads:
            raise ArgumentError(f"{num_heads} heads do not divide into {num_kv_heads} groups.")
        if rotary is not None and not callable(rotary):
            raise ArgumentTypeError(f"rotary must be a function like nn.rotary, not {rotary!r}.")
        self.dropout, self.rotary = as_number(dropout, "dropout", 0, 1), rotary
        self.query, self.key, self.value, self.out_proj = (Projection(bias) for _ in range(4))
        self._other_widths = as_size(kdim, "kdim"), as_size(vdim, "vdim")
        if width := as_size(embed_dim, "embed_dim"):
            self._size(width, width, width)

    @property
    def embed_dim(self) -> int | None:
        return self.query.in_features

    def __call__(
        self,
        query: Operand,
        key: "Operand | None" = None,
        value: "Operand | None" = None,
        *,
        mask: "Operand | None" = None,
        causal: bool = False,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """Return one output for each query. `key` defaults to `query`, and `value` to `key`.

        `mask`, `causal` and `cache` are those of `nn.attention`.
        """
        query = as_float(query)
        key = query if key is None else as_float(key)
        value = key if value is None else as_float(value)
        if min(query.ndim, key.ndim, value.ndim) < 2:
            raise ShapeError(
                "MultiheadAttention takes (batch, time, features), but the query, key and value "
                f"are {query.shape}, {key.shape} and {value.shape}."
            )
        mask = None if mask is None else _unambiguous(as_tensor(mask), query)
        if any(isinstance(getattr(getattr(self, x), "weight", None), Deferred) for x in _INPUTS):
            self._size(query.shape[-1], key.shape[-1], value.shape[-1])
        q = _heads(self.query(query), self.num_heads)
        k, v = (_heads(x, self.num_kv_heads) for x in (self.key(key), self.value(value)))

        if self.rotary is not None:
            queries, keys = q.shape[-2], k.shape[-2]
            start = constant(0, int64) if cache is None else cache.length
            q = self.rotary(q, start + arange(keys - queries, keys))
            k = self.rotary(k, start + arange(keys))
        dropout = self.dropout if self.training else 0.0
        y = attention(q, k, v, mask, causal, dropout=dropout, cache=cache)
        y = moveaxis(y, -3, -2)
        return self.out_proj(y.reshape(*y.shape[:-2], y.shape[-2] * y.shape[-1]))

    def _size(self, width: int, key_width: int, value_width: int) -> None:
        if width % self.num_heads:
            raise ArgumentError(f"A width of {width} does not divide into {self.num_heads} heads.")
        shared = width // self.num_heads * self.num_kv_heads
        kdim, vdim = self._other_widths
        shapes = [(width, width), (kdim or key_width, shared), (vdim or value_width, shared)]
        for name, (inputs, outputs) in zip(_INPUTS, shapes, strict=True):
            # Glorot's bound. PyTorch draws the three as one matrix where they have one shape.
            fans = inputs + outputs * (3 if len(set(shapes)) == 1 else 1)
            getattr(self, name)._start(inputs, outputs, math.sqrt(6 / fans))
        self.out_proj._start(width, width, 1 / math.sqrt(width))

    def _torch_layout(self) -> list[TorchTensor]:
        layers = [getattr(self, name) for name in _INPUTS]
        if not all(isinstance(x, Projection) for x in layers) or self.num_kv_heads < self.num_heads:
            return []  # PyTorch has no such layer.
        weights, biases = (tuple(f"{x}.{part}" for x in _INPUTS) for part in ("weight", "bias"))
        widths = zip(layers, (None, *self._other_widths), strict=True)
        if len({layer.in_features or given for layer, given in widths}) == 1:
            stored = [TorchTensor("in_proj_weight", weights, TRANSPOSED)]
        else:
            stored = [
                TorchTensor(f"{path[0]}_proj_weight", (path,), TRANSPOSED) for path in weights
            ]
        return [*stored, TorchTensor("in_proj_bias", biases)]

    def _settings(self) -> str:
        groups = f", num_kv_heads={self.num_kv_heads}" * (self.num_kv_heads < self.num_heads)
        dropout = f", dropout={self.dropout}" * bool(self.dropout)
        return f"{getattr(self, 'embed_dim', None)}, {self.num_heads}{dropout}{groups}"


@followed
def _heads(x: Tensor, count: int) -> Tensor:
    return moveaxis(x.reshape(*x.shape[:-1], count, x.shape[-1] // count), -2, -3)


def _unambiguous(mask: Tensor, query: Tensor) -> Tensor:
    if mask.ndim == query.ndim == 3 and mask.shape[0] > 1:
        raise either_batch_or_heads(mask)
    return mask
