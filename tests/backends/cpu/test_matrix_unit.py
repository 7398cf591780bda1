"""Products on AMX. They run on its model everywhere, and on the unit itself where there is one."""

import functools
import re

import numpy as np
import pytest
from llvmlite import binding

import pullback as pb
from pullback import nn
from pullback._backends import cpu, programs
from pullback._backends.cpu import amx, matrix_products, matrix_unit, object_files, threads
from pullback._backends.cpu.machine_code import Function
from pullback._backends.cpu.target import Target, host
from pullback._backends.cpu.tiles import Method
from pullback._base.system import native
from tests.backends.cpu.test_products import converted, with_gradients
from tests.backends.cpu.test_targets import AVX512, graph_of_product

MODEL = host()._replace(models_matrix_unit=True)
UNITS = {"model": MODEL} | ({"real": host()} if host().has_matrix_unit else {})
SAPPHIRE_RAPIDS = Target.describe(
    "x86_64-unknown-linux-gnu", "sapphirerapids", f"{AVX512},+amx-tile,+amx-bf16"
)
random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(
        matrix_unit, "is_usable", functools.cache(matrix_unit.is_usable.__wrapped__)
    )


@pytest.fixture(params=UNITS)
def unit(request):
    if request.param == "real" and not native.request_matrix_tiles():
        pytest.skip("The system does not lend the tiles.")
    return UNITS[request.param]


