import json
import re
from pathlib import Path

import pytest

from pullback import optim
from tests.train.toy import classifier, fitted, network


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    settings = {"slow": (0.0001, 8), "fast": (0.03, 8), "wide": (0.0001, 9)}
    histories = {}
    for name, (lr, width) in settings.items():
        options = {"optimizer": optim.Adam(lr), "model": lambda width=width: network(width)}
        learner = classifier(root / name, **options)
        learner.callbacks = [x for x in learner.callbacks if type(x).__name__ != "Curves"]
        histories[name] = fitted(learner, epochs=3).history
    (root / "notes.txt").write_text("")
    return sorted(map(str, root.iterdir())), histories


def table_in(printed):
    header, *rows = (re.split(r"  +", line) for line in printed.split("\n\n")[1].splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_runs_are_ranked_by_their_best_loss_beside_the_settings_that_differ(command, runs):
    paths, histories = runs
    code, printed = command("compare", *paths)
    assert code == 0 and "notes.txt is left out" in printed
    bests = {name: min(x, key=lambda row: row["valid/loss"]) for name, x in histories.items()}
    table = table_in(printed)
    assert [row["run"] for row in table] == sorted(bests, key=lambda x: bests[x]["valid/loss"])
    for row in table:
        best, accuracies = bests[row["run"]], [x["valid/accuracy"] for x in histories[row["run"]]]
        assert list(row.values())[1:] == [
            f"{best['valid/loss']:.4f}",
            f"{best['epoch']} of 3",
            f"{max(accuracies):.4f}",
            "0.03" if row["run"] == "fast" else "0.0001",
            "9" if row["run"] == "wide" else "8",
        ]
    assert list(table[0])[-2:] == ["optimizer.lr", "model.0.out_features"]
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")


def test_another_column_ranks_them_and_nan_comes_last(command):
    for name, values in {"a": [None, None], "b": [1, 3], "c": [None, 5]}.items():
        Path(name).mkdir()
        rows = [{"epoch": n, "step": n, "gain": x} for n, x in enumerate(values, 1)]
        Path(name, "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, printed = command("compare", "a", "b", "c", "--mode", "max", "--plot", "plots/gain.png")
    assert [line.split()[:2] for line in printed.splitlines()[2:5]] == [
        ["c", "5"],
        ["b", "3"],
        ["a", "(unfinished)"],
    ]
    assert code == 0 and Path("plots/gain.png").exists()
    for arguments, message in [
        (["b"], "Pass --mode"),
        (["b", "--by", "loss"], "no loss to compare, only gain"),
        (["nowhere"], "no run folder"),
    ]:
        code, printed = command("compare", *arguments)
        assert code == 1 and message in printed
