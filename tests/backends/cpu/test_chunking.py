"""Running steps chunk by chunk changes no bit."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import pullback as pb
from pullback import nn
from pullback._backends import programs
from pullback._backends.cpu import groups
from tests.backends.test_random_graphs import programs as random_programs

pytestmark = pytest.mark.filterwarnings("ignore:This line has compiled")


def run(function, arguments, in_chunks):
    """Return the bits of the results, and the executable. Chunks cost nothing, or everything."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "compiled", programs.ProgramCache(native=True))
        patch.setattr(groups, "_LEAST_WORK", 0 if in_chunks else np.inf)
        patch.setattr(groups.Group, "_alone", lambda self, step: 1e12)
        results = [np.asarray(x) for x in pb.leaves(pb.compile(function)(*arguments)).values()]
        made = [program.executable for program in programs.compiled._programs.values()]
    return results, made[-1] if made else None


@settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(random_programs())
def test_random_graphs_in_chunks_agree_with_the_reference(program):
    function, inputs = program.function(), [pb.asarray(x) for x in program.inputs.values()]
    with pb.eager():
        expected = [np.asarray(y) for y in function(*inputs)]
    for actual, wanted in zip(
        run(lambda *x: [+y for y in function(*x)], inputs, True)[0], expected, strict=True
    ):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def images():
    convolutions = [nn.Conv2d(None, 24, 3, stride, 1) for stride in (2, 1)]
    return nn.Sequential(
        convolutions[0], nn.GroupNorm(2, 24), nn.relu, convolutions[1], nn.MaxPool2d(2)
    ), (6, 15, 16, 3)


def sequences():
    lstm = nn.LSTM(16, 8)
    return nn.Sequential(nn.TransformerBlock(16, 2, dropout=0), lambda x: lstm(x)[0]), (6, 10, 16)


@pytest.mark.parametrize("make", [images, sequences])
def test_a_gradient_has_the_same_bits_in_chunks(make):
    model, shape = make()
    x = pb.random.normal(shape)
    model(x)
    pb.barrier()

    def gradient(model, x):
        return pb.value_with_gradient(lambda model, x: pb.sum(model(x) ** 2), model, x)

    (plain, whole), (chunked, cut) = (run(gradient, (model, x), each) for each in (False, True))
    assert not whole.table.inner
    assert cut.table.inner
    assert [x.tobytes() for x in plain] == [x.tobytes() for x in chunked]
