"""Differentiable programming beside JAX: `python -m benchmarks.transforms [names]`.

A row is a function that returns a call for each framework. The two must give the same arrays.
"""

import functools
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import pullback as pb
from pullback import nn

ROUNDS, SECONDS_A_ROUND = 15, 0.1


def compiled(ours, theirs, *arrays):
    """Compile a function for each framework, and give both the same arguments."""
    ours, theirs = pb.compile(ours), jax.jit(theirs)
    tensors, others = jax.tree.map(pb.asarray, arrays), jax.tree.map(jnp.asarray, arrays)
    return lambda: ours(*tensors), lambda: jax.block_until_ready(theirs(*others))


def kalman_filter():
    """The gradient of a Kalman filter's likelihood: 1,000 steps, 6 states, float64"""

    def likelihood(xp, scan):
        def function(parameters, observations):
            transition, sensor, drift, noise = parameters
            drift, noise = (xp.eye(len(x), dtype=x.dtype) * xp.exp(x) for x in (drift, noise))

            def step(state, y):
                mean, covariance = state
                mean, covariance = transition @ mean, transition @ covariance @ transition.T + drift
                error, spread = y - sensor @ mean, sensor @ covariance @ sensor.T + noise
                gain = xp.linalg.solve(spread, sensor @ covariance).T
                surprise = error @ xp.linalg.solve(spread, error) + xp.linalg.slogdet(spread)[1]
                return (mean + gain @ error, covariance - gain @ spread @ gain.T), surprise

            start = xp.zeros(6, dtype=drift.dtype), xp.eye(6, dtype=drift.dtype)
            return -0.5 * scan(step, start, observations)[1].sum()

        return function

    random, ours = np.random.default_rng(0), likelihood(pb, pb.scan)
    transition = 0.8 * np.eye(6) + random.normal(0, 0.05, (6, 6))
    parameters = transition, random.normal(size=(3, 6)), np.full(6, -2.0), np.full(3, -1.0)
    return compiled(
        lambda parameters, ys: pb.gradient(lambda parameters: ours(parameters, ys), parameters),
        jax.grad(likelihood(jnp, jax.lax.scan)),
        parameters,
        random.normal(size=(1000, 3)),
    )


def ode_sensitivity():
    """A 2,000 x 4 sensitivity of predators and prey by Runge-Kutta, against `jacfwd`"""

    def path(xp, scan, h=0.01):
        def function(rates):
            a, b, c, d = rates

            def slope(z):
                return xp.stack([a * z[0] - b * z[0] * z[1], d * z[0] * z[1] - c * z[1]])

            def step(z, _):
                k1 = slope(z)
                k2 = slope(z + h / 2 * k1)
                k3 = slope(z + h / 2 * k2)
                z = z + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(z + h * k3))
                return z, z

            return scan(step, xp.ones(2, dtype=rates.dtype), None, length=1000)[1].reshape(-1)

        return function

    ours, theirs = path(pb, pb.scan), jax.jacfwd(path(jnp, jax.lax.scan))
    return compiled(lambda rates: pb.jacobian(ours, rates), theirs, np.array([1.5, 1.0, 3.0, 1.0]))


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def arrays_of(model):
    return [jnp.asarray(np.asarray(x)) for x in pb.leaves(model).values()]


def per_sample_gradients():
    """Per-sample gradients of a small CNN: 64 images of 28 x 28"""
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.relu, nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.relu, nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 10)),
    )

    def own(image, label):
        return pb.gradient(lambda model: nn.cross_entropy(model(image[None]), label[None]), model)

    def loss(weights, image, label):
        x, window = image[None], (1, 2, 2, 1)
        for kernel, bias in (weights[:2], weights[2:4]):
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout)
            x = jax.nn.relu(x + bias)
            x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")
        return cross_entropy(x.reshape(1, -1) @ weights[4] + weights[5], label[None])

    random, weights = np.random.default_rng(0), arrays_of(model)
    batch = np.float32(random.normal(size=(64, 28, 28, 1))), random.integers(0, 10, 64)
    ours, theirs = pb.compile(pb.vmap(own)), jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))
    tensors, others = list(map(pb.asarray, batch)), list(map(jnp.asarray, batch))
    return lambda: ours(*tensors), lambda: jax.block_until_ready(theirs(weights, *others))


