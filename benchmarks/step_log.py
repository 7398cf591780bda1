"""What a row of `steps.jsonl` costs, in a new run and after a million rows."""

import tempfile
import time
from pathlib import Path

import numpy as np

from pullback import data, nn, optim, train

STEPS, ROWS = 5000, 10**6


def learner_of(folder: Path, *callbacks: train.Callback) -> train.Learner:
    x = np.random.default_rng(0).normal(size=(8 * 4 * STEPS, 4)).astype(np.float32)
    parts = nn.Linear(4, 2), optim.SGD(0.01), nn.cross_entropy, data.Loader((x, x.argmax(1) % 2), 8)
    options = {"callbacks": [train.Curves([]), *callbacks], "run_dir": folder, "progress": False}
    learner = train.Learner(*parts, metrics=[train.accuracy], **options)
    learner.fit(steps=10)
    return learner


def seconds(learner: train.Learner, steps: int) -> float:
    start = time.perf_counter()
    learner.fit(steps=learner.step + steps)
    return time.perf_counter() - start


def skip_ahead(learner: train.Learner, folder: Path, log: train.Log) -> None:
    """Write the rows of a long run, which would take minutes to train."""
    row = '{{"step": {}, "lr": 0.01, "train/loss": 0.6931471805599453, "train/accuracy": 0.5}}\n'
    with (folder / "steps.jsonl").open("a") as file:
        file.writelines(map(row.format, range(learner.step + 1, ROWS + 1)))
    learner.step = log.last_step = learner._position.checked_step = ROWS


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        plain = learner_of(Path(scratch, "plain"))
        print(f"a step with no row            {seconds(plain, STEPS) / STEPS * 1e3:.3f} ms")
        logged = learner_of(
            folder := Path(scratch, "logged"), log := train.Log(train.Every(steps=1))
        )
        print(f"a step with a row             {seconds(logged, STEPS) / STEPS * 1e3:.3f} ms")
        skip_ahead(logged, folder, log)
        print(f"the same after a million rows {seconds(logged, STEPS) / STEPS * 1e3:.3f} ms")
        logged.callbacks[0] = train.Curves()
        print(f"curves, reading all rows      {seconds(logged, 1):.2f} s")
        print(f"curves, the next time         {seconds(logged, 1):.2f} s")


if __name__ == "__main__":
    main()
