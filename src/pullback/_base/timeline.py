"""Where the layers note what took time, while a profile is being taken."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from pullback._base.source import Source

Item = TypeVar("Item")


class TimeSpan(NamedTuple):
    name: str
    source: Source | None
    start: float
    seconds: float
    operations: int = 0  # The multiplications and additions of a product.


# The spans of each profile that is being taken. It sees every thread.
profiles: list[list[TimeSpan]] = []


def note(span: TimeSpan) -> None:
    for spans in profiles:
        spans.append(span)


@contextlib.contextmanager
def noting(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    note(TimeSpan(name, None, start, time.perf_counter() - start))


def waiting_for(name: str, items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items, and note how long each took to come."""
    start = time.perf_counter()
    for item in items:
        if profiles and start:
            note(TimeSpan(name, None, start, time.perf_counter() - start))
        yield item
        start = time.perf_counter() if profiles else 0.0
