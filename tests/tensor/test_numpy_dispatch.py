"""No gradient is lost in NumPy, SciPy or `math`."""

import logging
import math
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, train
from pullback._tensor import numpy_functions
from tests.helpers import assert_close, assert_equal

MATRIX = np.array([[2.0, 0.3], [0.4, 1.5]])
CALLS = [
    *(f"np.{name}(x)" for name in ("exp", "arctan", "absolute", "sum", "prod", "amax", "amin")),
    *(f"np.{name}(x, 0)" for name in ("mean", "max", "min", "cumsum", "cumprod", "sort", "flip")),
    *(f"np.{name}(x)" for name in ("cumsum", "diff", "copy", "ravel", "transpose", "tril", "triu")),
    *(f"np.{name}(x, x.T)" for name in ("power", "maximum", "matmul", "dot", "outer", "tensordot")),
    *(f"np.{name}([x, MATRIX])" for name in ("concatenate", "stack", "vstack", "hstack")),
    *(f"np.linalg.{name}(x)" for name in ("norm", "inv", "det")),
    *(f"np.{name}(x, 0, 1)" for name in ("clip", "swapaxes", "moveaxis")),
    *(f"np.{name}(x, 1)" for name in ("roll", "pad", "trace", "take", "expand_dims")),
    *(f"np.{name}(x, 2)" for name in ("tile", "repeat", "dot")),
    "np.var(x, axis=1, ddof=1, keepdims=True) + np.std(x)",
    "np.sort(x, axis=None) * np.round(x / 2).sum()",
    "np.where(x > 1, x, 0)",
    "np.squeeze(np.reshape(x, (1, 4)))",
    "np.broadcast_to(x, (3, 2, 2))",
    "np.hstack([x[0], x[1, 0]]) + np.vstack([x[0, 0], x[1, 1]])",
    "np.take_along_axis(x, np.argsort(x), 1)",
    "np.real(x * (1 + 2j)) + np.imag(x * 3j) + np.angle(x + 1j)",
    "np.diag(x[0], 1) + np.diag(x).sum() + np.interp(x[0, 0], [-9, 9], x[1])",
    *(f"np.fft.{name}(x, 3).real" for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")),
    *(f"np.fft.{x}{y}(x).real" for x in ("fft", "ifft", "rfft", "irfft") for y in "2n"),
    "np.einsum('ij,kj', x, x)",
    "np.linalg.norm(x, 1) + np.linalg.norm(x, 1, axis=0) + np.linalg.norm(x, 2, keepdims=True)",
    "np.linalg.solve(x, x[0]) + np.linalg.slogdet(x)[1]",
    "np.linalg.cholesky(x @ x.T)",
    "MATRIX @ x + np.float64(2) ** x + np.add(MATRIX, x) * np.zeros_like(x)",
]


def function_of(expression):
    return eval(f"lambda x: {expression}", {"np": np, "math": math, "MATRIX": MATRIX})


@pytest.mark.parametrize("expression", CALLS)
def test_numpys_functions_keep_their_values_and_are_differentiated(expression):
    function, direction = function_of(expression), np.array([[1.0, -2.0], [3.0, 0.5]])
    value, pullback = pb.value_with_pullback(function, MATRIX)
    assert_close(value, function(MATRIX))
    seed = np.random.default_rng(0).normal(size=value.shape)
    change = function(MATRIX + 1e-6 * direction) - function(MATRIX - 1e-6 * direction)
    assert_close((pullback(pb.asarray(seed)) * direction).sum(), (change * seed).sum() / 2e-6, 1e-4)


def test_every_counterpart_is_tried():
    for function in numpy_functions._counterparts(pb):
        assert f".{function.__name__}(" in " ".join(CALLS)


def through_a_scan(function):
    return lambda x: pb.scan(lambda total, _: (total + function(x), None), 0 * x, pb.zeros(1))[0]


WRAPPERS = [lambda function: function, pb.compile, pb.checkpoint, through_a_scan]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_ufunc_is_differentiated_under_every_transform(wrap):
    function = wrap(lambda x: x * np.exp(x))
    for _ in range(3):
        assert_close(pb.gradient(function, 3.0), 4 * math.exp(3))


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    "expression",
    [
        "math.sin(x)",
        "float(x)",
        "np.asarray(x)",
        "np.array([x, x])[0]",
        "np.from_dlpack(x)",
        "np.sinc(x)",
        "np.cbrt(x)",
        "np.add.reduce(x[None])",
        "np.exp(x, dtype=np.float32)",
        "np.add(x, 1, out=np.zeros(()))",
        "math.isnan(math.sin(x))",
    ],
)
def test_a_conversion_that_would_lose_a_gradient_raises(expression, wrap):
    function = function_of(f"x * {expression}")
    with pytest.raises(pb.PullbackError, match=r"gradient would be lost|without values"):
        pb.gradient(wrap(function), 3.0)


