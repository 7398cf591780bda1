import math
import subprocess
import sys

import numpy as np
import pytest

import pullback as pb
from pullback import random
from tests.helpers import assert_equal, counting

COUNT = 20_000


def assert_distributed_as(draws, cumulative):
    """The Kolmogorov-Smirnov test, at a level of one in a thousand."""
    ordered = np.sort(np.asarray(draws, float))
    distance = abs(np.vectorize(cumulative)(ordered) - np.linspace(0, 1, len(ordered))).max()
    assert distance < 1.95 / math.sqrt(len(ordered))


def assert_frequencies(draws, probabilities):
    probabilities = np.array(probabilities)
    shares = np.bincount(np.asarray(draws, int), minlength=len(probabilities)) / COUNT
    deviations = np.sqrt(probabilities * (1 - probabilities) / COUNT)
    assert (abs(shares - probabilities) <= 4 * deviations).all()


@pytest.mark.parametrize("dtype", [pb.float32, pb.float64], ids=str)
def test_floats_follow_their_distributions(dtype):
    uniform, normal = (
        random.uniform(COUNT, -1, 3, dtype=dtype),
        random.normal(COUNT, 1, 2, dtype=dtype),
    )
    assert uniform.dtype == normal.dtype == dtype
    assert_distributed_as(uniform, lambda x: (x + 1) / 4)
    assert_distributed_as(normal, lambda x: (1 + math.erf((x - 1) / math.sqrt(8))) / 2)


def test_discrete_draws_follow_their_distributions():
    assert_frequencies(random.integers(-2, 3, COUNT) + 2, [0.2] * 5)
    assert_frequencies(random.integers(-128, 128, COUNT, dtype=pb.int8) < 0, [0.5, 0.5])
    for p in (0, 0.3, 1):
        assert_frequencies(random.bernoulli(p, COUNT), [1 - p, p])
    logits = pb.broadcast_to(pb.log([0.1, 0, 0.6, 0.3]), (COUNT, 4))
    assert_frequencies(random.categorical(logits), [0.1, 0, 0.6, 0.3])


def test_permutation_holds_each_number_once():
    order = random.permutation(100).tolist()
    assert sorted(order) == list(range(100)) != order


def test_permutation_compiles_and_gives_every_order_alike():
    shuffle = pb.compile(lambda: pb.stack([random.permutation(3) for _ in range(4)]))
    with counting() as added:
        orders = np.concatenate([shuffle() for _ in range(300)])
    assert added.traces == 1
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 6 and abs(counts - 200).max() < 4 * math.sqrt(200 * 5 / 6)
    random.seed(0)
    with pb.eager():
        assert_equal(pb.stack([random.permutation(3) for _ in range(8)]), orders[:8])


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16], ids=str)
def test_half_precision_draws_follow_their_distributions(dtype):
    uniform, normal = random.uniform(COUNT, dtype=dtype), random.normal(COUNT, dtype=dtype)
    assert uniform.dtype == normal.dtype == dtype
    assert float(uniform.max()) < 1
    assert_distributed_as(uniform, lambda x: x)
    assert_distributed_as(normal, lambda x: (1 + math.erf(x / 2**0.5)) / 2)
    assert_frequencies(random.bernoulli(pb.asarray(2**-10, dtype=dtype), COUNT), [0.999, 0.001])
    assert_frequencies(random.categorical(pb.zeros((COUNT, 4), dtype=dtype)), [0.25] * 4)


def test_each_element_of_a_parameter_gets_its_own_draw():
    zeros = pb.zeros(COUNT)
    assert_distributed_as(random.uniform(low=zeros), lambda x: x)
    assert_distributed_as(random.normal(mean=zeros), lambda x: (1 + math.erf(x / 2**0.5)) / 2)
    assert_frequencies(random.bernoulli(zeros + 0.5, ()), [0.5, 0.5])


def test_draws_and_seeds_are_uncorrelated():
    draws = [random.uniform(COUNT), random.uniform(COUNT)]
    random.seed(1)
    draws.append(random.uniform(COUNT))
    assert abs(np.corrcoef(draws) - np.eye(3)).max() < 4 / math.sqrt(COUNT)


def test_seed_repeats_the_draws_whenever_and_wherever_they_are_computed():
    def draw():
        return [random.uniform(33), random.integers(1000, shape=33)]

    random.seed(5)
    unread = draw()
    random.seed(5)
    native = pb.compile(draw)()
    with pb.eager():
        random.seed(5)
        eager = draw()
    for first, second, third in reversed(list(zip(unread, native, eager, strict=True))):
        assert_equal(first, third)
        assert_equal(second, third)


@pytest.mark.parametrize(
    ("name", "arguments", "meant"),
    [
        ("normal", (0, 1), "((), 0, 1)"),
        ("normal", (0.0, 0.02), "((), 0.0, 0.02)"),
        ("normal", (0, 1, 100), "(100, 0, 1)"),
        ("normal", (1, 2, (3,)), "((3,), 1, 2)"),
        ("uniform", (0, 1), "((), 0, 1)"),
        ("uniform", (-1, 1, (2, 3)), "((2, 3), -1, 1)"),
        ("uniform", (2, 5), "((), 2, 5)"),
    ],
)
def test_numpys_order_of_arguments_gets_the_spelling_that_was_meant(name, arguments, meant):
    with pytest.raises(pb.PullbackError) as raised:
        getattr(pb.random, name)(*arguments)
    assert f"pb.random.{name}{meant}" in str(raised.value)
    assert pb.random.normal(0).shape == pb.random.uniform((0,), 1, 2).shape == (0,)


def test_forked_trials_differ_unless_they_were_seeded():
    script = """
import os
import pullback as pb
for _ in range(2):
    for _ in range(2):
        if not os.fork():
            print(pb.nn.Linear(2, 1).weight.tolist(), flush=True)
            os._exit(0)
        os.wait()
    pb.random.seed(0)
"""
    a, b, c, d = subprocess.check_output([sys.executable, "-c", script]).splitlines()
    assert a != b and c == d
