"""DistilBERT (Sanh et al., 2019)."""

from typing import Any

from pullback import nn
from pullback._tensor.creation import arange
from pullback._tensor.tensor import Operand, Tensor
from pullback.models import _bert
from pullback.models._config import ModelConfig
from pullback.models._parts import (
    EncoderLayer,
    Group,
    Stack,
    as_tokens,
    attended,
    first,
    heads,
    parameter,
    visible_keys,
)
from pullback.models._pretrained import ModelFamily, Pretrained

DEFAULTS = {
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "n_layers": 6,
    "n_heads": 12,
    "dim": 768,
    "hidden_dim": 3072,
    "dropout": 0.1,
    "attention_dropout": 0.1,
    "activation": "gelu",
    "qa_dropout": 0.1,
    "seq_classif_dropout": 0.2,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}
_EPS = 1e-12


class Embeddings(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        width = config["dim"]
        self.word_embeddings = nn.Embedding(config["vocab_size"], width, config.get("pad_token_id"))
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], width)
        self.LayerNorm, self.dropout = nn.LayerNorm(width, _EPS), nn.Dropout(config["dropout"])

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self.word_embeddings(tokens) + self.position_embeddings(arange(tokens.shape[1]))
        return self.dropout(self.LayerNorm(x))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        layers = [nn.Linear(config["dim"], config["dim"]) for _ in range(4)]
        self.q_lin, self.k_lin, self.v_lin, self.out_lin = layers
        self.head_width = config.head_width("dim", "n_heads")
        self.dropout = config["attention_dropout"]

    def __call__(self, x: Tensor, mask: Tensor | None, count: int | None) -> Tensor:
        q = heads(self.q_lin(first(x, count)), self.head_width)
        k, v = heads(self.k_lin(x), self.head_width), heads(self.v_lin(x), self.head_width)
        return self.out_lin(attended(q, k, v, mask, dropout=self.dropout if self.training else 0.0))


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        width, inner = config["dim"], config["hidden_dim"]
        self.lin1, self.lin2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.activation, self.dropout = (
            config.activation("activation"),
            nn.Dropout(config["dropout"]),
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.dropout(self.lin2(self.activation(self.lin1(x))))


class Layer(EncoderLayer):
    def __init__(self, config: ModelConfig) -> None:
        self.attention, self.sa_layer_norm = Attention(config), nn.LayerNorm(config["dim"], _EPS)
        self.ffn, self.output_layer_norm = FeedForward(config), nn.LayerNorm(config["dim"], _EPS)

    def __call__(self, x: Tensor, mask: Tensor | None, count: int | None = None) -> Tensor:
        x = self.sa_layer_norm(first(x, count) + self.attention(x, mask, count))
        return self.output_layer_norm(x + self.ffn(x))


class DistilBertModel(Pretrained):
    def __init__(self, config: ModelConfig) -> None:
        self.embeddings = Embeddings(config)
        self.transformer = Stack(Layer(config) for _ in range(config["n_layers"]))

    def __call__(
        self,
        input_ids: Operand,
        attention_mask: "Operand | None" = None,
        token_type_ids: "Operand | None" = None,
        *,
        first_only: bool = False,
    ) -> Tensor:
        """It has no token types, but BERT's tokenizer, which it shares, gives them."""
        tokens = as_tokens(input_ids, self.embeddings.position_embeddings.num_embeddings)
        mask = visible_keys(attention_mask, tokens.shape)
        return self.transformer(self.embeddings(tokens), mask, first_only)


class _DistilBert(_bert.WithHead):
    distilbert: DistilBertModel
    body = property(lambda self: self.distilbert)


class DistilBertForSequenceClassification(_DistilBert):
    first_only = True

    def __init__(self, config: ModelConfig) -> None:
        self.distilbert, width = DistilBertModel(config), config["dim"]
        self.pre_classifier = nn.Linear(width, width)
        self.dropout = nn.Dropout(config["seq_classif_dropout"])
        self.classifier = nn.Linear(width, config.classes)

    def head(self, x: Tensor) -> Tensor:
        return self.classifier(self.dropout(nn.relu(self.pre_classifier(x[:, 0]))))


class DistilBertForTokenClassification(_DistilBert, _bert.TokenClassifier):
    def __init__(self, config: ModelConfig) -> None:
        self.distilbert = DistilBertModel(config)
        super().__init__(config, config["dim"], nn.Dropout(config["dropout"]))


class DistilBertForQuestionAnswering(_DistilBert, _bert.SpanFinder):
    def __init__(self, config: ModelConfig) -> None:
        self.distilbert = DistilBertModel(config)
        super().__init__(config["dim"], config["qa_dropout"])


class DistilBertForMaskedLM(_DistilBert):
    def __init__(self, config: ModelConfig) -> None:
        config.require("tie_word_embeddings", True)
        self.distilbert, width = DistilBertModel(config), config["dim"]
        self.vocab_transform = nn.Linear(width, width)
        self.activation = config.activation("activation")
        self.vocab_layer_norm = nn.LayerNorm(width, _EPS)
        self.vocab_projector: Any = Group(bias=parameter(config["vocab_size"]))

    def head(self, x: Tensor) -> Tensor:
        x = self.vocab_layer_norm(self.activation(self.vocab_transform(x)))
        return self.distilbert.embeddings.word_embeddings.attend(x) + self.vocab_projector.bias


DISTILBERT = ModelFamily(
    "DistilBert",
    "distilbert",
    {
        "Model": DistilBertModel,
        "ForMaskedLM": DistilBertForMaskedLM,
        "ForSequenceClassification": DistilBertForSequenceClassification,
        "ForTokenClassification": DistilBertForTokenClassification,
        "ForQuestionAnswering": DistilBertForQuestionAnswering,
    },
    DEFAULTS,
    new_layer="classifier",
    ignored=r"embeddings\.position_ids",
    tied={"vocab_projector.weight": "distilbert.embeddings.word_embeddings.weight"},
)
