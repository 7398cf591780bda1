import numpy as np
import pytest

import pullback as pb
from pullback._backends import reference
from pullback._graph import checks, ops
from pullback._graph.graph import Graph
from pullback._graph.passes import simplify
from pullback._graph.types import TensorType, float32, float64, int64
from tests.helpers import assert_equal, place


def graph_of(function, shape=(3,), dtype=float32):
    inputs = [ops.parameter(type=TensorType(shape, dtype)) for _ in range(2)]
    outputs = function(*inputs)
    return Graph.between(inputs, outputs if isinstance(outputs, list) else [outputs])


def names(graph):
    return [node.op.name for node in graph.nodes]


def simplified(function):
    return simplify(graph_of(function), reference.compute)


def plus(value):
    return lambda x, y: ops.add(x, ops.filled(value, float32))


def test_graphs_of_one_structure_are_equal_wherever_they_were_written():
    first = graph_of(lambda x, y: ops.add(ops.exp(x), y))
    second = graph_of(lambda x, y: ops.add(ops.exp(x), y))
    assert first.nodes[0].source != second.nodes[0].source
    assert first == second
    assert hash(first) == hash(second)
    assert graph_of(plus(np.nan)) == graph_of(plus(np.nan))


def test_graphs_that_differ_in_anything_else_are_unequal():
    graphs = [
        graph_of(ops.subtract),
        graph_of(ops.add),
        graph_of(ops.subtract, shape=(4,)),
        graph_of(ops.subtract, dtype=float64),
        graph_of(lambda x, y: ops.subtract(y, x)),
        graph_of(lambda x, y: ops.subtract(x, x)),
        graph_of(lambda x, y: [ops.subtract(x, y), x]),
        graph_of(lambda x, y: [x, ops.subtract(x, y)]),
        graph_of(lambda x, y: ops.sum(x, axes=(0,)), shape=(3, 3)),
        graph_of(lambda x, y: ops.sum(x, axes=(1,)), shape=(3, 3)),
        graph_of(plus(0.0)),
        graph_of(plus(-0.0)),
    ]
    assert len(set(graphs)) == len(graphs)


def test_node_remembers_the_users_line():
    assert str(ops.iota(shape=(2,)).source).endswith(place())


def test_graph_prints_as_a_program():
    assert str(graph_of(lambda x, y: ops.sum(ops.add(x, y), axes=(0,)))).splitlines() == [
        "graph(v0: float32 (3,), v1: float32 (3,)):",
        "  v2: float32 (3,) = add(v0, v1)",
        "  v3: float32 () = sum(v2, axes=(0,))",
        "  return v3",
    ]


def test_dead_code_is_left_behind():
    assert names(graph_of(lambda x, y: [ops.exp(x), ops.log(y)][0])) == ["exp"]


def test_equal_expressions_are_merged():
    graph = simplified(lambda x, y: ops.add(ops.log(ops.exp(x)), ops.log(ops.exp(x))))
    assert names(graph) == ["exp", "log", "add"]


def test_ops_that_do_nothing_are_dropped():
    graph = simplified(
        lambda x, y: ops.identity(ops.convert(ops.reshape(x, shape=(3,)), dtype=float32))
    )
    assert graph.outputs == graph.parameters[:1]


def test_constants_are_folded():
    def function(x, y):
        six = ops.multiply(ops.filled(2, float32, (2, 1)), ops.filled(3, float32, (3,)))
        return ops.transpose(six, axes=(1, 0))

    graph = simplified(function)
    assert names(graph) == ["constant"]
    assert_equal(graph.evaluate([None, None], reference.compute)[0], np.full((3, 2), 6, float32))


def test_an_op_that_rounds_differently_on_each_back_end_is_not_folded():
    assert names(simplified(lambda x, y: ops.exp(ops.filled(1, float32)))) == ["constant", "exp"]


@pytest.mark.parametrize("op", [ops.add, ops.multiply], ids=str)
def test_arithmetic_with_zero_keeps_its_ieee_meaning(op):
    graph = graph_of(lambda x, y: op(x, ops.filled(0, float32)))
    inputs = [np.array([-0.0, np.inf, -1], float32)] * 2
    before, after = (
        each.evaluate(inputs, reference.compute)[0]
        for each in (graph, simplify(graph, reference.compute))
    )
    assert before.tobytes() == after.tobytes()


def calling(graph):
    def function(*operands):
        node = ops.call(*operands, graph=graph)
        return ops.result(node, index=0, type=graph.outputs[0].type)

    return function


def test_nested_calls_are_inlined_with_their_checks():
    inner = graph_of(
        lambda x, y: ops.checked_index(ops.subtract(x, y), size=9, noun="index"), dtype=int64
    )
    middle = graph_of(lambda x, y: calling(inner)(y, x), dtype=int64)
    graph = checks.inline_with_checks(graph_of(calling(middle), dtype=int64))
    assert "call" not in names(graph)
    result, lowest, highest = graph.evaluate(
        [np.array([1, 2, 3]), np.array([0, 4, 8])], reference.compute
    )
    assert (result.tolist(), lowest, highest) == ([8, 2, 5], -1, 5)


def test_call_checks_its_operands():
    with pytest.raises(pb.ShapeError, match=r"\(3,\).*\(4,\)"):
        graph_of(calling(graph_of(ops.add)), shape=(4,))
