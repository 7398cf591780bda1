"""The warning for a line that keeps causing compilations."""

from collections.abc import Iterator

from pullback._base.errors import warn
from pullback._base.source import Source, here
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Op
from pullback._graph.types import TensorType
from pullback._runtime.context import context

_Step = tuple[Op, TensorType, object, Source]
_Steps = list[_Step]


def count_compilation(graph: Graph) -> None:
    place = str(here())  # One line's offsets change as Python specialises its bytecode.
    steps: _Steps = list(_steps(graph))
    count, previous = context.compilations.get(place, (0, []))
    context.compilations[place] = count + 1, steps
    if count + 1 == context.too_many_programs:
        warn(
            f"This line has compiled {count + 1} programs. Last, {_difference(previous, steps)}. "
            "Keep shapes to a few sizes, as Loader(collate=data.pad(multiple=32)) does, and pass a "
            "changing index as a tensor."
        )


def _steps(graph: Graph) -> Iterator[_Step]:
    for node in graph.nodes:
        if node.op is ops.call:
            yield from _steps(node["graph"])
        elif node.op is not ops.result:
            yield node.op, node.type, node.attributes, node.source


def _difference(previous: _Steps, steps: _Steps) -> str:
    for (old_op, old_type, old, _), (op, type, new, source) in zip(previous, steps, strict=False):
        if op is not old_op:
            return f"{old_op.name} gave way to {op.name} at {source}"
        if type != old_type:
            return f"a value changed from {old_type} to {type} at {source}"
        if new != old:
            return f"the {op.name} at {source} changed"
    if len(previous) != len(steps):
        return f"the number of ops changed from {len(previous)} to {len(steps)}"
    return "an input's shape changed, or which results were kept"
