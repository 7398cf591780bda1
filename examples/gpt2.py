"""Load DistilGPT2 from Hugging Face, fine-tune it on a text file, and let it write."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import pullback as pb
from pullback import data, nn, optim, train

NAME = "distilbert/distilgpt2"


# The attributes have the names in the file. Sizes of None come from the file too.
class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.c_attn, self.c_proj = nn.Linear(None, 3 * width), nn.Linear(None, width)
        self.heads = heads

    def __call__(self, x: pb.Tensor, cache: nn.KeyValueCache | None) -> pb.Tensor:
        batch, time, width = x.shape
        packed = self.c_attn(x).reshape(batch, time, 3, self.heads, -1)
        q, k, v = pb.permute_dims(packed, (2, 0, 3, 1, 4))
        y = nn.attention(q, k, v, causal=True, cache=cache)
        return self.c_proj(pb.moveaxis(y, 1, 2).reshape(batch, time, width))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(), Attention(width, heads), nn.LayerNorm()
        self.mlp = {"c_fc": nn.Linear(None, 4 * width), "c_proj": nn.Linear(None, width)}
        self.dropout = nn.Dropout(0.1)

    def __call__(self, x: pb.Tensor, cache: nn.KeyValueCache | None) -> pb.Tensor:
        x = x + self.dropout(self.attn(self.ln_1(x), cache))
        hidden = nn.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        return x + self.dropout(self.mlp["c_proj"](hidden))


class GPT2(nn.Module):
    def __init__(self, tokens: int, positions: int, width: int, heads: int, layers: int) -> None:
        self.wte, self.wpe = nn.Embedding(tokens, width), nn.Embedding(positions, width)
        self.h = [Block(width, heads) for _ in range(layers)]
        self.ln_f = nn.LayerNorm()

    def __call__(self, tokens: pb.Tensor, caches: Sequence[nn.KeyValueCache] = ()) -> pb.Tensor:
        """Return the logits of the token after each of `(batch, time)`."""
        time = tokens.shape[1]
        x = self.wte(tokens) + self.wpe(caches[0].positions(time) if caches else pb.arange(time))
        for layer, block in enumerate(self.h):
            x = block(x, caches[layer] if caches else None)
        return self.wte.attend(self.ln_f(x))


def load() -> tuple[GPT2, Tokenizer]:
    config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text())
    sizes = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
    model = GPT2(*(config[size] for size in sizes))
    # GPT-2 stores its matrices as (in, out), as we do. "attn.bias" is only its causal mask.
    nn.load_weights(
        model,
        hf_hub_download(NAME, "model.safetensors"),
        rename=lambda name: None if ".attn.bias" in name else name.removeprefix("transformer."),
    )
    return model.eval(), Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))


def fine_tune(model: GPT2, tokens: list[int], steps: int, context: int = 64) -> train.Learner:
    if len(tokens) <= context:
        raise SystemExit(f"The text has {len(tokens)} tokens, but needs more than {context}.")
    rows = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
    rate = optim.one_cycle(1e-4, steps)
    learner = train.Learner(
        model,
        optim.AdamW(rate, groups={"*.bias": {"weight_decay": 0}, "*ln_*": {"weight_decay": 0}}),
        loss=nn.cross_entropy,
        train=data.Loader((rows[:, :-1], rows[:, 1:]), batch_size=4, shuffle=True),
        callbacks=[train.ClipGradients(1.0)],
    )
    learner.fit(steps=steps)
    model.eval()
    return learner


@pb.compile
def next_token(
    model: GPT2, tokens: pb.Tensor, caches: list[nn.KeyValueCache], top_k: int
) -> pb.Tensor:
    logits, candidates = pb.top_k(model(tokens, caches)[0, -1], top_k)
    return candidates[pb.random.categorical(logits)].reshape(1, 1)


def generate(model: GPT2, prompt: list[int], count: int, top_k: int = 40) -> Iterator[int]:
    """One program reads the prompt, and one more serves all the tokens after the first."""
    caches = [nn.KeyValueCache(len(prompt) + count) for _ in model.h]
    tokens = pb.asarray([prompt])
    for _ in range(count):
        tokens = next_token(model, tokens, caches, top_k)
        yield int(tokens)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file to fine-tune on first")
    parser.add_argument("--steps", type=int, default=50, help="of fine-tuning")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to write")
    options = parser.parse_args(arguments)
    text = None if options.text is None else options.text.read_text(encoding="utf-8")

    pb.random.seed(0)
    model, tokenizer = load()
    prompt = tokenizer.encode(options.prompt or "<|endoftext|>").ids
    if len(prompt) + options.tokens > model.wpe.num_embeddings:
        parser.error(f"the prompt and the new tokens must fit in {model.wpe.num_embeddings}")
    if text is not None:
        fine_tune(model, tokenizer.encode(text).ids, options.steps)
    print(tokenizer.decode([*prompt, *generate(model, prompt, options.tokens)]))
    print(pb.counters())


if __name__ == "__main__":
    try:
        main()
    except (pb.PullbackError, OSError, UnicodeDecodeError) as error:
        sys.exit(str(error))
