import pytest


@pytest.fixture
def no_waiting_for_the_disk():
    """These tests use the real `os.fsync`."""
