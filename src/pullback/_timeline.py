"""Where the layers note what took time, while a profile is being taken."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from pullback._source import Source


class Span(NamedTuple):
    name: str
    source: Source | None
    start: float
    seconds: float
    operations: int = 0  # The multiplications and additions of a product.


# The spans of each profile that is being taken. It sees every thread.
profiles: list[list[Span]] = []


def note(span: Span) -> None:
    for spans in profiles:
        spans.append(span)


@contextlib.contextmanager
def noting(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    note(Span(name, None, start, time.perf_counter() - start))
