"""Sample the posterior of a linear regression by Hamiltonian Monte Carlo, in 64 chains at once.

The code is written for one chain, and `vmap` runs them all. The posterior is known exactly.
"""

import numpy as np

import pullback as pb

CHAINS, DRAWS, WARM_UP, NOISE = 64, 600, 100, 0.5
STEP, MOST_LEAPS = 0.03, 16


def observe() -> tuple[np.ndarray, np.ndarray]:
    """Return three correlated features, and noisy targets."""
    random = np.random.default_rng(0)
    features = random.normal(size=(40, 3)) + random.normal(size=(40, 1))
    return features, features @ [1.0, -2.0, 0.5] + random.normal(0, NOISE, 40)


def transition(energy, position: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
    """Follow a random momentum for a random time. Return the next position, and if it is new."""
    momentum = pb.random.normal(position.shape, dtype=position.dtype)

    def leap(state):
        position, momentum, left = state
        momentum = momentum - STEP / 2 * pb.gradient(energy, position)
        position = position + STEP * momentum
        return position, momentum - STEP / 2 * pb.gradient(energy, position), left - 1

    start = position, momentum, pb.random.integers(1, MOST_LEAPS + 1)
    proposal, last, _ = pb.while_loop(lambda state: state[2] > 0, leap, start)
    gain = energy(position) - energy(proposal) + (momentum @ momentum - last @ last) / 2
    is_accepted = pb.log(pb.random.uniform()) < gain  # Never, if the path has blown up to NaN.
    return pb.where(is_accepted, proposal, position), is_accepted


def main() -> None:
    pb.random.seed(0)
    features, targets = observe()

    def energy(weights: pb.Tensor) -> pb.Tensor:
        """Minus the log posterior, for a standard normal prior."""
        errors = (features @ weights - targets) / NOISE
        return (errors @ errors + weights @ weights) / 2

    def chain(start: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
        def step(position, _):
            position, is_accepted = transition(energy, position)
            return position, (position, is_accepted)

        draws, accepted = pb.scan(step, start, length=WARM_UP + DRAWS)[1]
        return draws[WARM_UP:], accepted[WARM_UP:]

    draws, accepted = pb.vmap(chain)(pb.random.normal((CHAINS, 3), dtype=pb.float64))
    draws = np.asarray(draws).reshape(-1, 3)

    covariance = np.linalg.inv(features.T @ features / NOISE**2 + np.eye(3))
    mean = covariance @ features.T @ targets / NOISE**2
    print(f"Accepted {np.mean(accepted):.0%} of {len(draws)} proposals")
    for n, (weight, spread) in enumerate(zip(mean, np.sqrt(covariance.diagonal()), strict=True)):
        found = f"{draws[:, n].mean():.4f} +- {draws[:, n].std():.4f}"
        print(f"Weight {n}: {found} (exactly {weight:.4f} +- {spread:.4f})")


if __name__ == "__main__":
    main()
