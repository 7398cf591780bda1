"""Load DistilGPT2 from Hugging Face, fine-tune it on a text file, and let it write."""

import argparse
import sys
from pathlib import Path

import numpy as np

import pullback as pb
from pullback import data, models, nn, optim, train


def fine_tune(model: nn.Module, tokens: list[int], steps: int, context: int = 64) -> None:
    if len(tokens) <= context:
        raise SystemExit(f"The text has {len(tokens)} tokens, but needs more than {context}.")
    rows = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
    train.Learner(
        model,
        optim.AdamW(optim.one_cycle(1e-4, steps), weight_decay=0),
        loss=nn.cross_entropy,
        train=data.Loader((rows[:, :-1], rows[:, 1:]), batch_size=4, shuffle=True),
        callbacks=[train.ClipGradients(1.0)],
    ).fit(steps=steps)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file to fine-tune on first")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=50, help="of fine-tuning")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to write")
    options = parser.parse_args(arguments)

    pb.random.seed(0)
    model, tokenizer = models.from_pretrained(options.model), models.Tokenizer(options.model)
    if options.text:
        fine_tune(model, tokenizer.encode(options.text.read_text("utf-8")), options.steps)
    prompt = tokenizer.encode(options.prompt or "<|endoftext|>")
    print(tokenizer.decode(models.generate(model, prompt, options.tokens, top_k=40)))


if __name__ == "__main__":
    try:
        main()
    except (pb.PullbackError, OSError, UnicodeDecodeError) as error:
        sys.exit(str(error))
