from pullback._graph import ops
from pullback._graph.node import RuleTable

rules = RuleTable({ops.result: lambda values, index, type: values[index]})
