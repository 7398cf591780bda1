"""The calls that our recurrent layers label, as ONNX's RNN, GRU and LSTM."""

from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.ops.control import Label
from pullback._graph.types import float16, float32, int32, int64
from pullback.onnx._export.builder import Builder, Permuted, Value, is_empty
from pullback.onnx._export.rules.control import inlined
from pullback.onnx._export.table import EXPANSIONS, RULES

# Which of our gates each of ONNX's is.
_GATES = {"rnn": [0], "gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}


@EXPANSIONS.of(ops.call)
def _unless_a_layer(*inputs: Node, graph: Graph, label: Label | None = None) -> list[Node] | None:
    if label and label[0] in _GATES and not is_empty(graph.outputs[0].shape):
        dtypes = {x.dtype for x in (*inputs, *graph.outputs)} - {int64}
        if dtypes in ({float16}, {float32}):
            return None
    return inlined(*inputs, graph=graph)


@RULES.of(ops.call)
def _layer(
    builder: Builder, x: Value, *operands: Value, graph: Graph, label: Label
) -> list[str | Permuted]:
    kind, details = label[0], dict(label[1])
    count, parts = 4 if details["bias"] else 2, 2 if kind == "lstm" else 1
    weights, starts = operands[:count], operands[count : count + parts]
    width, front = int(starts[0].shape[-1]), builder.integers([0])
    order = builder.constant(
        np.add.outer(width * np.array(_GATES[kind]), range(width)).ravel(), int64
    )
    held = [builder("Gather", builder.laid(w, range(w.rank)[::-1]), order) for w in weights]
    held[2:] = [builder("Concat", *held[2:], axis=0)] if details["bias"] else []
    inputs = [builder("Unsqueeze", each, front) for each in held] + [""] * (not details["bias"])
    lengths = operands[count + parts] if details["lengths"] else None
    inputs.append(builder.cast(lengths.name, int32) if lengths else "")
    inputs += ["" if start.number == 0 else builder("Unsqueeze", start, front) for start in starts]
    settings: dict[str, Any] = {"linear_before_reset": 1} if kind == "gru" else {}
    if kind == "rnn":
        settings["activations"] = [str(details["nonlinearity"]).capitalize()]
    outputs, *states = builder.several(
        kind.upper(),
        1 + parts,
        builder.laid(x, (1, 0, 2)),
        *inputs,
        direction="reverse" if details["reverse"] else "forward",
        hidden_size=width,
        **settings,
    )
    states = [builder("Squeeze", state, front) for state in states]
    if lengths:  # An empty sequence keeps its first state, where a runtime may give zeros.
        has_none = builder(
            "Equal", builder("Unsqueeze", lengths, builder.integers([1])), builder.integer(0)
        )
        states = [builder("Where", has_none, *pair) for pair in zip(starts, states, strict=True)]
    return [Permuted(builder("Squeeze", outputs, builder.integers([1])), (1, 0, 2)), *states]
