import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback import nn, train
from pullback._backends import programs
from pullback._base.errors import TracingError
from pullback._runtime.context import context


@pytest.mark.parametrize(("x", "value", "slope", "curve"), [(2.0, 8, 12, 12), (-3.0, 15, -5, 0)])
def test_cond_differentiates_the_chosen_branch_to_second_order(mode, x, value, slope, curve):
    def f(x):
        return pb.cond(x > 0, lambda a: a * a * x, lambda a: -5 * a, x)

    x = pb.asarray(x)
    assert (float(f(x)), float(pb.gradient(f, x))) == (value, slope)
    assert float(pb.gradient(lambda x: pb.gradient(f, x) + 0 * x, x)) == curve


def test_the_other_branch_poisons_nothing_and_fails_no_check(mode):
    table = pb.asarray([1.0, 2.0])

    def f(x, index):
        return pb.cond(index < 2, lambda: pb.sqrt(x) * table[index], lambda: x)

    assert float(pb.gradient(f, pb.asarray(-1.0), pb.asarray(7))[0]) == 1
    with pytest.raises(IndexError, match="Index -4"):
        float(f(pb.asarray(1.0), pb.asarray(-4)))


def test_one_compiled_program_takes_both_branches():
    step = pb.compile(
        lambda x: pb.cond(x.sum() > 0, lambda: {"y": x, "n": 1}, lambda: {"n": 0, "y": -x})
    )
    step(pb.asarray([1.0, 2.0]))
    before = pb.counters()
    result = step(pb.asarray([1.0, -2.0]))
    assert (np.asarray(result["y"]).tolist(), int(result["n"])) == ([-1, 2], 0)
    assert (pb.counters().traces, pb.counters().compilations) == (
        before.traces,
        before.compilations,
    )


def test_only_the_chosen_branch_changes_state(mode):
    hits, misses = pb.zeros(()), pb.zeros(())

    def hit():
        hits[...] += 1

    def miss():
        nonlocal misses
        misses = misses + 1

    for flag in (True, False, True):
        pb.cond(pb.asarray(flag), hit, miss)
    assert (float(hits), float(misses)) == (2, 1)


def test_a_python_number_takes_the_dtype_of_the_other_branch():
    x = pb.asarray(2.0, dtype=pb.float64)
    assert float(pb.cond(x < 0, lambda: x, lambda: 0.1)) == 0.1


def test_branches_that_disagree_are_named_by_both_lines():
    def wide(x):
        return pb.concat([x, x])

    def narrow(x):
        return x * 2

    first, second = (each.__code__.co_firstlineno + 1 for each in (wide, narrow))
    with pytest.raises(pb.ShapeError, match=rf"\(4,\) at .*py:{first}, .*\(2,\) at .*py:{second}"):
        pb.cond(pb.asarray(True), wide, narrow, pb.ones(2))
    with pytest.raises(ValueError, match=r"parts \['0', '1'\] at .* a single value at"):
        pb.cond(pb.asarray(True), lambda x: (x, x), narrow, pb.ones(2))


def test_a_predicate_is_one_value():
    with pytest.raises(pb.ShapeError, match=r"shape \(2,\)"):
        pb.cond(pb.ones(2) > 0, lambda: 1, lambda: 2)


def test_reading_a_value_in_a_branch_is_an_error_that_changes_nothing():
    x = pb.ones(())

    def branch():
        x[...] += 1
        return x if x > 0 else -x

    with pytest.raises(TracingError, match=r"reads a tensor's value.*\n.*test_branches"):
        pb.cond(x > 0, branch, lambda: x)
    assert float(x) == 1


def test_a_report_counts_only_when_its_branch_is_taken():
    run = train.Run({}, progress=False)

    @pb.compile
    def step(x):
        pb.cond(x[0] > 1, lambda: train.report(large=x), lambda: None)

    for (x,) in run.batches(pb.data.Loader((np.float32([1, 2, 6]),), batch_size=1), epochs=1):
        step(x)
    assert run.history[-1]["train/large"] == 4


def block_model(wrap):
    pb.random.seed(3)
    blocks = [
        nn.Sequential(nn.Linear(None, 8), nn.BatchNorm(8), nn.Dropout(0.3), pb.tanh)
        for _ in range(2)
    ]
    return nn.Sequential(*map(wrap, blocks))


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpoint_changes_no_bit_of_gradients_state_or_randomness(compiled):
    x, found = pb.asarray(np.random.default_rng(0).normal(size=(5, 8)), dtype=pb.float32), []
    for wrap in (lambda block: block, pb.checkpoint):
        model = block_model(wrap)

        def loss(model):
            return (model(x) * x).sum()

        step = pb.compile(lambda model: pb.gradient(loss, model)) if compiled else None
        with context.changed(always_compile=True):
            grads = [step(model) if step else pb.gradient(loss, model) for _ in range(2)]
            pb.barrier()
            found.append([np.asarray(each) for each in pb.leaves([grads, model]).values()])
    assert len(found[0]) > 16
    for plain, checkpointed in zip(*found, strict=True):
        assert_array_equal(plain, checkpointed)


def test_checkpoint_nests_and_differentiates_twice(mode):
    f = pb.checkpoint(lambda x: pb.checkpoint(pb.sin)(x) * x)
    second = pb.gradient(lambda x: pb.gradient(f, x), pb.asarray(0.5))
    assert_allclose(second, 2 * np.cos(0.5) - 0.5 * np.sin(0.5), rtol=1e-6)


def test_checkpoint_at_least_halves_the_planned_memory_of_a_deep_network():
    x, planned = pb.ones((256, 32)), []
    for wrap in (lambda block: block, pb.checkpoint):
        blocks = [
            nn.Sequential(*[f for _ in range(6) for f in (nn.Linear(32, 32), pb.tanh)])
            for _ in range(6)
        ]
        model = nn.Sequential(*map(wrap, blocks))
        pb.compile(lambda model: pb.gradient(lambda m: m(x).sum(), model))(model)
        planned.append(next(reversed(programs.compiled._programs.values())).executable.arena_bytes)
    assert planned[1] <= planned[0] / 2
