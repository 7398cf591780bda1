"""What GPT-2 and Llama share: how they are called, their caches and their heads."""

from collections.abc import Sequence
from typing import Any

from pullback import nn
from pullback._base.errors import ArgumentError
from pullback._graph.types import boolean
from pullback._tensor.creation import arange, as_tensor, astype
from pullback._tensor.elementwise import where
from pullback._tensor.shape import broadcast_to
from pullback._tensor.tensor import Operand, Tensor
from pullback.models._config import ModelConfig
from pullback.models._parts import as_tokens, visible_keys
from pullback.models._pretrained import Pretrained

Caches = Sequence[nn.KeyValueCache]


class Decoder(Pretrained):
    """A causal transformer without a head. A subclass has these attributes, and `run`."""

    blocks: Any
    table: Any
    most_tokens: int | None = None
    key_shape: tuple[int, int]  # The heads of one token's keys, and their width.

    def __init__(self, config: ModelConfig) -> None:
        config.require("is_causal", True)

    def __call__(
        self,
        input_ids: Operand,
        attention_mask: "Operand | None" = None,
        *,
        position_ids: "Operand | None" = None,
        caches: Caches | None = None,
    ) -> Tensor:
        """With `caches`, one for each layer, `attention_mask` is `(batch, capacity)`."""
        tokens = as_tokens(input_ids, self.most_tokens if position_ids is None else None)
        (batch, time), layers = tokens.shape, len(self.blocks)
        if caches is not None and len(caches) != layers:
            raise ArgumentError(f"The model has {layers} layers, but got {len(caches)} caches.")
        if position_ids is not None:
            positions = broadcast_to(as_tensor(position_ids), tokens.shape)
        else:
            positions = (caches[0].positions(time) if caches else arange(time))[None]
        mask = visible_keys(attention_mask, (batch, caches[0].capacity if caches else time))
        return self.run(tokens, positions, mask, caches or [None] * layers)

    def new_caches(self, batch: int, capacity: int) -> Caches:
        """They have their sizes at once, so that even a first call with them is replayed."""
        caches = [nn.KeyValueCache(capacity) for _ in self.blocks]
        for cache in caches:
            shape, dtype = (batch, *self.key_shape), self.table.weight.dtype
            cache.keys, cache.values = cache._room(shape, dtype), cache._room(shape, dtype)
        return caches

    def run(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, caches: Any) -> Tensor:
        raise NotImplementedError


class LanguageModel(Pretrained):
    """It gives the logits of the token after each. A subclass makes its `body` first."""

    body: Any

    def __init__(self, config: ModelConfig) -> None:
        tokens, width = self.body.table.weight.shape
        is_tied = config["tie_word_embeddings"]
        self.lm_head = None if is_tied else nn.Linear(width, tokens, bias=False)

    def __call__(
        self,
        input_ids: Operand,
        attention_mask: "Operand | None" = None,
        *,
        position_ids: "Operand | None" = None,
        caches: Caches | None = None,
    ) -> Tensor:
        x = self.body(input_ids, attention_mask, position_ids=position_ids, caches=caches)
        return self.body.table.attend(x) if self.lm_head is None else self.lm_head(x)


class SequenceClassifier(Pretrained):
    """It reads the last token that is no padding. A subclass makes its `body` first."""

    body: Any

    def __init__(self, config: ModelConfig) -> None:
        self.score = nn.Linear(self.body.table.embedding_dim, config.classes, bias=False)
        self.padding = config.get("pad_token_id")

    def __call__(self, input_ids: Operand, attention_mask: "Operand | None" = None) -> Tensor:
        tokens = as_tokens(input_ids)
        x = self.body(tokens, attention_mask)
        is_token = None if attention_mask is None else astype(as_tensor(attention_mask), boolean)
        if self.padding is not None:  # transformers goes by this alone.
            is_token = (
                tokens != self.padding if is_token is None else is_token & (tokens != self.padding)
            )
        if is_token is None:
            return self.score(x[:, -1])
        last = where(is_token, arange(tokens.shape[1]), 0).max(1)
        return self.score(x[arange(tokens.shape[0]), last])
