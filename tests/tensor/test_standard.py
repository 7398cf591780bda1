"""Conformance to the Array API standard, with array-api-strict as the judge."""

import inspect
import itertools
import operator
import re
import warnings

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pullback as pb
from tests.helpers import assert_equal
from tests.samples.table import DTYPES, edges

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)

NAMES = [
    name
    for name in strict.__all__
    if name not in {"Device", "__version__"} and "flags" not in name.lower()
]
FUNCTIONS = [name for name in NAMES if inspect.isfunction(getattr(strict, name))]
ELEMENTWISE = {
    name: len(inspect.signature(getattr(strict, name)).parameters)
    for name in FUNCTIONS
    if "elementwise" in getattr(strict, name).__module__
}
OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift lt le gt ge eq ne"


def test_every_name_of_the_standard_exists():
    assert pb.__array_api_version__ == strict.__array_api_version__
    assert [name for name in NAMES if not hasattr(pb, name)] == []
    theirs = {name for name in dir(strict.asarray(0)) if not re.match("_[a-z]", name)}
    assert theirs - set(dir(pb.asarray(0))) <= {"__buffer__", "__annotations__"}


def test_every_function_takes_the_standards_parameters():
    for name in FUNCTIONS:
        ours, theirs = (inspect.signature(getattr(xp, name)).parameters for xp in (pb, strict))
        assert list(ours) == list(theirs), name
        for found, wanted in zip(ours.values(), theirs.values(), strict=True):
            assert found.kind == wanted.kind, name
            if isinstance(wanted.default, int | float | str | None):
                assert found.default == wanted.default, name


def test_inspection_api_describes_the_namespace():
    ours, theirs = pb.__array_namespace_info__(), strict.__array_namespace_info__()
    assert ours.capabilities() == {**theirs.capabilities(), "max dimensions": 32}
    assert ours.default_device() == pb.ones(1).device in ours.devices()
    for kind in (None, "numeric", ("bool", "signed integer"), "complex floating"):
        assert set(ours.dtypes(kind=kind)) == set(theirs.dtypes(kind=kind))
    pb.set_default_float(pb.float64)
    made = {"real floating": pb.ones(1), "integral": pb.asarray(1), "indexing": pb.argmax([1])}
    made["complex floating"] = pb.asarray(1j)
    assert ours.default_dtypes() == {kind: x.dtype for kind, x in made.items()}


def converted(value, xp):
    if isinstance(value, np.ndarray):
        return xp.asarray(value)
    if isinstance(value, np.dtype):
        return getattr(xp, value.name)
    return [converted(each, xp) for each in value] if isinstance(value, list) else value


def call(xp, function, *arguments, **options):
    function = getattr(xp, function) if isinstance(function, str) else function
    options = {name: converted(value, xp) for name, value in options.items()}
    return function(*converted(list(arguments), xp), **options)


def judged(function, *arguments, **options):
    """The standard's result, or None where it defines none."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            return call(strict, function, *arguments, **options)
        except (TypeError, ValueError, IndexError, OverflowError):
            return None


def assert_same(actual, expected, label, signs=True):
    if isinstance(expected, tuple):
        assert isinstance(actual, tuple), label
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, label)
        return
    assert isinstance(actual, pb.Tensor), label
    actual, expected = np.from_dlpack(actual), np.from_dlpack(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if expected.dtype.kind != "f":
        return np.testing.assert_array_equal(actual, expected, label)
    limits = np.finfo(expected.dtype)
    # Near a result of zero, these lose to cancellation as NumPy's do.
    least = limits.eps if label in ("logaddexp", "var", "std") else limits.smallest_subnormal
    np.testing.assert_allclose(actual, expected, 8 * limits.eps, 8 * least, err_msg=label)
    zeros = (expected == 0) & signs
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), label)


def grid(name, x):
    """The function's operands, such that each value meets each other. `clip` gets no bounds."""
    y = x[x >= 0] if x.dtype.kind == "i" and ("shift" in name or name == "pow") else x
    return [x[:, None], y] if ELEMENTWISE[name] == 2 else [x]


@pytest.mark.parametrize(
    ("dtype", "run"),
    [*((dtype, "numpy") for dtype in DTYPES), (pb.float32, "native"), (pb.float64, "native")],
    ids=str,
)
def test_elementwise_functions_at_special_values(dtype, run):
    values = np.append(edges(dtype), -dtype.type("nan")) if dtype.kind == "f" else edges(dtype)
    cases = {name: grid(name, values) for name in ELEMENTWISE}
    expected = {name: judged(name, *operands) for name, operands in cases.items()}
    cases = {name: converted(x, pb) for name, x in cases.items() if expected[name] is not None}
    assert len(cases) >= (55 if dtype.kind == "f" else 10)

    def every_function(cases):
        return {name: getattr(pb, name)(*operands) for name, operands in cases.items()}

    found = (pb.compile(every_function) if run == "native" else every_function)(cases)
    for name, actual in found.items():
        # The standard leaves the order of 0 and -0 open.
        assert_same(actual, expected[name], name, signs=name not in ("maximum", "minimum"))


