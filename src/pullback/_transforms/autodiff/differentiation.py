"""Differentiating with respect to a tree in place, however the code reaches its parameters."""

import operator
from collections.abc import Callable
from typing import Any, Self

from pullback._base import trees
from pullback._base.errors import warn
from pullback._base.tracebacks import with_short_tracebacks
from pullback._graph.node import Node
from pullback._runtime.context import context
from pullback._tensor.applying import beside
from pullback._tensor.creation import zeros
from pullback._tensor.leaves import map_leaves
from pullback._tensor.sparse import sparse_tables
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.lookups import as_sparse
from pullback._transforms.autodiff.structs import parameters_in, parameters_of, varying_readers
from pullback._transforms.autodiff.tangent import cotangents_in, tangent_of
from pullback._transforms.autodiff.tape import Tape
from pullback._transforms.autodiff.unreached import Unreached


class Differentiation:
    """Its `tape` records how the values made in the block depend on the tree's `parameters`."""

    def __init__(self, tree: Any, find: Callable[[Any], dict[str, Tensor]] = parameters_of) -> None:
        self.tape, self.tree, self.parameters = Tape(), tree, find(tree)

    def __enter__(self) -> Self:
        watch = self.tape.watch
        self._watched = [(x, x._node, watch(x)) for x in self.parameters.values()]
        for tensor, _, node in self._watched:
            tensor._node = node
        self._outer, context.tapes = context.tapes, (*context.tapes, self.tape)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        context.tapes = self._outer
        for tensor, original, node in self._watched:
            if tensor._node is node:
                tensor._node = original

    def pullback_of(self, value: Any) -> Callable[..., Any]:
        """Return the pullback of a value that the tape has recorded, and that will not change."""
        tape, tree, parameters = self.tape, self.tree, self.parameters
        inputs = {tensor: node for tensor, _, node in self._watched}
        # A tensor that has taken a parameter's place gets its gradient, if the value depends on it.
        successors: dict[Tensor, Node] = {}
        tables = sparse_tables(flat := trees.flatten(tree, varying_readers))
        for path, x in parameters_in(flat).items():
            if x not in inputs:
                if x._node in tape.adopted:
                    inputs[x] = x._node
                elif path in parameters and inputs[parameters[path]].type == x._node.type:
                    successors[x] = inputs[parameters[path]]

        @with_short_tracebacks
        def pullback(seed: Any, may_be_zero: bool = False, is_dense: bool = False) -> Any:
            found = tape.backward([(x._node, dx) for x, dx in cotangents_in(value, seed)])
            if inputs and not may_be_zero and not any(node in found for node in inputs.values()):
                warn("This value does not depend on the arguments, so its gradient is zero.")
            gradients: dict[int, Any] = {
                id(x): beside(found[node], x)
                if node in found
                else Unreached(beside(zeros(node.shape, dtype=node.dtype), x))
                for x, node in inputs.items()
            }
            # Another transform expects a tensor in each place.
            is_dense = is_dense or bool(context.tapes or (context.trace and context.trace.subject))
            if tables and not is_dense:
                for x in filter(tables.__contains__, inputs):
                    gradients[id(x)] = as_sparse(found.get(inputs[x]), inputs[x])
            for x, node in successors.items():
                if node in found:
                    gradients[id(x)] = beside(+found[node], x)
            return tangent_of(tree, gradients, at=inputs | successors)

        return pullback


def copy_of(value: Any) -> Any:
    """Return a copy that stays as it is, whatever the caller does with the value."""
    return map_leaves(operator.pos, value)
