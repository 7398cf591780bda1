"""The transformer block."""

from collections.abc import Callable
from typing import Any

from pullback._base.errors import ArgumentError
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import as_float
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._activations import gelu, relu
from pullback.nn._arguments import as_choice, as_size, require_batch_first
from pullback.nn._cache import KeyValueCache
from pullback.nn._deferred import Deferred
from pullback.nn._dropout import Dropout
from pullback.nn._linear import Linear
from pullback.nn._module import Module
from pullback.nn._multihead import MultiheadAttention, Projection
from pullback.nn._normalization import LayerNorm


class TransformerBlock(Module):
    """Self-attention and then a two-layer network, each with a skip connection and a layer norm.

    It is PyTorch's `TransformerEncoderLayer`, or with `cross_attention`, which attends to a
    `memory` in between, its `TransformerDecoderLayer`.
    """

    def __init__(
        self,
        d_model: int | None,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Callable[[Tensor], Tensor] | str = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
        *,
        cross_attention: bool = False,
        num_kv_heads: int | None = None,
        rotary: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        require_batch_first(batch_first)
        width, self.norm_first = as_size(d_model, "d_model"), norm_first
        self.dim_feedforward = as_integer(dim_feedforward, "dim_feedforward", least=1)
        if not callable(activation):
            named: dict[str, Callable[[Tensor], Tensor]] = {"relu": relu, "gelu": gelu}
            activation = named[as_choice(activation, "activation", list(named))]
        heads = width, nhead, dropout, bias
        self.self_attn = MultiheadAttention(*heads, num_kv_heads=num_kv_heads, rotary=rotary)
        self.multihead_attn = (
            MultiheadAttention(*heads, num_kv_heads=num_kv_heads) if cross_attention else None
        )
        self.linear1 = Linear(width, self.dim_feedforward, bias)
        self.activation, self.dropout = activation, Dropout(dropout)
        self.linear2 = Projection(bias)
        self.norm1, self.norm2 = (LayerNorm(width, layer_norm_eps, bias=bias) for _ in range(2))
        self.norm3 = LayerNorm(width, layer_norm_eps, bias=bias) if cross_attention else None
        if width:
            self.linear2._start(self.dim_feedforward, width)

    def __call__(
        self,
        x: Operand,
        memory: "Operand | None" = None,
        *,
        mask: "Operand | None" = None,
        causal: bool = False,
        cache: KeyValueCache | None = None,
        memory_mask: "Operand | None" = None,
    ) -> Tensor:
        """Transform `(batch, time, features)`. Self-attention gets `mask`, `causal`, `cache`."""
        if (memory is None) != (self.multihead_attn is None):
            raise ArgumentError(
                "A TransformerBlock takes a memory if, and only if, it has cross_attention=True.",
                hint="A mask goes by name, as in block(x, mask=mask).",
            )
        x = self._added(
            as_float(x), self.norm1, self.self_attn, mask=mask, causal=causal, cache=cache
        )
        if self.multihead_attn is not None:
            x = self._added(x, self.norm2, self.multihead_attn, key=memory, mask=memory_mask)
        return self._added(x, self.norm3 or self.norm2, self._feed_forward)

    def _added(self, x: Tensor, norm: Any, branch: Callable[..., Tensor], **options: Any) -> Tensor:
        y = x + self.dropout(branch(norm(x) if self.norm_first else x, **options))
        return y if self.norm_first else norm(y)

    def _feed_forward(self, x: Tensor) -> Tensor:
        if isinstance(getattr(self.linear2, "weight", None), Deferred):
            self.linear2._start(self.dim_feedforward, x.shape[-1])
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _settings(self) -> str:
        return "norm_first=True" * bool(self.norm_first)