def ensemble():
    """The gradients of an ensemble of 32 MLPs: 64-128-128-10, batch 128"""

    def build(_):
        layers = nn.Linear(64, 128), nn.Linear(128, 128), nn.Linear(128, 10)
        return nn.Sequential(layers[0], nn.relu, layers[1], nn.relu, layers[2])

    def own(model, x, labels):
        return pb.gradient(lambda model: nn.cross_entropy(model(x), labels), model)

    def loss(weights, x, labels):
        for weight, bias in (weights[:2], weights[2:4]):
            x = jax.nn.relu(x @ weight + bias)
        return cross_entropy(x @ weights[4] + weights[5], labels)

    random, models, axes = np.random.default_rng(0), pb.vmap(build)(pb.arange(32)), (0, None, None)
    batch = np.float32(random.normal(size=(128, 64))), random.integers(0, 10, 128)
    ours, theirs = pb.compile(pb.vmap(own, axes)), jax.jit(jax.vmap(jax.grad(loss), axes))
    tensors, others = list(map(pb.asarray, batch)), [arrays_of(models), *map(jnp.asarray, batch)]
    return lambda: ours(models, *tensors), lambda: jax.block_until_ready(theirs(*others))


def gaussian_process(count):
    def likelihood(xp, solve_triangular):
        def function(parameters, points, observed):
            length, scale, noise = xp.exp(parameters)
            distances = (((points[:, None] - points) / length) ** 2).sum(-1)
            covariance = scale * xp.exp(-distances / 2) + noise * xp.eye(count, dtype=points.dtype)
            lower = xp.linalg.cholesky(covariance)
            whitened = solve_triangular(lower, observed)
            return -whitened @ whitened / 2 - xp.log(xp.linalg.diagonal(lower)).sum()

        return function

    ours = likelihood(pb, pb.linalg.solve_triangular)
    theirs = likelihood(jnp, functools.partial(jax.scipy.linalg.solve_triangular, lower=True))
    points = np.random.default_rng(0).normal(size=(count, 2))
    return compiled(
        lambda parameters, *data: pb.value_with_gradient(lambda x: ours(x, *data), parameters),
        jax.value_and_grad(theirs),
        *(np.array([0.0, 0.0, -2.0]), points, np.sin(points).sum(1)),
    )


def small_gaussian_process():
    """A Gaussian process's likelihood and gradient: 100 points, float64"""
    return gaussian_process(100)


def large_gaussian_process():
    """A Gaussian process's likelihood and gradient: 800 points, float64"""
    return gaussian_process(800)


def spectrogram():
    """A log spectrogram: 16 clips of 4 s at 16 kHz, frames of 400 every 160"""

    def function(xp, clips, window):
        places = xp.arange(0, clips.shape[1] - len(window) + 1, 160)[:, None] + xp.arange(400)
        return xp.log1p(xp.abs(xp.fft.rfft(clips[:, places] * window)) ** 2)

    clips = np.float32(np.random.default_rng(0).normal(size=(16, 64_000)))
    ours, theirs = (functools.partial(function, xp) for xp in (pb, jnp))
    return compiled(ours, theirs, clips, np.float32(np.hanning(400)))


# Each row, with its target for how many times as fast as JAX it is.
ROWS = {
    kalman_filter: 1.5,
    ode_sensitivity: 1.0,
    per_sample_gradients: 1.5,
    ensemble: 1.5,
    small_gaussian_process: 1.0,
    large_gaussian_process: 1.0,
    spectrogram: 1.0,
}


def seconds(function, calls):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def require_same(ours, theirs):
    for x, y in zip(pb.leaves(ours).values(), jax.tree.leaves(theirs), strict=True):
        # A `relu` that rounds the other way changes a few elements, so compare the whole.
        error, size = (np.linalg.norm(np.ravel(z)) for z in (np.asarray(x) - y, y))
        assert error <= np.sqrt(np.finfo(y.dtype).eps) * 10 * size, "The results differ."


def main(names):
    jax.config.update("jax_enable_x64", True)
    pb.random.seed(0)
    print("| Task | Pullback, ms | JAX, ms | Times as fast | Target |\n|---|---|---|---|---|")
    for row in (row for row in ROWS if not names or row.__name__ in names):
        pair = row()
        for _ in range(4):
            require_same(*(function() for function in pair))
        calls = [max(1, int(SECONDS_A_ROUND / seconds(function, 2))) for function in pair]
        rounds = [list(map(seconds, pair, calls)) for _ in range(ROUNDS)]
        ours, theirs = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
        ratio = statistics.median(peer / own for own, peer in rounds)
        print(f"| {row.__doc__} | {ours:.3g} | {theirs:.3g} | {ratio:.2f} | {ROWS[row]} |")


if __name__ == "__main__":
    main(sys.argv[1:])
