"""The workloads in JAX, as a bare loop at its best: one `jit`, donated buffers and optax.

A model is a function of Pullback's weights, which it takes in their order.
"""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import LEARNING_RATE


def linear(weights, x):
    return x @ next(weights) + next(weights)


def convolution(weights, x, stride=1):
    kernel = next(weights)
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    groups, strides = x.shape[-1] // kernel.shape[2], (stride,) * 2
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, None, None, layout, groups)


def norm(weights, x, axes):
    standard = jax.nn.standardize(x.astype(jnp.float32), axes).astype(x.dtype)
    return standard * next(weights) + next(weights)


def mlp(weights, x, widths):
    for _ in widths[2:]:
        x = jax.nn.relu(linear(weights, x))
    return linear(weights, x)


def cnn(weights, x, channels, **_):
    for _ in channels:
        x = jax.nn.relu(convolution(weights, x) + next(weights))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return linear(weights, jax.nn.relu(linear(weights, x.reshape(len(x), -1))))


def normalised_convolution(weights, x, stride=1):
    return norm(weights, convolution(weights, x, stride), (0, 1, 2))


def resnet(weights, x, channels, large_stem=False):
    normalised = functools.partial(normalised_convolution, weights)
    x = jax.nn.relu(normalised(x, 2 if large_stem else 1))
    if large_stem:
        padding = (0, 0), (1, 1), (1, 1), (0, 0)
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for inputs, outputs in itertools.pairwise((channels[0], *channels)):
        y = normalised(jax.nn.relu(normalised(x, 1 if inputs == outputs else 2)))
        x = jax.nn.relu(y + (x if inputs == outputs else normalised(x, 2)))
    return linear(weights, x.mean((1, 2)))


def mobile(weights, x, blocks, **_):
    normalised = functools.partial(normalised_convolution, weights)
    x = jax.nn.relu6(normalised(x, 2))
    for expansion, _, stride in blocks:
        y = jax.nn.relu6(normalised(x)) if expansion > 1 else x
        y = normalised(jax.nn.relu6(normalised(y, stride)))
        x = x + y if x.shape == y.shape else y
    return linear(weights, x.mean((1, 2)))


def gpt(weights, x, blocks, heads, tied, **_):
    table = next(weights)
    x = table[x] + next(weights)
    for _ in range(blocks):
        joint = linear(weights, norm(weights, x, -1)).reshape(*x.shape[:2], 3, heads, -1)
        is_fused = x.dtype == jnp.bfloat16 and jax.default_backend() == "gpu"
        attended = jax.nn.dot_product_attention(
            *jnp.unstack(joint, axis=2),
            is_causal=True,
            implementation="cudnn" if is_fused else None,
        )
        x = x + linear(weights, attended.reshape(x.shape))
        x = x + linear(weights, jax.nn.gelu(linear(weights, norm(weights, x, -1))))
    x = norm(weights, x, -1)
    return x @ table.T if tied else linear(weights, x)


def lstm(weights, x, hidden, **_):
    table, from_input, from_hidden, *biases = itertools.islice(weights, 5)

    def step(state, projected):
        admit, forget, candidate, output = jnp.split(projected + state[0] @ from_hidden, 4, -1)
        cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        y = jax.nn.sigmoid(output) * jnp.tanh(cell)
        return (y, cell), y

    zeros = jnp.zeros((len(x), hidden), table.dtype)
    _, y = jax.lax.scan(step, (zeros, zeros), table[x.T] @ from_input + sum(biases))
    return linear(weights, y.swapaxes(0, 1))


def halved(x):
    return x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x


def train_for(workload, steps, weights, bfloat16=False):
    """Return the time at the start and after each step, and each step's loss."""
    kinds = {"mlp": mlp, "cnn": cnn, "resnet": resnet, "mobile": mobile, "gpt": gpt, "lstm": lstm}
    model, optimizer = kinds[workload.kind], optax.adam(LEARNING_RATE)

    def loss_of(weights, x, y):
        if bfloat16:
            weights, x = jax.tree.map(halved, (weights, x))
        logits = model(iter(weights), x, **workload.sizes).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights, state, x, y):
        loss, grads = jax.value_and_grad(loss_of)(weights, x, y)
        changes, state = optimizer.update(grads, state)
        return optax.apply_updates(weights, changes), state, loss

    weights = [jnp.array(array) for array in weights.values()]
    state, losses = optimizer.init(weights), []
    inputs, labels = (x.reshape(steps, -1, *x.shape[1:]) for x in workload.data(steps))
    batches = [(jnp.asarray(x), jnp.asarray(y)) for x, y in zip(inputs, labels, strict=True)]
    times = [time.perf_counter()]
    for x, y in batches:
        weights, state, loss = step(weights, state, x, y)
        losses.append(loss)
        # The first step is timed whole. After it the host stays a step ahead of the device.
        losses[max(len(losses) - 2, 0)].block_until_ready()
        times.append(time.perf_counter())
    return times, [float(loss) for loss in losses]
