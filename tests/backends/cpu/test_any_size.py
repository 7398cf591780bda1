"""Code that is compiled for any size gives the very bits of code that is compiled for one."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._backends import cpu, programs
from pullback._backends.cpu.target import host
from pullback._base.counters import totals
from pullback._graph import ops
from pullback._graph.ops import Geometry, Window
from pullback._tensor.applying import apply

pytestmark = pytest.mark.filterwarnings("ignore:This line has compiled")


def of(function, *shapes, sizes=(37, 64, 21, 48, 17, 65), compilations=3):
    """Each shape is a function of the size. An index comes as `(shape, limit)`."""
    return function, shapes, sizes, compilations


def convolved(x, weight, stride=1, padding=0):
    windows = tuple(Window(size, stride, 1, padding, padding) for size in weight.shape[:-2])
    return apply(ops.convolution, x, weight, geometry=Geometry(windows))


def recurrence(xs, weight):
    def turn(state, x):
        return (new := pb.tanh(state @ weight + x)), new

    last, every = pb.scan(turn, pb.zeros_like(xs[0]), xs)
    return last + every.sum(axis=0)


LONG = 2500, 3001, 2187, 2560, 2048, 4099
CASES = {
    "elementwise": of(
        lambda x, y: pb.exp(x) * y + pb.arange(len(y)), lambda n: (3, n), lambda n: (n,)
    ),
    "transpose": of(lambda x, y: x.T * y, lambda n: (n, n + 3), lambda n: (n + 3, n)),
    "rows": of(lambda x: nn.softmax(x) + x.mean(1, keepdims=True), lambda n: (5, n)),
    "columns": of(lambda x: x.sum(0) + x.max(0), lambda n: (n, 24)),
    "both axes": of(lambda x: x.sum((0, 1)) * x.mean(), lambda n: (4, n + 10, 8)),
    "long columns": of(lambda x: x.sum(0), lambda n: (n, 3), sizes=LONG, compilations=4),
    "long rows": of(lambda x: x.sum(), lambda n: (5 * n + 1,), sizes=LONG),
    "slices": of(lambda x: pb.concat([x[1:], x[:-2][::-1], x[-1:]]), lambda n: (n, 5)),
    "product": of(lambda x, w: x @ w, lambda n: (2, n, 20), lambda n: (20, 30)),
    "square": of(lambda x: (x @ x.T) @ x, lambda n: (n, 7)),
    "blocked": of(lambda x, w: x @ w, lambda n: (4 * n, 400), lambda n: (400, 420)),
    "blocked columns": of(lambda x, y: x @ y.T, lambda n: (70, 900), lambda n: (n + 200, 900)),
    "long product": of(
        lambda x, w: x @ w, lambda n: (n, 6), lambda n: (6, 5), sizes=LONG, compilations=4
    ),
    "halves": of(lambda x: (y := x.astype(pb.bfloat16)) @ y.T * 2, lambda n: (n, 9)),
    "complex": of(lambda x: abs((x * 1j + 1).mean(0)), lambda n: (n, 3)),
    "norm": of(lambda x, w: nn.LayerNorm(16)(x) * w, lambda n: (2, n + 20, 16), lambda n: (16,)),
    "attention": of(lambda *x: nn.attention(*x, causal=True), *[lambda n: (2, 2, n, 8)] * 3),
    "masked attention": of(
        lambda q, k, mask: nn.attention(q, k, k, mask=mask > -1),
        *(lambda n: (1, 2, n, 8), lambda n: (1, 2, 2 * n + 1, 8), lambda n: (1, 1, 1, 2 * n + 1)),
    ),
    "lookup": of(lambda x, i: x[i], lambda n: (2000, 32), lambda n: ((16, n), 2000)),
    "edges": of(lambda x, i: x[i], lambda n: (n, 12), lambda n: ((n * n // 7 + 300,), n)),
    "running": of(lambda x: pb.cumulative_sum(x, axis=0) + pb.sort(x, axis=0), lambda n: (n, 3)),
    "recurrence": of(recurrence, lambda n: (n, 2, 6), lambda n: (6, 6)),
    "sound": of(
        lambda *x: convolved(*x, stride=2, padding=1), lambda n: (2, n, 4), lambda n: (3, 4, 12)
    ),
    "winograd": of(
        lambda *x: convolved(*x, padding=1),
        lambda n: (2, n, 12, 24),
        lambda n: (3, 3, 24, 24),
        compilations=4,
    ),
    "images": of(
        lambda *x: convolved(*x, stride=2),
        lambda n: (n, 25, 25, 3),
        lambda n: (3, 3, 3, 10),
        compilations=4,
    ),
    "pool": of(lambda x: nn.MaxPool2d(3, 2)(x) + nn.AvgPool2d(3, 2)(x), lambda n: (2, n, 9, 4)),
}


def arguments_for(shapes, size):
    random, made = np.random.default_rng(size), []
    for shape in [each(size) for each in shapes]:
        if isinstance(shape[0], tuple):
            made.append(pb.asarray(random.integers(0, shape[1], shape[0])))
        else:
            made.append(pb.asarray(random.standard_normal(shape, np.float32) / 2))
    return made


def with_gradient(function, arguments, is_compiled=True):
    floats = [x for x in arguments if x.dtype == pb.float32]

    def both():
        def loss(floats):
            given = iter(floats)
            y = function(*[next(given) if x.dtype == pb.float32 else x for x in arguments])
            return pb.sin(y.astype(pb.float32)).sum(axis=-1 if y.ndim else None).sum()

        return [function(*arguments).astype(pb.float32), *pb.gradient(loss, floats)]

    return [np.asarray(x) for x in (pb.compile(both) if is_compiled else both)()]


def check(name, monkeypatch):
    function, shapes, sizes, most = CASES[name]
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
    before = totals.compilations
    found = [with_gradient(function, arguments_for(shapes, size)) for size in sizes]
    assert totals.compilations - before <= most
    for size, ours in zip(sizes[3:], found[3:], strict=True):  # Those that compiled nothing.
        with pb.eager():
            expected = with_gradient(function, arguments_for(shapes, size), False)
        for x, y in zip(ours, expected, strict=True):
            precision = 2e-2 if name == "halves" else 1e-3
            np.testing.assert_allclose(x, y, atol=precision * max(1, abs(y).max()))
        if size in (sizes[3], sizes[-1]):
            monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
            alone = with_gradient(function, arguments_for(shapes, size))
            assert [x.tobytes() for x in ours] == [x.tobytes() for x in alone], size


@pytest.mark.parametrize("name", CASES)
def test_later_sizes_compile_nothing_and_keep_their_bits(name, monkeypatch):
    check(name, monkeypatch)


@pytest.mark.parametrize("name", ["transpose", "square", "attention"])
def test_every_width_of_vectors(name, target, monkeypatch):
    check(name, monkeypatch)


def test_the_matrix_unit(monkeypatch):
    modelled = host()._replace(models_matrix_unit=True)
    monkeypatch.setattr(
        cpu, "prepare", lambda graph, *pairs: cpu.Executable(graph, modelled, *pairs)
    )
    monkeypatch.setattr("pullback._backends.cpu.matrix_unit.gains", lambda *_: True)
    check("square", monkeypatch)