def test_promotion_of_every_pair_of_dtypes():
    compared = 0
    for first, second in itertools.product(DTYPES, DTYPES):
        assert pb.can_cast(first, second) == judged("can_cast", first, second), (first, second)
        if (expected := judged("result_type", first, second)) is not None:
            assert converted(pb.result_type(first, pb.ones(1, dtype=second)), strict) == expected
            operands = np.array([True, False]), np.ones(2, first), np.zeros(2, second)
            assert_same(call(pb, "where", *operands), judged("where", *operands), "where")
            compared += 1
    assert compared == 61


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operator_with_a_python_number_on_either_side_and_in_place(name):
    plain, in_place = (getattr(operator, f"__{i}{name}__", None) for i in ("", "i"))
    compared = 0
    for dtype, number in itertools.product(DTYPES, [True, 3, 1.5]):
        x = np.array([1, 2, 4]).astype(dtype)
        for function, operands in [
            (plain, (x, number)),
            (plain, (number, x)),
            (in_place, (x, number)),
        ]:
            if function and (expected := judged(function, *copies(operands))) is not None:
                assert_same(call(pb, function, *operands), expected, f"{function} {operands}")
                compared += 1
    assert compared >= 12


def copies(operands):
    return [x.copy() if isinstance(x, np.ndarray) else x for x in operands]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_facts_about_a_dtype(dtype):
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"]
    for kind in [*kinds, "complex floating", pb.int8, ("bool", "real floating")]:
        assert pb.isdtype(dtype, kind) == judged("isdtype", dtype, kind)
    for number in (True, 1, 1.5):
        if (expected := judged("result_type", dtype, number)) is not None:
            assert converted(pb.result_type(dtype, number), strict) == expected
    if dtype != pb.bool:
        name = "finfo" if dtype.kind == "f" else "iinfo"
        ours, theirs = getattr(pb, name)(pb.ones(1, dtype=dtype)), vars(judged(name, dtype))
        assert ours._asdict() == {**theirs, "dtype": dtype}
        assert {type(value) for value in ours[:-1]} <= {int, float}


def tensors(min_dims=0, max_dims=3, dtypes=DTYPES, shape=None):
    """Arrays of small whole numbers, so that the order of a sum does not matter."""
    shapes = arrays.array_shapes(min_dims=min_dims, max_dims=max_dims, min_side=0, max_side=4)
    whole = arrays.arrays(
        int, shapes if shape is None else shape, elements=st.integers(0, 9), fill=st.nothing()
    )
    return st.builds(np.ndarray.astype, whole, st.sampled_from(dtypes))


def axis_of(x, extra=0):
    return st.integers(-x.ndim - extra, x.ndim + extra - 1)


def axes_of(x):
    return st.none() | axis_of(x) | arrays.valid_tuple_axes(x.ndim)


def like(x):
    return st.lists(tensors(dtypes=[x.dtype], shape=x.shape), min_size=1, max_size=3)


def indices_of(x, shape):
    size = min(x.shape)
    return arrays.arrays(int, shape, elements=st.integers(-size, max(0, size - 1)))


counts, offsets = st.integers(0, 3), st.integers(-6, 6)
maybe_dtypes, flags = st.sampled_from([None, *DTYPES]), st.booleans()


def of(*arguments, **options):
    return arguments, options


def reduction(x, **more):
    return of(x, **{"axis": axes_of(x), "keepdims": flags, **more})


def either(*values):
    return st.sampled_from(values)


