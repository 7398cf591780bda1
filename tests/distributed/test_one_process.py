import subprocess
import sys

import numpy as np
import pytest

import pullback as pb
from pullback import distributed, nn
from pullback._cluster import meetings
from pullback._graph.types import TensorType, float32, int64


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max"])
def test_all_reduce_gives_copies_of_the_same_values(op):
    assert (distributed.rank(), distributed.world_size()) == (0, 1)
    x = pb.asarray([1.0, 2.0])
    result = distributed.all_reduce({"x": x, "tied": x, "n": 3, "none": None}, op)
    x += 1
    assert (result["x"].tolist(), result["n"].tolist(), result["none"]) == ([1, 2], 3, None)
    assert result["tied"] is result["x"]


def test_a_weighted_mean_has_the_gradient_of_its_value():
    gradient = pb.gradient(lambda x: distributed.all_reduce(x * x, "mean", weight=5), 3.0)
    assert float(gradient) == 6


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((1, "product"), {}, "op must be"),
        ((1,), {"weight": 2}, "takes a weight"),
        ((1, "mean"), {"weight": [1, 2]}, "one number"),
        (("text",), {}, "no tensors or numbers"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, message):
    with pytest.raises(pb.PullbackError, match=message):
        distributed.all_reduce(*arguments, **options)


def test_tensors_travel_in_a_few_buckets_of_one_dtype():
    third = TensorType((meetings.BUCKET_BYTES // 12,), float32)
    types = third, TensorType((), int64), third, third, third, TensorType((2**24,), float32)
    assert meetings.plan("sum", types)[1] == [[0, 2, 3], [4], [5], [1]]


def test_shared_batch_norm_is_the_plain_one():
    x = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    assert nn.BatchNorm(3, shared=True)(x).tolist() == nn.BatchNorm(3)(x).tolist()


def test_training_does_not_import_jax():
    code = (
        "import sys, tests.distributed.scenarios as s\n"
        "s.hand_written(None); s.learner_of(valid=None).fit(steps=1)\n"
        "sys.exit('jax' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
