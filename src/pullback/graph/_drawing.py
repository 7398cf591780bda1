"""A program as a picture: DOT for Graphviz, and SVG that needs no other program."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.ops import foreign
from pullback.graph._program import Program, operations
from pullback.graph._text import role_of, settings_of, shown

MOST_BOXES = 400
_COLOURS = {
    "input": "#cfe8ff",
    "weight": "#ffe9b8",
    "ambient": "#ffe9b8",
    "op": "#f4f4f4",
    "output": "#d2f0d2",
}
_CHARACTER, _BOX_HEIGHT, _ROW_HEIGHT, _GAP, _LANE = 7, 36, 64, 16, 6  # In pixels.


class _Box(NamedTuple):
    title: str
    detail: str
    role: str
    inputs: Sequence[int]  # The boxes from which arrows come.
    bodies: Sequence[tuple[str, "list[_Box]"]] = ()


def dot_of(program: Program) -> str:
    lines = _dot_lines(_program_boxes(program), itertools.count())
    style = 'node [shape=box, style="rounded,filled", fontname="monospace", fontsize=10];'
    return "\n".join(["digraph {", style, *lines, "}", ""])


def svg_of(program: Program) -> str | None:
    """Draw the top level in rows, or nothing if it is too large to take in."""
    boxes = _program_boxes(program)
    if not 0 < len(boxes) <= MOST_BOXES:
        return None
    widths = [_CHARACTER * max(len(box.title), len(box.detail)) + _GAP for box in boxes]
    rows = _rows(boxes)
    lengths = [sum(widths[number] + _GAP for number in row) for row in rows]
    tops: dict[int, tuple[float, float]] = {}  # The middle of each box's upper edge.
    for level, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        left = (max(lengths) - length) / 2 + _GAP
        for number in row:
            tops[number] = left + widths[number] / 2, _GAP + level * _ROW_HEIGHT
            left += widths[number] + _GAP
    arrows, shapes = [], []
    lanes: list[float] = []  # Arrows that pass a row go round it. These are where lanes end.
    for number, box in enumerate(boxes):
        x, y = tops[number]
        for start, top in map(tops.__getitem__, box.inputs):
            bottom = top + _BOX_HEIGHT
            curve = f"M{start} {bottom}C{start} {y} {x} {bottom} {x} {y}"
            if y - top > _ROW_HEIGHT:
                lane = next((n for n, end in enumerate(lanes) if end < bottom), len(lanes))
                lanes[lane : lane + 1] = [y]
                side = max(lengths) + _GAP + lane * _LANE
                curve = f"M{start} {bottom}v{_LANE}H{side}V{y - 2 * _LANE}H{x}V{y}"
            arrows.append(f'<path d="{curve}m-3 -6l3 6l3 -6" fill="none" stroke="#888"/>')
        shapes.append(
            f'<rect x="{x - widths[number] / 2}" y="{y}" width="{widths[number]}" '
            f'height="{_BOX_HEIGHT}" rx="6" fill="{_COLOURS[box.role]}" stroke="#888"/>'
            f'<text x="{x}" y="{y + 15}">{html.escape(box.title)}</text>'
            f'<text x="{x}" y="{y + 29}" fill="#666">{html.escape(box.detail)}</text>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" '
        f'width="{max(lengths) + _GAP + len(lanes) * _LANE}" '
        f'height="{len(rows) * _ROW_HEIGHT}" font-family="monospace" font-size="11" '
        f'text-anchor="middle">{"".join(arrows + shapes)}</svg>'
    )


def _program_boxes(program: Program) -> list[_Box]:
    sources = [(shown(name), role_of(program, name)) for name in program.reads]
    sinks = [*map(shown, program.outputs), *(f"set {shown(name)}" for name in program.changes)]
    return _boxes(program.body, sources, sinks)


def _boxes(graph: Graph, sources: Sequence[tuple[str, str]], sinks: Sequence[str]) -> list[_Box]:
    boxes = [
        _Box(name, str(node.type), role, ())
        for node, (name, role) in zip(graph.parameters, sources, strict=True)
    ]
    places = {node: number for number, node in enumerate(graph.parameters)}

    def place(node: Node) -> int:
        return places[node.inputs[0] if node.op is ops.result else node]

    for node in operations(graph):
        places[node] = len(boxes)
        bodies = [(name, _body_boxes(x)) for name, x in node.attributes if isinstance(x, Graph)]
        types = node.result_types
        detail = str(types[0]) if len(types) == 1 else f"{len(types)} results"
        inputs = list(dict.fromkeys(map(place, node.inputs)))
        boxes.append(_Box(_title(node), detail, "op", inputs, bodies))
    for name, node in zip(sinks, graph.outputs, strict=True):
        boxes.append(_Box(name, str(node.type), "output", [place(node)]))
    return boxes


def _body_boxes(body: Graph) -> list[_Box]:
    sources = [(f"operand {number}", "input") for number in range(len(body.parameters))]
    return _boxes(body, sources, [f"result {number}" for number in range(len(body.outputs))])


def _title(node: Node) -> str:
    if node.op is foreign.named:
        return f'"{shown(node["name"])}"'
    if node.op is foreign.python:
        return shown(repr(node["foreign"]))
    return settings_of(node)[0] if node.op is ops.constant else node.op.name


def _rows(boxes: list[_Box]) -> list[list[int]]:
    """Put each box below its inputs, and one without inputs just above its first reader."""
    levels: list[int] = []
    for box in boxes:
        levels.append(max((levels[number] + 1 for number in box.inputs), default=0))
    for number, box in enumerate(boxes):
        if not box.inputs:
            below = [levels[n] for n, reader in enumerate(boxes) if number in reader.inputs]
            levels[number] = min(below, default=1) - 1
    return [
        [number for number in reversed(range(len(boxes))) if levels[number] == level]
        for level in range(max(levels) + 1)
    ]


def _dot_lines(boxes: list[_Box], counter: Iterator[int]) -> Iterator[str]:
    """The first name that this takes from `counter` is that of the first box."""
    names = [f"n{next(counter)}" for _ in boxes]
    for name, box in zip(names, boxes, strict=True):
        label = f"{_escaped(box.title)}\\n{_escaped(box.detail)}"
        yield f'{name} [label="{label}", fillcolor="{_COLOURS[box.role]}"];'
        yield from (f"{names[number]} -> {name};" for number in box.inputs)
        for title, inner in box.bodies:
            cluster = next(counter)
            yield f'subgraph cluster_{cluster} {{ label="{_escaped(title)}";'
            yield from _dot_lines(inner, counter)
            yield "}"
            if inner:
                yield f"{name} -> n{cluster + 1} [style=dashed, arrowhead=none];"


def _escaped(text: str) -> str:
    """Graphviz reads backslashes and HTML's entities even inside quotes."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
