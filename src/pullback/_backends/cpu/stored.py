"""Large steps on disk, so that another process need not simplify and lower them again."""

import functools
import hashlib
import pickle
from collections.abc import Hashable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pullback._backends import disk_cache
from pullback._backends.cpu import matrix_unit, object_files, threads
from pullback._backends.cpu.executable import Executable
from pullback._backends.cpu.schedule import Schedule
from pullback._backends.cpu.target import host
from pullback._backends.running import Binding, Native, Shared
from pullback._base import settings
from pullback._base.counters import totals
from pullback._base.source import PACKAGE
from pullback._graph.graph import Graph
from pullback._graph.node import Op
from pullback._graph.passes import INLINED
from pullback._graph.sizes import is_size

# A smaller graph is lowered in about a tenth of a second.
_LEAST_NODES = 400
_MOST_BYTES, _TRIMS = 64 * 2**20, 16
_PLAIN = (type(None), bool, int, float, str, bytes, range, np.dtype)


class _NotPlain(Exception):
    """A graph holds something that its text does not describe, such as a Python function."""


class _Step(NamedTuple):
    """The steps of one executable have one `identity`."""

    identity: bytes
    schedule: Schedule
    overwrites: dict[int, int]
    binding: Binding


def path_for(graph: Graph, pairs: Mapping[int, int]) -> Path | None:
    """Return where a graph's step is kept, if it is."""
    if _node_count(graph) < _LEAST_NODES:
        return None
    uses_unit = host().has_matrix_unit and matrix_unit.is_usable(host())
    try:
        key = _release(), host(), uses_unit, threads.team().size, pairs, _Texts().of(graph)
    except _NotPlain:
        return None
    return settings.cache_folder() / "steps" / f"step_{_digest(key)}"


def read(path: Path, graph: Graph, loaded: MutableMapping[Hashable, Shared]) -> Native | None:
    """Return the stored program, if its code is there too. It shares a `loaded` executable."""
    if (found := object_files.read(path)) is None:
        return None
    # The file has a checksum, and the same owner as the machine code that it names.
    step: _Step = pickle.loads(found)
    if (shared := loaded.get(step.identity)) is None:
        if (executable := Executable.of(step.schedule, step.overwrites)) is None:
            return None
        shared = loaded[step.identity] = Shared(executable, [], [])
        totals.compilations += 1
    program = Native(graph, shared, step.binding)
    program.is_from_disk = True
    return program


def write(path: Path, program: Native, loaded: MutableMapping[Hashable, Shared]) -> None:
    loaded[identity := program.shared.identity], code = program.shared, program.executable
    if not any(entry.host_call for entry in code.schedule.entries):
        step = _Step(identity, code.schedule, code.overwrites, program.binding)
        object_files.write(path, stored := pickle.dumps(step))
        chance = _TRIMS * disk_cache.on_disk(len(stored)) / _MOST_BYTES
        disk_cache.trim(path.parent, "step_*", _MOST_BYTES, chance)


def _node_count(graph: Graph) -> int:
    return sum(_node_count(x["graph"]) if x.op in INLINED else 1 for x in graph.nodes)


class _Texts(dict[Graph, str]):
    """Describes graphs and attributes in the same way in every process."""

    def of(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(self.of, value))
        if is_size(value) or not isinstance(value, (Graph, Op, *_PLAIN)):
            raise _NotPlain
        return self[value] if isinstance(value, Graph) else value

    def __missing__(self, graph: Graph) -> str:
        numbers = {node: n for n, node in enumerate(graph.parameters + graph.nodes)}
        kinds: dict[Any, int] = {}
        edges = []
        for node in numbers:
            kind = node.op, node["graph"] if node.op in INLINED else node.attributes
            edges.append((kinds.setdefault(kind, len(kinds)), *map(numbers.get, node.inputs)))
        whole = self.of(tuple(kinds)), edges, [numbers[node] for node in graph.outputs]
        return self.setdefault(graph, _digest(whole))


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:40]


@functools.cache
def _release() -> list[tuple[int, int]]:
    """Tell this compiler from any other, even one of the same version that has been edited."""
    files = sorted(x for name in ("_backends", "_graph") for x in Path(PACKAGE, name).rglob("*.py"))
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
