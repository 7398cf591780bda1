"""Train an LSTM to predict the next character of a text, and let it write."""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train

CONTEXT = 64


class Writer(nn.Module):
    def __init__(self, characters: int, width: int) -> None:
        self.embedding = nn.Embedding(characters, 32)
        self.lstm = nn.LSTM(None, width)
        self.head = nn.Linear(None, characters)

    def __call__(self, codes: pb.Tensor) -> pb.Tensor:
        outputs, _ = self.lstm(self.embedding(codes))
        return self.head(outputs)


@pb.compile
def write(model: Writer, prompt: pb.Tensor, count: int, temperature: float = 0.7) -> pb.Tensor:
    """Return `count` more codes. The loop is inside the compiled program."""

    def step(carried, _):
        outputs, state = carried
        code = pb.random.categorical(model.head(outputs) / temperature)
        return model.lstm(model.embedding(code), state), code[0, 0]

    outputs, state = model.lstm(model.embedding(prompt[None]))
    return pb.scan(step, (outputs[:, -1:], state), length=count)[1]


def pieces(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut a text into pieces, each with the same piece one character later."""
    rows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)[::CONTEXT]
    return rows[:, :-1], rows[:, 1:]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=256)
    options = parser.parse_args(arguments)
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    if len(text) < (least := 10 * (CONTEXT + 1)):
        parser.error(f"the text has {len(text)} characters, but needs {least}")
    alphabet, codes = np.unique(list(text), return_inverse=True)
    cut = len(codes) - len(codes) // 10

    pb.random.seed(0)
    model = Writer(len(alphabet), options.width)
    learner = train.Learner(
        model,
        optim.AdamW(lr=optim.one_cycle(1e-2, options.steps)),
        loss=nn.cross_entropy,
        train=data.Loader(pieces(codes[:cut]), batch_size=32, shuffle=True),
        valid=(held_out := data.Loader(pieces(codes[cut:]), batch_size=256)),
        callbacks=[train.ClipGradients(1.0)],
    )
    learner.fit(steps=options.steps)

    shares = np.bincount(codes) / len(codes)
    bits, baseline = learner.evaluate(held_out)["loss"] / math.log(2), -shares @ np.log2(shares)
    print(f"Held-out bits a character: {bits:.2f} (from frequencies alone: {baseline:.2f})")
    print(text[:20] + "".join(alphabet[np.asarray(write(model, codes[:20], 400))]))


if __name__ == "__main__":
    try:
        main()
    except (pb.PullbackError, OSError, UnicodeDecodeError) as error:
        sys.exit(str(error))
