"""The gradient of a long `scan` over a small state, beside JAX's: `python -m benchmarks.scan`."""

import multiprocessing
import os
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import pullback as pb

STEPS, ROUNDS, CALLS = 1000, 21, 20


def recurrence(xp, scan):
    """A recurrent net with a state of 16 numbers."""

    def loss(weight, inputs):
        def step(state, x):
            state = xp.tanh(state @ weight + x)
            return state, state

        return xp.sum(scan(step, xp.zeros(16), inputs)[1] ** 2)

    return loss, (16, 16), (16,)


def pendulums(xp, scan):
    """Eight driven pendulums, each with an angle and a speed."""

    def loss(stiffness, forces):
        def step(state, force):
            angle, speed = state
            speed = speed + 0.01 * (force - stiffness * xp.sin(angle))
            return (angle + 0.01 * speed, speed), angle

        return xp.sum(scan(step, (xp.ones(8), xp.zeros(8)), forces)[1] ** 2)

    return loss, (8,), (8,)


def spring(xp, scan):
    """One damped spring: two numbers, and next to no arithmetic."""

    def loss(stiffness, forces):
        def step(state, force):
            place, speed = state
            speed = 0.99 * speed + 0.01 * (force - stiffness * place)
            return (place + 0.01 * speed, speed), place

        return xp.sum(scan(step, (xp.ones(()), xp.zeros(())), forces)[1] ** 2)

    return loss, (), ()


def contestants(system, steps):
    """Return a function for each framework that computes the gradient and waits for it."""
    ours, parameter_shape, row_shape = system(pb, pb.scan)
    random, shapes = np.random.default_rng(0), (parameter_shape, (steps, *row_shape))
    arrays = [np.float32(random.uniform(0, 0.1, shape)) for shape in shapes]
    compiled = pb.compile(lambda x, inputs: pb.gradient(lambda x: ours(x, inputs), x))
    jitted = jax.jit(jax.grad(system(jnp, jax.lax.scan)[0]))
    tensors, theirs = list(map(pb.asarray, arrays)), list(map(jnp.asarray, arrays))
    return lambda: compiled(*tensors), lambda: jitted(*theirs).block_until_ready()


def seconds(function, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def first_call(steps):
    """Return how much longer the first call takes than the second."""
    with tempfile.TemporaryDirectory() as os.environ["PULLBACK_CACHE_DIR"]:
        function = contestants(recurrence, steps)[0]
        return seconds(function) - seconds(function)


def main():
    print("| System | Pullback, µs | JAX, µs | Times as fast |\n|---|---|---|---|")
    for system in (recurrence, pendulums, spring):
        pair = contestants(system, STEPS)
        np.testing.assert_allclose(*(function() for function in pair), rtol=2e-3)
        rounds = [[seconds(function, CALLS) for function in pair] for _ in range(ROUNDS)]
        ours, theirs = (1e6 * statistics.median(each) for each in zip(*rounds, strict=True))
        ratio = statistics.median(peer / own for own, peer in rounds)
        print(f"| {system.__name__} | {ours:.0f} | {theirs:.0f} | {ratio:.2f} |")

    print("\n| Steps | Compiling the recurrence with no kernel cached, s |\n|---|---|")
    for steps in (100, 1000, 10_000, 100_000):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"| {steps} | {pool.apply(first_call, (steps,)):.2f} |")


if __name__ == "__main__":
    main()
