import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem


class PutOnly(MemoryFileSystem):
    """A store with no append, no copy and no rename."""

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        return super()._open(path, mode, **options)

    mv = cp_file = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("putonly://"))


@pytest.fixture
def put_only_url():
    fsspec.register_implementation("putonly", PutOnly, clobber=True)
    yield "putonly://runs/a"
    if PutOnly().exists("/runs"):
        PutOnly().rm("/runs", recursive=True)


@pytest.fixture
def outage(monkeypatch):
    """While `is_on` is set, no snapshot gets through. `was_met` is set when one has tried."""
    is_on, was_met, put = threading.Event(), threading.Event(), PutOnly.put_file

    def put_file(*arguments, **options):
        if is_on.is_set():
            was_met.set()
            raise ConnectionError("unreachable")
        put(*arguments, **options)

    monkeypatch.setattr(PutOnly, "put_file", put_file)
    is_on.set()
    return is_on, was_met
