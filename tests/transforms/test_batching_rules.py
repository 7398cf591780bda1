"""Every op under `vmap`, against a loop over the members."""

import itertools

import numpy as np
import pytest

import pullback as pb
from pullback._transforms.batching.graphs import RULES
from pullback._transforms.batching.vmap import over_rows
from tests.samples import COMPUTING, SAMPLES

SIZE, MOST_SAMPLES = 3, 12


def members_of(x):
    """Inputs that differ, and are each as fit for the op as the sample is."""
    if x.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            return np.stack([x * factor for factor in (1, 0.75, 0.875)]).astype(x.dtype)
    return np.stack([np.roll(x, shift) if x.ndim else x >> shift for shift in (0, 1, 0)]).astype(
        x.dtype
    )


def spread(samples):
    small = [x for x in samples if all(each.size <= 4096 for each in x.inputs)] or samples[:1]
    return small[:: -(-len(small) // MOST_SAMPLES)]


def choices(count):
    """Each input mapped alone, and all of them."""
    return {*itertools.permutations([True] + [False] * (count - 1)), (True,) * count}


def assert_as_in_a_loop(sample, mapped):
    inputs = [
        pb.asarray(members_of(x) if flag else x)
        for x, flag in zip(sample.inputs, mapped, strict=True)
    ]

    def given(rows):
        rows = iter(rows)
        return [next(rows) if flag else x for x, flag in zip(inputs, mapped, strict=True)]

    stacks = list(itertools.compress(inputs, mapped))
    expected = np.stack([sample(*given(rows)) for rows in zip(*stacks, strict=True)])
    (actual,) = over_rows(lambda *rows: sample(*given(rows)), stacks)[1]
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), sample
    if expected.dtype.kind in "fc":
        tolerance = 1000 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=str(sample))
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=str(sample))


@pytest.mark.parametrize("op", [op for op in COMPUTING if SAMPLES[op][0].inputs], ids=str)
def test_a_rule_gives_what_a_loop_does(op):
    with pb.eager():
        for sample in spread(SAMPLES[op]):
            for mapped in choices(min(len(sample.inputs), 7)):
                assert_as_in_a_loop(sample, mapped + (False,) * (len(sample.inputs) - len(mapped)))


@pytest.mark.parametrize("name", ["add", "matmul", "slogdet"])
def test_an_op_without_a_rule_runs_member_by_member(name, monkeypatch):
    (op,) = [op for op in COMPUTING if op.name == name]
    monkeypatch.delitem(RULES, op)
    sample = next(x for x in SAMPLES[op] if x.smooth)
    for mapped in choices(len(sample.inputs)):
        assert_as_in_a_loop(sample, mapped)
