import pytest

import pullback as pb
from pullback._backends import programs


@pytest.fixture(params=["cpu", "reference", "eager"])
def mode(request, monkeypatch):
    """Runs a test as native loops, as interpreted graphs, and as Python's own control flow."""
    if request.param == "reference":
        monkeypatch.setattr(programs, "compiled", programs.interpreted)
    if request.param == "eager":
        with pb.eager():
            yield request.param
    else:
        yield request.param
