"""A stage of reductions over the ranks, whose values stay on their device.

It is apart from the step's other executables, for when those differ between the ranks.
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


def purpose_of(node: Node, device: str) -> str:
    return f"{meetings.plan(node['kind'], node.result_types[1:])[0]} on {device}"


def run(graph: Graph, device: str, inputs: Sequence[Value], has_met: bool) -> list[Value]:
    """`has_met` says that the ranks have already held the meeting for the first reduction."""

    def reduce(node: Node, arrays: list[Any]) -> list[Any]:
        nonlocal has_met
        token, *values = arrays
        if _cluster.size == 1:
            return arrays
        kind, types = node["kind"], node.result_types[1:]
        if not has_met:
            meetings.gather(purpose_of(node, device))
        has_met = False
        pack, unpack = _packing(kind, types)
        flat = [meetings.link().on_device(kind, x) if len(x) else x for x in pack(values)]
        return [token, *unpack(flat)]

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
