"""Random programs at random sequences of sizes, against the reference and a fresh process."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._backends import programs
from tests.helpers import counting

SEEDS, CALLS, COMPARED = range(4), 9, 2
# Each takes a matrix to a matrix. `w` has 6 rows and 6 columns, and `i` some small indices.
LINES = [
    "x.T @ pb.tanh(x) / x.shape[0]",
    "x - x.mean(0)",
    "x * x.var()",
    "nn.softmax(x, axis=0) * x.shape[0] ** 0.5",
    "pb.cumulative_sum(x, axis=0) / x.shape[0]",
    "pb.concat([x[::-2], x[:16], -x[-1:]])",
    "pb.roll(x, 8, axis=0) * x",
    "pb.pad(x, ((1, -x.shape[0] % 4), (0, 0)))",
    "x + pb.segment_sum(x[i] * 2, i[::-1], x.shape[0])",
    "x * pb.cos(pb.arange(x.shape[0]) / 3)[:, None]",
    "nn.attention(*[x[None, None]] * 3, causal=True)[0, 0]",
    "pb.scan(lambda h, row: (pb.tanh(h @ w + row),) * 2, x[0], x)[1]",
    "pb.vmap(lambda row: pb.gradient(lambda v: pb.sin(v @ w).sum(), row))(x)",
    "pb.real((x * 1j + 1) ** 2 * (x + 2j).mean(0))",
    "pb.tanh(x @ w) + x",
]
EDGES = [2, 3, 4, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65]


def case(seed):
    """Return a function, and the sizes to call it at."""
    source = random.Random(seed)
    order = random.Random(seed // 4).sample(LINES, len(LINES))  # Four seeds have all.
    lines = [f"x = {line}" for line in order[seed % 4 :: 4]]
    lines.sort(key=lambda line: "x.T" in line)  # It leaves no size that varies.
    text = "\n    ".join(["def forward(x, w, i):", *lines, "return x"])
    exec(text, names := {"pb": pb, "nn": nn})
    forward = names["forward"]

    def function(x, w, i):
        return forward(x, w, i), *pb.gradient(lambda x: pb.sin(forward(*x, i)).sum(), [x, w])

    sizes = source.sample(range(18, 90), CALLS - 3) + source.sample(EDGES, 3)
    return function, sizes[:3] + source.sample(sizes[3:], CALLS - 3)


def results(function, size):
    source = np.random.default_rng(size)
    x, w = (source.standard_normal((rows, 6), np.float32) / 2 for rows in (size, 6))
    indices = source.integers(0, 2, size // 2 + 3)
    return [np.asarray(y) for y in function(*map(pb.asarray, (x, w, indices)))]


def save_alone(path, chosen):
    """Compile each size as a process does that has met no other."""
    arrays = []
    for seed, size in chosen:
        programs.compiled = programs.ProgramCache(native=True)
        arrays += results(pb.compile(case(seed)[0]), size)
    np.savez(path, *arrays)


@pytest.mark.filterwarnings("ignore:This line has compiled")
def test_any_sequence_of_sizes_gives_the_reference_and_the_bits_of_a_fresh_process(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
    chosen = {}
    for seed in SEEDS:
        function, sizes = case(seed)
        compiled, served = pb.compile(function), {}
        for size in sizes:
            with counting() as counts:
                found = results(compiled, size)
            with pb.eager():
                for x, y in zip(found, results(function, size), strict=True):
                    np.testing.assert_allclose(x, y, atol=1e-3 * max(1, abs(y).max()))
            if not counts.compilations:
                served[seed, size] = found
        assert len(served) >= COMPARED, seed
        chosen |= list(served.items())[-COMPARED:]
    script = f"from {__name__} import *; save_alone({str(tmp_path / 'alone')!r}, {list(chosen)})"
    options = {"cwd": Path(__file__).parents[3], "env": os.environ | {"PULLBACK_THREADS": "2"}}
    subprocess.run([sys.executable, "-c", script], check=True, **options)
    alone = iter(np.load(tmp_path / "alone.npz").values())
    for key, found in chosen.items():
        assert [x.tobytes() for x in found] == [next(alone).tobytes() for _ in found], key
