"""A data-parallel step as one executable, with its reductions over the ranks inside.

Each rank has the graph of its own part of the batch. If those are all the same, they are one
program, and XLA can overlap the exchange of gradients with the backward pass.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from pullback._backends.xla import collectives, hardware, lowering
from pullback._backends.xla.joint import Joint
from pullback._cluster import meetings
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.ops import collective
from pullback._graph.types import TensorType, boolean

_FLAG = TensorType((1,), boolean)


class Fused(Joint):
    def __init__(self, graph: Graph, device: str, successors: Mapping[int, int]) -> None:
        super().__init__(graph, device, successors)
        first = next(node for node in graph.nodes if node.op is collective.all_reduce)
        self._purpose = collectives.purpose_of(first, device)
        inputs = [self._stacked(type) for type in (*(x.type for x in graph.parameters), _FLAG)]
        outputs = [self._stacked(self.types[position]).sharding for position in self.order]
        function = jax.shard_map(
            self._function,
            mesh=self.mesh,
            in_specs=tuple(x.sharding.spec for x in inputs),
            out_specs=[x.spec for x in outputs],
            check_vma=False,
        )
        self.lower(function, inputs, outputs)
        self._true = jax.device_put(np.ones(*_FLAG), hardware.named(device))

    def is_common(self) -> bool:
        """Hold the first reduction's meeting, and say whether all ranks have brought this."""
        digests = meetings.gather(self._purpose, self.digest.encode())
        if is_common := len(set(digests)) == 1:
            self.compile()
        return is_common

    def _stacked(self, type: TensorType) -> jax.ShapeDtypeStruct:
        """The ranks' values are joined along their first axis. Scalars have none."""
        spec, shape = jax.P(), type.shape
        if shape and type.size:
            spec, shape = jax.P(hardware.RANKS), (self.mesh.size * shape[0], *shape[1:])
        return jax.ShapeDtypeStruct(shape, type.dtype, sharding=NamedSharding(self.mesh, spec))

    def _run(self, *parts: Any) -> list[jax.Array]:
        return super()._run(*parts, self._true)

    def _function(self, *arguments: jax.Array) -> list[jax.Array]:
        # XLA takes a scalar to be equal on all ranks, and would sum it by a multiplication.
        *given, true = arguments
        inputs = [x if x.ndim else jnp.where(true[0], x, jnp.zeros_like(x)) for x in given]

        def lowered(node: Node, operands: list[Any]) -> Any:
            if node.op is not collective.all_reduce:
                return lowering.lowered(node, operands)
            (token, *values), reduce = operands, meetings.link().COLLECTIVES[node["kind"]]
            return [token, *(reduce(x, hardware.RANKS) if x.size else x for x in values)]

        outputs = self.graph.evaluate(inputs, lowered)
        return [outputs[position] for position in self.order]