# For each function, its arguments given a tensor `x`. Strategies among them are drawn from.
CALLS = {
    **dict.fromkeys(["all", "any", "count_nonzero", "max", "min", "mean"], reduction),
    **dict.fromkeys(["argmax", "argmin"], lambda x: reduction(x, axis=st.none() | axis_of(x))),
    **dict.fromkeys(["var", "std"], lambda x: reduction(x, correction=either(0, 0.5))),
    **dict.fromkeys(["tril", "triu"], lambda x: of(x, k=offsets)),
    **dict.fromkeys(["nonzero", "matrix_transpose", "from_dlpack"], of),
    **dict.fromkeys(["zeros_like", "ones_like", "asarray"], lambda x: of(x, dtype=maybe_dtypes)),
    **dict.fromkeys(["zeros", "ones"], lambda x: of(x.shape, dtype=x.dtype)),
    "sum": lambda x: reduction(x, dtype=either(None, *DTYPES[1:])),
    "astype": lambda x: of(x, either(*DTYPES), copy=flags),
    "full": lambda x: of(x.shape, x.dtype.type(1).item(), dtype=x.dtype),
    "full_like": lambda x: of(x, x.dtype.type(1).item()),
    "eye": lambda x: of(counts, st.none() | counts, k=offsets, dtype=x.dtype),
    "arange": lambda x: of(offsets, offsets, either(1, 2, -1, -3)),
    "linspace": lambda x: of(offsets, offsets, st.integers(0, 9), dtype=pb.float64, endpoint=flags),
    "meshgrid": lambda x: of(*[tensors(1, 1, [x.dtype])] * x.ndim, indexing=either("xy", "ij")),
    "broadcast_arrays": lambda x: of(x, tensors(shape=either((), x.shape[1:], (2, 1, 1, 1)))),
    "broadcast_to": lambda x: of(x, counts.map(lambda n: (n, *x.shape))),
    "concat": lambda x: of(like(x), axis=st.none() | axis_of(x)),
    "stack": lambda x: of(like(x), axis=axis_of(x, 1)),
    "unstack": lambda x: of(x, axis=axis_of(x)),
    "expand_dims": lambda x: of(x, axis_of(x, 1) | arrays.valid_tuple_axes(x.ndim + 1)),
    "squeeze": lambda x: of(x[None, ..., None], either(0, -1, (0, -1), ())),
    "flip": lambda x: of(x, axis=axes_of(x)),
    "moveaxis": lambda x: of(x, axis_of(x), axis_of(x)),
    "permute_dims": lambda x: of(x, st.permutations(range(-1, x.ndim - 1)).map(tuple)),
    "reshape": lambda x: of(x, st.permutations([-1, *x.shape[1:]]).map(tuple), copy=True),
    "repeat": lambda x: of(
        x,
        counts | tensors(dtypes=[pb.int8, pb.uint64], shape=x.shape[-1:]),
        axis=either(-1, None, 0),
    ),
    "roll": lambda x: of(x, offsets | st.tuples(offsets, offsets), axis=axes_of(x)),
    "tile": lambda x: of(x, st.lists(counts, max_size=4).map(tuple)),
    "diff": lambda x: of(
        x, axis=axis_of(x), n=counts, prepend=either(None, x), append=either(None, x)
    ),
    "take": lambda x: of(x, indices_of(x, counts), axis=axis_of(x)),
    "take_along_axis": lambda x: of(x, indices_of(x, (*x.shape[:-1], 2))),
    "clip": lambda x: of(x, min=st.none() | counts, max=either(None, 5, np.maximum(x[::-1], 3))),
}
TAKES = {
    **dict.fromkeys(["mean", "var", "std"], tensors(1, dtypes=DTYPES[-2:])),
    **dict.fromkeys(["tril", "triu", "matrix_transpose"], tensors(2)),
}


@pytest.mark.parametrize("name", CALLS)
@quick
@given(data=st.data())
def test_function_gives_the_standards_result(name, data):
    def drawn(value):
        return data.draw(value) if isinstance(value, st.SearchStrategy) else value

    arguments, options = CALLS[name](data.draw(TAKES.get(name, tensors(1))))
    arguments, options = list(map(drawn, arguments)), {key: drawn(x) for key, x in options.items()}
    expected = judged(name, *arguments, **options)
    assume(expected is not None)
    assert_same(call(pb, name, *arguments, **options), expected, name)


@quick
@given(arrays.mutually_broadcastable_shapes(num_shapes=3, min_side=0))
def test_broadcast_shapes(shapes):
    assert pb.broadcast_shapes(*shapes.input_shapes) == shapes.result_shape


def test_empty_has_the_shape_and_dtype_asked_for():
    made = pb.empty((2, 3)), pb.empty_like(pb.arange(2))
    assert [(x.shape, x.dtype) for x in made] == [((2, 3), pb.float32), ((2,), pb.int64)]


def test_namespace_of_a_tensor_is_pullback():
    assert (
        pb.ones(1).__array_namespace__()
        is pb.ones(1).__array_namespace__(api_version="2023.12")
        is pb
    )


def test_copy_false_gives_the_tensor_itself_or_refuses():
    x = pb.ones(2)
    assert pb.asarray(x, copy=False) is pb.astype(x, pb.float32, copy=False) is x
    assert pb.asarray(x, copy=True) is not x
    for source, dtype in [(x, pb.int8), (np.ones(2), None), ([1], None)]:
        with pytest.raises(ValueError, match="copy"):
            pb.asarray(source, dtype=dtype, copy=False)


def test_clip_keeps_the_dtype_whatever_its_bounds():
    assert_equal(pb.clip(np.uint8([0, 255]), -5, 300), np.uint8([0, 255]))
    assert_equal(pb.clip(np.float32([0, 2]), max=np.ones(1)), np.float32([0, 1]))
