"""What is fused changes the time and the memory, and never a bit of the result."""

import itertools

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._backends import cpu, programs
from pullback._backends.cpu import elementwise, executable, memory, threads
from pullback._graph import ops
from pullback._runtime.context import context
from tests.samples import COMPUTING


@pytest.fixture
def executables(monkeypatch):
    """The native programs that the test has compiled."""
    made, prepare = [], cpu.prepare
    monkeypatch.setattr(cpu, "prepare", lambda *given: made.append(prepare(*given)) or made[-1])
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
    return made


def normal(*shape):
    return pb.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def test_every_op_has_a_rule():
    tables = elementwise.rules, executable.RULES, executable.EXPANSIONS
    tables += ({ops.complex, ops.real, ops.imag},)  # They go when complex values become pairs.
    assert [
        op
        for op in COMPUTING
        if not (op.decomposition or op.on_host) and all(op not in x for x in tables)
    ] == []


@pytest.mark.filterwarnings("ignore:This line has compiled")
def test_bits_do_not_depend_on_where_the_work_is_cut(target):
    convolution, x, scale = nn.Conv2d(6, 10, 3, padding=1), normal(5, 12, 14, 6), normal(14, 1)
    stages = [
        lambda x: x * scale + 0.3,
        convolution,
        lambda x: pb.permute_dims(pb.tanh(x), (0, 3, 2, 1)),
        lambda x: x.reshape(50, 168),
        lambda x: x * x - x.mean(1, keepdims=True),
        lambda x: x.mT @ x,
        lambda x: nn.log_softmax(x[::-1, 3:].mT),
        lambda x: x.sum(0),
    ]

    def run(cuts):
        y = x
        with context.changed(always_compile=True):
            for position, stage in enumerate(stages):
                y = stage(y)
                if position in cuts:
                    pb.barrier()
            return np.asarray(y).tobytes()

    assert run(cuts=()) == run(cuts=range(8)) == run(cuts=(0, 3, 5)) == run(cuts=(2, 4, 6))


def test_ops_and_views_before_a_reduction_are_one_kernel(executables):
    x, y = normal(48, 32), normal(64, 48)
    result = pb.compile(lambda x, y: (pb.exp(x.mT) * y[::2] + y[1::2]).sum(0))(x, y)
    x, y = np.asarray(x), np.asarray(y)
    np.testing.assert_allclose(result, (np.exp(x.T) * y[::2] + y[1::2]).sum(0), atol=1e-4)
    assert (len(executables[0].emitted.schedule.entries), executables[0].arena_bytes) == (1, 0)


def test_results_that_feed_each_other_are_stored_in_one_pass(executables):
    pb.compile(lambda x: [a := pb.exp(x), b := a * x, a + b])(normal(1000))
    assert len(executables[0].emitted.schedule.entries) == 1


def test_the_gradient_of_a_large_table_is_its_only_copy(executables):
    table, rows = normal(20_000, 32), np.arange(2000) % 7
    found = pb.compile(lambda table: pb.gradient(lambda x: x[rows].sum(), table))(table)
    np.testing.assert_array_equal(np.asarray(found)[:, 5], np.bincount(rows, minlength=20_000))
    assert executables[-1].arena_bytes < 4 * table.size


def test_an_empty_slice_is_both_a_result_and_padded_back():
    def both(x):
        empty, pullback = pb.value_with_pullback(lambda x: x[1:], x)
        return empty, pullback(empty)

    empty, gradient = pb.compile(both)(normal(1))
    assert (empty.tolist(), gradient.tolist()) == ([], [0])


def test_a_deep_chain_needs_no_more_memory_than_a_short_one(executables, monkeypatch):
    alone = threads.Team(1)  # Each thread of a larger team may have memory of its own.
    monkeypatch.setattr(threads, "team", lambda: alone)

    def chain(x, weight, depth):
        for _ in range(depth):
            x = pb.tanh(x @ weight)
        return x

    for depth in (3, 30):
        pb.compile(chain)(normal(64, 32), normal(32, 32), depth)
    assert executables[0].arena_bytes == executables[1].arena_bytes == 2 * 64 * 32 * 4


def test_values_that_are_alive_together_never_share_memory():
    random = np.random.default_rng(0)
    sizes = (4 * random.integers(1, 500, 80)).tolist()
    uses = [np.clip(random.integers(-9, 9, 3) + i, 0, 79).tolist() for i in range(80)]
    offsets, total = memory.plan(uses, sizes)
    lives = {x: [i for i, used in enumerate(uses) if x in used] for used in uses for x in used}
    for a, b in itertools.permutations(lives, 2):
        if lives[a][0] <= lives[b][0] <= lives[a][-1]:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]
    assert all(offsets[x] % 64 == 0 and offsets[x] + sizes[x] <= total for x in lives)
    assert total < sum(sizes[x] for x in lives) / 2
