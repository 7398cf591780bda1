"""Find the 2% of samples that are positive, in generated data.

Guessing "no" has an accuracy of 0.98 here, so the run is judged by average precision, for which
chance is 0.02. It reaches at least 0.8, with an AUROC of at least 0.99.
"""

import argparse

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train


def generated(count: int = 40_000) -> tuple[np.ndarray, np.ndarray]:
    """The positives are those that a noisy, curved function of four features ranks highest."""
    source = np.random.default_rng(0)
    x = source.normal(size=(count, 12)).astype(np.float32)
    risk = x[:, 0] * x[:, 1] + abs(x[:, 2]) + 0.5 * x[:, 3] + source.normal(0, 0.3, count)
    return x, (risk > np.quantile(risk, 0.98)).astype(np.int64)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run-dir", default="runs/rare-positives")
    options = parser.parse_args(arguments)
    x, y = generated()
    training, valid, test = (
        (x[rows], y[rows]) for rows in np.split(np.arange(len(y)), [24_000, 32_000])
    )

    pb.random.seed(0)
    # Each class gets half of the draws. Validation and the test keep the true shares.
    weights = 1 / np.bincount(training[1])[training[1]]
    loader = data.Loader(training, batch_size=128, shuffle=True, weights=weights)
    epochs = 8
    learner = train.Learner(
        nn.Sequential(nn.Linear(12, 32), nn.relu, nn.Linear(32, 2)),
        optim.AdamW(lr=optim.one_cycle(0.02, epochs * len(loader)), weight_decay=0.3),
        nn.cross_entropy,
        loader,
        data.Loader(valid, batch_size=1000),
        metrics=[train.AUROC(), train.AveragePrecision(), train.ConfusionMatrix(["no", "yes"])],
        callbacks=[
            train.Log(train.Every(steps=20)),
            train.KeepBest("valid/average_precision"),
            train.PrintedTable(["train/loss", "valid/auroc", "valid/average_precision"]),
        ],
        run_dir=options.run_dir,
    )
    learner.fit(epochs=epochs)

    scores = learner.evaluate(held_out := data.Loader(test, batch_size=1000))
    (_, false_alarms), (missed, found) = scores["confusion_matrix"]
    print(f"Test average precision: {scores['average_precision']:.3f}, AUROC {scores['auroc']:.3f}")
    print(f"It finds {found} of {found + missed} positives, with {false_alarms} false alarms.")
    print(f"The worst samples:\n{learner.top_losses(held_out, k=5)}")
    print(f"curves.png and confusion_matrix.png are in {options.run_dir}.")


if __name__ == "__main__":
    main()
