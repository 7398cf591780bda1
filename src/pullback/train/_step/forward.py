"""A forward pass whose Python has run, as the argument of the rest of its step."""

import itertools
from collections.abc import Hashable
from typing import Any

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.types import uint64
from pullback._runtime.context import context
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.differentiation import Differentiation
from pullback.train._step.dependence import Dependence

_MOST_STRUCTURES = 64
_unique = itertools.count().__next__


class Forward:
    """The loss's terms, the gradient and the update follow from its structure. So they can be
    replayed even if the model's Python cannot, with its nodes among their operands.
    """

    def __init__(
        self, differentiation: Differentiation, dependence: Dependence, loss: Tensor, given: Any
    ) -> None:
        """`given` holds the other tensors that the rest of the step is handed."""
        self.differentiation, self.dependence, self.loss = differentiation, dependence, loss
        self._given = [loss, *[x for each in given for x in leaves(each).values()]]
        self._numbers: dict[Node, int] = {}
        self._structure: int | None = None

    def is_among(self, structures: dict[Hashable, int]) -> bool:
        """Add its structure to some. If it was there already, a recording may serve."""
        if context.trace is not None or context.eager or (key := self._key()) is None:
            return False
        if len(structures) > _MOST_STRUCTURES:
            structures.clear()
        self._structure = structures.setdefault(key, new := _unique())
        return self._structure != new

    def _guarded(self) -> dict[str, Any]:
        parameters = self.differentiation.parameters
        return {"structure": self._structure, "loss": self.loss, "parameters": parameters}

    def _nodes(self) -> list[Node]:
        """Return the nodes that a replay may take, in the order that the structure gives them."""
        return list(self._numbers)

    def _release(self) -> None:
        """Let go of the old weights, which a replay is about to overwrite."""
        for part in (self.differentiation, self.dependence, self):
            vars(part).clear()

    def _key(self) -> Hashable:
        dependence, tape, numbers = self.dependence, self.differentiation.tape, self._numbers
        if tape.adopted or not tape.is_regular():
            return None
        key: list[Any] = [dependence.samples, dependence.target_rows]
        add = key.append
        for node, inputs, results in dependence.log:
            if type(node) is not Node:
                add(node)
            elif results[0].value is not None or _is_placeholder(node):
                # Python may divide by a value that it has read, and a trace does not repeat.
                return None
            else:
                add(node.form or (node.op, node.attributes, node.device, node.source[:2]))
            for x in inputs:
                if x in numbers:
                    add(numbers[x])
                    continue
                numbers[x] = len(numbers)
                add(x.type)
                if not x.type.shape and x.type.dtype != uint64 and not _is_identity(node):
                    key += _number_in(x), x.serial > dependence.start
            for x in results:
                numbers[x] = len(numbers)
        add(tuple([numbers.get(tensor._node) for tensor in self._given]))
        return tuple(key)


def _is_placeholder(node: Node) -> bool:
    return node.op is ops.identity and node.form is None


def _is_identity(node: Any) -> bool:
    return type(node) is Node and node.op is ops.identity


def _number_in(scalar: Node) -> Hashable:
    """A loss is split by the numbers that divide it."""
    is_data = scalar.op is ops.parameter and scalar.value is not None
    return scalar.value.view().tobytes() if is_data else (scalar.op, scalar.attributes)
