"""A wheel and a git URL each give a package that trains a model, with no checkout and no extra."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import json
import numpy as np
import pullback as pb
from pullback import data, nn, optim, train

x = np.random.default_rng(0).normal(size=(512, 2))
loader = data.Loader((x, (x[:, 0] * x[:, 1] > 0).astype(int)), batch_size=32, shuffle=True)
pb.random.seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.relu, nn.Linear(32, 2))
learner = train.Learner(
    model, optim.Adam(lr=0.02), nn.cross_entropy, loader, metrics=[train.accuracy], run_dir="run"
)
learner.fit(epochs=20)
print(json.dumps([pb.__file__, learner.evaluate(loader)["accuracy"], pb.counters().compiled_runs]))
"""


def run(folder, *command):
    variables = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    (built,) = folder.glob("pullback-*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_package_trains_a_model(source, tmp_path):
    venv.create(environment := tmp_path / "environment", with_pip=True)
    programs = environment / ("Scripts" if os.name == "nt" else "bin")
    run(tmp_path, programs / "pip", "install", source(tmp_path))

    (tmp_path / "script.py").write_text(SCRIPT)
    printed = run(tmp_path, programs / "python", "script.py")
    package, accuracy, compiled_runs = json.loads(printed.splitlines()[-1])
    assert Path(package).is_relative_to(environment)
    assert accuracy > 0.95
    assert compiled_runs > 300
    assert (tmp_path / "run/curves.png").read_bytes().startswith(b"\x89PNG")
    assert "accuracy" in run(tmp_path, programs / "pullback", "inspect", "run")
