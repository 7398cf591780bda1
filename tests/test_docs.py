import json
import re
import textwrap
from pathlib import Path

import duckdb
import numpy as np
import pytest
from jupyter_client.manager import run_kernel
from PIL import Image

import pullback as pb
from pullback import nn

ROOT = Path(__file__).parent.parent


def code_of(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return "".join(map(textwrap.dedent, blocks))


def make_the_files_that_the_page_on_data_reads():
    Path("photos/train/cat").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save("photos/train/cat/first.jpg")
    Path("houses.csv").write_text("town,width,depth,price\nBath,4,5,100\n")
    duckdb.sql("SELECT 'Bath' AS town, 94000 AS people").write_parquet("towns.parquet")


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(page)]
PAGES.remove(ROOT / "docs/pretrained.md")  # It downloads models: see tests/peers/real_models.py.
PAGES.remove(ROOT / "docs/pytorch.md")  # It needs PyTorch: see tests/peers/from_torch.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_its_claims_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "data.md":
        make_the_files_that_the_page_on_data_reads()
    exec(compile(code_of(page), page.name, "exec"), {"__name__": "page"})


def test_the_code_in_docstrings_runs_and_its_claims_hold():
    examples = {path: code for path in ROOT.glob("src/**/*.py") if (code := code_of(path))}
    assert examples
    for path, code in examples.items():
        exec(compile(code, path.name, "exec"), {"__name__": "page", "np": np, "pb": pb, "nn": nn})


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\(docs/(\w+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:jupyter_client")
def test_the_notebook_is_stored_without_outputs_and_runs_and_draws(tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    cells = json.loads((ROOT / "examples/tour.ipynb").read_text())["cells"]
    drawn = []
    with run_kernel(cwd=tmp_path, startup_timeout=300) as kernel:
        for cell in (cell for cell in cells if cell["cell_type"] == "code"):
            assert (cell["outputs"], cell["execution_count"]) == ([], None)
            reply = kernel.execute_interactive(
                "".join(cell["source"]),
                output_hook=lambda message: drawn.extend(message["content"].get("data", ())),
                timeout=300,
            )
            assert reply["content"]["status"] == "ok", reply["content"]
    assert {"image/png", "image/svg+xml"} <= set(drawn)
