"""The schedules of large graphs on disk, so that another process need not lower them again."""

import functools
import hashlib
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pullback._backends import disk_cache
from pullback._backends.cpu import matrix_unit, object_files, threads
from pullback._backends.cpu.schedule import Schedule
from pullback._backends.cpu.target import Target
from pullback._base import settings
from pullback._base.source import PACKAGE
from pullback._graph.graph import Graph
from pullback._graph.node import Op

# A smaller graph is lowered in about a tenth of a second.
_LEAST_NODES = 400
_MOST_BYTES, _TRIMS = 64 * 2**20, 16
_PLAIN = (type(None), bool, int, float, str, bytes, range, np.dtype)


class _NotPlain(Exception):
    """A graph holds something that its text does not describe, such as a Python function."""


def path_for(graph: Graph, target: Target, overwrites: Mapping[int, int]) -> Path | None:
    """Return where a graph's schedule is kept, if it is."""
    if len(graph.nodes) < _LEAST_NODES:
        return None
    uses_unit = target.has_matrix_unit and matrix_unit.is_usable(target)
    try:
        key = _release(), target, uses_unit, threads.team().size, overwrites, _described(graph)
    except _NotPlain:
        return None
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:40]
    return settings.cache_folder() / "steps" / f"step_{name}"


def read(path: Path) -> Schedule | None:
    """The file has a checksum, and the same owner as the machine code that it names."""
    found = object_files.read(path)
    return None if found is None else pickle.loads(found)


def write(path: Path, schedule: Schedule) -> None:
    if not any(entry.host_call for entry in schedule.entries):
        object_files.write(path, stored := pickle.dumps(schedule))
        chance = _TRIMS * disk_cache.on_disk(len(stored)) / _MOST_BYTES
        disk_cache.trim(path.parent, "step_*", _MOST_BYTES, chance)


def _described(graph: Graph) -> list[Any]:
    numbers = {node: n for n, node in enumerate(graph.parameters + graph.nodes)}
    kinds: dict[Any, int] = {}
    edges = [
        (kinds.setdefault((x.op, x.attributes), len(kinds)), *map(numbers.get, x.inputs))
        for x in numbers
    ]
    return [_plain(tuple(kinds)), edges, [numbers[node] for node in graph.outputs]]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, Graph):
        return _described(value)
    if not isinstance(value, (Op, *_PLAIN)):
        raise _NotPlain
    return value


@functools.cache
def _release() -> list[tuple[int, int]]:
    """Tell this compiler from any other, even one of the same version that has been edited."""
    files = sorted(x for name in ("_backends", "_graph") for x in Path(PACKAGE, name).rglob("*.py"))
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
