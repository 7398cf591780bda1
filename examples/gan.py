"""A GAN that learns to draw points on a ring, in a hand-written loop.

`Run` gives the loop its progress display, log, curves and snapshots. Stop the script at any
moment and start it again: it goes on where it was.
"""

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train

NOISE = 8
RADIUS = 2.0


def ring(count: int) -> np.ndarray:
    source = np.random.default_rng(0)
    angles, radii = source.uniform(0, 2 * np.pi, count), source.normal(RADIUS, 0.05, count)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=-1)


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.relu, nn.Linear(64, 64), nn.relu, nn.Linear(64, outputs)
    )


def main(epochs: int = 100, run_dir: str = "runs/gan") -> train.Run:
    pb.random.seed(0)
    generator, critic = network(NOISE, 2), network(2, 1)
    optimizers = [optim.Adam(lr=rate, betas=(0.5, 0.9)) for rate in (5e-4, 2e-3)]

    @pb.compile
    def step(real: pb.Tensor) -> None:
        noise = pb.random.normal((len(real), NOISE))
        fake = generator(noise)

        # The least-squares GAN: the critic scores real points 1 and generated ones 0.
        critic_loss, grads = pb.value_with_gradient(
            lambda critic: pb.mean((critic(real) - 1) ** 2) + pb.mean(critic(fake) ** 2), critic
        )
        optimizers[1].update(critic, grads)

        generator_loss, grads = pb.value_with_gradient(
            lambda generator: pb.mean((critic(generator(noise)) - 1) ** 2), generator
        )
        optimizers[0].update(generator, grads)

        distance = pb.mean(abs(pb.sqrt(pb.sum(fake**2, axis=-1)) - RADIUS))
        train.report(critic_loss=critic_loss, generator_loss=generator_loss, distance=distance)

    run = train.Run(
        {"generator": generator, "critic": critic, "optimizers": optimizers}, run_dir=run_dir
    )
    loader = data.Loader((ring(8192),), batch_size=128, shuffle=True)
    for (real,) in run.batches(loader, epochs=epochs):
        step(real)
    return run


if __name__ == "__main__":
    main()
