"""Find a spring's stiffness and damping, by differentiating through its simulation."""

import numpy as np

import pullback as pb
from pullback import nn, optim


@pb.differentiable
class Spring:
    stiffness: float
    damping: float
    mass: float = pb.no_derivative(default=1.0)

    def acceleration(self, position: pb.Tensor, velocity: pb.Tensor) -> pb.Tensor:
        return -(self.stiffness * position + self.damping * velocity) / self.mass

    def positions_at(self, times: pb.Tensor) -> pb.Tensor:
        """Release it from position 1, and follow it to each time by the midpoint method."""

        def advance(state):
            position, velocity, remaining = state
            step = pb.minimum(remaining, 0.01)
            halfway = velocity + step / 2 * self.acceleration(position, velocity)
            change = self.acceleration(position + step / 2 * velocity, halfway)
            return position + step * halfway, velocity + step * change, remaining - step

        start = pb.ones_like(times), pb.zeros_like(times), times
        return pb.while_loop(lambda state: pb.any(state[2] > 0), advance, start)[0]


def observe(stiffness: float, damping: float) -> tuple[pb.Tensor, pb.Tensor]:
    """Return irregular times, and noisy positions from the exact solution for a unit mass."""
    random = np.random.default_rng(0)
    times, decay = random.uniform(0, 2, 64), damping / 2
    frequency = np.sqrt(stiffness - decay**2)
    swing = np.cos(frequency * times) + decay / frequency * np.sin(frequency * times)
    positions = np.exp(-decay * times) * swing + random.normal(0, 0.01, times.shape)
    return pb.asarray(times, dtype=pb.float32), pb.asarray(positions, dtype=pb.float32)


def main() -> None:
    times, observed = observe(stiffness=12.0, damping=0.8)
    spring, optimizer = Spring(stiffness=7.0, damping=2.0), optim.Adam(lr=0.1)

    def error(spring: Spring) -> pb.Tensor:
        return nn.mse_loss(spring.positions_at(times), observed)

    @pb.compile
    def step() -> pb.Tensor:
        loss, grad = pb.value_with_gradient(error, spring)
        optimizer.update(spring, grad)
        return loss

    for count in range(201):
        loss = step()
        if count % 50 == 0:
            print(f"Step {count:3}: RMS error {pb.sqrt(loss):.4f}")
    print(f"Stiffness {spring.stiffness:.2f} (truly 12), damping {spring.damping:.2f} (truly 0.8)")


if __name__ == "__main__":
    main()
