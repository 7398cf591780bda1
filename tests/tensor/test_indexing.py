"""Reads and writes against NumPy."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pullback as pb
from tests.helpers import assert_equal, counting

BLOCK = np.arange(120, dtype=np.float32).reshape(3, 4, 5, 2)
ITEMS = [-1, slice(None), slice(3, None, -2), None, ..., np.array([2, 0]), np.array([[1], [-3]])]
KEYS = [
    (),
    np.int8(1),
    [],
    [2, 0],
    range(2),
    (slice(5, 9),),
    (slice(1, None, 10**30), slice(None, None, -(10**30))),
    (0, 1, 2, 1),
    (np.array(1), slice(None), np.array(2)),
    (np.array([0, 2], np.uint8), ..., np.array([1, 0], np.int16)),
    (slice(None), [1, 2], ..., [0, 4], slice(None)),
    [True, False, True],
    BLOCK > 50,
    BLOCK < 0,
    BLOCK[:, :, 0, 0] % 20 == 0,
    (1, BLOCK[0, :, :, 0] > 25),
    (..., np.array([False, True])),
    np.zeros(0, bool),
    True,
    np.array(False),
    (np.array([True, False, True]), slice(1, 3), [4, 0]),
]


def keys():
    yield from KEYS
    for key in itertools.product(ITEMS, repeat=3):
        if sum(item is ... for item in key) < 2:
            try:
                BLOCK[key]
            except IndexError:
                continue
            yield key


def with_tensors(key):
    if isinstance(key, tuple):
        return tuple(map(with_tensors, key))
    return pb.asarray(key) if isinstance(key, np.ndarray) else key


@pytest.mark.parametrize("convert", [lambda key: key, with_tensors], ids=["arrays", "tensors"])
def test_read_equals_numpys(convert):
    x = pb.asarray(BLOCK)
    for key in keys():
        assert_equal(x[convert(key)], BLOCK[key])


@pytest.mark.parametrize("convert", [lambda key: key, with_tensors], ids=["arrays", "tensors"])
def test_write_equals_numpys(convert):
    for key in keys():
        whole = -BLOCK[key]
        for value in (7, whole, np.ones(whole.shape[-1:], np.int8)):
            x, expected = pb.asarray(BLOCK), BLOCK.copy()
            x[convert(key)] = expected[key] = value
            assert_equal(x, expected)


def test_last_write_to_a_repeated_index_wins():
    x = pb.zeros(3)
    x[[1, 1, 0]] = [5, 6, 7]
    assert x.tolist() == [7, 6, 0]


def test_overlapping_write_reads_the_old_values():
    x = pb.arange(4)
    x[1:] += x[:-1]
    assert x.tolist() == [0, 1, 3, 5]


def test_slice_is_never_a_view():
    x = pb.zeros((2, 2))
    row = x[0]
    row[0], x[0, 1] = 1, 2
    assert (row.tolist(), x[0].tolist()) == ([1, 0], [0, 2])


def test_write_at_a_tensor_index_compiles_once():
    @pb.compile
    def store(cache, time, value):
        cache[:, time] = value

    cache, expected = pb.asarray(np.zeros((2, 6))), np.zeros((2, 6))
    with counting() as counted:
        for time in range(6):
            expected[:, time] = time, -time
            store(cache, pb.asarray(time), pb.asarray(expected[:, time]))
    assert_equal(cache, expected)
    assert counted.traces == 1
    assert counted.compilations <= 1


@st.composite
def any_key(draw):
    """A key for BLOCK that mixes every kind of item. Most are valid."""
    items, axis = [], 0
    for kind in draw(st.lists(st.sampled_from("isssaamm01."), max_size=5)):
        size = BLOCK.shape[min(axis, 3)]
        positions, mask_axes = st.integers(-size, size - 1), draw(st.integers(1, 2))
        choices = {
            "i": positions,
            "s": st.just(slice(None)) | st.slices(size),
            "a": arrays.arrays(int, st.sampled_from([(), (1,), (2,), (3, 1)]), elements=positions),
            "m": arrays.arrays(bool, BLOCK.shape[axis : axis + mask_axes], fill=st.nothing()),
            "0": st.none(),
            "1": st.sampled_from([True, False, np.True_, np.array(True), np.array(False)]),
            ".": st.just(...),
        }
        items.append(draw(choices[kind]))
        axis += {"m": mask_axes, ".": mask_axes - 1, "0": 0, "1": 0}.get(kind, 1)
    return tuple(items)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(any_key())
def test_any_key_reads_writes_and_differentiates_as_numpy_says(key):
    try:
        sources = BLOCK[key]  # Each element of BLOCK is its own position.
    except IndexError:
        with pytest.raises(IndexError):
            pb.asarray(BLOCK)[with_tensors(key)].tolist()
        return
    value, pullback = pb.value_with_pullback(lambda x: x[with_tensors(key)], pb.asarray(BLOCK))
    assert_equal(value, sources)
    reads = np.bincount(sources.astype(int).flatten(), minlength=BLOCK.size)
    assert pullback(pb.ones_like(value)).flatten().tolist() == reads.tolist()

    def written(x, new):
        x = x.copy()
        x[with_tensors(key) if isinstance(x, pb.Tensor) else key] = new
        return x

    for shape in (sources.shape, ()):
        new = -1 - np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
        value, pullback = pb.value_with_pullback(written, pb.asarray(BLOCK), pb.asarray(new))
        assert_equal(value, expected := written(BLOCK, new))
        kept, used = pullback(pb.ones_like(value))
        assert_equal(kept, np.float32(expected >= 0))
        assert used.flatten().tolist() == [(expected == each).sum() for each in new.flat]


@pytest.mark.parametrize("key", ["m", "..., m[0]", ":, m[0]", "m[:, 0], :", "m[0, 0]"])
def test_write_of_one_value_through_a_mask_compiles_once(key):
    def store(x, m):
        x[eval(f"np.s_[{key}]", {"np": np, "m": m})] = -1

    compiled = pb.compile(store)
    with counting() as counted:
        for threshold in (-1, 4):
            expected = np.arange(6.0).reshape(2, 3)
            x, mask = pb.asarray(expected), expected > threshold
            compiled(x, pb.asarray(mask))
            store(expected, mask)
            assert_equal(x, expected)
    assert counted.traces == 1
