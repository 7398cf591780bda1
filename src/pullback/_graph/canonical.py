"""A key for a graph that does not depend on the order of its nodes, inputs or outputs."""

from collections.abc import Hashable

from pullback._graph.graph import Graph, collected, parameter


def canonical(graph: Graph, results: int) -> tuple[Hashable, list[int], list[int]]:
    """Return the key, and the positions of the used inputs and of the outputs, in the key's order.

    The first `results` outputs stay before the others. Outputs that look alike keep their order,
    so equal graphs may get different keys, but different graphs never get the same.
    """
    digests = {node: hash(node.type) for node in graph.parameters}
    for node in graph.nodes:
        digests[node] = hash((node.op, node.attributes, *[digests[x] for x in node.inputs]))
    outputs = sorted(
        range(len(graph.outputs)), key=lambda n: (n >= results, digests[graph.outputs[n]])
    )
    work = collected([graph.outputs[n] for n in outputs])
    positions = {node: n for n, node in enumerate(graph.parameters)}
    inputs = [positions[node] for node in work.numbers if node.op is parameter]
    return (work.key, results), inputs, outputs
