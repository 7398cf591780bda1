"""GPT-2 (Radford et al., 2019)."""

from typing import Any

from pullback import nn
from pullback._tensor.tensor import Tensor
from pullback.models._config import ModelConfig
from pullback.models._decoder import Decoder, LanguageModel, SequenceClassifier
from pullback.models._parts import attended, heads
from pullback.models._pretrained import ModelFamily
from pullback.nn._layouts import TorchTensor

DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "resid_pdrop": 0.1,
    "embd_pdrop": 0.1,
    "attn_pdrop": 0.1,
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Projection(nn.Linear):
    """GPT-2's checkpoints have their matrices as `(in, out)`, as we do."""

    def _torch_layout(self) -> list[TorchTensor]:
        return []


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, number: int) -> None:
        width = config["n_embd"]
        self.c_attn, self.c_proj = Projection(width, 3 * width), Projection(width, width)
        self.head_width, self.dropout = config.head_width("n_embd", "n_head"), config["attn_pdrop"]
        self.scale = self.head_width**-0.5 if config["scale_attn_weights"] else 1.0
        if config["scale_attn_by_inverse_layer_idx"]:
            self.scale /= number + 1

    def __call__(self, x: Tensor, mask: Tensor | None, cache: nn.KeyValueCache | None) -> Tensor:
        packed, width = self.c_attn(x), x.shape[-1]
        q, k, v = [
            heads(packed[..., n : n + width], self.head_width) for n in (0, width, 2 * width)
        ]
        dropout = self.dropout if self.training else 0.0
        y = attended(q, k, v, mask, causal=True, scale=self.scale, dropout=dropout, cache=cache)
        return self.c_proj(y)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        width, inner = config["n_embd"], config.get("n_inner", 4 * config["n_embd"])
        self.c_fc, self.c_proj = Projection(width, inner), Projection(inner, width)
        self.activation = config.activation("activation_function")

    def __call__(self, x: Tensor) -> Tensor:
        return self.c_proj(self.activation(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, number: int) -> None:
        self.ln_1, self.attn = _norm(config), Attention(config, number)
        self.ln_2, self.mlp = _norm(config), FeedForward(config)
        self.dropout = nn.Dropout(config["resid_pdrop"])

    def __call__(self, x: Tensor, mask: Tensor | None, cache: nn.KeyValueCache | None) -> Tensor:
        x = x + self.dropout(self.attn(self.ln_1(x), mask, cache))
        return x + self.dropout(self.mlp(self.ln_2(x)))


def _norm(config: ModelConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])


class GPT2Model(Decoder):
    blocks = property(lambda self: self.h)
    table = property(lambda self: self.wte)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.most_tokens = config["n_positions"]
        self.key_shape = config["n_head"], config.head_width("n_embd", "n_head")
        self.wte = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.wpe = nn.Embedding(config["n_positions"], config["n_embd"])
        self.drop = nn.Dropout(config["embd_pdrop"])
        self.h = [Block(config, number) for number in range(config["n_layer"])]
        self.ln_f = _norm(config)

    def run(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, caches: Any) -> Tensor:
        x = self.drop(self.wte(tokens) + self.wpe(positions))
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, mask, cache)
        return self.ln_f(x)


class GPT2LMHeadModel(LanguageModel):
    body = property(lambda self: self.transformer)

    def __init__(self, config: ModelConfig) -> None:
        self.transformer = GPT2Model(config)
        super().__init__(config)


class GPT2ForSequenceClassification(SequenceClassifier):
    body = property(lambda self: self.transformer)

    def __init__(self, config: ModelConfig) -> None:
        self.transformer = GPT2Model(config)
        super().__init__(config)


GPT2 = ModelFamily(
    "GPT2",
    "transformer",
    {
        "Model": GPT2Model,
        "LMHeadModel": GPT2LMHeadModel,
        "ForSequenceClassification": GPT2ForSequenceClassification,
    },
    DEFAULTS,
    new_layer="score",
    ignored=r"h\.\d+\.attn\.(masked_)?bias",  # The causal mask.
    tied={"lm_head.weight": "transformer.wte.weight"},
)
