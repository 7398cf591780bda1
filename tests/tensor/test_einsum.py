"""einsum, tensordot and vecdot, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pullback as pb
from pullback._capture.tracer import capture
from pullback._graph import ops
from tests.helpers import assert_close, assert_equal

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def integers(*shapes):
    generator = np.random.default_rng(0)
    return [np.asarray(generator.integers(-3, 4, shape)) for shape in shapes]


@st.composite
def equations(draw):
    sizes = {letter: draw(st.sampled_from([2, 3, 1, 4, 0])) for letter in "abcdZ"}
    terms, shapes = [], []
    for _ in range(draw(st.integers(1, 4))):
        letters = draw(st.lists(st.sampled_from("abcdZ"), max_size=4))
        stretched = draw(st.sampled_from(["", "", *letters]))
        shape = [1 if letter == stretched else sizes[letter] for letter in letters]
        if draw(st.booleans()):
            at = draw(st.integers(0, len(letters)))
            letters.insert(at, "...")
            shape[at:at] = draw(st.sampled_from([(), (3,), (2, 3), (2, 1), (1,)]))
        terms.append("".join(letters))
        shapes.append(tuple(shape))
    inputs = ",".join(terms)
    if draw(st.booleans()):
        return inputs, shapes
    kept = [letter for letter in sizes if letter in inputs and draw(st.booleans())]
    return f"{inputs} -> {''.join(draw(st.permutations([*kept, '...'])))}", shapes


@quick
@given(equations())
def test_einsum_is_numpys(case):
    subscripts, shapes = case
    operands = integers(*shapes)
    assert_equal(pb.einsum(subscripts, *operands), np.einsum(subscripts, *operands))


def test_einsum_promotes_and_keeps_narrow_integers():
    x = np.arange(6, dtype=np.int8).reshape(2, 3)
    assert_equal(pb.einsum("ij->i", x), np.einsum("ij->i", x))
    assert_equal(pb.einsum("ij,->ji", x, 0.5), x.T * np.float32(0.5))


def test_the_result_of_einsum_is_a_value_of_its_own():
    x = pb.ones(2)
    result = pb.einsum("i", x)
    result[0] = 5
    assert (x.tolist(), result.tolist()) == ([1, 1], [5, 1])


def test_einsum_is_differentiable_through_diagonals_and_compiles():
    a, b, c = (x.astype(np.float32) for x in integers((3, 3, 2), (2, 4), (4,)))
    gradients = pb.compile(lambda *xs: pb.gradient(lambda *xs: pb.einsum("iij,jk,k", *xs), *xs))
    da, db, dc = gradients(a, b, c)
    assert_close(da, np.eye(3)[..., None] * (b @ c))
    assert_close(db, np.outer(np.trace(a), c))
    assert_close(dc, np.trace(a) @ b)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "multiplications"),
    [
        ("ij,jk,k->i", [(50, 50), (50, 50), (50,)], 2 * 50 * 50),
        ("ir,rj,jk->ik", [(50, 1), (1, 50), (50, 90)], 2 * 50 * 90),
        ("i,j,ij->", [(50,), (50,), (50, 50)], 50 * 50 + 50),
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 4), (2, 3, 7, 4)], 2 * 3 * 5 * 7 * 4),
    ],
)
def test_einsum_becomes_the_cheapest_matrix_products(subscripts, shapes, multiplications):
    nodes = capture(lambda: pb.einsum(subscripts, *map(pb.ones, shapes)), [], "It").graph.nodes
    products = [node for node in nodes if node.op is ops.matmul]
    assert sum(node.type.size * node.inputs[0].shape[-1] for node in products) == multiplications


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ([(2, 3, 4), (3, 4, 5)], 2),
        ([(2, 3), (4,)], 0),
        ([(), ()], 0),
        ([(2, 0), (0, 3)], 1),
        ([(2, 3, 4), (4, 5, 2)], ([-1, 0], [0, 2])),
        ([(2, 3), (4, 2)], (0, 1)),
    ],
)
def test_tensordot_is_numpys(shapes, axes):
    x, y = integers(*shapes)
    assert_equal(pb.tensordot(x, y, axes=axes), np.tensordot(x, y, axes))


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [([(3,), (3,)], -1), ([(2, 1, 3), (4, 3)], -1), ([(2, 3, 4), (3, 1)], -2), ([(3, 2), (3,)], 0)],
)
def test_vecdot_is_numpys(shapes, axis):
    x, y = (each.astype(np.int16) for each in integers(*shapes))
    assert_equal(pb.vecdot(x, y, axis=axis), np.vecdot(x, y, axis=axis))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: pb.einsum(x, [0, 1]), TypeError, "takes a string"),
        (lambda x: pb.einsum("ij,jk", x), ValueError, "names 2 operands, but got 1"),
        (lambda x: pb.einsum("ijk", x), ValueError, r"'ijk' does not fit shape \(2, 3\)"),
        (lambda x: pb.einsum("i", x), ValueError, "does not fit"),
        (lambda x: pb.einsum("i1", x), ValueError, "has letters"),
        (lambda x: pb.einsum("...i...", x), ValueError, "at most one"),
        (lambda x: pb.einsum("ij->i->j", x), ValueError, "has letters"),
        (lambda x: pb.einsum("ij->k", x), ValueError, "no operand does"),
        (lambda x: pb.einsum("ij->ii", x), ValueError, "repeats 'i'"),
        (lambda x: pb.einsum("...j->j", x), ValueError, "has no '...'"),
        (lambda x: pb.einsum("ii", x[:1]), ValueError, "'i' has different sizes"),
        (lambda x: pb.einsum("ij,jk", x, x), ValueError, r"'j' .* \(2, 3\) and \(2, 3\)"),
        (lambda x: pb.einsum("...,...", x, x.T), ValueError, "'...' has different sizes"),
        (lambda x: pb.tensordot(x, x[:1], axes=1), ValueError, "Cannot pair"),
        (lambda x: pb.tensordot(x, x, axes=3), IndexError, "out of range"),
        (lambda x: pb.tensordot(x, x, axes=(0, 0, 0)), ValueError, "two operands"),
        (lambda x: pb.vecdot(x, x[:, :1]), ValueError, "differ on axis -1"),
    ],
)
def test_bad_arguments_are_refused(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(pb.ones((2, 3)))
    assert isinstance(caught.value, pb.PullbackError)
