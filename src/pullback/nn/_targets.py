"""Labels by which a loss says, in its graph, what its targets mean. Metrics look for them."""

import functools

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.types import TensorType
from pullback._tensor.applying import apply_several
from pullback._tensor.tensor import Tensor

CLASS_NUMBERS = "class numbers"  # Its one detail is the `ignore_index`.
MULTI_HOT = "multi-hot targets"


def labelled(targets: Tensor, meaning: str, **details: int) -> Tensor:
    """Return the targets through a call that does nothing, and that no program keeps."""
    label = meaning, tuple(details.items())
    return apply_several(ops.call, targets, graph=_identity(targets._node.type), label=label)[0]


@functools.lru_cache(maxsize=256)
def _identity(type: TensorType) -> Graph:
    parameter = ops.parameter(type=type)
    return Graph.between([parameter], [ops.identity(parameter)])
