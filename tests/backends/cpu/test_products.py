"""Blocked products, and those that round differently: Winograd's, and those of bfloat16."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._backends import cpu, programs
from pullback._backends.cpu import blocking, matrix_unit, operands
from pullback._backends.cpu.blocking import BlockedContraction
from pullback._backends.cpu.rules import contraction
from pullback._backends.cpu.target import Target, host
from pullback._backends.cpu.terms import storages
from tests.backends.cpu.test_targets import graph_of_product

random = np.random.default_rng(0)


def with_gradients(layer, x, seed):
    y, pullback = pb.value_with_pullback(lambda layer, x: layer(x), layer, x)
    return y, pullback(seed)


def converted(tree, dtype):
    return pb.map_leaves(lambda x: x.astype(dtype), tree)


def operations(function, *arguments):
    with pb.profile() as profile:
        results = pb.compile(function)(*arguments)
    return results, sum(row.gflops * 1e9 * row.seconds for row in profile.rows())


@pytest.mark.parametrize(
    ("shape", "outputs", "padding"), [((4, 12, 12, 32), 32, 1), ((3, 13, 18, 70), 25, (0, 2))]
)
def test_winograd_does_less_and_rounds_as_little(shape, outputs, padding):
    layer, x = nn.Conv2d(shape[-1], outputs, 3, padding=padding), pb.random.normal(shape)
    arguments = layer, x, pb.random.normal(layer(x).shape)
    pb.barrier()
    actual, done = operations(with_gradients, *arguments)
    assert done < 0.55 * 3 * 2 * arguments[2].size * 9 * shape[-1]
    with pb.eager():
        exact = pb.leaves(with_gradients(*converted(arguments, pb.float64)))
    for path, found in pb.leaves(actual).items():
        wanted = np.asarray(exact[path])
        assert abs(np.asarray(found) - wanted).max() < 8 * 2.0**-23 * abs(wanted).max(), path


def test_winograd_keeps_a_nan_to_the_outputs_that_read_it():
    x = np.ones((4, 12, 12, 32), np.float32)
    x[1, 4, 7, 5] = np.nan
    expected = np.zeros((4, 12, 12, 32), bool)
    expected[1, 3:6, 6:9] = True
    np.testing.assert_array_equal(
        np.isnan(np.asarray(pb.compile(nn.Conv2d(32, 32, 3, padding=1))(x))), expected
    )


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(67, 45, bias=False), (33, 67)),
        (lambda: nn.Linear(600, 2, bias=False), (128, 600)),
        (lambda: nn.Linear(64, 1, bias=False), (2048, 64)),
        (lambda: nn.Conv2d(3, 40, 3, padding=1, bias=False), (5, 14, 14, 3)),
        (lambda: nn.Conv2d(32, 25, 3, 2, 1, bias=False), (4, 9, 9, 32)),
        (lambda: nn.Conv2d(16, 24, 2, 2, bias=False), (3, 8, 8, 16)),
    ],
)
def test_bfloat16_products_sum_in_float32(make, shape):
    # Sums of small whole numbers are exact in float32 and in any order, but not in bfloat16.
    def whole(like):
        return pb.asarray(random.integers(-9, 10, like.shape), dtype=pb.bfloat16)

    layer, x = make(), pb.zeros(shape)
    arguments = pb.map_leaves(whole, (layer, x, layer(x)))
    with pb.eager():
        exact = pb.leaves(converted(with_gradients(*converted(arguments, pb.float64)), pb.bfloat16))
    for path, found in pb.leaves(pb.compile(with_gradients)(*arguments)).items():
        np.testing.assert_array_equal(np.asarray(found), np.asarray(exact[path]), path, strict=True)


def test_the_instruction_for_pairs_is_used_where_it_exists():
    x = pb.ones((64, 64), dtype=pb.bfloat16) + pb.asarray(np.eye(64), dtype=pb.bfloat16)
    with pb.profile() as profile:
        pb.compile(pb.matmul)(x, x)
    summed = 32 if host().multiplies_pairs else 64
    assert any(f"x{summed}x64)" in row.name for row in profile.rows())


def run_blocked(is_blocked, function, *arguments):
    """Return the results, and how many products were blocked: all that can be, or none."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix_unit, "gains", lambda *_: False)
        patch.setattr(Target, "cache_bytes", 0 if is_blocked else np.inf)
        patch.setattr(operands, "_LONG_STRIDE", np.inf)
        patch.setattr(contraction, "_cycles", lambda *_: 0)  # No product is transposed.
        patch.setattr(programs, "compiled", programs.ProgramCache(native=True))
        results = list(map(np.asarray, pb.leaves(pb.compile(function)(*arguments)).values()))
        phases = [*programs.compiled._programs.values()][-1].executable.emitted.phases
    steps = [step for phase in phases for step in getattr(phase, "steps", [phase])]
    return results, sum(isinstance(step, BlockedContraction) for step in steps)


