from pullback._graph.node import RuleTable
from pullback._graph.ops import placement

rules = RuleTable({placement.to_device: lambda x, device: x, placement.beside: lambda x, other: x})
