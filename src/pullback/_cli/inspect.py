"""`pullback inspect`: summarise a run folder or a stored file."""

import collections
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from pullback import graph, plan
from pullback._base.errors import DamagedFileError, FormatError
from pullback._cli.text import print_fields, print_table, size
from pullback._graph.types import TensorType
from pullback._storage.container import Format, kind_of_file
from pullback._storage.folder import Folder
from pullback.config._training import RESOLVED
from pullback.graph._program import operations
from pullback.nn._weight_files import WEIGHTS, WORKSPACE
from pullback.train._reporters.history import COUNTERS, chosen_names
from pullback.train._reporters.text import number, printable
from pullback.train._resume import store
from pullback.train._resume.frozen import FROZEN, is_frozen_file
from pullback.train._resume.parts import PART, files_in, is_part_file

_MOST_ROWS = 20
_PLAIN = Format("safetensors file", version=1, accepts_plain=True)


def inspect(
    path: Annotated[str, typer.Argument(help="A run folder or a file: a path or a URL.")],
    full: Annotated[
        bool, typer.Option("--full", help="List every epoch, tensor and op, however many.")
    ] = False,
    allow: Annotated[
        list[str] | None, typer.Option(help="A module whose Python ops a graph or plan may load.")
    ] = None,
) -> None:
    """Summarise a run folder, snapshot, graph, plan, workspace or file of weights.

    A file's checksum is verified, and nothing is changed.
    """
    if Folder(path).exists():
        return _run_folder(Folder(path), full)
    path = path.rstrip("/")
    if allow:
        sys.path.append(os.getcwd())
    match kind_of_file(path):
        case "graph":
            _graph(graph.load(path, allow=allow or ()), full)
        case "plan":
            _plan(plan.load(path, allow=allow or ()), full)
        case "snapshot":
            _snapshot(*store.FORMAT.load(path), full)
        case "workspace":
            _tensor_file(WORKSPACE, path, full)
        case FROZEN.kind:
            _tensor_file(FROZEN, path, full)
        case PART.kind:
            _tensor_file(PART, path, full)
        case WEIGHTS.kind:
            _tensor_file(WEIGHTS, path, full)
        case _:
            _tensor_file(_PLAIN, path, full)


def _run_folder(folder: Folder, full: bool) -> None:
    log, snapshots = folder.read("log.jsonl"), folder.names(store.SUBFOLDER)
    snapshots = [name for name in snapshots if not (is_frozen_file(name) or is_part_file(name))]
    if log is None and not snapshots:
        raise FormatError(
            f"{folder.url} is no run folder: it has no log.jsonl and no snapshots.",
            hint=f"It holds {printable(', '.join(folder.names())) or 'nothing':.300}.",
        )
    rows = rows_of(log or b"", f"{folder.url}/log.jsonl")
    print_fields(
        {
            "kind": "run folder",
            "files": ", ".join(folder.names()),
            "config": f"{folder.url}/{RESOLVED}" if RESOLVED in folder.names() else None,
            "snapshots": len(snapshots),
        }
    )
    if newest := (files := store.Store(folder)).newest():
        print_fields({"newest": files.url_of(newest.name), **_progress(newest.content)})
    header = [*COUNTERS, *chosen_names(rows, None)]
    cells = [[_cell(row, name) for name in header] for row in rows]
    print_table(header, _abridged(cells, full))


def rows_of(log: bytes, name: str) -> list[dict[str, Any]]:
    try:
        return [{**json.loads(line)} for line in log.splitlines() if line.strip()]
    except (TypeError, ValueError):
        raise DamagedFileError(f"{name} is damaged: a line is no JSON object.") from None


def _cell(row: Mapping[str, Any], name: str) -> str:
    """The log has null for a value that was not finite."""
    return "" if name not in row else "nan" if row[name] is None else number(row[name])


def _progress(content: Mapping[str, Any]) -> dict[str, Any]:
    fields = {"epoch": content["epoch"], "step": content["step"]}
    if "calls" not in content:  # A snapshot of chosen objects.
        return fields
    ends = zip(("epoch", "step"), content["calls"][-1][1], strict=True)
    goal = " or ".join(f"{name} {end}" for name, end in ends if end is not None)
    return fields | {"fit": f"{'ended' if content['finished'] else 'unfinished'} (goal: {goal})"}


def _snapshot(content: Mapping[str, Any], arrays: Mapping[str, Any], full: bool) -> None:
    objects = ", ".join(content["state"]["objects"])
    print_fields({"kind": "snapshot", **_progress(content), "objects": objects})
    if "frozen" in content:
        print_fields({"frozen weights": content["frozen"]["file"]})
    if parts := files_in(content.get("parts")):
        print_fields({"parts": ", ".join(parts)})
    _tensors(arrays, full)


def _tensor_file(format: Format, path: str, full: bool) -> None:
    content, arrays = format.load(path)
    print_fields({"kind": format.kind, "layout": content and content.get("layout")})
    _tensors(arrays, full)


def _graph(loaded: graph.Graph, full: bool) -> None:
    counts = collections.Counter(node.op.name for node in operations(loaded._program.body))
    print_fields(
        {
            "kind": "graph",
            "inputs": _listed(f"{name}: {type}" for name, type in loaded.inputs.items()),
            "outputs": _listed(f"{name}: {type}" for name, type in loaded.outputs.items()),
            "needs": _listed(loaded._conditions) or None,
            "ops": _listed(f"{count} {name}" for name, count in counts.most_common()),
        }
    )
    _tensors(loaded.weights, full)
    if full:
        print(f"\n{loaded}")


def _plan(job: plan.Plan, full: bool) -> None:
    weights = job._weights()
    reads = sorted(job.reads - weights.keys())
    print_fields({"kind": "plan", "reads": _listed(reads), "outputs": _listed(job.outputs)})
    _tensors(weights, full)
    print("", *map(printable, repr(job).split("\n")), sep="\n")


def _tensors(tensors: Mapping[str, Any], full: bool) -> None:
    """Summarise arrays or tensors."""
    count = sum(x.size for x in tensors.values())
    memory = size(sum(x.size * x.dtype.itemsize for x in tensors.values()))
    print_fields({"tensors": f"{len(tensors):,}, with {count:,} numbers in {memory}"})
    rows = [[name, str(TensorType(x.shape, x.dtype))] for name, x in sorted(tensors.items())]
    print_table(["name", "type"], _abridged(rows, full))


def _abridged(rows: Sequence[list[str]], full: bool) -> Sequence[list[str]]:
    if full or len(rows) <= _MOST_ROWS:
        return rows
    gap = ["..."] * len(rows[0])
    return [*rows[: _MOST_ROWS // 2], gap, *rows[-_MOST_ROWS // 2 :]]


def _listed(texts: Iterable[str]) -> str:
    return ", ".join(texts)
