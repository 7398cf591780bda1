import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"


def code_of(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


# A page whose code asserts something is one program.
PAGES = [page for page in sorted(DOCS.glob("*.md")) if "assert " in code_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_its_claims_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), page.name, "exec"), {"__name__": "page"})
