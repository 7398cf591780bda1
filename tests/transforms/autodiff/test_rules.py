"""Every VJP rule against central differences in float64, to second order."""

import numpy as np
import pytest

import pullback as pb
from pullback._graph import ops
from pullback._transforms.autodiff.rules import RULES
from tests.samples import COMPUTING, SAMPLES

STEP = 1e-6
STEPS = (STEP, -STEP)


def differentiable_samples(op):
    return [
        sample
        for sample in SAMPLES[op]
        if sample.smooth and any(x.dtype == np.float64 for x in sample.inputs)
    ]


def objective_of(sample, generator):
    """Return a scalar function of the sample's floats, and those floats.

    It is curved in the op's result, so that second derivatives also pass through the seed.
    """
    floats = [x for x in sample.inputs if x.dtype.kind == "f"]
    result = np.asarray(sample())
    weights = generator.normal(size=result.shape)

    def objective(tensors):
        remaining = iter(tensors)
        y = sample(
            *[next(remaining) if x.dtype.kind == "f" else pb.asarray(x) for x in sample.inputs]
        )
        y = y.astype(pb.float64)
        return (weights * (y + y * y)).sum() + sum((x * x * x).sum() for x in tensors)

    return objective, floats


def assert_gradient_matches(function, point, generator, label):
    gradients = pb.gradient(function, [pb.asarray(x) for x in point])
    for position, (x, gradient) in enumerate(zip(point, gradients, strict=True)):
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype), label
        direction = generator.normal(size=x.shape)
        moved = [[x + step * direction if each is x else each for each in point] for step in STEPS]
        ahead, behind = (float(function(list(map(pb.asarray, each)))) for each in moved)
        terms = np.asarray(gradient) * direction
        noise = 1e-7 * abs(terms).sum() + 1e-13 * abs(ahead) / STEP
        assert terms.sum() == pytest.approx((ahead - behind) / (2 * STEP), abs=noise), (
            f"input {position} of {label}"
        )


def slope_along(function, directions):
    def slope(tensors):
        pairs = zip(pb.gradient(function, tensors), directions, strict=True)
        return sum((gradient * direction).sum() for gradient, direction in pairs)

    return slope


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "op",
    [op for op in COMPUTING if differentiable_samples(op) and op is not ops.without_derivative],
    ids=str,
)
def test_gradient_matches_finite_differences(op, order):
    generator = np.random.default_rng(1)
    with pb.eager():
        for sample in differentiable_samples(op):
            function, point = objective_of(sample, generator)
            if order == 2:
                function = slope_along(function, [generator.normal(size=x.shape) for x in point])
            assert_gradient_matches(function, point, generator, sample)


def test_every_op_with_a_slope_has_a_smooth_sample():
    assert [op for op in COMPUTING if RULES[op] and not differentiable_samples(op)] == []
