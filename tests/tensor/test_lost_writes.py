"""A write has NumPy's effect, stays in a tensor that is used, or raises."""

import textwrap

import numpy as np
import pytest

import pullback as pb
from tests.helpers import assert_equal

LOST = [
    "x[0][1] = 5",
    "x[0][1] += 1",
    "x[0][:2] = 5",
    "x[0][1:] *= 2",
    "x[0][1] = 5 if x.ndim else 6",
    "x.T[0] = 1",
    "x.mT[0][1] = 1",
    "x.reshape(-1)[0] = 1",
    "pb.reshape(x, -1)[0] = 1",
    "x.flatten()[0] = 1",
    "x[0][0], x[0][1] = 1, 2",
    "for row in x: row *= 2",
    "for row in x: row -= row.mean()",
    "for row in x: row[0] = 1; row[1] = 2",
    "for row in x.T: row[:] = 0",
    "for row in reversed(x): row += 1",
    "for i, row in enumerate(x): row *= i",
    "for row, other in zip(x, x): row += other",
    "for row in x:\n for j in range(3): row[j] = row[j] * 2",
    "for i in range(2):\n row = x[i]\n row[0] = 1",
    "def clear(row): row[0] = 0\nclear(x[0])",
    "np.copyto(x, 1)",
    "np.copyto(dst=x[0], src=1)",
    "np.clip(x, 0, 1, out=x)",
    "np.add(x, 1, out=x)",
    "np.add(np.ones(3), 1, x[0])",
    "np.add.at(x, 0, 1)",
    "np.fill_diagonal(x, 0)",
    "np.put(x, [0], 9)",
    "np.putmask(x, x > 1, 0)",
]
LOST_IN_ARRAYS = [
    "np.clip(x, 0, 1, x)",
    "np.nan_to_num(y := x / 0, copy=False)",
    "np.asarray(x)[0] = 1",
    "np.asarray(x)[0][1] += 1",
    "np.ravel(x)[0] = 1",
]
# Each has the effect on `x` that it has on an array.
KEPT = [
    "x[0] += 1",
    "x[0, 1:] *= 2",
    "y = x; y[0] = 1",
    "[x][0][1] = 5 if (y := x).ndim else 0",
    "(x if x.ndim else None)[0] = 1",
    "held = {'x': x}; held['x'][0] = 1",
    "def clear(rows): rows[0] = 0\nclear(x)",
    "row = x[0].copy(); row[1] = 5",
    "row = x[0]; row[1] = 5; x[0] = row",
    "for i, row in enumerate(x):\n row *= 2\n x[i] = row",
    "rows = list(x)\nfor row in rows: row *= 2\nx[0], x[1] = rows",
    "rows = list(x)\nfor i, row in enumerate(rows): row[i] = 7\nx[0], x[1] = rows",
    "rows = [x[0], x[1]]; rows[0][1] = 5; x[0] = rows[0]",
    "rows = []\nfor row in x:\n rows.append(row)\n row *= 2\nx[0], x[1] = rows",
    "row = x[0]\ndef store(): x[0] = row\nrow *= 2\nstore()",
    "row = x[0]\ntry:\n row *= 2\n 1 / 0\nexcept ZeroDivisionError: x[0] = row",
    "total = x.sum()\nfor row in x: total += row.sum()",
]


def function_of(statements):
    namespace = {"np": np, "pb": pb}
    exec(f"def f(x):\n{textwrap.indent(statements, ' ')}\n return x.sum()", namespace)
    return namespace["f"]


def at_the_top_level(statements, x):
    exec(statements, {"np": np, "pb": pb, "x": x})


def in_a_scan(statements, x):
    function = function_of(statements)
    pb.scan(lambda x, _: (x, function(x * 1)), x, pb.zeros(1))


WAYS = {
    "top level": at_the_top_level,
    "function": lambda statements, x: function_of(statements)(x),
    "gradient": lambda statements, x: pb.gradient(function_of(statements), x),
    "compile": lambda statements, x: pb.compile(function_of(statements))(x),
    "scan": in_a_scan,
}


def matrix():
    return pb.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("statements", LOST)
def test_a_write_that_would_vanish_raises_with_its_repair(statements, way):
    with pytest.raises(pb.PullbackError, match=r"x\[i, j\] = 5"):
        WAYS[way](statements, x := matrix())
    assert_equal(x, matrix())


@pytest.mark.parametrize("way", ["top level", "function", "compile"])
@pytest.mark.parametrize("statements", LOST_IN_ARRAYS)
def test_a_write_into_numpys_copy_raises(statements, way):
    with pytest.raises(pb.PullbackError, match=r"x\[i, j\] = 5"):
        WAYS[way](statements, matrix())


@pytest.mark.parametrize("way", ["top level", "function", "gradient"])
@pytest.mark.parametrize("statements", KEPT)
def test_other_writes_have_numpys_effect(statements, way):
    function_of(statements)(expected := np.asarray(matrix()))
    WAYS[way](statements, x := matrix())
    assert_equal(x, expected)


def test_a_slice_that_is_used_is_a_value_of_its_own():
    x = matrix()
    row = x[0]
    row[1] = 5
    array = np.asarray(x)
    array[0] = 9
    assert row.tolist() == [0, 5, 2] and x.tolist() == matrix().tolist()


def test_a_tensor_may_be_in_the_key_of_a_write():
    table = np.zeros((6, 2))
    table[np.argmax(matrix())][0] = 1
    table[np.asarray(pb.asarray([0, 1]))] = 2
    assert table.sum(axis=1).tolist() == [4, 4, 0, 0, 0, 1]


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_numpys_shuffle_has_its_effect():
    x = pb.arange(12.0).reshape(6, 2)
    np.random.default_rng(0).shuffle(expected := np.asarray(x))
    np.random.default_rng(0).shuffle(x)
    assert_equal(x, expected)


def test_pytorchs_transpose_is_told_from_numpys():
    assert matrix().transpose(1, 0).shape == matrix().transpose((0, 1)).T.shape == (3, 2)
    for x, axes in [(matrix(), (0, 1)), (matrix(), (-2, -1)), (pb.ones((1, 2, 3)), (1, 2))]:
        with pytest.raises(pb.ShapeError, match=rf"swapaxes\({axes[0]}, {axes[1]}\)"):
            x.transpose(*axes)