def run(target, function, *arguments, gains=True):
    """Return the results as arrays, and the names of the kernels that are products."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "prepare", lambda graph, *pairs: cpu.Executable(graph, target, *pairs))
        patch.setattr(programs, "compiled", programs.ProgramCache(native=True))
        if gains is not None:
            patch.setattr(matrix_unit, "gains", lambda *_: gains)
        pb.barrier()
        with pb.profile() as profile:
            results = pb.leaves(pb.compile(function)(*arguments))
            results = [np.asarray(x) for x in results.values()]
    return results, {row.name.partition(" (")[0] for row in profile.rows() if row.gflops}


def product(target, left, right, **options):
    (result,), names = run(target, pb.matmul, pb.asarray(left), pb.asarray(right), **options)
    return result, names


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def powers_of_two(low, high, *shape):
    return np.exp2(random.integers(low, high, shape)).astype(np.float32)


@pytest.mark.parametrize("dtype", [pb.float32, pb.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(67, 45, bias=False), (33, 67)),
        (lambda: nn.Linear(600, 401, bias=False), (390, 600)),
        (lambda: nn.Linear(16, 32, bias=False), (2, 1100, 16)),
        (lambda: nn.Conv2d(3, 40, 3, padding=1, bias=False), (5, 14, 14, 3)),
        (lambda: nn.Conv2d(32, 25, 3, 2, 1, bias=False), (4, 9, 9, 32)),
    ],
)
def test_layers_of_whole_numbers_are_exact(unit, make, shape, dtype):
    def whole(like):
        return pb.asarray(random.integers(-9, 10, like.shape), dtype=dtype)

    layer, x = make(), pb.zeros(shape)
    arguments = pb.map_leaves(whole, (layer, x, layer(x)))
    with pb.eager():
        exact = pb.leaves(converted(with_gradients(*converted(arguments, pb.float64)), dtype))
    found, names = run(unit, with_gradients, *arguments)
    assert names == {(Method.THREE_PIECES if dtype == pb.float32 else Method.ONE_PIECE).value}
    for actual, expected in zip(found, exact.values(), strict=True):
        np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)


SCALINGS = {
    "normal": lambda x, y: (x, y),
    "positive": lambda x, y: (abs(x), abs(y)),
    "each element": lambda x, y: (z * powers_of_two(-30, 30, *z.shape) for z in (x, y)),
    "rows and columns": lambda x, y: (
        x * powers_of_two(-55, 55, len(x), 1),
        y * powers_of_two(-55, 55, y.shape[1]),
    ),
    "against each other": lambda x, y: (x * (s := powers_of_two(-95, 95, len(y))), y / s[:, None]),
    "subnormal": lambda x, y: (x * np.float32(2.0**-130), y * np.float32(2.0**60)),
    "tiny products": lambda x, y: (x * np.float32(2.0**-65), y * np.float32(2.0**-65)),
    "huge products": lambda x, y: (x * np.float32(2.0**60), y * np.float32(2.0**60)),
}


@pytest.mark.parametrize("name", SCALINGS)
def test_three_pieces_round_no_worse_than_vectors(unit, name):
    left, right = SCALINGS[name](normal(70, 300), normal(300, 50))
    exact, scale = left.astype(float) @ right, abs(left).astype(float) @ abs(right)
    ours, plain = (
        (product(unit, left, right, gains=gains)[0] - exact) / scale for gains in (True, False)
    )
    assert np.sqrt(np.mean(ours**2)) <= np.sqrt(np.mean(plain**2))
    assert abs(ours).max() <= abs(plain).max()


@pytest.mark.parametrize("dtype", [pb.float32, pb.bfloat16], ids=str)
def test_infinities_and_nan_keep_their_meaning(unit, dtype):
    left, right = (random.integers(1, 3, shape).astype(dtype) for shape in [(40, 70), (35, 70)])
    left[3, 5], left[4, 69], left[7, :2], left[39, 0] = np.inf, -np.inf, (np.inf, -np.inf), np.nan
    right[2, 5], right[34, 9] = 0, np.inf
    left[9], left[9, 20], right[:, 20] = 0, pb.finfo(dtype).max, 1
    with np.errstate(invalid="ignore"):
        expected = (left.astype(float)[:, None] * right.astype(float)).sum(-1).astype(dtype)
    (found,), _ = run(unit, lambda x, y: x @ y.mT, pb.asarray(left), pb.asarray(right))
    np.testing.assert_array_equal(found.astype(float), expected.astype(float))


def test_a_nan_whose_bits_would_carry_stays_nan(unit):
    left = normal(40, 70)
    left.view(np.uint32)[[1, 2, 3], 0] = 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001
    found, _ = product(unit, left, normal(70, 35))
    assert np.isnan(found).sum(1).tolist() == [0, 35, 35, 35] + [0] * 36


def test_bits_depend_on_neither_threads_nor_layouts_nor_chunks(unit, monkeypatch):
    left, right = normal(416, 330), normal(330, 100)
    expected, _ = product(unit, left, right)
    for size in (1, 5):
        monkeypatch.setattr(threads, "team", functools.cache(functools.partial(threads.Team, size)))
        np.testing.assert_array_equal(product(unit, left, right)[0], expected)

    def others(left, right, spread, x, y):
        return left.mT @ right.mT, spread[:, ::2] @ y, pb.maximum(x[::-1] @ y, 0)

    operands = left.T.copy(), right.T.copy(), left.repeat(2, 1), left, right
    (turned, gathered, fused), _ = run(unit, others, *map(pb.asarray, operands))
    np.testing.assert_array_equal([turned, gathered], [expected, expected])
    np.testing.assert_array_equal(fused, np.maximum(expected[::-1], 0))


def test_only_large_products_go_to_the_unit(unit):
    for rows, length, columns, name in [
        (256, 256, 256, "matrix product"),
        (8, 256, 256, "product"),
        (256, 8, 256, "product"),
        (64, 64, 64, "product"),
    ]:
        assert product(unit, normal(rows, length), normal(length, columns), gains=None)[1] == {name}


def assert_on_vectors(target):
    left, right = normal(40, 70), normal(70, 35)
    found, names = product(target, left, right)
    assert names == {"product"}
    np.testing.assert_allclose(found, left.astype(float) @ right, atol=1e-4)


def test_vectors_are_used_if_the_system_refuses_the_tiles(monkeypatch):
    monkeypatch.setattr(Target, "has_matrix_unit", True)
    monkeypatch.setattr(native, "request_matrix_tiles", lambda: False)
    assert_on_vectors(host())


def test_vectors_are_used_if_the_setting_says_so(monkeypatch):
    monkeypatch.setenv("PULLBACK_AMX", "0")
    assert_on_vectors(MODEL)


@pytest.mark.parametrize("fault", ["exchanged operands", "a lost piece"])
def test_vectors_are_used_if_the_unit_gets_a_known_product_wrong(fault, monkeypatch, caplog):
    if fault == "a lost piece":
        small, large = matrix_products._PASSES[3]
        monkeypatch.setitem(matrix_products._PASSES, 3, [small[1:], large])
    else:
        right = amx.ModelledTiles.multiply_add
        monkeypatch.setattr(
            amx.ModelledTiles, "multiply_add", lambda x, *n: right(x, *n[::2], n[1])
        )
    assert_on_vectors(MODEL)
    assert "got a known product wrong" in caplog.text


@pytest.mark.parametrize(("dtype", "products"), [(pb.float32, 24), (pb.bfloat16, 4)], ids=str)
def test_the_real_instructions_compile_for_sapphire_rapids(dtype, products, monkeypatch):
    graph = graph_of_product(600, 600, 600, dtype)
    monkeypatch.setattr(matrix_unit, "is_usable", lambda _: True)
    monkeypatch.setattr(
        "pullback._backends.cpu.executable.load",
        lambda texts, *_: dict.fromkeys(texts, Function(1, None)),
    )
    (text,) = [
        x.text
        for x in cpu.Executable(graph, SAPPHIRE_RAPIDS).emitted.kernels.values()
        if "tdp" in x.text
    ]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    emitter = object_files.new_emitter(SAPPHIRE_RAPIDS.machine)
    assembly = emitter.emit_assembly(binding.parse_assembly(text))
    names = re.findall(r"^\s+(ldtilecfg|tile\w+|tdp\w+)", assembly, re.MULTILINE)
    assert (names[0], names.count("ldtilecfg"), names.count("tilerelease")) == ("ldtilecfg", 1, 1)
    assert names.count("tdpbf16ps") == products
    assert {"tilezero", "tileloadd", "tilestored"} <= set(names)
    # LLVM does not follow what the registers hold, so it must keep the order that was written.
    written = re.findall(r"call .*\.(?:tileloadd64|tdpbf16ps)\((.*)\)", text)
    emitted = re.findall(r"(?:tileloadd|tdpbf16ps)\s(.*)", assembly)
    assert [re.findall(r"i8 (\d)", x) for x in written] == [
        re.findall(r"tmm(\d)", x)[::-1] for x in emitted
    ]
