"""The manual, the configs and the examples of the last release, on today's package."""

import io
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

RELEASE = "30f5a5c"
ROOT = Path(__file__).parents[2]
# What the manual leaves to its reader.
FILES = {
    "flowers.csv": "petal,species\n" + "".join(f"{n % 2 + n / 99},s{n % 2}\n" for n in range(50)),
    "text.txt": "The quick brown fox jumps over the lazy dog. " * 40,
    "models.py": """
import numpy as np
from pullback import data, nn

def Classifier(width):
    return nn.Sequential(nn.Linear(2, width), nn.relu, nn.Linear(width, 2))

def read_samples(path):
    return data.split(tuple(np.load(path).values()), [0.8, 0.2])
""",
}


@pytest.fixture
def release(tmp_path):
    """A folder with the release's files, but for its source."""
    command = "git", "archive", RELEASE, "--", ".", ":!src"
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command, cwd=ROOT))) as archive:
        archive.extractall(tmp_path, filter="data")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    source = np.random.default_rng(0)
    np.savez(tmp_path / "samples.npz", x := source.normal(size=(200, 2)), (x[:, 0] > 0) * 1)
    for number in range(44):  # The config drops a last batch of under 32.
        (folder := tmp_path / f"photos/class-{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (48, 40), (200 * (number % 2), number, 0)).save(folder / f"{number}.jpg")
    return tmp_path


def run(folder, line):
    """Run a command as the manual writes it, and return what it prints."""
    program, *arguments = shlex.split(line, comments=True)
    command = [sys.executable, *(["-m", program] if program != "python" else []), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def block(page, language, number=0):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in blocks if kind == language][number]


@pytest.mark.parametrize(
    "name", ["test_docs.py", "test_examples.py", "train/callbacks/test_gan.py"]
)
def test_its_own_tests_of_python_blocks_the_notebook_and_the_examples_pass(release, name):
    for fixtures in ("conftest.py", "helpers.py"):  # They use private names.
        shutil.copy(ROOT / "tests" / fixtures, release / "tests")
    run(release, f"pytest --quiet tests/{name}")


def test_the_commands_that_train_from_a_config(release):
    page = release / "docs/command_line.md"
    (release / "config.toml").write_text(block(page, "toml"))
    for line in [
        *block(page, "sh").splitlines(),
        "pullback train configs/table.toml file=flowers.csv target=species run_dir=runs/flowers",
        "pullback train config.toml",
        "pullback train runs/width-64/resolved.toml epochs=11",
    ]:
        assert "accuracy" in run(release, line)
    assert "accuracy" in run(release, "pullback inspect runs/width-64")
    assert "threads" in run(release, "pullback info").lower()


def test_the_commands_that_launch_ranks(release):
    (release / "config.toml").write_text(block(release / "docs/command_line.md", "toml"))
    assert "accuracy" in run(release, "pullback launch -n 2 -m pullback train config.toml epochs=1")
    (release / "train.py").write_text("import sys\nprint(*sys.argv[1:])")
    assert "--its-own-option" in run(release, block(release / "docs/clusters.md", ""))


def test_the_commands_that_run_a_plan(release):
    page = release / "docs/plans.md"
    (release / "job.py").write_text(block(page, "python"))
    run(release, "python job.py")
    assert "loss" in run(release, block(page, ""))
    run(release, "python examples/digits_plan.py digits.plan")
    printed = run(release, "pullback run digits.plan --seed 0 --output trained.safetensors")
    assert float(re.search(r"accuracy\W+([\d.]+)", printed)[1]) > 0.95


def test_a_graph_with_a_python_op_loads_in_another_process(release):
    builder, saving, loading = block(release / "docs/graphs.md", "py").split("\n\n")
    imports = "import numpy as np, pullback as pb\n"
    (release / "my_ops.py").write_text(imports + builder)
    scripts = f"from my_ops import quantile\nx = pb.arange(3.0)\n{saving}", loading.rstrip()
    for text in scripts[0], scripts[1] + "(pb.arange(3.0)).tolist() == [-1, 0, 1] or exit(1)":
        (release / "script.py").write_text(imports + text)
        run(release, "python script.py")


def test_the_examples_that_fine_tune_a_pretrained_model(release):
    line = block(release / "docs/weights.md", "sh").replace("photos", "photos --size 32", 1)
    assert "Held-out accuracy" in run(release, line)
    printed = run(release, "python examples/gpt2.py text.txt --steps 2 --tokens 5")
    assert "The best way to learn a language is" in printed
