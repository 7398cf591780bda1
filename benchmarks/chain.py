"""The time to differentiate a chain of ops: `python -m benchmarks.chain`.

It exits with 1 if an op of the longest chain costs over twice as much as one of the shortest.
"""

import sys
import time

import pullback as pb

LENGTHS = 12_500, 25_000, 50_000, 100_000


def seconds(length: int) -> float:
    def chain(x: pb.Tensor) -> pb.Tensor:
        for _ in range(length):
            x = pb.sin(x)
        return x

    start = time.process_time()
    float(pb.gradient(chain, 1.0))
    return time.process_time() - start


def main() -> int:
    seconds(100)
    costs = []
    print("| Ops | CPU seconds | Microseconds an op |\n|---|---|---|")
    for length in LENGTHS:
        total = seconds(length)
        costs.append(total / length)
        print(f"| {length:,} | {total:.2f} | {costs[-1] * 1e6:.0f} |", flush=True)
    return int(costs[-1] > 2 * costs[0])


if __name__ == "__main__":
    sys.exit(main())
