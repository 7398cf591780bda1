"""A function is traced and compiled once for sizes that vary, and gives the same answers."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from pullback._backends import cpu, programs
from tests.helpers import assert_close, counting, place

SIZES = 23, 40, 31, 64, 18, 17, 55, 32, 27


@pytest.fixture(autouse=True)
def own_programs(monkeypatch):
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))


def rows(count, width=4):
    return pb.asarray(np.random.default_rng(count).standard_normal((count, width), np.float32))


def swallowing(x):
    try:
        return x * x.shape[0].conjugate()
    except AttributeError:
        return x


def dividing(x):
    try:
        return x * (100 // (x.shape[0] - 27)) + 1 / (x.shape[0] - 32)
    except ZeroDivisionError:
        return x


TABLE, SPECIAL = rows(60), {64: 3.0, 17: 5.0}
FOR_ANY_SIZE = {
    "mean": lambda x: x.mean(0) / x.shape[0],
    "root": lambda x: x * x.shape[0] ** -0.5,
    "positions": lambda x: x[1:] * pb.arange(x.shape[0] - 1)[:, None],
}
BY_SIZE = {
    "branch": lambda x: x + 1 if x.shape[0] > 50 else x,
    "equal": lambda x: x * (2 if x.shape == (32, 4) else 1),
    "parity": lambda x: -x if x.shape[0] % 2 else x,
    "dict": lambda x: x * SPECIAL.get(x.shape[0], 1.0),
    "set": lambda x: x * (x.shape in {(27, 4)}),
    "len": lambda x: x / len(x),
    "math": lambda x: x * math.log(x.shape[0]),
    "text": lambda x: x * ("5" in f"{x.shape}"),
    "type": lambda x: x + 1 if type(x.shape[0]) is int and x.shape[0] > 50 else x,
    "attribute": swallowing,
    "division by zero": dividing,
    "power that is a float": lambda x: x.astype(pb.int32) * 2 ** (x.shape[0] // 9 - 2),
    "short table": lambda x: TABLE[: x.shape[0]].sum(0) + x,
    "size in the result": lambda x: (x, x.shape[0]),
    "halves": lambda x: x.reshape(2, -1, 2).sum(1),
}


@pytest.mark.filterwarnings("ignore:This line has compiled")
@pytest.mark.parametrize("name", FOR_ANY_SIZE | BY_SIZE)
def test_python_that_uses_a_size_gives_the_plain_answer(name, followed_calls):
    function = (FOR_ANY_SIZE | BY_SIZE)[name]
    compiled = pb.compile(function)
    for size in SIZES:
        with pb.eager():
            expected = function(rows(size))
        found = compiled(rows(size))
        for ours, theirs in zip(
            *(x if type(x) is tuple else [x] for x in (found, expected)), strict=True
        ):
            assert type(ours) is type(theirs)
            assert_close(ours, theirs)
    assert name in BY_SIZE or len(followed_calls) <= 3


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:32],
        lambda x: x.reshape(32, -1),
        lambda x: pb.roll(x, 32, axis=0),
        lambda x: pb.pad(x, ((0, -x.shape[0] % 32), (0, 0)), mode="edge"),
    ],
)
def test_an_op_that_does_nothing_at_one_size_leaves_the_bits_of_a_first_call(change):
    def loss(x):
        y = change(x)
        return pb.sin(y).sum() + pb.exp(x).sum() + (y * y).sum() + pb.tanh(x).sum()

    compiled, first = (pb.compile(lambda x: pb.gradient(loss, x)) for _ in range(2))
    for size in (40, 48, 56):
        compiled(rows(size))
    np.testing.assert_array_equal(compiled(rows(32)), first(rows(32)))


def test_effects_happen_once_for_each_call_and_later_sizes_still_compile_nothing():
    seen = []
    compiled = pb.compile(lambda x: seen.append(x.shape[0]) or x.sum(0))
    with counting() as counts:
        for size in SIZES:
            assert_close(compiled(rows(size)), np.asarray(rows(size)).sum(0))
    assert seen == list(SIZES) and {type(x) for x in seen} == {int}
    assert counts.compilations == 3


def test_an_argument_changes_in_place_once():
    total = pb.zeros(4)

    @pb.compile
    def add(x):
        x *= 2
        total[:] = total + x.sum(0)

    for size in SIZES:
        add(x := rows(size))
        assert_close(x, 2 * np.asarray(rows(size)))
    assert_close(total, sum(2 * np.asarray(rows(size)).sum(0) for size in SIZES), 1e-4)


def test_sizes_that_were_equal_by_chance_may_differ_later():
    compiled = pb.compile(lambda x, y: x @ y.T)
    for one, other in [(5, 5), (9, 9), (7, 7), (7, 12), (20, 3), (1, 6), (0, 6), (11, 8)]:
        assert_close(
            compiled(rows(one), rows(other)), np.asarray(rows(one)) @ np.asarray(rows(other)).T
        )


def test_a_bad_index_is_judged_by_the_size_of_its_own_call():
    pick, line = pb.compile(lambda x, i: x[i]), place()
    for size in SIZES:
        assert_close(pick(rows(size), pb.asarray([size - 1])), np.asarray(rows(size))[-1:])
    with pytest.raises(IndexError, match=f"(?s)25 is out of range.* to 24.*{line}"):
        pick(rows(25), pb.asarray([25]))


def test_a_size_that_stays_gets_code_of_its_own_with_the_same_bits():
    compiled = pb.compile(lambda x: nn.softmax(x.T) @ x)
    for size in SIZES:
        compiled(rows(size))
    with counting() as counts:
        results = {np.asarray(compiled(rows(29))).tobytes() for _ in range(50)}
    assert (len(results), counts.compilations) == (1, 1)


class Tagger(nn.Module):
    def __init__(self):
        self.words, self.places = nn.Embedding(30, 16), nn.Embedding(200, 16)
        self.block, self.head = nn.TransformerBlock(16, 2, 32), nn.Linear(16, 3)

    def __call__(self, tokens):
        x = self.words(tokens) + self.places(pb.arange(tokens.shape[1]))
        return self.head(self.block(x, mask=(tokens != 0)[:, None, None]))


LENGTHS = np.random.default_rng(0).integers(25, 70, 9).tolist()


def trained(steps, run_dir=None, schedule=lambda step: 0.01):
    """Each batch has its own length, so a process that resumes meets others first."""
    pb.random.seed(0)
    random = np.random.default_rng(1)
    samples = [(x, x % 3) for n in LENGTHS for x in random.integers(0, 30, (4, n))]
    model, loader = Tagger(), data.Loader(samples, 4)
    optimizer = optim.Adam(schedule, eps=1e-2)  # A tiny one makes a step of a zero's rounding.
    learner = train.Learner(model, optimizer, nn.cross_entropy, loader, run_dir=run_dir)
    learner.fit(steps=steps)
    return [np.asarray(x) for x in pb.leaves(model).values()]


def test_a_run_on_varying_lengths_resumes_to_the_bit_and_equals_the_reference(tmp_path):
    with counting() as counts:
        unbroken = trained(9)
    assert counts.compilations <= 3  # For the start, for the first length, and for any.
    with pb.eager():
        for ours, theirs in zip(unbroken, trained(9), strict=True):
            assert_close(ours, theirs, 1e-3)
    trained(6, tmp_path)
    script = f"from {__name__} import *; np.savez('{tmp_path}/end', *trained(9, '{tmp_path}'))"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
    resumed = np.load(tmp_path / "end.npz").values()
    assert [x.tobytes() for x in resumed] == [x.tobytes() for x in unbroken]


def test_a_loss_that_is_divided_by_sizes_is_replayed_and_accumulates_as_a_mean(followed_calls):
    def loss(y, targets):
        return ((y - targets) ** 2).sum() / y.shape[0] / y.shape[1]

    pb.random.seed(0)
    model, batches = nn.Linear(4, 4), [(rows(n), 2 * rows(n)) for n in SIZES]
    x = pb.concat([x for x, _ in batches])
    with pb.eager():
        expected = model.bias - 2 * (model(x) - 2 * x).mean(0) / 4
    learner = train.Learner(model, optim.SGD(1.0), loss, batches, accumulate=len(SIZES))
    learner.fit(steps=1)
    assert_close(model.bias, expected)
    assert len(followed_calls) < len(SIZES)


def test_a_schedule_runs_once_for_each_step():
    steps = []
    trained(5, schedule=lambda step: steps.append(step) or 0.01)
    assert [x for x in steps if x] == [1, 2, 3, 4]


def test_a_large_step_is_found_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pullback._backends.cpu.stored._LEAST_NODES", 400)

    def deep(x, scale):
        for _ in range(150):
            x = pb.tanh(x) * scale + 1
        return x

    def afresh(*arguments):
        monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
        return np.asarray(pb.compile(deep)(*arguments))

    first, lowered, lower = afresh(rows(3), 0.5), [], cpu.executable.lower
    monkeypatch.setattr(cpu.executable, "lower", lambda *x: lowered.append(x) or lower(*x))
    assert (afresh(rows(3), 0.5) == first).all() and not lowered
    with pb.profile() as profile:
        pb.compile(deep)(rows(3), 0.5)
    assert "tanh" in profile.table("kernel")
    for stored in (tmp_path / "steps").iterdir():
        stored.write_bytes(stored.read_bytes()[:-9])
    assert (afresh(rows(3), 0.5) == first).all() and len(lowered) == 2
    assert afresh(rows(4), 0.5).shape == (4, 4)


def test_an_integer_that_is_no_size_compiles_nothing():
    compiled = pb.compile(lambda x, step: x * step)
    with counting() as counts:
        for step in [*range(5), *[7] * 40]:
            assert_close(compiled(rows(3), step), np.asarray(rows(3)) * step)
    assert counts.compilations == 1
