"""A graph as one executable that XLA splits over all ranks, with its collectives inside.

Every rank has the graph of the whole batch. It hands over, and gets back, only its own parts.
"""

import weakref
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from pullback._backends.buffer import Value
from pullback._backends.lazy_buffer import LazyBuffer
from pullback._backends.sharded import BatchField, Partition, Sharded
from pullback._backends.xla import hardware, lowering, memory, tensor_cores
from pullback._backends.xla.executable import Launch
from pullback._backends.xla.joint import Joint
from pullback._cluster import meetings
from pullback._cluster.errors import RankError
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.types import HALVES

# Values on the device that are known to be the same on all ranks, and so need not be read.
_common: weakref.WeakSet[Value] = weakref.WeakSet()


class Partitioned(Joint):
    """`rows` are the positions of the inputs that have a batch's samples on their first axis."""

    def __init__(
        self, graph: Graph, device: str, successors: Mapping[int, int], rows: Collection[int]
    ) -> None:
        super().__init__(graph, device, successors)
        graph, count = self.graph, self.mesh.size
        self._rows = rows
        self._inputs = [
            _by_rows(node, count) if position in rows else Partition.of(node.type, count)
            for position, node in enumerate(graph.parameters)
        ]
        self._outputs = [Partition.of(node.type, count) for node in graph.outputs]
        self.types = [
            partition.part_type if partition else type
            for type, partition in zip(self.types, self._outputs, strict=True)
        ]
        self.lower(
            self._function,
            list(map(self._typed, graph.parameters, self._inputs)),
            [self._sharding(self._outputs[position]) for position in self.order],
        )

    def __call__(self, inputs: Sequence[Value]) -> Any:
        serials = sum(x.serial for x in inputs if isinstance(x, Sharded))
        purpose = f"{meetings.SHARDED} program {self.digest}, on tensors {serials}"
        _require_common(purpose, [x for x in inputs if not isinstance(x, Sharded)])
        self.compile()
        return _PartitionedLaunch(
            Launch(self, list(map(self._part, inputs, self._inputs))), self._outputs
        )

    def _part(self, value: Value, partition: Partition | None) -> Value:
        if isinstance(value, Sharded):
            return value.part  # type: ignore[no-any-return]
        if partition is None:
            return value
        if (key := f"part {partition.axis} on {self.device}") not in value.copies:
            (value.copies[key],) = memory.copied([partition.own_part(value)], self.device)
        return value.copies[key]

    def _typed(self, node: Node, partition: Partition | None) -> jax.ShapeDtypeStruct:
        type = partition.padded_type if partition else node.type
        return jax.ShapeDtypeStruct(*type, sharding=self._sharding(partition))

    def _sharding(self, partition: Partition | None) -> NamedSharding:
        spec = jax.P(*[None] * partition.axis, hardware.RANKS) if partition else jax.P()
        return NamedSharding(self.mesh, spec)

    def _function(self, *padded: jax.Array) -> list[jax.Array]:
        graph, whole = self.graph, self._sharding(None)
        by_rows = NamedSharding(self.mesh, jax.P(hardware.RANKS))
        inputs = [
            lax.slice(x, [0] * x.ndim, node.shape)
            for x, node in zip(padded, graph.parameters, strict=True)
        ]
        for position in self._rows:
            inputs[position] = lax.with_sharding_constraint(inputs[position], by_rows)
        of_batch = _of_batch(graph, self._rows)

        def lowered(node: Node, operands: list[Any]) -> Any:
            for n, operand in enumerate(node.inputs):
                if operand not in of_batch and _takes_whole(node, operand, node in of_batch):
                    operands[n] = lax.with_sharding_constraint(operands[n], whole)
            value = lowering.lowered(node, operands)
            if node not in of_batch and _rounds_a_weight(node):  # Half as much is then gathered.
                own = self._sharding(Partition.of(node.type, self.mesh.size))
                return lax.with_sharding_constraint(value, own)
            return value

        outputs = graph.evaluate(inputs, lowered)
        return [_padded(outputs[n], self._outputs[n]) for n in self.order]


class _PartitionedLaunch:
    """A launch on this rank's parts."""

    def __init__(self, launch: Launch, partitions: list[Partition | None]) -> None:
        self._launch = launch
        _common.update(x for x, cut in zip(launch.outputs, partitions, strict=True) if not cut)
        self.outputs = [
            Sharded(partition, x) if partition else x
            for x, partition in zip(launch.outputs, partitions, strict=True)
        ]

    def __call__(self) -> None:
        self._launch()


def _require_common(purpose: str, values: list[Value]) -> None:
    """Meet the other ranks. XLA takes their inputs to be one, and would mix any that differ."""
    own = np.array(list(map(_checksum, values)), np.uint32)
    every = np.array([np.frombuffer(x, np.uint32) for x in meetings.gather(purpose, own.tobytes())])
    for position in np.flatnonzero(((every != 0) & (every != every.max(0))).any(0)):
        raise RankError(
            "All ranks must give a sharded model the same inputs, but a "
            f"{values[position].type} differs between them.",
            hint="Outside of a learner, a Loader gives each rank its own part of a batch. "
            "Use learner.predict or learner.evaluate, or a Loader with shard=False.",
        )
    _common.update(x for x in values if isinstance(x, memory.DeviceBuffer))


def _checksum(value: Value) -> int:
    """It is 0 for what the learner has made equal, or a sharded program has."""
    if isinstance(value, BatchField | LazyBuffer) or value in _common:
        return 0
    return zlib.crc32(value.view().tobytes()) or 1


def _by_rows(node: Node, count: int) -> Partition | None:
    """A batch that does not divide evenly arrives whole, and is split inside the program."""
    return None if node.shape[0] % count else Partition(node.type, 0, count)


def _padded(x: jax.Array, partition: Partition | None) -> jax.Array:
    if partition is None or x.shape == (shape := partition.padded_type.shape):
        return x
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def _of_batch(graph: Graph, rows: Collection[int]) -> set[Node]:
    """Return the nodes that depend on the batch."""
    found = {graph.parameters[position] for position in rows}
    for node in graph.nodes:
        sources: Sequence[Node] = node.inputs
        if node.op is ops.result and sources[0].op is ops.opaque:
            sources = [sources[0].inputs[node["index"]]]
        if not found.isdisjoint(sources):
            found.add(node)
    return found


def _rounds_a_weight(node: Node) -> bool:
    is_rounding = node.op is ops.convert and node.dtype in HALVES
    return is_rounding and node.inputs[0].op in (ops.parameter, ops.result)


def _takes_whole(node: Node, weight: Node, is_of_batch: bool) -> bool:
    """Whether to gather a weight for a node. Left alone, XLA may move the activations instead."""
    if node.op.has_several_results or node.op is ops.result or not weight.shape:
        return False
    if Partition.of(weight.type, 1) is None:
        return False
    if node.op is ops.broadcast:
        return True
    is_applied = node.op in tensor_cores.PRODUCTS or node.op is ops.gather
    return is_of_batch and (is_applied or weight.type.size < node.type.size)
