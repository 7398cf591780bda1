"""A checkpoint's tokenizer, which the library `tokenizers` runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentTypeError, DamagedFileError
from pullback._graph.types import Array
from pullback._storage.container import Location, MissingFileError
from pullback._storage.folder import Folder
from pullback._tensor.arguments import as_integer
from pullback.models._source import CONFIG, Repository, extra

_MAIN, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_FILES = (_MAIN, _SETTINGS, "special_tokens_map.json", "chat_template.jinja")
_LEAST_LENGTH = 16


class Tokenizer:
    """Turns texts into the tokens of a model from Hugging Face or from a folder, and back.

    A batch is padded on the right to 16, 32, 48, 64, 96, 128, 192 tokens and so on, so that few
    shapes are compiled. Its texts are cut at `max_length`, by default the model's own limit.
    """

    def __init__(
        self,
        name_or_folder: Location,
        max_length: int | None = None,
        *,
        revision: str | None = None,
    ) -> None:
        source = Repository(name_or_folder, revision)
        self._files = {name: text for name in _FILES if (text := source.read(name)) is not None}
        if _MAIN not in self._files:
            raise MissingFileError(
                f"{source.name} has no {_MAIN}.",
                hint="Use that of the model that it was made from, or have transformers write one: "
                "AutoTokenizer.from_pretrained(name).save_pretrained(folder).",
            )
        config = source.settings(CONFIG) or {}
        if max_length is None:
            max_length = _limit(config, source.settings(_SETTINGS) or {})
        self.max_length = (
            None if max_length is None else as_integer(max_length, "max_length", least=1)
        )
        self._padding = max(config.get("pad_token_id") or 0, 0)
        kind = extra("tokenizers").Tokenizer
        try:
            self._whole, self._cutting = (kind.from_buffer(self._files[_MAIN]) for _ in range(2))
        except ValueError as error:
            raise DamagedFileError(f"{source.name}/{_MAIN} cannot be read: {error}") from None
        for each in (self._whole, self._cutting):  # The file may ask for its own.
            each.no_padding()
            each.no_truncation()
        if self.max_length is not None:
            special = self._whole.num_special_tokens_to_add(False)
            self._cutting.enable_truncation(
                as_integer(self.max_length, "max_length", least=special + 1)
            )

    def encode(self, text: str) -> list[int]:
        """Return the tokens of one text, however long, with the model's special ones."""
        return list(self._whole.encode(_as_text(text)).ids)

    def decode(self, tokens: Any) -> str:
        """Return the text of some tokens, without the special ones."""
        return str(self._whole.decode(np.atleast_1d(np.asarray(tokens)).tolist()))

    def __call__(self, texts: str | Sequence[str]) -> dict[str, Array]:
        """Return a batch's `input_ids` and `attention_mask`, for `model(**batch)`."""
        rows = [
            self._cutting.encode(_as_text(x)).ids
            for x in ([texts] if isinstance(texts, str) else texts)
        ]
        lengths = np.array([len(row) for row in rows], np.int64)
        length = _padded_length(int(lengths.max(initial=1)))
        mask = np.arange(min(length, self.max_length or length)) < lengths[:, None]
        tokens = np.full(mask.shape, self._padding, np.int64)
        tokens[mask] = [token for row in rows for token in row]
        return {"input_ids": tokens, "attention_mask": mask.astype(np.int64)}

    def collate(self, samples: Sequence[Any]) -> tuple[Array, ...]:
        """A loader's `collate` for texts or `(text, label)`: the tokens, the mask, any labels."""
        if isinstance(samples[0], str):
            return tuple(self(samples).values())
        if not isinstance(samples[0], tuple) or len(samples[0]) != 2:
            raise ArgumentTypeError(f"A sample is a text or (text, label), not {samples[0]!r:.80}.")
        texts, labels = zip(*samples, strict=True)
        return *self(texts).values(), np.array(labels)

    def save(self, folder: Location) -> None:
        """Write its files as they came, as for a folder of `save_pretrained`."""
        for name, text in self._files.items():
            Folder(folder).write(name, text)


def _as_text(text: Any) -> str:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"A tokenizer takes text, not {text!r:.80}.")
    return text


def _limit(config: dict[str, Any], settings: dict[str, Any]) -> int | None:
    positions = config.get("max_position_embeddings", config.get("n_positions"))
    if positions and "roberta" in config.get("model_type", ""):
        positions -= config.get("pad_token_id", 1) + 1
    # transformers writes a huge number for "no limit".
    limits = [x for x in (positions, settings.get("model_max_length")) if x and x < 2**31]
    return int(min(limits)) if limits else None


def _padded_length(length: int) -> int:
    power = max(_LEAST_LENGTH, 1 << (length - 1).bit_length())
    return power * 3 // 4 if 2 * _LEAST_LENGTH < length <= power * 3 // 4 else power
