"""Time a training step through XLA beside its peers: `python -m benchmarks.devices [workload ...]`.

By default that is `xla-cpu` beside plain JAX. With `--gpu` it is larger workloads on `gpu:0`,
beside JAX and torch.compile. Each contestant runs in a process of its own, in alternating rounds.
The peers find their data on the device, and nobody reads a loss before the end. On a GPU Pullback
runs twice: with its deterministic default, and as the peers run, with atomics and autotuning.
"""

import argparse
import os
import statistics

from benchmarks import contest, with_pullback, workloads
from benchmarks.compare import header, row

LARGE = {
    "mlp": workloads.mlp(4096, (1024, 8192, 4096, 10), steps=40),
    "cnn": workloads.cnn((256, 64, 64, 3), (128, 256, 512), kernel=3, hidden=1024, steps=40),
    "resnet": workloads.resnet((256, 64, 64, 3), (64, 64, 128, 128, 256, 256, 512), steps=40),
    "gpt": workloads.gpt((8, 1024), tokens=32768, width=768, blocks=12, heads=12, steps=40),
    "lstm": workloads.lstm((128, 256), tokens=8192, width=512, hidden=1024, steps=40),
}
# All three may round the operands of float32 products to TF32, as JAX does unless told otherwise.
TF32 = {"JAX_DEFAULT_MATMUL_PRECISION": "tensorfloat32", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}

FASTEST = "--xla_gpu_exclude_nondeterministic_ops=false"


def contestants(on_gpu, bfloat16):
    """Return each one's framework, environment and options."""
    if not on_gpu:
        shared = contest.KEEP_MEMORY | {"JAX_PLATFORMS": "cpu"}
        ours = shared | {"PULLBACK_DEVICE": "xla-cpu"}
        return {"Pullback": ("pullback", ours, {}), "JAX": ("jax", shared, {})}
    shared = TF32 | {"JAX_PLATFORMS": "cuda,cpu"}
    ours = shared | {"PULLBACK_DEVICE": "gpu:0"}
    options = {"precision": "bfloat16"} if bfloat16 else {}
    flags = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {FASTEST}".strip()}
    return {
        "Pullback": ("pullback", ours, options),
        "Pullback, not deterministic": ("pullback", ours | flags, options),
        "JAX": ("jax", shared, {"bfloat16": bfloat16}),
        "torch.compile": (
            "pytorch",
            shared,
            {"compiled": True, "bfloat16": bfloat16, "device": "cuda"},
        ),
    }


def measure(workload, entrants, rounds, tolerance):
    """Return the seconds of each contestant's median step, for each round."""
    weights, seconds = with_pullback.initial_weights(workload), {name: [] for name in entrants}
    for _ in range(rounds):
        results = {}
        for name, (framework, environment, options) in entrants.items():
            options = options if framework == "pullback" else options | {"weights": weights}
            results[name] = contest.run(framework, workload, environment, **options)
            contest.require_same_losses(results["Pullback"], results[name], tolerance)
            seconds[name].append(results[name].seconds)
    return seconds


def main():
    os.environ["PULLBACK_DEVICE"] = "cpu"  # The contestants need all of the GPU's memory.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(LARGE))
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--bfloat16", action="store_true", help="with --gpu: mixed precision")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    table = LARGE if arguments.gpu else workloads.STANDARD | workloads.AWKWARD
    if unknown := set(arguments.workloads) - set(table):
        parser.error(f"no workload {min(unknown)!r}; there are {', '.join(table)}")
    if arguments.bfloat16 and not arguments.gpu:
        parser.error("--bfloat16 needs --gpu")
    entrants = contestants(arguments.gpu, arguments.bfloat16)
    tolerance = 5e-2 if arguments.gpu else 2e-3
    header("Workload", *(f"{name}, ms" for name in entrants), "Time over the best peer's", "Range")
    for name in arguments.workloads:
        seconds = measure(table[name], entrants, arguments.rounds, tolerance)
        peers = [seconds[each] for each, entry in entrants.items() if entry[0] != "pullback"]
        rounds = zip(seconds["Pullback"], *peers, strict=True)
        ratios = [ours / min(theirs) for ours, *theirs in rounds]
        medians = [1e3 * statistics.median(each) for each in seconds.values()]
        cells = [f"{each:.2f}" for each in (*medians, statistics.median(ratios))]
        row(f"`{name}`", *cells, f"{min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
