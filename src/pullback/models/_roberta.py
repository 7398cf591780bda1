"""RoBERTa (Liu et al., 2019): BERT with other heads, whose positions skip the padding."""

from typing import Any

from pullback import nn
from pullback._tensor.creation import astype
from pullback._tensor.tensor import Tensor
from pullback.models import _bert
from pullback.models._config import ModelConfig
from pullback.models._parts import Group, parameter
from pullback.models._pretrained import ModelFamily


class Embeddings(_bert.Embeddings):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.padding = self.position_embeddings.padding_idx = config["pad_token_id"]
        self.most_tokens -= self.padding + 1

    def positions(self, tokens: Tensor) -> Tensor:
        is_token = astype(tokens != self.padding, tokens.dtype)
        return is_token.cumsum(1) * is_token + self.padding


class RobertaModel(_bert.BertModel):
    _embeddings = Embeddings


class _Roberta(_bert.WithHead):
    roberta: RobertaModel
    body = property(lambda self: self.roberta)


class RobertaForSequenceClassification(_Roberta):
    first_only = True

    def __init__(self, config: ModelConfig) -> None:
        self.roberta, width = RobertaModel(config, has_pooler=False), config["hidden_size"]
        dense, out_proj = nn.Linear(width, width), nn.Linear(width, config.classes)
        self.classifier: Any = Group(dense=dense, out_proj=out_proj)
        self.dropout = _bert.head_dropout(config)

    def head(self, x: Tensor) -> Tensor:
        x = nn.tanh(self.classifier.dense(self.dropout(x[:, 0])))
        return self.classifier.out_proj(self.dropout(x))


class RobertaForTokenClassification(_Roberta, _bert.TokenClassifier):
    def __init__(self, config: ModelConfig) -> None:
        self.roberta = RobertaModel(config, has_pooler=False)
        super().__init__(config, config["hidden_size"], _bert.head_dropout(config))


class RobertaForQuestionAnswering(_Roberta, _bert.SpanFinder):
    def __init__(self, config: ModelConfig) -> None:
        self.roberta = RobertaModel(config, has_pooler=False)
        super().__init__(config["hidden_size"])


class RobertaForMaskedLM(_Roberta):
    def __init__(self, config: ModelConfig) -> None:
        config.require("tie_word_embeddings", True)
        self.roberta, width = RobertaModel(config), config["hidden_size"]
        self.lm_head: Any = Group(
            dense=nn.Linear(width, width),
            layer_norm=_bert.norm(config),
            bias=parameter(config["vocab_size"]),
        )

    def head(self, x: Tensor) -> Tensor:
        x = self.lm_head.layer_norm(nn.gelu(self.lm_head.dense(x)))
        return self.roberta.embeddings.word_embeddings.attend(x) + self.lm_head.bias


ROBERTA = ModelFamily(
    "Roberta",
    "roberta",
    {
        "Model": RobertaModel,
        "ForMaskedLM": RobertaForMaskedLM,
        "ForSequenceClassification": RobertaForSequenceClassification,
        "ForTokenClassification": RobertaForTokenClassification,
        "ForQuestionAnswering": RobertaForQuestionAnswering,
    },
    _bert.DEFAULTS | {"vocab_size": 50265, "pad_token_id": 1},
    new_layer=r"classifier(\.out_proj)?",
    ignored=_bert.IGNORED,
    tied={
        "lm_head.decoder.weight": "roberta.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    },
)
XLM_ROBERTA = ROBERTA._replace(name="XLMRoberta", defaults=_bert.DEFAULTS | {"pad_token_id": 1})
