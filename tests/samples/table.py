"""A sample of an op, and the helpers that make its inputs."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

import pullback as pb
from pullback._graph import ops, types
from pullback._graph.node import OPS, Op
from pullback._graph.ops import Geometry, Window
from pullback._graph.types import HALVES, TensorType, boolean, float32, float64, int64, uint64
from pullback._tensor import elementwise
from pullback._tensor.applying import apply, apply_several

# These families hold graphs or Python functions, or reach no back end, and have their own tests.
STRUCTURAL = {"graph", "control", "custom", "foreign", "placement", "collective"}
COMPUTING = [op for op in OPS.values() if op.schema.__module__.rpartition(".")[2] not in STRUCTURAL]

# tests/backends/test_halves.py runs the float32 samples in half precision.
DTYPES = tuple(dtype for dtype in types.DTYPES if dtype not in HALVES and dtype.kind != "c")
FLOATS = (float32, float64)
INTEGERS = tuple(dtype for dtype in DTYPES if dtype.kind in "iu")
NUMBERS = INTEGERS + FLOATS
# Moving elements depends only on how they are stored.
STORAGES = (boolean, pb.uint8, pb.int16, float32, float64)
# Lengths on both sides of vectors of 4, 8 and 16 elements, and of their multiples.
STRADDLING = (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 67)


@dataclasses.dataclass
class Sample:
    """One use of an op. A `smooth` one is far from kinks and poles, so it has derivatives."""

    op: Op
    inputs: tuple[np.ndarray, ...]
    attributes: dict[str, Any]
    smooth: bool

    def __call__(self, *tensors):
        """Return the op's result. Several are flattened and joined, in their common dtype.

        Complex values come and go as their parts. tests/tensor/test_complex.py has the rest.
        """
        inputs = tensors or map(pb.asarray, self.inputs)
        if self.op in (ops.real, ops.imag):
            inputs = [elementwise.complex(*inputs)]
        if not self.op.has_several_results:
            return _in_parts(apply(self.op, *inputs, **self.attributes))
        results = apply_several(self.op, *inputs, **self.attributes)
        return pb.concat([_in_parts(y).reshape(-1) for y in results])

    def __str__(self):
        parts = [f"{x.dtype} {x.shape}" for x in self.inputs]
        parts += [f"{name}={value!r}" for name, value in self.attributes.items()]
        return f"{self.op.name}({', '.join(parts)})"


def _in_parts(y):
    return pb.stack([y.real, y.imag]) if y.dtype.kind == "c" else y


SAMPLES: dict[Op, list[Sample]] = {}
_generator = np.random.default_rng(0)


def _add(op, *inputs, smooth=False, **attributes):
    SAMPLES.setdefault(op, []).append(Sample(op, inputs, attributes, smooth))


def _takes(op, *dtypes):
    try:
        op.schema(*(TensorType((), dtype) for dtype in dtypes))
    except pb.DtypeError:
        return False
    return True


def ordinary(shape, dtype, low=-2.0, high=2.0):
    """Finite floats, or integers from the dtype's whole range."""
    if dtype.kind == "f":
        return _generator.uniform(low, high, shape).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(_generator.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    return np.asarray(_generator.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def tied(shape, dtype):
    """So few different values that many are equal."""
    return np.asarray(_generator.integers(0, 2 if dtype.kind == "b" else 3, shape)).astype(dtype)


def spoilt(shape, dtype):
    """Ordinary floats with a few NaNs and infinities among them."""
    x = ordinary(shape, dtype)
    x.flat[_generator.permutation(x.size)[:5]] = [np.nan, np.inf, -np.inf, -np.inf, np.nan]
    return x


def edges(dtype):
    """The values at which a dtype's arithmetic is most often wrong."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-9, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7.7]
        sizes += [20, 88.5, 100, 709, 2**23 + 1, 1e10, 2**52 + 1, limits.max, np.inf]
        return np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    limits, bits = np.iinfo(dtype), 8 * dtype.itemsize
    values = [0, 1, 2, 3, 7, bits - 1, bits, bits + 1, 100, limits.max // 2 + 1, limits.max]
    if dtype.kind == "i":
        values += [-1, -2, -3, -7, limits.min + 1, limits.min]
    return np.array(values, dtype)


def _pairs(dtype):
    return [grid.flatten() for grid in np.meshgrid(edges(dtype), edges(dtype), indexing="ij")]


_BROADCASTS = [
    ((), ()),
    ((5, 19), ()),
    ((1,), (3, 1)),
    ((7, 1), (1, 33)),
    ((2, 3, 17), (17,)),
    ((4, 1, 3), (2, 1, 5, 1)),
    ((0, 3), (3,)),
    ((1,), (2, 0)),
]


def _unary():
    names = "identity without_derivative negative absolute sign sqrt floor ceil round trunc"
    names += " exp expm1 log log1p tanh erf sin cos bitwise_invert"
    names += " log2 log10 tan asin acos atan sinh cosh asinh acosh atanh"
    domains = {
        **dict.fromkeys([ops.sqrt, ops.log, ops.log1p, ops.log2, ops.log10], (0.2, 2)),
        **dict.fromkeys([ops.tan, ops.asin, ops.acos, ops.atanh], (-0.9, 0.9)),
        ops.acosh: (1.2, 3),
    }
    for op, dtype in itertools.product(map(OPS.get, names.split()), DTYPES):
        if _takes(op, dtype):
            _add(op, np.concatenate([edges(dtype), ordinary(90, dtype, -12, 12)]))
            if dtype.kind == "f":
                _add(op, ordinary((3, 5), dtype, *domains.get(op, ())), smooth=True)
    for op, shape in itertools.product((ops.negative, ops.exp), [(), (0,), (1, 1), (2, 0, 3)]):
        _add(op, ordinary(shape, float64), smooth=True)
    for length in STRADDLING:
        _add(ops.tanh, ordinary(length, float32))
    _add(ops.exp, ordinary((301, 1009), float32))


def _binary():
    names = "add subtract multiply divide floor_divide remainder power maximum minimum chain"
    names += " equal not_equal less less_equal bitwise_and bitwise_or bitwise_xor"
    names += " left_shift right_shift atan2 hypot logaddexp"
    for op, dtype in itertools.product(map(OPS.get, names.split()), DTYPES):
        if _takes(op, dtype, dtype):
            _add(op, *(np.concatenate([x, ordinary(50, dtype)]) for x in _pairs(dtype)))
            if dtype.kind == "f":
                x, y = ordinary((3, 1, 5), dtype, 0.3), ordinary((2, 5), dtype, 0.3)
                _add(op, x, y, smooth=True)
    for (first, second), dtype in itertools.product(_BROADCASTS, FLOATS):
        _add(ops.subtract, ordinary(first, dtype), ordinary(second, dtype), smooth=True)
    for first, second in _BROADCASTS:
        _add(ops.multiply, ordinary(first, float64), ordinary(second, float64), smooth=True)
        _add(ops.less, ordinary(first, pb.int8), ordinary(second, pb.int8))
        _add(ops.threefry, ordinary(first, uint64), ordinary(second, uint64))
    for length in STRADDLING:
        _add(ops.add, ordinary((3, length), float32), ordinary(length, float32))
    for exponent in (0.5, -1, 2, 0):
        _add(ops.power, edges(float32), np.array(exponent, float32))
    _add(ops.threefry, *_pairs(uint64))


def _selection_and_conversion():
    for dtype in DTYPES:
        x, y = _pairs(dtype)
        _add(ops.where, ordinary(x.shape, boolean), x, y)
    for first, second in _BROADCASTS:
        x, y = ordinary(second, float64), ordinary((), float64)
        _add(ops.where, ordinary(first, boolean), x, y, smooth=True)
    for source, dtype in itertools.product(DTYPES, DTYPES):
        values = [edges(source), ordinary(21, source, -300, 300)]
        if source.kind == "f":
            powers = [
                sign * 2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)
            ]
            values += [np.add.outer(powers, [-1, -0.5, 0]).astype(source).flatten()]
        _add(ops.convert, np.concatenate(values), dtype=dtype)
    for source, dtype in itertools.product(NUMBERS, NUMBERS):
        if source.itemsize == dtype.itemsize and "i" in (source.kind, dtype.kind):
            _add(ops.bitcast, edges(source), dtype=dtype)
    _add(ops.convert, ordinary((2, 3), float64), dtype=float64, smooth=True)


def _reductions():
    layouts = [
        ((), ()),
        ((4, 3), ()),
        ((1,), (0,)),
        ((67,), (0,)),
        ((5, 33), (0,)),
        ((33, 5), (1,)),
        ((19, 17), (0, 1)),
        ((3, 9, 4), (1,)),
        ((3, 1, 18), (0, 2)),
        ((2, 3, 5, 7), (1, 3)),
        ((6, 5, 4, 32), (0, 1, 2)),
        ((0, 3), (1,)),
    ]
    large = [((300_007,), (0,)), ((4099, 37), (0,)), ((37, 4099), (1,))]
    for op in (ops.sum, ops.max, ops.min):
        for (shape, axes), dtype in itertools.product(layouts, FLOATS):
            _add(op, ordinary(shape, dtype), axes=axes, smooth=True)
        for shape, axes in large:
            _add(op, ordinary(shape, float32), axes=axes)
        for dtype, axis in itertools.product(NUMBERS if op is ops.sum else DTYPES, (0, 1)):
            _add(op, (spoilt if dtype.kind == "f" else ordinary)((9, 35), dtype), axes=(axis,))
    for length in STRADDLING:
        _add(ops.sum, ordinary((3, length), float32), axes=(1,))
        _add(ops.max, ordinary((3, length), float32, -9, -1), axes=(1,))
    _add(ops.min, ordinary((3, 19), float32, 1, 9), axes=(1,))
    _add(ops.max, np.full((2, 19), -np.inf, float32), axes=(1,))
    _add(ops.sum, ordinary((0, 3), float64), axes=(0,), smooth=True)
    _add(ops.sum, ordinary((2, 0), int64), axes=(0, 1))

    along = [((1,), 0), ((7, 10), 1), ((17, 5), 0), ((2, 35, 3), 1), ((0, 4), 1)]
    for op in (ops.softmax, ops.log_softmax):
        for (shape, axis), dtype in itertools.product(along, FLOATS):
            _add(op, ordinary(shape, dtype), axis=axis, smooth=True)
        _add(op, spoilt((7, 10), float32), axis=1)
        _add(op, np.array([[1000, 0], [0, -np.inf], [-np.inf, -np.inf]], float32), axis=1)
    for shape, axis in [*along, ((70_001,), 0)]:
        _add(ops.argmax, ordinary(shape, float32), axis=axis)
    for dtype in DTYPES:
        _add(ops.argmax, tied((5, 19), dtype), axis=1)
    for axis in (0, 1):
        _add(ops.argmax, spoilt((4, 5), float64), axis=axis)


def _shapes():
    for dtype in DTYPES:
        _add(ops.constant, bits=edges(dtype)[-1].tobytes(), dtype=dtype, shape=(3, 7))
    for value, shape in [(-0.0, ()), (np.inf, (17,)), (1, (0, 2))]:
        _add(ops.constant, bits=np.float32(value).tobytes(), dtype=float32, shape=shape)
    for shape in [(), (1,), (67,), (3, 1, 5), (2, 0)]:
        _add(ops.iota, shape=shape)

    def add(op, cases, name):
        """Every case in floats, and the first in every storage."""
        for number, (shape, value) in enumerate(cases):
            for dtype in FLOATS if number else STORAGES:
                _add(op, ordinary(shape, dtype), **{name: value}, smooth=True)

    reshapes = [
        ((6, 35), (7, 2, 15)),
        ((), (1, 1)),
        ((1, 1), ()),
        ((0, 3), (5, 0)),
        ((3, 5), (15,)),
    ]
    add(ops.reshape, reshapes, "shape")
    transposes = [((19, 33), (1, 0)), ((), ()), ((1, 5), (1, 0)), ((0, 3), (1, 0))]
    transposes += [((3, 4, 17), axes) for axes in itertools.permutations(range(3))]
    add(ops.transpose, [*transposes, ((2, 3, 4, 5), (2, 0, 3, 1))], "axes")
    broadcasts = [((5, 1), (2, 5, 19)), ((), (3, 17)), ((17,), (3, 17)), ((1,), (0,)), ((3,), (3,))]
    add(ops.broadcast, [*broadcasts, ((2, 1, 3), (2, 4, 3))], "shape")

    parts = [
        ((7, 40), (range(1, 6, 2), range(3, 38))),
        ((35,), (range(34, -1, -1),)),
        ((70,), (range(1, 70, 2),)),
        ((5, 60), (range(4, -1, -2), range(58, 2, -3))),
        ((4, 5, 3), (range(2, 3), range(5), range(1, 2))),
        ((2, 6, 6, 16), (range(2), range(1, 5), range(2, 6), range(16))),
        ((4, 5), (range(4), range(5))),
        ((4, 5), (range(0), range(5))),
        ((0, 5), (range(0), range(1, 3))),
        ((), ()),
    ]
    add(ops.slice, parts, "ranges")
    for number, (shape, ranges) in enumerate(parts):
        for dtype in FLOATS if number else STORAGES:
            x, fill = ordinary(tuple(map(len, ranges)), dtype), ordinary((), dtype)
            _add(ops.pad, x, fill, ranges=ranges, shape=shape, smooth=True)
    fill = np.array(np.nan, float32)
    _add(ops.pad, edges(float32)[:20], fill, ranges=(range(3, 23),), shape=(30,))

    joins = [
        ([(3, 5), (3, 1), (3, 19)], 1),
        ([(2, 17), (3, 17)], 0),
        ([(4,)], 0),
        ([(0,), (5,), (0,), (16,)], 0),
        ([(2, 1, 3), (2, 4, 3)], 1),
        ([(0, 2), (0, 3)], 1),
        ([(2, 1)] * 20, 1),
    ]
    for number, (shapes, axis) in enumerate(joins):
        for dtype in FLOATS if number else STORAGES:
            _add(ops.concatenate, *(ordinary(x, dtype) for x in shapes), axis=axis, smooth=True)


def _indexing():
    for dtype in INTEGERS:
        indices = _generator.integers(-9 if dtype.kind == "i" else 0, 9, (3, 7)).astype(dtype)
        _add(ops.checked_index, indices, size=9, noun="index")
    _add(ops.checked_index, np.array(2), size=3, noun="label")
    _add(ops.checked_index, np.zeros((0, 2), int64), size=0, noun="index")

    cases = [
        ((5, 19), [4, 0, 4, 2, 4, 0]),
        ((9,), _generator.integers(0, 9, 35)),
        ((4, 2, 3), [[3, 1], [1, 1], [0, 3]]),
        ((6, 16), 5),
        ((1, 1), [0, 0]),
        ((3, 4), [-1, 3, 2**62, -(2**63), 1]),
        ((3, 4), []),
        ((3, 0), [1, 2]),
        ((0, 2), []),
        ((50, 67), _generator.integers(0, 50, 3000)),
    ]
    for number, (shape, indices) in enumerate(cases):
        indices = np.array(indices, int64)
        for dtype in FLOATS if number else DTYPES:
            x, updates = ordinary(shape, dtype), ordinary(indices.shape + shape[1:], dtype)
            _add(ops.gather, x, indices, smooth=True)
            _add(ops.scatter, x, indices, updates, smooth=True)
            if dtype != boolean:
                _add(ops.scatter_add, x, indices, updates, smooth=True)
    x, updates = spoilt((4, 5), float32), spoilt((3, 5), float32)
    _add(ops.scatter_add, x, np.array([1, 1, 3]), updates)


def _products():
    sizes = [(1, 1, 1), (3, 5, 7), (1, 33, 17), (17, 33, 1), (9, 1, 31), (16, 16, 16), (13, 8, 65)]
    sizes += [(0, 3, 4), (3, 0, 4), (3, 4, 0), (29, 600, 10), (131, 67, 150), (5, 2500, 70)]
    cases = [((), *each) for each in sizes]
    cases += [((3,), 5, 4, 19), ((2, 1, 3), 7, 9, 2), ((0,), 2, 3, 4)]
    for (batch, rows, inner, columns), dtype in itertools.product(cases, FLOATS):
        x, y = ordinary((*batch, rows, inner), dtype), ordinary((*batch, inner, columns), dtype)
        _add(ops.matmul, x, y, smooth=True)
    for length in STRADDLING:
        _add(ops.matmul, ordinary((length, 6), float32), ordinary((6, length), float32))
    for dtype in INTEGERS:
        _add(ops.matmul, ordinary((5, 7), dtype), ordinary((7, 19), dtype))
    _add(ops.matmul, spoilt((11, 9), float32), tied((9, 19), float32))
    _add(ops.matmul, tied((11, 9), float32), spoilt((9, 19), float32))

    same = Window(3, before=1, after=1)
    convolutions = [  # The input, the output's channels, the windows and the groups.
        ((2, 9, 3), 5, (Window(3),), 1),
        ((1, 20, 4), 17, (Window(4, stride=3, dilation=2, before=5, after=1),), 1),
        ((2, 4, 2), 3, (Window(2, before=3, after=4),), 1),
        ((3, 8, 8, 1), 32, (same, same), 1),
        ((2, 7, 7, 16), 33, (same, same), 1),
        ((2, 5, 6, 19), 7, (Window(1), Window(1)), 1),
        ((2, 8, 7, 3), 4, (Window(1, stride=2), Window(2, stride=3)), 1),
        ((2, 9, 11, 3), 8, (Window(3, 2, 1, 0, 1), Window(5, 2, 1, 2, 2)), 1),
        ((1, 10, 9, 2), 3, (Window(3, 1, 3, 2, 0), Window(2, 2, 2, 1, 3)), 1),
        ((2, 3, 4, 5), 6, (Window(3), Window(4)), 1),
        ((1, 1, 1, 1), 1, (same, same), 1),
        ((2, 6, 5, 6), 9, (same, Window(2, stride=2)), 3),
        ((2, 6, 6, 18), 18, (same, same), 18),
        ((2, 5, 2), 6, (Window(2),), 2),
        ((2, 4, 5, 6, 2), 5, (Window(2), same, Window(3, 2, 1, 1, 0)), 1),
        ((1, 5, 3, 4, 4), 2, (Window(2, dilation=2), Window(1), Window(2, stride=2)), 2),
        ((0, 4, 4, 2), 3, (same, same), 1),
        ((2, 4, 4, 0), 3, (same, same), 1),
        ((9, 14, 14, 32), 64, (same, same), 1),
    ]

    def add(shape, channels, windows, groups, dtype, make_input):
        geometry, smooth = Geometry(windows, groups), make_input is ordinary
        kernel = (*(window.size for window in windows), shape[-1] // groups, channels)
        counts = [window.count(n) for window, n in zip(windows, shape[1:-1], strict=True)]
        x, weight = make_input(shape, dtype), ordinary(kernel, dtype)
        seed = make_input((shape[0], *counts, channels), dtype)
        shared = {"geometry": geometry, "smooth": smooth}
        _add(ops.convolution, x, weight, **shared)
        _add(ops.convolution_input_gradient, seed, weight, shape=shape, **shared)
        _add(
            ops.convolution_weight_gradient, x, ordinary(seed.shape, dtype), shape=kernel, **shared
        )

    for case, dtype in itertools.product(convolutions, FLOATS):
        add(*case, dtype, ordinary)
    add(*convolutions[7], float32, spoilt)


def _windows():
    slides = [
        ((3, 20), 1, Window(3)),
        ((11, 17), 0, Window(3, stride=2, dilation=2)),
        ((2, 12, 3), 1, Window(2, stride=5)),
        ((4,), 0, Window(4)),
        ((37,), 0, Window(1)),
        ((0, 5), 1, Window(2)),
    ]
    for number, (shape, axis, window) in enumerate(slides):
        slid = (*shape[:axis], window.count(shape[axis]), window.size, *shape[axis + 1 :])
        for dtype in FLOATS if number else STORAGES:
            place = {"axis": axis, "window": window, "smooth": True}
            _add(ops.windows, ordinary(shape, dtype), **place)
            if dtype != boolean:
                _add(ops.overlap_add, ordinary(slid, dtype), length=shape[axis], **place)

    halving, overlapping = Window(2, stride=2), Window(3, stride=2, before=1, after=1)
    pools = [
        ((2, 6, 8, 19), (halving, halving)),
        ((2, 7, 6, 5), (overlapping, overlapping)),
        ((3, 7, 5, 32), (halving, halving)),
        ((2, 11, 1), (Window(3),)),
        ((1, 9, 8, 3), (Window(2, dilation=3, after=1), Window(2, stride=3))),
        ((1, 4, 5, 4, 2), (halving, overlapping, Window(1))),
        ((2, 3, 3, 4), (Window(3), Window(3))),
        ((0, 4, 4, 2), (halving, halving)),
    ]

    def add(x, windows, smooth=False):
        pooled = ops.max_pool.schema(TensorType(x.shape, x.dtype), windows=windows).shape
        shared = {"windows": windows, "smooth": smooth}
        _add(ops.max_pool, x, **shared)
        _add(ops.max_pool_pick, ordinary(x.shape, x.dtype), x, **shared)
        _add(ops.max_pool_spread, ordinary(pooled, x.dtype), x, **shared)

    for (shape, windows), dtype in itertools.product(pools, FLOATS):
        add(ordinary(shape, dtype), windows, smooth=True)
    for shape, windows in pools[:2]:
        add(tied(shape, float32), windows)
        add(spoilt(shape, float32), windows)
        add(np.full(shape, -math.inf, float32), windows)
    for dtype in (boolean, *INTEGERS):
        _add(ops.max_pool, ordinary(pools[1][0], dtype), windows=pools[1][1])


for _family in (
    _unary,
    _binary,
    _selection_and_conversion,
    _reductions,
    _shapes,
    _indexing,
    _products,
    _windows,
):
    _family()
