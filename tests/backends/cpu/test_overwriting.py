"""Writing outputs over inputs changes no bit, and nothing before the commit point."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pullback as pb
from pullback import nn
from pullback._backends import cpu, reference
from pullback._backends.buffer import Buffer
from pullback._backends.cpu import groups
from pullback._backends.cpu.regions import CommitStep
from pullback._base import timeline
from pullback._graph import checks
from pullback._graph.graph import Graph, subgraph, uncomputed
from pullback._graph.passes import simplify
from tests.backends.test_random_graphs import NAMES, programs

pytestmark = pytest.mark.filterwarnings("ignore:This line has compiled")


def traced(function, arrays):
    """Return the function's graph as a program gives it to a back end, and its inputs."""
    tensors = [pb.asarray(x) for x in arrays]
    outputs = [y._node for y in function(*[+x for x in tensors])]
    work = subgraph(uncomputed(outputs), outputs, [x._node for x in tensors])
    graph = simplify(checks.inline_with_checks(Graph(work)), reference.compute)
    return graph, [node.value.view().copy() for node in work.inputs]


def run(executable, graph, arrays, aliased):
    """Return the outputs' bytes, with the outputs at the positions `aliased` in place."""
    inputs = [Buffer.copy_of(x) for x in arrays]
    outputs = [Buffer(node.type) for node in graph.outputs]
    pairs = executable.overwrites
    addresses = [0 if n in pairs else x.block.address for n, x in enumerate(outputs)]
    bases = executable.bases([x.block.address for x in inputs] + addresses)
    arena = executable.compute(bases)
    assert [x.view().tobytes() for x in inputs] == [x.tobytes() for x in arrays]
    early = {n: x.view().tobytes() for n, x in enumerate(outputs) if n not in pairs}
    for position, source in pairs.items():
        outputs[position] = inputs[source] if position in aliased else outputs[position]
        bases[1 + len(inputs) + position] = outputs[position].block.address
    assert not (pairs and executable.has_committed(bases))
    executable.commit(bases, arena)
    assert executable.has_committed(bases)
    for buffer, array in zip(inputs, arrays, strict=True):
        assert buffer in outputs or buffer.view().tobytes() == array.tobytes()
    return [early.get(n, x.view().tobytes()) for n, x in enumerate(outputs)]


def check(graph, arrays, pairs):
    """Compare with a program that overwrites nothing, and return the executable."""
    expected = run(cpu.prepare(graph), graph, arrays, ())
    executable = cpu.prepare(graph, pairs)
    assert executable.overwrites == pairs
    for aliased in ((), list(pairs), list(pairs)[::2]):
        assert run(executable, graph, arrays, aliased) == expected
    return executable


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def after_commit_point(executable):
    phases = executable.emitted.phases
    return phases[[type(phase) for phase in phases].index(CommitStep) + 1 :]


def seeded(examples):
    checks = list(HealthCheck)
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=checks,
    )


@seeded(40)
@given(programs(), st.randoms(use_true_random=True))
def test_random_graphs_have_the_same_bits_in_place(program, random):
    program.outputs += list(program.inputs)[:2]
    graph, arrays = traced(program.function(), program.inputs.values())
    free, pairs = list(range(len(arrays))), {}
    random.shuffle(free)
    for position, node in enumerate(graph.outputs):
        for source in [n for n in free if graph.parameters[n].type == node.type][:1]:
            pairs[position] = free.pop(free.index(source))
    check(graph, arrays, pairs)


UPDATES = [
    "{0}",
    "{0}.mT",
    "{0}[::-1]",
    "{0} * 0.5 + {1}",
    "pb.tanh({0}) - {1} * {2}",
    "{0} - {1}.mT",
    "{0} @ {1} / 9",
    "{0} + {1}.sum(0)",
    "{0} - {0}[3]",
    "{0} / (1 + ({1} * {1}).sum(1, keepdims=True))",
    "pb.concat([{0}[5:], {1}[:5]])",
    "{0}[rows[:1]] + {1}",
    "apply(ops.scatter, {0}, rows, {1}[:3])",
    "apply(ops.scatter_add, {0}, rows, {1}[2:5] * 2)",
    "apply(ops.scatter_add, {0}.mT, rows, {1}[:3]).mT",
    "pb.sort({0})",
    "pb.cond({2}[0, 0] > 0, lambda x, y: x + y, lambda x, y: y, {0}, {1})",
]


