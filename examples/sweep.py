"""Search for the settings of a digit classifier with Optuna, which prunes the trials that lag.

It needs `pip install optuna scikit-learn`. The study is kept beside the trials' run folders, so the
same command goes on with it. Afterwards, try `pullback compare runs/sweep/trial-*`.
"""

import argparse
import functools
from pathlib import Path

import optuna
from optuna.trial import TrialState
from sklearn.datasets import load_digits

import pullback as pb
from pullback import data, nn, optim, train


class Pruning(train.Callback):
    """Tells Optuna each epoch's value, and ends the fit if it gives the trial up."""

    order = train.Order.READS

    def __init__(self, trial: optuna.Trial, name: str = "valid/loss") -> None:
        self._trial, self._name = trial, name  # With an underscore, they stay out of snapshots.
        self.is_pruned = False

    def after_epoch(self, learner: train.Learner) -> None:
        self._trial.report(learner.history[-1][self._name], learner.epoch)
        if learner.epoch < learner.goal.epochs and self._trial.should_prune():
            self.is_pruned = True
            raise train.CancelFit


def objective(trial: optuna.Trial, samples: list, folder: Path, epochs: int) -> float:
    lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    dropout = trial.suggest_float("dropout", 0.1, 0.5, step=0.1)
    width = trial.suggest_categorical("width", [32, 128])
    pb.random.seed(0)
    learner = train.Learner(
        nn.Sequential(nn.Linear(64, width), nn.relu, nn.Dropout(dropout), nn.Linear(width, 10)),
        optim.Adam(lr),
        nn.cross_entropy,
        data.Loader(samples[0], batch_size=64, shuffle=True, drop_last=True),
        data.Loader(samples[1], batch_size=512),
        metrics=[train.accuracy],
        callbacks=[pruning := Pruning(trial), train.Curves([])],  # `compare` draws them together.
        run_dir=folder / f"trial-{trial.number:02}",
        progress=False,
    )
    learner.fit(epochs=epochs)
    if pruning.is_pruned:
        raise optuna.TrialPruned
    best = min(learner.history, key=lambda row: row["valid/loss"])
    trial.set_user_attr("accuracy", best["valid/accuracy"])
    return best["valid/loss"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--folder", type=Path, default=Path("runs/sweep"))
    options = parser.parse_args(arguments)
    images, labels = load_digits(return_X_y=True)
    samples = data.split((images / 16, labels), [0.8, 0.2], seed=0)

    options.folder.mkdir(parents=True, exist_ok=True)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        study_name="digits",
        storage=f"sqlite:///{options.folder}/study.db",
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
    )
    # With one fixed seed, a study that goes on would draw its first settings again.
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials), n_startup_trials=6)
    done = study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
    run = functools.partial(
        objective, samples=samples, folder=options.folder, epochs=options.epochs
    )
    study.optimize(run, n_trials=options.trials - len(done))

    best, pruned = study.best_trial, study.get_trials(states=[TrialState.PRUNED])
    print(f"{len(pruned)} of {len(study.trials)} trials were pruned.")
    settings = ", ".join(f"{name} {value:.3g}" for name, value in best.params.items())
    print(
        f"The best is trial {best.number} ({settings}): accuracy {best.user_attrs['accuracy']:.3f}"
    )


if __name__ == "__main__":
    main()
