import json
import tomllib
from pathlib import Path

import pytest

from tests.config.test_training import LINE


@pytest.fixture
def train(command):
    Path("line.toml").write_text(LINE)
    return lambda *arguments: command("train", "line.toml", *arguments)


def test_it_trains_with_overrides_and_then_resumes(train):
    assert train("optimizer.lr=0.125") == (0, "")
    assert train("optimizer.lr=0.125", "epochs=3") == (0, "")
    rows = map(json.loads, Path("run/log.jsonl").read_text().splitlines())
    assert [row["train/loss"] for row in rows] == [8**2, 6**2, 4.5**2]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        (".5", 0.5),
        ("false", False),
        ("False", False),
        ("none", "${none}"),
        ("None", "${none}"),
        ("(3, 3)", [3, 3]),
        ('{ type = "a", b = [1] }', {"type": "a", "b": [1]}),
        ("runs/lr=0.1", "runs/lr=0.1"),
        ("2025-01-31", "2025-01-31"),
        ('"7"', "7"),
        ("", ""),
    ],
)
def test_a_value_is_read_as_people_type_it(train, text, value):
    code, shown = train(f"run_dir={text}", "--show")
    assert (code, tomllib.loads(shown)["run_dir"]) == (0, value)


@pytest.mark.parametrize(
    ("argument", "code", "said"),
    [
        ("optimizer.lrr=1", 1, "at the override of optimizer.lrr\n  Did you mean 'lr'?"),
        ("optimizer.lr=fast", 1, "at the override of optimizer.lr\n"),
        ("optimizer.type=adam", 1, "Did you mean 'optim.Adam'?"),
        ("model.args.0=2", 1, "Error: "),
        ("epochs", 2, "is not like"),
        ("metrics=[accuracy]", 2, "is no list"),
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code(train, argument, code, said):
    got, printed = train(argument, "run_dir=none")
    assert got == code and said in printed
    assert "typer" not in printed


@pytest.mark.filterwarnings("default")
def test_a_warning_names_no_line_of_a_library(train):
    Path("line.toml").write_text(LINE + "spare = 1")
    warning = "Warning: Nothing reads the entry 'spare' (line.toml:10, in spare).\n"
    assert train("run_dir=none") == (0, warning)
