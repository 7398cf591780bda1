"""BERT (Devlin et al., 2018), and the heads that its relatives share."""

from typing import Any

from pullback import nn
from pullback._tensor.creation import arange, zeros_like
from pullback._tensor.tensor import Operand, Tensor
from pullback.models._config import ModelConfig
from pullback.models._parts import (
    EncoderLayer,
    Group,
    SelfAttention,
    Stack,
    as_tokens,
    first,
    parameter,
    visible_keys,
)
from pullback.models._pretrained import ModelFamily, Pretrained

DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}
IGNORED = r"embeddings\.(position_ids|token_type_ids)|pooler\..*"


def norm(config: ModelConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])


def head_dropout(config: ModelConfig) -> nn.Dropout:
    return nn.Dropout(config.get("classifier_dropout", config["hidden_dropout_prob"]))


class Embeddings(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        width = config["hidden_size"]
        self.word_embeddings = nn.Embedding(config["vocab_size"], width, config.get("pad_token_id"))
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], width)
        self.token_type_embeddings = nn.Embedding(config["type_vocab_size"], width)
        self.LayerNorm, self.dropout = norm(config), nn.Dropout(config["hidden_dropout_prob"])
        self.most_tokens = config["max_position_embeddings"]

    def __call__(self, tokens: Tensor, types: "Operand | None") -> Tensor:
        x = self.word_embeddings(tokens)
        x = x + self.token_type_embeddings(zeros_like(tokens) if types is None else types)
        return self.dropout(self.LayerNorm(x + self.position_embeddings(self.positions(tokens))))

    def positions(self, tokens: Tensor) -> Tensor:
        return arange(tokens.shape[1])


class Output(nn.Module):
    """It ends each half of a layer."""

    def __init__(self, config: ModelConfig, inputs: int) -> None:
        self.dense, self.LayerNorm = nn.Linear(inputs, config["hidden_size"]), norm(config)
        self.dropout = nn.Dropout(config["hidden_dropout_prob"])

    def __call__(self, y: Tensor, x: Tensor) -> Tensor:
        return self.LayerNorm(x + self.dropout(self.dense(y)))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        width, dropout = config["hidden_size"], config["attention_probs_dropout_prob"]
        head_width = config.head_width("hidden_size", "num_attention_heads")
        self.self, self.output = SelfAttention(width, head_width, dropout), Output(config, width)

    def __call__(self, x: Tensor, mask: Tensor | None, count: int | None) -> Tensor:
        return self.output(self.self(x, mask, count), first(x, count))


class Layer(EncoderLayer):
    def __init__(self, config: ModelConfig) -> None:
        self.attention, self.activation = Attention(config), config.activation("hidden_act")
        inner = config["intermediate_size"]
        self.intermediate: Any = Group(dense=nn.Linear(config["hidden_size"], inner))
        self.output = Output(config, inner)

    def __call__(self, x: Tensor, mask: Tensor | None, count: int | None = None) -> Tensor:
        x = self.attention(x, mask, count)
        return self.output(self.activation(self.intermediate.dense(x)), x)


class BertModel(Pretrained):
    _embeddings = Embeddings

    def __init__(self, config: ModelConfig, has_pooler: bool | None = None) -> None:
        config.require("position_embedding_type", "absolute")
        config.require("is_decoder", False)
        self.embeddings = self._embeddings(config)
        self.encoder = Stack(Layer(config) for _ in range(config["num_hidden_layers"]))
        # Only a classifier calls it. Without a head it is kept to be saved again.
        if has_pooler or (has_pooler is None and "pooler.dense.weight" in config.tensors):
            self.pooler: Any = Group(dense=nn.Linear(config["hidden_size"], config["hidden_size"]))

    def __call__(
        self,
        input_ids: Operand,
        attention_mask: "Operand | None" = None,
        token_type_ids: "Operand | None" = None,
        *,
        first_only: bool = False,
    ) -> Tensor:
        tokens = as_tokens(input_ids, self.embeddings.most_tokens)
        mask = visible_keys(attention_mask, tokens.shape)
        return self.encoder(self.embeddings(tokens, token_type_ids), mask, first_only)


class WithHead(Pretrained):
    """An encoder, which is the attribute `body`, and a `head` on its hidden states."""

    body: Any
    first_only = False  # Whether the head reads only the first token's state.

    def __call__(
        self,
        input_ids: Operand,
        attention_mask: "Operand | None" = None,
        token_type_ids: "Operand | None" = None,
    ) -> Tensor:
        return self.head(
            self.body(input_ids, attention_mask, token_type_ids, first_only=self.first_only)
        )

    def head(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class TokenClassifier(WithHead):
    """For any family: a subclass makes its body first."""

    def __init__(self, config: ModelConfig, width: int, dropout: nn.Dropout) -> None:
        self.dropout, self.classifier = dropout, nn.Linear(width, config.classes)

    def head(self, x: Tensor) -> Tensor:
        return self.classifier(self.dropout(x))


class SpanFinder(WithHead):
    """It gives each token two logits: that the answer starts there, and that it ends there."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        self.dropout, self.qa_outputs = nn.Dropout(dropout), nn.Linear(width, 2)

    def head(self, x: Tensor) -> Tensor:
        return self.qa_outputs(self.dropout(x))


class _Bert(WithHead):
    bert: BertModel
    body = property(lambda self: self.bert)


class BertForSequenceClassification(_Bert):
    first_only = True

    def __init__(self, config: ModelConfig) -> None:
        self.bert, self.dropout = BertModel(config, has_pooler=True), head_dropout(config)
        self.classifier = nn.Linear(config["hidden_size"], config.classes)

    def head(self, x: Tensor) -> Tensor:
        return self.classifier(self.dropout(nn.tanh(self.bert.pooler.dense(x[:, 0]))))


class BertForTokenClassification(_Bert, TokenClassifier):
    def __init__(self, config: ModelConfig) -> None:
        self.bert = BertModel(config, has_pooler=False)
        super().__init__(config, config["hidden_size"], head_dropout(config))


class BertForQuestionAnswering(_Bert, SpanFinder):
    def __init__(self, config: ModelConfig) -> None:
        self.bert = BertModel(config, has_pooler=False)
        super().__init__(config["hidden_size"])


class BertForMaskedLM(_Bert):
    def __init__(self, config: ModelConfig) -> None:
        config.require("tie_word_embeddings", True)
        self.bert, self.activation = BertModel(config), config.activation("hidden_act")
        dense = nn.Linear(config["hidden_size"], config["hidden_size"])
        transform = Group(dense=dense, LayerNorm=norm(config))
        self.cls: Any = Group(
            predictions=Group(transform=transform, bias=parameter(config["vocab_size"]))
        )

    def head(self, x: Tensor) -> Tensor:
        layers = self.cls.predictions
        x = layers.transform.LayerNorm(self.activation(layers.transform.dense(x)))
        return self.bert.embeddings.word_embeddings.attend(x) + layers.bias


BERT = ModelFamily(
    "Bert",
    "bert",
    {
        "Model": BertModel,
        "ForMaskedLM": BertForMaskedLM,
        "ForSequenceClassification": BertForSequenceClassification,
        "ForTokenClassification": BertForTokenClassification,
        "ForQuestionAnswering": BertForQuestionAnswering,
    },
    DEFAULTS,
    new_layer="classifier",
    ignored=IGNORED,
    tied={
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
)
