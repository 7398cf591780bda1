"""Llama (Touvron et al., 2023), and Mistral and Qwen, which differ in a few details."""

import math
from typing import Any

import numpy as np

from pullback import nn
from pullback._tensor.tensor import Tensor
from pullback.models._config import ModelConfig
from pullback.models._decoder import Decoder, LanguageModel, SequenceClassifier
from pullback.models._parts import attended, heads
from pullback.models._pretrained import ModelFamily

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        kind, width, count = (
            config["model_type"],
            config["hidden_size"],
            config["num_attention_heads"],
        )
        groups, self.head_width = _key_shape(config)
        shared = groups * self.head_width
        output_bias = kind in ("llama", "qwen3") and config["attention_bias"]
        bias = output_bias or kind == "qwen2"
        self.q_proj = nn.Linear(width, count * self.head_width, bias)
        self.k_proj, self.v_proj = nn.Linear(width, shared, bias), nn.Linear(width, shared, bias)
        self.o_proj = nn.Linear(count * self.head_width, width, output_bias)
        self.q_norm, self.k_norm = (
            _norm(config, self.head_width) if kind == "qwen3" else None for _ in range(2)
        )
        self.frequencies = _frequencies(config, self.head_width)
        self.dropout = config["attention_dropout"]

    def __call__(self, x: Tensor, positions: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        q, k, v = [heads(f(x), self.head_width) for f in (self.q_proj, self.k_proj, self.v_proj)]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q = nn.rotary(q, positions[:, None], frequencies=self.frequencies)
        k = nn.rotary(k, positions[:, None], frequencies=self.frequencies)
        dropout = self.dropout if self.training else 0.0
        return self.o_proj(attended(q, k, v, mask, causal=True, dropout=dropout, cache=cache))


def _key_shape(config: ModelConfig) -> tuple[int, int]:
    width = config.get("head_dim") or config.head_width("hidden_size", "num_attention_heads")
    return config.get("num_key_value_heads", config["num_attention_heads"]), width


def _frequencies(config: ModelConfig, width: int) -> tuple[float, ...]:
    """Return the angle by which each pair of features turns from one position to the next."""
    rope = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope |= config.get("rope_scaling") or config.get("rope_parameters", {})
    if rope["partial_rotary_factor"] not in (None, 1):
        raise config.refusal("partial_rotary_factor", rope["partial_rotary_factor"])
    config.require("rope_interleaved", False)
    plain = (rope["rope_theta"] or 10000.0) ** -(np.arange(0, width, 2) / width)
    match rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}:
        case {"rope_type": "default"}:
            return tuple(plain.tolist())
        case {"rope_type": "linear", "factor": factor}:
            return tuple((plain / factor).tolist())
        case {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low,
            "high_freq_factor": high,
        }:
            # The slow pairs are slowed further, the quick ones are kept, and a ramp joins them.
            length = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
            kept = np.clip((length * plain / math.tau - low) / (high - low), 0, 1)
            return tuple((plain * (kept + (1 - kept) / factor)).tolist())
    raise config.refusal(
        "rope_scaling", config.get("rope_scaling") or config.get("rope_parameters")
    )


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        bias = config["model_type"] == "llama" and config["mlp_bias"]
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias), nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)
        self.activation = config.activation("hidden_act")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.input_layernorm, self.self_attn = _norm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = _norm(config), FeedForward(config)

    def __call__(self, x: Tensor, positions: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


def _norm(config: ModelConfig, width: int | None = None) -> nn.RMSNorm:
    return nn.RMSNorm(width or config["hidden_size"], config["rms_norm_eps"])


class LlamaModel(Decoder):
    blocks = property(lambda self: self.layers)
    table = property(lambda self: self.embed_tokens)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config.require("use_sliding_window", False)
        config.require("layer_types", ["full_attention"] * config["num_hidden_layers"])
        if config["model_type"] == "mistral":
            config.require("sliding_window")
        sizes = config["vocab_size"], config["hidden_size"]
        self.embed_tokens = nn.Embedding(*sizes, config.get("pad_token_id"))
        self.layers = [Block(config) for _ in range(config["num_hidden_layers"])]
        self.norm, self.key_shape = _norm(config), _key_shape(config)

    def run(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, caches: Any) -> Tensor:
        x = self.embed_tokens(tokens)
        for block, cache in zip(self.layers, caches, strict=True):
            x = block(x, positions, mask, cache)
        return self.norm(x)


class LlamaForCausalLM(LanguageModel):
    body = property(lambda self: self.model)

    def __init__(self, config: ModelConfig) -> None:
        self.model = LlamaModel(config)
        super().__init__(config)


class LlamaForSequenceClassification(SequenceClassifier):
    body = property(lambda self: self.model)

    def __init__(self, config: ModelConfig) -> None:
        self.model = LlamaModel(config)
        super().__init__(config)


LLAMA = ModelFamily(
    "Llama",
    "model",
    {
        "Model": LlamaModel,
        "ForCausalLM": LlamaForCausalLM,
        "ForSequenceClassification": LlamaForSequenceClassification,
    },
    DEFAULTS,
    new_layer="score",
    ignored=r".*rotary_emb\.inv_freq",
    tied={"lm_head.weight": "model.embed_tokens.weight"},
)
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
MISTRAL = LLAMA._replace(name="Mistral", defaults=DEFAULTS | _MISTRAL)
QWEN2 = LLAMA._replace(name="Qwen2", defaults=DEFAULTS | _QWEN)
QWEN3 = LLAMA._replace(name="Qwen3", defaults=DEFAULTS | _QWEN | {"head_dim": 128})