def in_blocks(pairs, flips, is_blocked):
    """Multiply pairs that are stored transposed as `flips` say."""

    def products(pairs):
        return [
            pb.matmul(*(x.mT if flip else x for x, flip in zip(pair, each, strict=True)))
            for pair, each in zip(pairs, flips, strict=True)
        ]

    stored = [
        [pb.asarray(x.mT.copy() if flip else x) for x, flip in zip(pair, each, strict=True)]
        for pair, each in zip(pairs, flips, strict=True)
    ]
    return run_blocked(is_blocked, products, stored)


def test_a_product_has_the_same_bits_in_blocks(target):
    cases = [  # The batch, the rows, the summed length, the columns, the dtype and the flips.
        ((), 101, 791, 331, "f4", (False, False)),
        ((2,), 107, 403, 277, "f4", (True, True)),
        ((), 3, 77, 1500, "f4", (False, False)),
        ((), 1, 70, 300, "f8", (False, True)),
        ((2,), 3, 397, 131, "f4", (False, True)),
        ((), 4, 64, 65, "i2", (True, True)),
        ((), 65, 7 * 384 + 1, 64, "f4", (False, True)),
        ((), 70, 64, 130, "i2", (True, False)),
    ]
    pairs = [
        [
            random.normal(0, 3, (*batch, *x)).astype(dtype)
            for x in [(rows, length), (length, columns)]
        ]
        for batch, rows, length, columns, dtype, _ in cases
    ]
    flips = [case[-1] for case in cases]
    (blocked, count), (plain, none) = (in_blocks(pairs, flips, x) for x in (True, False))
    assert (count, none) == (len(cases) + 1, 0)  # The last part of the long sum is apart.
    for (x, y), found, other in zip(pairs, blocked, plain, strict=True):
        np.testing.assert_allclose(found, x.astype("f8") @ y, atol=2e-3)
        np.testing.assert_array_equal(found, other, strict=True)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(67, 70, 3, 2, 1), (3, 13, 17, 67)),
        (lambda: nn.Conv2d(130, 64, 4, dilation=2), (12, 9, 8, 130)),
        (lambda: nn.Conv1d(128, 150, 5, groups=2), (2, 431, 128)),
    ],
)
def test_a_convolution_has_the_same_bits_in_blocks(make, shape, target):
    layer, x = make(), pb.random.normal(shape)
    arguments = layer, x, pb.random.normal(layer(x).shape)
    pb.barrier()
    (blocked, count), (plain, none) = (
        run_blocked(x, with_gradients, *arguments) for x in (True, False)
    )
    assert (count >= 2, none) == (True, 0)
    with pb.eager():
        exact = pb.leaves(with_gradients(*converted(arguments, pb.float64))).values()
    for found, other, expected in zip(blocked, plain, exact, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)
        np.testing.assert_array_equal(found, other, strict=True)


@pytest.mark.parametrize("half", [pb.bfloat16, pb.float16], ids=str)
def test_packing_widens_and_rounds_its_operands(half, target):
    def products(x, y, narrow_x, narrow_y):
        x, y, narrow_x, narrow_y = (z.astype(half).astype("f4") for z in (x, y, narrow_x, narrow_y))
        return x.mT @ y, narrow_x.mT @ narrow_y, narrow_x @ narrow_y[:, :70].mT, x[:1] @ y[:70]

    x, y = (random.normal(size=(403, n)).astype("f4") for n in (70, 131))
    arguments = x, y, x.astype(half), y.astype(half)
    (blocked, count), (plain, _) = (
        run_blocked(each, products, *map(pb.asarray, arguments)) for each in (True, False)
    )
    assert count == 4
    for found, other, expected in zip(blocked, plain, products(*arguments), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)
        np.testing.assert_array_equal(found, other, strict=True)


@pytest.mark.parametrize("dtype", [pb.float32, pb.bfloat16, pb.float16], ids=str)
def test_few_rows_do_not_pack_a_transpose(dtype, target, monkeypatch):
    def product(x, table):
        return x[:, -2:] @ table.T

    arguments = [pb.asarray(random.normal(size=x), dtype=dtype) for x in [(2, 3, 134), (203, 134)]]
    (plain,), _ = run_blocked(False, product, *arguments)
    monkeypatch.delattr(blocking, "_BlockedEmitter")
    (found,), count = run_blocked(True, product, *arguments)
    assert count == 1
    expected = product(*(np.asarray(x).astype("f8") for x in arguments))
    np.testing.assert_allclose(found.astype("f8"), expected, rtol=2**-8, atol=1e-4)
    np.testing.assert_array_equal(found, plain, strict=True)


def test_a_weight_of_halves_is_not_widened_in_memory(monkeypatch):
    monkeypatch.setattr(Target, "multiplies_pairs", False)
    phases = cpu.prepare(graph_of_product(1, 1000, 1000, pb.bfloat16)).emitted.phases
    used = storages(term for phase in phases for term in phase.terms)
    assert [storage.dtype for storage in used if storage.size >= 10**6] == [pb.bfloat16]
