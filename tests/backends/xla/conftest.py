import pytest

import pullback as pb


@pytest.fixture(autouse=True)
def on_xla(fresh_state):
    with pb.device("xla-cpu"):
        yield
