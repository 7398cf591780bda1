"""State that each thread has its own copy of, and changes for the length of a block."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class ThreadState(threading.local):
    @contextlib.contextmanager
    def changed(self, **fields: Any) -> Iterator[None]:
        previous = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(previous)
