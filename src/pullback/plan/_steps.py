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
    """Carries tensors between steps that run side by side. Each run starts with an empty one."""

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
    """Runs graphs, actions and other steps, in order or, if `parallel`, side by side.

    It does so once, or `repeat` times. `until` ends it early, or else repeats it without limit:
    the name of a value that is checked before each part, or a queue that it finds closed.
    `copies` runs that many of the whole step side by side. Each has a child workspace, in which
    "copy" is its number.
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
