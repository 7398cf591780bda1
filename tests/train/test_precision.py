import ml_dtypes
import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train

random = np.random.default_rng(0)
X, Y = (
    random.normal(size=(48, 40)).astype(np.float32),
    random.normal(size=(48, 30)).astype(np.float32),
)


def rounded(x):
    return np.asarray(x).astype(ml_dtypes.bfloat16).astype(np.float64)


class Listener(train.Callback):
    def after_backward(self, learner):
        pass


def learner_with(**options):
    loader = data.Loader((X, Y), batch_size=48)
    return train.Learner(
        nn.Linear(40, 30), optim.SGD(1.0), nn.mse_loss, loader, progress=False, **options
    )


@pytest.mark.parametrize("callbacks", [[], [Listener()]])
def test_only_the_products_are_rounded(callbacks):
    learner = learner_with(precision="bfloat16", callbacks=callbacks)
    weight, bias = np.asarray(learner.model.weight), np.asarray(learner.model.bias)
    outputs = rounded(rounded(X) @ rounded(weight)) + bias
    np.testing.assert_allclose(
        learner.predict(data.Loader((X,), batch_size=48)), outputs, atol=1e-6
    )
    learner.fit(epochs=1)
    seed = 2 * (outputs - Y) / Y.size
    assert learner.model.weight.dtype == learner.outputs.dtype == pb.float32
    np.testing.assert_allclose(learner.model.bias, bias - seed.sum(0), atol=1e-6)
    np.testing.assert_allclose(
        learner.model.weight, weight - rounded(rounded(X).T @ rounded(seed)), atol=1e-6
    )


def test_the_precision_may_change_and_holds_only_within_the_learner():
    learner, loader = learner_with(precision="bfloat16"), data.Loader((X,), batch_size=48)
    exact = X @ np.asarray(learner.model.weight) + np.asarray(learner.model.bias)
    assert abs(np.asarray(learner.predict(loader)) - exact).max() > 1e-3
    np.testing.assert_allclose(learner.model(X), exact, atol=1e-5)
    learner.precision = "float32"
    np.testing.assert_allclose(learner.predict(loader), exact, atol=1e-5)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match=r"\"float32\" or \"bfloat16\", not 'float16'"):
        learner_with(precision="float16")
