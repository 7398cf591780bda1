"""Solve the heat equation with a physics-informed network, started by Adam and finished by L-BFGS.

A rod with cold ends starts at `sin(pi x)`. The network sees only the equation and those conditions.
"""

import numpy as np

import pullback as pb
from pullback import nn, optim

DIFFUSIVITY = 0.2


def exact(points: pb.Tensor) -> pb.Tensor:
    x, t = points[:, 0], points[:, 1]
    return pb.sin(np.pi * x) * pb.exp(-DIFFUSIVITY * np.pi**2 * t)


def residual(network: nn.Module, point: pb.Tensor) -> pb.Tensor:
    """Return `du/dt - DIFFUSIVITY * d2u/dx2` at one point."""

    def temperature(x: pb.Tensor, t: pb.Tensor) -> pb.Tensor:
        return network(pb.stack([x, t]))[0]

    x, t = point
    warming = pb.gradient(lambda t: temperature(x, t), t)
    return warming - DIFFUSIVITY * pb.hessian(lambda x: temperature(x, t), x)


def main() -> None:
    pb.random.seed(0)
    network = nn.Sequential(nn.Linear(2, 16), pb.tanh, nn.Linear(16, 16), pb.tanh, nn.Linear(16, 1))
    inside, line = pb.random.uniform((256, 2)), pb.linspace(0, 1, 32)
    cold, hot = pb.zeros(32), pb.sin(np.pi * line)
    edges = [(line, cold), (cold, line), (pb.ones(32), line)]  # The start, and the two ends.
    edge, known = pb.concat([pb.stack(x, axis=1) for x in edges]), pb.concat([hot, cold, cold])

    def loss(network: nn.Module) -> pb.Tensor:
        residuals = pb.vmap(residual, in_axes=(None, 0))(network, inside)
        return (residuals**2).mean() + nn.mse_loss(network(edge)[:, 0], known)

    def report(stage: str, value: pb.Tensor) -> None:
        grid = pb.stack(pb.meshgrid(line, line), axis=-1).reshape(-1, 2)
        error = abs(network(grid)[:, 0] - exact(grid)).max()
        print(f"After {stage}: loss {value:.1e}, largest error {error:.4f}")

    optimizer = optim.Adam(lr=0.01)

    @pb.compile
    def step() -> pb.Tensor:
        value, grads = pb.value_with_gradient(loss, network)
        optimizer.update(network, grads)
        return value

    for _ in range(300):
        value = step()
    report("Adam", value)
    report("L-BFGS", optim.minimize(loss, network, steps=600, history=50))


if __name__ == "__main__":
    main()
