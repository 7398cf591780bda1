"""Writing text a token at a time.

Prompts are padded on the left and read in blocks of one size, into caches of a few sizes. So one
program reads every prompt and another writes every token, whatever their lengths.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback import nn, random
from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, DtypeError, ShapeError
from pullback._graph.types import Array
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import asarray, widened
from pullback._tensor.elementwise import maximum, where
from pullback._tensor.indexing import take_along_axis
from pullback._tensor.ordering import top_k as largest
from pullback._tensor.tensor import Tensor
from pullback._transforms.compiled import compile
from pullback.models._decoder import Caches, LanguageModel
from pullback.models._pretrained import Pretrained
from pullback.nn._arguments import as_number

_BLOCK = 32
_LEAST_CAPACITY = 256  # A step costs by the cache's length, so spare room costs only memory.


class _Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None


def generate(
    model: Any,
    tokens: Any,
    max_new_tokens: int = 50,
    temperature: float | None = None,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Sequence[int] | None = None,
    attention_mask: Any = None,
) -> Any:
    """Generate text with a language model, and return each prompt with its continuation.

    Lists give lists. An array or a tensor gives a tensor, in which a row that has stopped early is
    filled with the model's padding token, or else with its stop token.

    The model runs in evaluation mode. Two programs serve all prompts of one batch size: one reads
    32 tokens at a time, and the other generates one token. They are compiled again only when the
    text outgrows the cache, whose capacity doubles from 256 tokens.

    Args:
        model: One from `from_pretrained`, or any causal model from `(batch, time)` to logits. Such
            a one has no cache, and reads the whole text again for each token.
        tokens: One prompt, or a batch of them. Those in a list may differ in length.
        temperature: 0 takes the likeliest token. It is 0 unless `top_k` or `top_p` is given, and
            then 1. The draws are those of `pb.random`.
        top_k: Draw only from so many of the likeliest tokens.
        top_p: Of those, draw only from the fewest whose probabilities add up to this.
        stop: The tokens that end a text, and are its last. By default they are the checkpoint's,
            and `()` gives none.
        attention_mask: For a padded batch, 1 at the tokens and 0 at the padding, on either side.
    """
    rows, is_batch = _rows(tokens)
    options: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "stop": stop}
    masks = attention_mask if is_batch or attention_mask is None else [attention_mask]
    steps = list(stream(model, rows, max_new_tokens, temperature, attention_mask=masks, **options))
    texts = [
        row.tolist() + [step[n] for step in steps if step[n] is not None]
        for n, row in enumerate(rows)
    ]
    if isinstance(tokens, list | tuple):
        return texts if is_batch else texts[0]
    length, padding = max(map(len, texts)), _special(model, "pad_token_id")[:1]
    padded = asarray([text + (padding or text[-1:]) * (length - len(text)) for text in texts])
    return padded if is_batch else padded[0]


def stream(
    model: Any,
    tokens: Any,
    max_new_tokens: int = 50,
    temperature: float | None = None,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Sequence[int] | None = None,
    attention_mask: Any = None,
) -> Iterator[Any]:
    """Like `generate`, but yield each new token as soon as it is chosen.

    For a batch it yields a list of them, with None for each text that has stopped.
    """
    if (isinstance(model, Pretrained) and not isinstance(model, LanguageModel)) or not callable(
        model
    ):
        raise ArgumentTypeError(f"A {type(model).__name__} is no causal language model.")
    prompts, is_batch = _rows(tokens)
    if attention_mask is not None:
        masks = _rows(np.asarray(attention_mask, np.int64))[0]
        if [*map(len, masks)] != [*map(len, prompts)]:
            raise ShapeError("attention_mask must have the shape of the tokens.")
        prompts = _rows([row[mask != 0] for row, mask in zip(prompts, masks, strict=True)])[0]
    count = as_integer(max_new_tokens, "max_new_tokens", least=0)
    sampling = _sampling(temperature, top_k, top_p)
    given = _special(model, "eos_token_id") if stop is None else np.atleast_1d(stop).tolist()
    stops = {as_integer(each, "A stop token") for each in given}
    if isinstance(model, LanguageModel):
        longest, most = max(map(len, prompts)), model.body.most_tokens
        if most is not None and longest + count > most:
            raise ArgumentError(
                f"The model has {most} positions, too few for a prompt of {longest} tokens and "
                f"max_new_tokens={count}."
            )
    write = _with_caches if isinstance(model, LanguageModel) else _without_caches
    steps = _until_stopped(model, write(model, prompts, count, sampling), count, stops)
    return steps if is_batch else (step[0] for step in steps)


def _rows(tokens: Any) -> tuple[list[Array], bool]:
    """Return the prompts, and whether they came as a batch."""
    if isinstance(tokens, list | tuple):
        is_batch = bool(tokens) and np.ndim(tokens[0]) > 0
    else:
        is_batch = (tokens := np.asarray(tokens)).ndim > 1
    rows = [np.asarray(row) for row in (tokens if is_batch else [tokens])]
    if not rows or not all(row.size for row in rows):
        raise ShapeError(
            "A prompt needs at least one token.", hint="Start it with the model's bos_token_id."
        )
    for row in rows:
        if row.dtype.kind not in "iu":
            raise DtypeError(
                f"Tokens are integers, not {row.dtype}.",
                hint="models.Tokenizer(name).encode(text) gives them." * (row.dtype.kind == "U"),
            )
        if row.ndim != 1:
            raise ShapeError(f"A prompt is a sequence of tokens, not an array of {row.shape}.")
    return rows, is_batch


def _special(model: Any, option: str) -> list[int]:
    if isinstance(model, Pretrained):
        for settings in (json.loads(model._generation_config), model.config):
            if (tokens := settings.get(option)) is not None:
                return tokens if isinstance(tokens, list) else [tokens]
    return []


def _sampling(temperature: float | None, top_k: int | None, top_p: float | None) -> _Sampling:
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    if top_p is not None and not 0 < as_number(top_p, "top_p") <= 1:
        raise ArgumentError(f"top_p must be above 0 and at most 1, not {top_p}.")
    return _Sampling(
        float(as_number(temperature, "temperature", least=0)),
        None if top_k is None else as_integer(top_k, "top_k", least=1),
        None if top_p is None or top_p == 1 else float(top_p),
    )


def _until_stopped(
    model: Any, steps: Iterator[list[int]], count: int, stops: set[int]
) -> Iterator[list[int | None]]:
    modules, stopped = list(trees.walk(model, nn.Module).values()), set[int]()
    for _ in range(count):
        with _evaluating(modules):
            chosen = next(steps)
        yield [None if n in stopped else token for n, token in enumerate(chosen)]
        stopped |= {n for n, token in enumerate(chosen) if token in stops}
        if len(stopped) == len(chosen):
            return


@contextlib.contextmanager
def _evaluating(modules: list[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _rounded_up(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _with_caches(
    model: LanguageModel, prompts: list[Array], count: int, sampling: _Sampling
) -> Iterator[list[int]]:
    # The last token of a prompt is read as the new ones are, so no block needs the head.
    read = math.ceil((max(map(len, prompts)) - 1) / _BLOCK) * _BLOCK
    capacity = _rounded_up(read + count, _LEAST_CAPACITY)
    starts = np.array([read + 1 - len(prompt) for prompt in prompts])[:, None]
    tokens = np.zeros((len(prompts), read + 1), np.int64)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[-len(prompt) :] = prompt
    caches = model.body.new_caches(len(prompts), capacity)
    layout = asarray(np.arange(capacity) >= starts), asarray(starts), caches
    for start in range(0, read, _BLOCK):
        _read(model, asarray(tokens[:, start : start + _BLOCK]), *layout)
    latest = asarray(tokens[:, -1:])
    while True:
        latest = _write(model, latest, *layout, sampling)
        yield [row[0] for row in latest.tolist()]


def _positions(tokens: Tensor, starts: Tensor, caches: Caches) -> Tensor:
    return maximum(caches[0].positions(tokens.shape[1]) - starts, 0)


@compile
def _read(model: Any, tokens: Tensor, mask: Tensor, starts: Tensor, caches: Caches) -> None:
    model.body(tokens, mask, position_ids=_positions(tokens, starts, caches), caches=caches)


@compile
def _write(
    model: Any, tokens: Tensor, mask: Tensor, starts: Tensor, caches: Caches, sampling: _Sampling
) -> Tensor:
    logits = model(tokens, mask, position_ids=_positions(tokens, starts, caches), caches=caches)
    return _chosen(logits[:, 0], sampling)


def _without_caches(
    model: Any, prompts: list[Array], count: int, sampling: _Sampling
) -> Iterator[list[int]]:
    """A causal model does not see padding on the right. None goes past the text's last token."""
    last, rows = np.array([len(prompt) - 1 for prompt in prompts]), np.arange(len(prompts))
    tokens = np.zeros((len(prompts), last.max() + 1 + count), np.int64)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = prompt
    while True:
        length = min(_rounded_up(int(last.max()) + 1, _BLOCK), tokens.shape[1] - 1)
        chosen = _reread(model, asarray(tokens[:, :length]), asarray(last), sampling)
        last += 1
        tokens[rows, last] = np.asarray(chosen)[:, 0]
        yield tokens[rows, last].tolist()