@seeded(80)
@given(st.randoms(use_true_random=True))
def test_random_updates_of_a_state_have_the_same_bits_in_place(random):
    names, lines = ["a", "b", "c"], []
    for _ in range(random.randint(1, 7)):
        name = random.choice(names)
        operands = random.choice([name, name, *names]), *random.choices(names, k=2)
        lines.append(f"{name} = {random.choice(UPDATES).format(*operands)}")
    result = f"return a, b, c{random.choice(['', '', ', a.sum()', ', b * c'])}"
    exec("\n    ".join(["def step(a, b, c, rows):", *lines, result]), namespace := dict(NAMES))
    graph, arrays = traced(namespace["step"], [*normal(3, 16, 16), np.array([7, 0, 7])])
    with pytest.MonkeyPatch.context() as patch:
        if random.random() < 0.5:
            patch.setattr(groups, "_LEAST_WORK", 0)
            patch.setattr(groups.Group, "_alone", lambda self, step: 1e12)
        check(graph, arrays, dict(enumerate(random.choice([[0, 1, 2], [0, 1, 2], [1, 2, 0]]))))


def adam(weight, mean, square, average, count, grad):
    grad = grad + 0.01 * weight
    count, mean, square = count + 1, 0.9 * mean + 0.1 * grad, 0.99 * square + 0.01 * grad * grad
    weight = weight - mean / (1 - 0.9**count) / (pb.sqrt(square / (1 - 0.99**count)) + 1e-8)
    return weight, mean, square, 0.9 * average + 0.1 * weight, count


def test_adam_and_an_average_are_one_loop_with_no_temporary():
    arrays = [*abs(normal(4, 300, 100)), np.float32(3), normal(300, 100)]
    executable = check(*traced(adam, arrays), {n: n for n in range(5)})
    assert [len(x.stores) for x in after_commit_point(executable) if x.size > 1] == [4]
    assert executable.arena_bytes < 1000


def test_gradients_that_only_the_update_reads_are_never_alive_together():
    def step(x, *weights):
        def loss(weights):
            y = x
            for weight in weights:
                y = nn.relu(y @ weight)
            return y.sum()

        value, grads = pb.value_with_gradient(loss, list(weights))
        return value, *(w - 0.1 * grad for w, grad in zip(weights, grads, strict=True))

    weights = normal(6, 256, 256) / 16
    executable = check(*traced(step, [normal(8, 256), *weights]), {n: n for n in range(1, 7)})
    assert executable.arena_bytes < 2 * weights[0].nbytes


@pytest.mark.parametrize("axis", [0, 1])
def test_scatters_in_place_touch_only_their_rows(axis):
    def write(buffer, rows, values):
        buffer[*[slice(None)] * axis, rows] = values
        buffer[*[slice(None)] * axis, rows + 1] = values * 2
        return [buffer]

    graph, arrays = traced(write, [normal(50, 100, 8), np.array([17]), normal(8)])
    executable = check(graph, arrays, {0: 0})
    assert executable.arena_bytes < 1000
    inputs = [Buffer.copy_of(x) for x in arrays]
    outputs = inputs[:1] + [Buffer(node.type) for node in graph.outputs[1:]]
    arena = executable.compute(
        bases := executable.bases([x.block.address for x in inputs + outputs])
    )
    with pb.profile() as profile:
        executable.commit(bases, arena)
    assert profile.rows()
    assert not any("40000" in row.name for row in profile.rows())
    np.testing.assert_array_equal(inputs[0].view(), write(*arrays[:3])[0])


def test_an_interrupt_in_a_profiled_commit_leaves_it_whole(monkeypatch):
    def interrupt(span):
        raise KeyboardInterrupt

    graph, arrays = traced(lambda x, y: (x + 1, y + 1), [normal(3), normal(4)])
    executable, inputs = cpu.prepare(graph, {0: 0, 1: 1}), [Buffer.copy_of(x) for x in arrays]
    arena = executable.compute(
        bases := executable.bases([x.block.address for x in inputs + inputs[:2]])
    )
    monkeypatch.setattr(timeline, "profiles", [[]])
    monkeypatch.setattr(timeline, "note", interrupt)
    with pytest.raises(KeyboardInterrupt):
        executable.commit(bases, arena)
    assert executable.has_committed(bases)
    assert [x.view().tolist() for x in inputs[:2]] == [(x + 1).tolist() for x in arrays[:2]]


def test_an_input_goes_to_one_output_of_its_own_type():
    graph, _ = traced(lambda x: (x.sum(), x + 1, x + 2), [normal(3)])
    assert cpu.prepare(graph, {0: 0, 1: 0, 2: 0}).overwrites == {1: 0}
