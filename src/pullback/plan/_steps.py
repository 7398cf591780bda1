"""What a plan is made of. These only describe work, so one may be used in many runs at once."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._base.source import Source, here
from pullback._tensor.arguments import as_integer
from pullback.graph import Graph

MOST_NESTED, MOST_THREADS = 32, 256

Part: TypeAlias = "Graph | Step | Action"


class Queue:
    """Carries tensors between steps that run in parallel, so that a reader can work ahead.

    Each run starts with an empty queue, and a wait that can never end is an error. To read from
    files, make the reader a `PythonOp` that takes its position from the workspace.

    ```python
    batches = pb.plan.Queue(capacity=4)
    read = pb.graph.trace(lambda: {"next_x": pb.ones(2)})
    add = pb.graph.trace(lambda total, x: {"total": total + x.sum()}, 0.0, pb.ones(2))

    filling = pb.plan.Step([read, batches.put("next_x")], repeat=5)
    reader = pb.plan.Step([filling, batches.close()])
    adder = pb.plan.Step([batches.get("x"), add], until=batches)
    job = pb.plan.Plan([pb.plan.Step([reader, adder], parallel=True)])
    assert job.run(pb.plan.Workspace(total=0.0))["total"] == 10
    ```
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = as_integer(capacity, "A queue's capacity", least=1)

    def put(self, *names: str) -> "Action":
        """Return a part that adds these values as one item. It waits while the queue is full."""
        return Action("put", _checked(names), self, here())

    def get(self, *names: str) -> "Action":
        """Return a part that waits for the oldest item, and writes its values under these names."""
        return Action("get", _checked(names), self, here())

    def close(self) -> "Action":
        """Return a part after which nothing can be put. What is in the queue can still be got."""
        return Action("close", (), self, here())

    def __repr__(self) -> str:
        return f"Queue({self.capacity})"


@dataclasses.dataclass(frozen=True)
class Action:
    verb: Literal["put", "get", "close", "show"]
    names: tuple[str, ...]
    queue: Queue | None
    source: Source

    def __repr__(self) -> str:
        call = f"{self.verb}({', '.join(map(repr, self.names))})"
        return f"{self.queue}.{call}" if self.queue else call


def show(*names: str) -> Action:
    """Return a part that prints these values on one line."""
    return Action("show", _checked(names), None, here())


class Step:
    """Runs graphs, actions and other steps in order, or concurrently if `parallel` is set.

    Each concurrent branch is a thread with its own random generator, derived from the caller's. A
    seeded run is therefore repeatable, unless branches race for one name or one end of a queue. If
    a part fails, the others stop after their current graph, and the error names the lines of the op
    and of the step.

    Args:
        repeat: How often to run the parts. The default is once, or without limit under `until`.
        until: The name of a value that stops the step as soon as it is true. It is checked before
            each part, or before each round of parallel parts, and is false until it is written.
            Reset it before the step is entered again. It can also be a queue, which stops the step
            when a `get` finds it closed and empty, or a `put` finds it closed.
        copies: Run this many copies of the whole step concurrently. Each has a child workspace, in
            which "copy" is its number.
    """

    def __init__(
        self,
        parts: "Part | Sequence[Part]",
        *,
        repeat: int | None = None,
        until: str | Queue | None = None,
        parallel: bool = False,
        copies: int | None = None,
    ) -> None:
        self.parts = tuple(parts) if isinstance(parts, list | tuple) else (parts,)
        for part in self.parts:
            if not isinstance(part, Graph | Step | Action):
                raise ArgumentTypeError(
                    f"A step is made of graphs, steps and actions, not {part!r}.",
                    hint="Make a function into a graph with pb.graph.trace." * callable(part),
                )
        if not isinstance(until, str | Queue | None):
            raise ArgumentTypeError(f"`until` is a value's name or a queue, not {until!r}.")
        if not isinstance(parallel, bool):
            raise ArgumentTypeError(f"`parallel` is True or False, not {parallel!r}.")
        self.repeat = None if repeat is None else as_integer(repeat, "repeat", least=0)
        self.copies = None if copies is None else as_integer(copies, "copies", least=1)
        self.until, self.parallel, self._source = until, parallel, here()

        steps = [part for part in self.parts if isinstance(part, Step)]
        widths = [part._width if isinstance(part, Step) else 1 for part in self.parts]
        self._depth: int = 1 + max((step._depth for step in steps), default=0)
        self._width: int = (self.copies or 1) * (
            sum(widths) if parallel else max(widths, default=1)
        )
        if self._depth > MOST_NESTED:
            raise ArgumentError(f"Steps may nest {MOST_NESTED} deep.")
        if self._width > MOST_THREADS:
            raise ArgumentError(f"{MOST_THREADS} parts may run side by side, not {self._width}.")

    def _everything(self) -> Iterator["Part"]:
        """Yield this step and every part within it, in order."""
        yield self
        for part in self.parts:
            yield from part._everything() if isinstance(part, Step) else [part]

    def __repr__(self) -> str:
        names = ("repeat", "until", "parallel", "copies")
        values = {name: getattr(self, name) for name in names}
        options = [
            f", {name}={x!r}" for name, x in values.items() if x is not None and x is not False
        ]
        lines = [f"\n  {line}" for part in self.parts for line in f"{part!r},".splitlines()]
        return f"Step([{''.join(lines)}\n]{''.join(options)})"


def _checked(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ArgumentTypeError(f"Pass the names of one or more values, not {names}.")
    return names
