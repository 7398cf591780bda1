"""A stage of reductions over the ranks, whose values stay on their device.

It is apart from the step's other executables, which differ between ranks when their batches do.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pullback import _cluster
from pullback._backends.buffer import Value
from pullback._backends.xla import settings
from pullback._backends.xla.memory import DeviceBuffer, on
from pullback._cluster import meetings
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.passes import selecting
from pullback._graph.types import TensorType


def run(graph: Graph, device: str, inputs: Sequence[Value]) -> list[Value]:
    def reduce(node: Node, arrays: list[Any]) -> list[Any]:
        turn, *values = arrays
        if _cluster.size == 1:
            return arrays
        kind, types = node["kind"], node.result_types[1:]
        meetings.gather(f"{meetings.plan(kind, types)[0]} on {device}")
        pack, unpack = _packing(kind, types)
        flat = [meetings.link().on_device(kind, x) if len(x) else x for x in pack(values)]
        return [turn, *unpack(flat)]

    arrays = [x.array for x in on(device, inputs)]
    with settings.wide_types():
        results = graph.evaluate(arrays, selecting(reduce))
    pairs = zip(graph.outputs, results, strict=True)
    return [DeviceBuffer(node.type, device, array) for node, array in pairs]


@functools.lru_cache(maxsize=256)
def _packing(kind: str, types: tuple[TensorType, ...]) -> tuple[Any, Any]:
    buckets = meetings.plan(kind, types)[1]
    return (
        jax.jit(functools.partial(meetings.packed, jnp, buckets=buckets)),
        jax.jit(functools.partial(meetings.unpacked, buckets=buckets, types=types)),
    )
