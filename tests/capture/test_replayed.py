"""Ordinary steps are replayed. Following would give the same answers, but more slowly."""

import math
import os

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback._capture import code


@pb.custom_derivative
def doubled(x):
    return 2 * x


@pb.derivative_of(doubled)
def _(x):
    return doubled(x), lambda seed: 2 * seed


class Using(nn.Module):
    def __init__(self, function):
        self.layer, self.function = nn.Linear(4, 4), function

    def __call__(self, x):
        return self.function(self.layer, x)


MODELS = {
    "transformer": lambda: nn.TransformerBlock(4, 2),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 3, 3), nn.BatchNorm(3), nn.MaxPool1d(2)),
    "recurrence": lambda: nn.Sequential(nn.LSTM(4, 3), lambda outputs: outputs[0]),
    "math": lambda: Using(lambda f, x: f(x) / math.sqrt(x.shape[-1]) + np.pi),
    "namespace": lambda: Using(lambda f, x, xp=pb: xp.tanh(f(x)) + xp.zeros(4)),
    "einsum": lambda: Using(lambda f, x: pb.einsum("bti,btj->bij", f(x), x)),
    "scan": lambda: Using(lambda f, x: pb.scan(lambda h, row: (f(h) + row, h), x[0], x)[0]),
    "cond": lambda: Using(lambda f, x: pb.cond(x.sum() > 0, f, pb.tanh, x)),
    "while": lambda: Using(
        lambda f, x: pb.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]
    ),
    "switch": lambda: Using(lambda f, x: pb.switch(pb.argmax(x[0, :3, 0]), [f, pb.sin, f], x)),
    "vmap": lambda: Using(lambda f, x: pb.vmap(lambda row: f(row) * pb.random.normal())(x)),
    "jvp": lambda: Using(lambda f, x: pb.jvp(lambda x: pb.tanh(f(x)), (x,), (x,))[1]),
    "hessian": lambda: Using(lambda f, x: pb.hessian(lambda x: pb.tanh(f(x)), x[0, 0])),
    "fixed point": lambda: Using(lambda f, x: pb.fixed_point(lambda z: pb.tanh(f(z) / 4 + x), x)),
    "print": lambda: Using(lambda f, x: pb.print("mean", x.mean(), 1) or f(x)),
    "complex": lambda: Using(lambda f, x: pb.fft.irfft(pb.exp(pb.fft.rfft(f(x)) * 0.5j))),
    "special": lambda: Using(lambda f, x: pb.lgamma(abs(f(x)) + 1) + pb.erfc(x)),
    "draws": lambda: Using(lambda f, x: pb.random.gamma(pb.exp(f(x))) + pb.random.poisson(x)),
    "matrices": lambda: Using(
        lambda f, x: (
            pb.linalg.cholesky_solve(a := pb.linalg.expm(f(x)[0, :4]), a).sum()
            + pb.linalg.eigvals(a).real
        )
    ),
    "helpers": lambda: Using(
        lambda f, x: (
            pb.interp(pb.quantile(pb.split(f(x), 2)[0], 0.3), pb.arange(4.0), f(x)[0, 0])
            + pb.nan_to_num(pb.diag(x[0, 0]) * pb.one_hot(x.argmax(), 4)) * pb.allclose(x, x)
        )
    ),
    "checkpoint": lambda: Using(lambda f, x: pb.checkpoint(f)(x)),
    "custom rule": lambda: Using(lambda f, x: doubled(f(x))),
    "inner gradient": lambda: Using(lambda f, x: pb.gradient(lambda x: (f(x) ** 2).sum(), x)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_stops_running_its_python(name, followed_calls):
    model, optimizer, x = MODELS[name](), optim.AdamW(), np.ones((2, 6, 4), np.float32)

    @pb.compile
    def step(x):
        grads = pb.gradient(lambda model: model(x).mean(), model)
        optimizer.update(model, optim.clip_by_norm(grads, 1.0))

    for _ in range(3):
        step(x)
    followed_calls.clear()
    step(x)
    assert not followed_calls


def from_onnx(model, x, path):
    pb.onnx.export(model, (x,), path)
    return pb.onnx.load(path)


def from_a_graph_file(model, x, path):
    pb.graph.trace(model, x).save(path)
    return pb.graph.load(path)


@pytest.mark.parametrize("loaded", [from_onnx, from_a_graph_file])
def test_a_loaded_model_is_replayed_and_told_from_another(loaded, followed_calls, tmp_path):
    layer, x = nn.Linear(4, 4), pb.asarray(np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4))
    call = pb.compile(lambda model, x: model(x))
    for activation in (nn.relu, pb.tanh):
        model = loaded(nn.Sequential(layer, activation), x, tmp_path / "model")
        for _ in range(4):
            call(model, x)
        followed_calls.clear()
        np.testing.assert_allclose(call(model, x), activation(layer(x)), atol=1e-6)
        assert not followed_calls


def test_all_the_code_that_is_trusted_exists():
    assert [path for path in code._TRUSTED if not os.path.exists(path)] == []
