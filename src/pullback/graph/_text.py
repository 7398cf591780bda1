"""A program as text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.sizes import Span, same
from pullback._graph.types import TensorType
from pullback.graph._program import AMBIENT, Program, numbered, operations


def text_of(program: Program) -> str:
    names = _names(program.body, program.reads)
    declared = {
        name: f"{names[node]}: {node.type}"
        for name, node in zip(program.reads, program.body.parameters, strict=True)
    }
    lines = [f"graph({', '.join(declared[name] for name in program.inputs)}):"]
    lines += [f"  needs {condition}" for condition in program.conditions]
    lines += [f"  weight {declared[name]}" for name in program.weights]
    lines += _statements(program.body, names, 1)
    outputs, changes = program.named([names[node] for node in program.body.outputs])
    lines += [f"  set {shown(name)} = {value}" for name, value in changes.items()]
    returned = ", ".join(f"{shown(name)}={value}" for name, value in outputs.items())
    return "\n".join([*lines, f"  return {returned}".rstrip()])


def _names(graph: Graph, parameters: Sequence[str] = (), letter: str = "v") -> dict[Node, str]:
    names = {node: f"{letter}{number}" for node, number in numbered(graph).items()}
    names |= {node: settings_of(node)[0] for node in graph.nodes if _is_literal(node)}
    for node, name in zip(graph.parameters, parameters, strict=False):
        names[node] = repr(name) if re.fullmatch(r"v?[\d.]+", name) else shown(name)
    return names


def shown(name: str) -> str:
    """A name may come from a file, so it must not hold a terminal's control codes."""
    return name if name.isprintable() and name else repr(name)


def role_of(program: Program, name: str) -> str:
    return "input" if name in program.inputs else "ambient" if name in AMBIENT else "weight"


def settings_of(node: Node) -> list[str]:
    """Describe the attributes that neither the node's type nor a body shows."""
    if node.op is ops.constant:
        return [str(np.frombuffer(node["bits"], node.dtype)[0])]
    implied = ("shape", node.shape), ("types", node.result_types)
    return [
        f"{name}={_brief(value)}"
        for name, value in node.attributes
        if not isinstance(value, Graph) and not any(same((name, value), x) for x in implied)
    ]


def _statements(graph: Graph, names: dict[Node, str], depth: int) -> list[str]:
    lines, indent, letter, numbers = [], "  " * (2 * depth - 1), _letter(depth), numbered(graph)
    for node in operations(graph):
        if _is_literal(node):
            continue
        results = ", ".join(
            f"{letter}{number}: {type}"
            for number, type in enumerate(node.result_types, numbers[node])
        )
        arguments = ", ".join([names[operand] for operand in node.inputs] + settings_of(node))
        lines.append(f"{indent}{results} = {node.op.name}({arguments})")
        for name, body in node.attributes:
            if isinstance(body, Graph):
                inner = _names(body, letter=_letter(depth + 1))
                parameters = ", ".join(f"{inner[each]}: {each.type}" for each in body.parameters)
                lines.append(f"{indent}  {name}({parameters}):")
                lines += _statements(body, inner, depth + 1)
                lines.append(f"{indent}    return {', '.join(inner[x] for x in body.outputs)}")
    return lines


def _is_literal(node: Node) -> bool:
    return node.op is ops.constant and not node.shape


def _letter(depth: int) -> str:
    """Each level of nesting names its values with a letter of its own."""
    return "vwxyz"[(depth - 1) % 5]


def _brief(value: Any) -> str:
    if isinstance(value, range | Span):
        return f"{value.start}:{value.stop}" + ("" if same(value.step, 1) else f":{value.step}")
    if type(value) is tuple:
        return f"({', '.join(map(_brief, value))}{',' * (len(value) == 1)})"
    return str(value) if isinstance(value, np.dtype | TensorType) else repr(value)