def test_scipy_is_differentiated_or_raises():
    special = pytest.importorskip("scipy.special")
    assert_close(pb.gradient(special.erf, 0.0), 2 / math.sqrt(math.pi))
    for function in (special.gammaincc, special.xlogy, lambda x, y: special.logsumexp([x, y])):
        with pytest.raises(pb.PullbackError, match="without_derivative"):
            pb.gradient(function, 1.0, 2.0)


def test_explicit_reads_and_constants_stay_free(caplog):
    captured = pb.asarray(2.0)

    def function(x):
        logging.getLogger("test").warning("%.1f", x)
        texts = [f"{x:.1f}", "%.1f" % x, caplog.messages[0]]  # noqa: UP031
        assert texts == ["3.0"] * 3 and "3." in str(x)
        assert x.item() == x.tolist() == int(x) == pickle.loads(pickle.dumps(x)) == 3 and bool(x)
        is_finite = math.isfinite(x)
        assert is_finite and np.allclose(x, 3) and np.argmax(x) == 0 and np.ndim(x) == 0
        return x * float(captured) * float(pb.without_derivative(x))

    assert pb.gradient(function, 3.0) == 6


def test_outside_a_derivative_numpy_gives_arrays_and_operators_give_tensors():
    x, array = pb.asarray([0.1, 2.0]), np.ones(2, np.float32)
    for result in (np.exp(x), np.add(array, x), np.concatenate([x, x]), np.add.accumulate(x)):
        assert type(result) is np.ndarray
    for result in (array + x, array < x, sum([array, x]), np.float64(2) * x, array @ x):
        assert type(result) is pb.Tensor and result.dtype != pb.float64
    assert (np.float64(0.1) == x).tolist() == [True, False]


def test_adding_a_tensor_to_an_array_changes_the_array_and_keeps_the_gradient():
    def function(x):
        total = array
        total += x
        return total.sum()

    array = np.zeros(2, np.float32)
    function(pb.ones(2))
    assert_equal(pb.gradient(function, pb.ones(2)), pb.ones(2))
    assert array.tolist() == [2, 2]


def fit(loss, *callbacks):
    batches = [(pb.ones((2, 1)), pb.zeros((2, 1)))]
    model, optimizer = nn.Linear(1, 1), optim.SGD(0.1)
    train.Learner(model, optimizer, loss=loss, train=batches, callbacks=callbacks).fit(epochs=2)


def test_a_callback_reads_freely_but_a_loss_does_not():
    seen = []

    def callback(event, learner):
        if event == "after_loss":
            seen.append(float(learner.loss) - np.asarray(learner.loss))
            with pytest.raises(pb.PullbackError, match="gradient would be lost"):
                pb.gradient(math.sin, 1.0)

    fit(nn.mse_loss, callback)
    assert seen == [0, 0]
    with pytest.raises(pb.PullbackError, match="gradient would be lost"):
        fit(lambda y, _: y.sum() * math.exp(y.sum()))
