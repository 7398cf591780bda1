"""Learn to predict one column of a CSV or Parquet file from the others, which hold numbers."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train


def sample_table() -> data.Table:
    """Write scikit-learn's table of diabetes patients to a CSV file, and read that."""
    from sklearn.datasets import load_diabetes

    diabetes = load_diabetes(scaled=False)
    rows = np.column_stack([diabetes.data, diabetes.target])
    header = ",".join([*diabetes.feature_names, "progression"])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "diabetes.csv")
        np.savetxt(path, rows, fmt="%g", delimiter=",", header=header, comments="")
        return data.Table(path)


def standardized(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    spread = like.std(axis=0)
    return (values - like.mean(axis=0)) / np.where(spread > 0, spread, 1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="default: scikit-learn's diabetes table")
    parser.add_argument("--target", help="the column to predict (default: the last)")
    parser.add_argument("--drop", nargs="+", default=[], metavar="COLUMN", help="columns to ignore")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args(arguments)
    table = (data.Table(options.path) if options.path else sample_table()).drop(*options.drop)
    target = options.target or table.columns[-1]
    columns = np.asarray(table.drop(target), float), np.asarray(table[[target]], float)
    (inputs, targets), (held_out_inputs, held_out_targets) = data.split(columns, [0.8, 0.2])

    # The scales come from the training rows alone, so the held-out rows stay unseen.
    training = standardized(inputs, inputs), standardized(targets, targets)
    held_out = standardized(held_out_inputs, inputs), standardized(held_out_targets, targets)
    pb.random.seed(0)
    learner = train.Learner(
        nn.Sequential(nn.Linear(None, 32), nn.relu, nn.Linear(32, 1)),
        optim.Adam(lr=3e-3),
        loss=nn.mse_loss,
        train=data.Loader(training, batch_size=32, shuffle=True),
        valid=data.Loader(held_out, batch_size=512),
    )
    learner.fit(epochs=options.epochs)

    error = learner.history[-1]["valid/loss"] ** 0.5 * targets.std()
    baseline = np.mean((held_out_targets - targets.mean()) ** 2) ** 0.5
    print(f"Held-out RMS error of {target}: {error:.4g} (always guessing the mean: {baseline:.4g})")


if __name__ == "__main__":
    try:
        main()
    except pb.PullbackError as error:
        sys.exit(str(error))
