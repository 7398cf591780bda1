from pullback._graph.node import RuleTable

rules = RuleTable()
