"""What all pretrained models have, and how a family of them describes its checkpoints."""

import json
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from pullback import nn
from pullback.models._config import ModelConfig


class Pretrained(nn.Module):
    """A model from `from_pretrained`. Its modules have the names that its checkpoint gives them.

    A text model is called as `model(input_ids, attention_mask=None)`, on `(batch, time)`, and an
    image model on `(batch, height, width, channels)`.
    """

    # As text, each is one plain value to snapshots and guards, however many classes it lists.
    _config = _generation_config = "{}"

    @property
    def config(self) -> Mapping[str, Any]:
        """The content of its `config.json`, to read."""
        return MappingProxyType(json.loads(self._config))

    @property
    def classes(self) -> list[str]:
        """The names of a classifier's outputs, in their order."""
        names = self.config.get("id2label") or {}
        return [names[number] for number in sorted(names, key=int)]


Builder = Callable[[ModelConfig], Pretrained]


class ModelFamily(NamedTuple):
    """The models of one `model_type`.

    Attributes:
        name: How transformers starts the names of its classes, such as "Bert".
        body: The attribute in which a model with a head keeps the rest.
        architectures: Each model, by how transformers ends its name. "Model" has no head.
        new_layer: The layer that has an output for each class.
        ignored: A regular expression for tensors of the body that no result depends on.
        tied: The tensors that the option `tie_word_embeddings` makes one, as {second: first}.
    """

    name: str
    body: str
    architectures: Mapping[str, Builder]
    defaults: Mapping[str, Any]
    new_layer: str
    ignored: str = "$^"
    tied: Mapping[str, str] = {}
