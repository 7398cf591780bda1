import pytest


@pytest.fixture
def target():
    """The processor that native code is generated for."""
