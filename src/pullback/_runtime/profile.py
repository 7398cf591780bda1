"""`pb.profile`: where the time of a block goes."""

import contextlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pullback._base import timeline
from pullback._base.errors import ArgumentError
from pullback._base.timeline import TimeSpan
from pullback._runtime.pending import barrier

Grouping = Literal["kernel", "layer", "line"]

_PYTHON, _MOST_ROWS = "(Python)", 30


class ProfileRow(NamedTuple):
    name: str
    seconds: float
    calls: int
    gflops: float  # Billions of a product's multiplications and additions, in a second.


def _line(span: TimeSpan) -> str:
    return str(span.source._replace(module_path="")) if span.source else span.name


_NAMES: dict[str, Callable[[TimeSpan], str]] = {
    "kernel": lambda span: f"{span.name} at {span.source}" if span.source else span.name,
    "layer": lambda span: (span.source and span.source.module_path) or _line(span),
    "line": _line,
}


class Profile:
    """Print it for tables by layer and by kernel. Derivatives count towards their forward op."""

    def __init__(self) -> None:
        self._spans: list[TimeSpan] = []
        self._start = self._end = time.perf_counter()

    @property
    def seconds(self) -> float:
        return self._end - self._start

    def rows(self, by: Grouping = "kernel") -> list[ProfileRow]:
        """Return the time by "kernel", "layer" or "line", the longest first."""
        if by not in _NAMES:
            raise ArgumentError(f"A profile groups by {', '.join(map(repr, _NAMES))}, not {by!r}.")
        groups, names = defaultdict[str, list[TimeSpan]](list), dict[object, str]()
        for span in self._spans:
            if span[:2] not in names:
                names[span[:2]] = _NAMES[by](span)
            groups[names[span[:2]]].append(span)
        rest = self.seconds - sum(span.seconds for span in self._spans)
        rows = [ProfileRow(_PYTHON, max(rest, 0.0), 1, 0.0)]
        for name, spans in groups.items():
            seconds, operations = sum(x.seconds for x in spans), sum(x.operations for x in spans)
            rows.append(
                ProfileRow(name, seconds, len(spans), operations / max(seconds, 1e-9) / 1e9)
            )
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self, by: Grouping = "kernel", rows: int = _MOST_ROWS) -> str:
        lines = [f"{'ms':>10} {'share':>6} {'calls':>7} {'GFLOP/s':>8}  {by}"]
        every = self.rows(by)
        if rest := every[rows:]:
            totals = sum(row.seconds for row in rest), sum(row.calls for row in rest)
            every[rows:] = [ProfileRow(f"({len(rest)} more)", *totals, 0.0)]
        for name, seconds, calls, gflops in every:
            share, rate = seconds / max(self.seconds, 1e-9), f"{gflops:.1f}" if gflops else ""
            lines.append(f"{1e3 * seconds:10.3f} {share:6.1%} {calls:7} {rate:>8}  {name}")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace that ui.perfetto.dev opens."""
        events = [
            {"name": span.name, "ph": "X", "pid": 0, "tid": 0}
            | {"ts": 1e6 * (span.start - self._start), "dur": 1e6 * span.seconds}
            | {"args": {"at": str(span.source or ""), "operations": span.operations}}
            for span in self._spans
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __repr__(self) -> str:
        return f"{self.table('layer')}\n\n{self.table('kernel')}"


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time each kernel that the block runs, its compilations, and its waits for data.

    The result's `table(by)` and `rows(by)` group the time by "layer", "line" or "kernel". A
    derivative counts towards its forward op, and a fused kernel towards one of its ops. Profiling
    adds a few microseconds to each kernel, and changes no result.

    An XLA device has a single row, and every launch is waited for. To see its kernels, use
    `jax.profiler`, in which ops carry the path of their layer.
    """
    barrier()
    taken = Profile()
    timeline.profiles.append(taken._spans)
    try:
        yield taken
        barrier()
    finally:
        taken._end = time.perf_counter()
        timeline.profiles[:] = [each for each in timeline.profiles if each is not taken._spans]
