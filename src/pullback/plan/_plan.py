"""A plan, and its file."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError, warn
from pullback._base.source import attributed_to
from pullback._runtime.context import context
from pullback._storage.container import Format, Location
from pullback._tensor.tensor import Tensor
from pullback.graph import Graph
from pullback.graph._attributes import Invalid, item
from pullback.graph._graph import merged
from pullback.graph._program import AMBIENT
from pullback.graph._reader import ProgramReader
from pullback.graph._writer import ProgramWriter
from pullback.plan import _running
from pullback.plan._steps import Action, Part, Queue, Step, show
from pullback.plan._workspace import MissingNameError, Workspace

FORMAT = Format("plan", version=2)


class Plan:
    """Steps that run in order. Their graphs read and write a workspace by name."""

    def __init__(self, steps: "Part | Sequence[Part]") -> None:
        self._root = Step(steps)
        parts = list(dict.fromkeys(self._root._everything()))
        self._graphs = [part for part in parts if isinstance(part, Graph)]
        self._steps = [part for part in parts if isinstance(part, Step)]
        self._actions = [part for part in parts if isinstance(part, Action)]
        self._weights()
        self._require_agreeing_queues()
        self._warn_of_two_names()

    @property
    def reads(self) -> set[str]:
        """The names that any part of the plan reads."""
        names = {name for graph in self._graphs for name in graph._program.reads}
        names |= {name for x in self._actions if x.verb != "get" for name in x.names}
        names |= {step.until for step in self._steps if isinstance(step.until, str)}
        return names - set(AMBIENT)

    @property
    def outputs(self) -> list[str]:
        """The names that the plan's graphs return."""
        return list(dict.fromkeys(name for x in self._graphs for name in x._program.outputs))

    def run(self, workspace: Workspace | None = None) -> Workspace:
        """Run the plan on a workspace, and return that workspace.

        It is first given each of the graphs' weights that it lacks. The graphs never change.
        """
        workspace = Workspace() if workspace is None else workspace
        if not isinstance(workspace, Workspace):
            raise ArgumentTypeError(f"A plan runs on a Workspace, not {type(workspace).__name__}.")
        if context.trace is not None:
            context.trace.refuse("runs a plan")
        weights = self._weights()
        known = {*workspace, *weights, *self.outputs}
        known |= {name for x in self._actions if x.verb == "get" for name in x.names}
        known |= {"copy" for step in self._steps if step.copies}
        if missing := sorted(self.reads - known):
            raise MissingNameError(
                f"The plan reads {', '.join(map(repr, missing))}, which no step writes and the "
                "workspace does not hold.",
                hint=f"Give it a value, as in {missing[0]}=0.1.",
            )
        with context.changed(trace=None, tapes=()):
            workspace.update({name: x for name, x in weights.items() if name not in workspace})
            _running.run(self._root, workspace)
        return workspace

    def save(self, path: Location) -> None:
        """Write one file, to a path or an fsspec URL. The same plan gives the same bytes."""
        self._weights()
        writer = ProgramWriter()
        programs = {graph: writer.add(graph._program, graph.weights) for graph in self._graphs}
        queues: dict[Queue, int] = {}

        def number(queue: Queue | None) -> int | None:
            return None if queue is None else queues.setdefault(queue, len(queues))

        def encoded(part: Part) -> dict[str, Any]:
            if isinstance(part, Graph):
                return {"program": programs[part]}
            if isinstance(part, Action):
                place = writer.place(part.source)
                return {
                    "action": part.verb,
                    "names": part.names,
                    "queue": number(part.queue),
                    "place": place,
                }
            return {
                "parts": list(map(encoded, part.parts)),
                "repeat": part.repeat,
                "until": number(part.until) if isinstance(part.until, Queue) else part.until,
                "parallel": part.parallel,
                "copies": part.copies,
                "place": writer.place(part._source),
            }

        step = encoded(self._root)
        writer.save(FORMAT, path, step=step, queues=[x.capacity for x in queues])

    def __repr__(self) -> str:
        return f"Plan{repr(self._root).removeprefix('Step')}"

    def _weights(self) -> dict[str, Tensor]:
        return merged([graph.weights for graph in self._graphs])

    def _require_agreeing_queues(self) -> None:
        counts: dict[Queue | None, int] = {}
        for action in self._actions:
            count = len(action.names)
            if action.verb in ("put", "get") and counts.setdefault(action.queue, count) != count:
                raise ArgumentError(
                    f"{action} has {count} values, but this queue's items have "
                    f"{counts[action.queue]}.",
                    source=action.source,
                )
        for step in self._steps:
            if isinstance(step.until, Queue) and not any(
                isinstance(part, Action) and part.queue is step.until and part.names
                for part in step._everything()
            ):
                raise ArgumentError(
                    "This step ends with a queue that it neither puts to nor gets from.",
                    source=step._source,
                )

    def _warn_of_two_names(self) -> None:
        """One model traced under two names would be trained under one and used under the other."""
        names = collections.defaultdict[Any, set[str]](set)
        for graph in self._graphs:
            for name, tensor in graph.weights.items():
                names[tensor._node].add(name)
        for graph in self._graphs:
            for name in graph.weights.keys() & set(graph._program.changes):
                if others := names[graph.weights[name]._node] - graph.weights.keys():
                    return warn(
                        f"One graph changes {name!r}, and another holds the same tensor as "
                        f"{min(others)!r}, which will not change. Rename it to share the two."
                    )


def load(path: Location, *, allow: Collection[str] = ()) -> Plan:
    """Read a saved plan. It runs no code, except Python ops from the modules in `allow`."""
    with ProgramReader.opened(FORMAT, path, allow) as (reader, content):
        graphs = [Graph(program, reader.weights(weights)) for program, weights in reader.programs]
        queues = [Queue(capacity) for capacity in content["queues"]]

        def decoded(data: Any) -> Any:
            if "program" in data:
                return item(graphs, data["program"], "graph")
            with attributed_to(item(reader.places, data["place"], "place")):
                match data:
                    case {"action": "show", "names": list(names)}:
                        return show(*names)
                    case {"action": "put" | "get" | "close" as verb, "names": list(names)}:
                        return getattr(item(queues, data["queue"], "queue"), verb)(*names)
                    case {"parts": list(parts), "until": until}:
                        options = {name: data[name] for name in ("repeat", "parallel", "copies")}
                        if isinstance(until, int):
                            until = item(queues, until, "queue")
                        return Step(list(map(decoded, parts)), until=until, **options)
            raise Invalid("a step is malformed")

        root = decoded(content["step"])
        with attributed_to(root._source):
            return Plan(root.parts)
