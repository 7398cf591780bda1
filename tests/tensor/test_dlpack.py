"""Values pass between tensors and other libraries' arrays."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from einops import array_api as einops

import pullback as pb
from pullback._graph.types import DTYPES
from tests.helpers import assert_close, assert_equal

BLOCK = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize("dtype", [each for each in DTYPES if each != pb.bfloat16], ids=str)
def test_numpy_both_ways(dtype):
    array = BLOCK.astype(dtype).T[::-2]
    x = pb.from_dlpack(array)
    assert_equal(x, array)
    assert_equal(np.from_dlpack(x.mT), array.mT)


@pytest.mark.parametrize("dtype", [pb.bool, pb.int32, pb.float16, pb.bfloat16, pb.float32], ids=str)
def test_jax_both_ways(dtype):
    array = BLOCK.astype(dtype)
    assert_equal(pb.from_dlpack(jax.device_put(array, jax.devices("cpu")[0])), array)
    assert_equal(jnp.from_dlpack(pb.asarray(array)), array)


def test_import_is_a_copy_and_sharing_is_refused():
    array = np.ones(2)
    x = pb.from_dlpack(array)
    array[0] = 5
    assert x.tolist() == [1, 1]
    with pytest.raises(BufferError, match="copy"):
        pb.from_dlpack(array, copy=False)
    with pytest.raises(BufferError, match="copy"):
        np.from_dlpack(x, copy=False)
    with pytest.raises(AttributeError, match="asarray"):
        pb.from_dlpack([1, 2])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pickles_and_copies_keep_the_value_and_ties(dtype):
    x = pb.asarray(BLOCK).astype(dtype)
    for first, second in (pickle.loads(pickle.dumps([x, x])), copy.deepcopy([x, x])):
        assert first is second is not x
        assert first.dtype is dtype
        assert_equal(first, BLOCK.astype(dtype))


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("pb.asarray(2.5)", "Tensor(2.5, dtype=float32)"),
        ("pb.asarray([1.5, -20], dtype=pb.bfloat16)", "Tensor([  1.5, -20. ], dtype=bfloat16)"),
        ("pb.eye(2, dtype=pb.int8)", "Tensor([[1, 0],\n        [0, 1]], dtype=int8)"),
        ("pb.zeros((0, 3))", "Tensor([], shape=(0, 3), dtype=float32)"),
        (
            "pb.zeros(2000, dtype=int)",
            "Tensor([0, 0, 0, ..., 0, 0, 0], shape=(2000,), dtype=int64)",
        ),
    ],
)
def test_printing(expression, text):
    assert str(eval(expression)) == text


def test_einops_rearranges_reduces_repeats_and_packs():
    array = BLOCK.astype(np.float32)
    x = pb.asarray(array)
    assert_equal(
        einops.rearrange(x, "a b (c d) -> (c a) b d", d=2),
        array.reshape(2, 3, 2, 2).transpose(2, 0, 1, 3).reshape(4, 3, 2),
    )
    assert_equal(einops.rearrange([x, x], "n a b c -> a b c n"), np.stack([array, array], -1))
    assert_equal(einops.repeat(x, "a b c -> a (b 2) c"), array.repeat(2, 1))
    for name in ("sum", "mean", "max", "min", "prod"):
        assert_close(einops.reduce(x, "a b c -> c a", name), getattr(array, name)(1).T)
    packed, shapes = einops.pack([x, x[:, 0]], "a *")
    assert_equal(einops.asnumpy(packed), np.concatenate([array.reshape(2, 12), array[:, 0]], 1))
    assert_equal(einops.unpack(packed, shapes, "a *")[1], array[:, 0])


def test_einops_compiles_and_differentiates():
    def pooled(x):
        return einops.reduce(x, "(n 2) -> n", "max").sum()

    gradient = pb.compile(lambda x: pb.gradient(pooled, x))
    assert gradient(pb.asarray([1.0, 2, 4, 3])).tolist() == [0, 1, 1, 0]
