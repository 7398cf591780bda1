import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize("page", ["arrays.md", "derivatives.md", "execution.md", "modules.md"])
def test_the_code_on_a_page_runs_and_its_claims_hold(page):
    code = "".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))
    assert "assert " in code
    exec(compile(code, page, "exec"), {"__name__": "page"})
