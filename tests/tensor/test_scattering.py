import numpy as np
import pytest

import pullback as pb
from tests.helpers import assert_close, assert_equal, counting

random = np.random.default_rng(0)


@pytest.mark.parametrize("count", [7, 3000])
def test_segment_sums_and_their_gradient_are_numpys_in_one_program(count):
    values, segments = random.normal(size=(count, 3)), random.integers(0, 9, count)
    seed, expected = random.normal(size=(10, 3)), np.zeros((10, 3))
    np.add.at(expected, segments, values)

    @pb.compile
    def both(values, segments):
        sums, pullback = pb.value_with_pullback(lambda x: pb.segment_sum(x, segments, 10), values)
        return sums, pullback(pb.asarray(seed))

    with counting() as counts:
        sums, grad = both(values.astype(np.float32), segments)
    assert (counts.compiled_runs, counts.interpreted_runs) == (1, 0)
    assert_close(sums, expected, 1e-4)
    assert_close(grad, seed[segments])


def test_segments_may_have_several_axes_and_booleans_are_counted():
    flags, segments = np.array([[True, True], [False, True]]), np.array([[2, 0], [0, 2]], np.uint8)
    assert_equal(pb.segment_sum(flags, segments, 3), np.array([1, 0, 2]))
    assert_equal(pb.segment_sum(pb.ones((0, 2)), pb.arange(0), 2), np.zeros((2, 2), np.float32))


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", [(), (6,), (2, 3)])
def test_scatter_add_adds_where_take_reads(axis, shape):
    x, indices = random.normal(size=(3, 4, 5)), random.integers(-3, 3, shape)
    values, expected = random.normal(size=np.take(x, indices, axis).shape), x.copy()
    np.add.at(expected, (*[slice(None)] * (axis % 3), indices), values)
    assert_close(pb.scatter_add(x, indices, values, axis), expected)


def test_an_index_for_each_element_or_row_and_a_number_as_the_value():
    x, values = pb.zeros((2, 2), dtype=pb.int64), [[1, 2], [3, 4], [5, 6]]
    assert pb.scatter_add(x, [[0, 1], [0, 0], [1, 1]], values).tolist() == [[4, 4], [5, 8]]
    assert pb.scatter_add(x, [[0], [1], [0]], values).tolist() == [[6, 8], [3, 4]]
    assert pb.scatter_add(x, [1, 1, 1], 2, axis=1).tolist() == [[0, 6], [0, 6]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.segment_sum(pb.ones(2), [0, 2], 2), "Segment 2 is out of range"),
        (lambda: pb.segment_sum(pb.ones(2), [0, -1], 2), "Segment -1 is out of range"),
        (lambda: pb.segment_sum(pb.ones(3), [0, 1], 2), "a segment for each row"),
        (lambda: pb.segment_sum(pb.ones(2), [0.0, 1.0], 2), "integer"),
        (lambda: pb.scatter_add(pb.ones(2), [2], 1.0), "Index 2 is out of range"),
        (lambda: pb.scatter_add(pb.ones((2, 2)), [[0], [1]], 1.0), "must span all"),
        (lambda: pb.scatter_add(pb.arange(2), [0], 0.5), "Cannot store"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call().tolist()
