from pullback import _cluster
from pullback._cluster import meetings
from pullback._graph.node import RuleTable
from pullback._graph.ops import collective as ops
from pullback._graph.types import Array

rules = RuleTable()


@rules.of(ops.all_reduce)
def _all_reduce(token: Array, *values: Array, kind: str) -> list[Array]:
    return [token, *(meetings.reduce(kind, values) if _cluster.size > 1 else values)]
