import pytest

from pullback._base.system import processes


@pytest.fixture(params=["forked", "spawned"] if processes.FORK_IS_SAFE else ["spawned"])
def start_method(request, monkeypatch):
    """Run a test with each way of starting workers that this system has."""
    monkeypatch.setattr(processes, "FORK_IS_SAFE", request.param == "forked")
    return request.param