@compile
def _reread(model: Any, tokens: Tensor, last: Tensor, sampling: _Sampling) -> Tensor:
    logits = model(tokens)
    logits = logits if isinstance(logits, Tensor) else logits.logits
    if logits.shape[:-1] != tokens.shape:
        raise ShapeError(
            f"A language model gives logits for each of the tokens {tokens.shape}, but this one "
            f"gave {logits.shape}."
        )
    return _chosen(take_along_axis(logits, last[:, None, None], axis=1)[:, 0], sampling)


def _chosen(logits: Tensor, sampling: _Sampling) -> Tensor:
    """From `(batch, tokens)` to `(batch, 1)`."""
    if not sampling.temperature:
        return logits.argmax(-1, keepdims=True)
    logits, candidates = widened(logits), None
    if sampling.top_k is not None or sampling.top_p is not None:
        size = logits.shape[-1]
        logits, candidates = largest(logits, min(sampling.top_k or size, size))
    # With the greatest at zero, no temperature is so low that it overflows.
    logits = (logits - logits.max(-1, keepdims=True)) / max(sampling.temperature, 1e-30)
    if sampling.top_p is not None:
        chances = nn.softmax(logits)
        logits = where(chances.cumsum(-1) - chances < sampling.top_p, logits, -math.inf)
    drawn = random.categorical(logits)[:, None]
    return drawn if candidates is None else take_along_axis(candidates, drawn, axis=-1)
