"""Time DistilGPT2's greedy decoding with a cache, against the transformers library."""

import itertools
import statistics
import time
from collections.abc import Iterator

import torch
import transformers

from examples import gpt2

PROMPT, TOKENS = "In the morning, the two sisters walked down to the", 64
SETTLING = 3  # The first tokens read the prompt, compile, and check the trace.


def with_transformers(prompt: list[int]) -> Iterator[int]:
    model = transformers.GPT2LMHeadModel.from_pretrained(gpt2.NAME).eval()
    tokens, cache = torch.tensor([prompt]), None
    with torch.inference_mode():
        for _ in range(TOKENS):
            result = model(tokens, cache=cache, use_cache=True)
            tokens, cache = result.logits[:, -1:].argmax(-1), result.cache
            yield int(tokens)


def timed(name: str, writing: Iterator[int]) -> tuple[int, ...]:
    tokens, moments = zip(*((token, time.perf_counter()) for token in writing), strict=True)
    median = statistics.median(b - a for a, b in itertools.pairwise(moments[SETTLING:]))
    print(f"{name:12} {1000 * median:6.1f} ms a token")
    return tokens


def main() -> None:
    model, tokenizer = gpt2.load()
    prompt = tokenizer.encode(PROMPT).ids
    ours = timed("pullback", gpt2.generate(model, prompt, TOKENS, top_k=1))
    print("The same tokens:", ours == timed("transformers", with_transformers(prompt)))


if __name__ == "__main__":
    main()
