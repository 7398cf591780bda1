import numpy as np
import pytest

import pullback as pb
from pullback import data


@pytest.mark.parametrize("source", [np.arange(3), [0, 1, 2], {0, 1, 2}])
def test_the_items_of_a_tuple_that_a_transform_returns_become_the_fields(source):
    (batch,) = data.Loader(data.map(source, lambda x: x + 1, lambda x: (x, 10 * x)), 3)
    assert [np.asarray(field).tolist() for field in batch] == [[1, 2, 3], [10, 20, 30]]


def test_map_on_one_field():
    assert data.map(([-1], [-2]), abs, field=1)[0] == (-1, 2)
    assert data.map({"x": [-1], "y": [-2]}, abs, field="x")[0] == {"x": 1, "y": -2}
    with pytest.raises(ValueError, match=r"no field 'x', only \[0, 1\]"):
        data.map(([1], [2]), abs, field="x")[0]


def test_a_transform_that_works_in_place_leaves_the_arrays_alone():
    source = np.ones((2, 2))
    assert data.map(source, lambda row: np.negative(row, out=row))[0].tolist() == [-1, -1]
    assert source.min() == 1


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(slice(1, 3), [11, 12]), ([3, -4], [13, 10]), ([True, False, False, True], [10, 13])],
)
def test_subset(rows, expected):
    values = np.arange(10, 14)
    assert data.subset({"x": values}, rows)["x"].tolist() == expected
    assert list(data.subset(values.tolist(), rows)) == expected
    assert data.subset(data.Table({"x": values}), rows)["x"].tolist() == expected


@pytest.mark.parametrize("sizes", [[0.7, 0.2, 0.1], [70, 20, 10]])
def test_split_deals_each_sample_once_and_the_same_way_every_time(sizes):
    parts = data.split((np.arange(100), -np.arange(100)), sizes)
    assert [len(x) for x, _ in parts] == [70, 20, 10]
    assert sorted(np.concatenate([x for x, _ in parts])) == list(range(100))
    assert all((x == -y).all() for x, y in parts)
    pb.random.seed(9)
    last = parts[-1][0].tolist()
    assert list(data.split(range(100), sizes)[-1]) == last != list(range(90, 100))
    assert list(data.split(range(100), sizes, seed=1)[-1]) != last


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: data.split(range(9), 0.8), r"such as \[0.8, 0.2\]"),
        (lambda: data.split(range(9), [0.8, 0.1]), "must sum to 1"),
        (lambda: data.split(range(9), [5, 5]), "sum to 9"),
        (lambda: data.split(range(9), [0.99, 0.01]), "leaves a part empty"),
        (lambda: data.split(iter(range(9)), [0.5, 0.5]), "A stream has no length"),
        (lambda: data.subset(range(9), [9]), "Index 9 is out of range for 9 rows"),
        (lambda: data.subset(range(9), [True]), "mask has 1 entries"),
        (lambda: data.subset(range(9), [0.5]), "sequence of indices"),
        (lambda: data.map(abs, range(9)), "Cannot take samples"),
    ],
)
def test_bad_arguments(action, message):
    with pytest.raises(pb.PullbackError, match=message):
        action()
