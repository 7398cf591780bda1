"""Random graphs give the same values on the native back end as on the reference.

Every value is a small whole number, an infinity or NaN. Sums of those are exact in any order, so
the results must be equal, however many comparisons and roundings follow.
"""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pullback as pb
from pullback import nn
from pullback._graph import ops
from pullback._graph.ops import Geometry, Window
from pullback._tensor.applying import apply

GREATEST_VALUE, MOST_ELEMENTS = 50, 4000
SIZES = st.sampled_from([3, 2, 1, 5, 4, 7, 17, 16, 8, 33, 3, 2, 1, 9, 6, 0])

UNARY = [
    "-{0}",
    "abs({0})",
    "pb.sign({0})",
    "nn.relu({0})",
    "{0} * 2 - 1",
    "pb.floor({0} / 3)",
    "pb.floor(pb.sqrt({0}))",
    "pb.round(8 * pb.tanh({0}))",
    "pb.round(8 * pb.exp(-abs({0})))",
    "pb.round(4 * pb.log({0}))",
    "pb.isnan({0}).astype({0}.dtype)",
    "({0}.astype(pb.int8) >> 1).astype({0}.dtype)",
    "{0}.astype(pb.float64)",
    "{0}.astype(pb.float32)",
    "{0} + pb.arange({0}.size).reshape({0}.shape) % 5",
]
BINARY = [
    "{0} + {1}",
    "{0} - {1}",
    "{0} * {1}",
    "pb.trunc({0} / abs({1}))",
    "pb.maximum({0}, {1})",
    "pb.minimum({0}, {1})",
    "pb.where({0} < {1}, {0}, -{1})",
    "pb.where(({0} == {1}) | ({1} > 1), 3.0, {0})",
]
NAMES = {"pb": pb, "nn": nn, "ops": ops, "apply": apply, "Geometry": Geometry, "Window": Window}


class Program:
    """Python source, so that a failure prints as a script that shows it."""

    def __init__(self):
        self.inputs, self.lines, self.outputs = {}, [], []

    def function(self):
        namespace = dict(NAMES)
        exec(self.source(), namespace)
        return namespace["function"]

    def source(self):
        body = [*self.lines, f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def function({', '.join(self.inputs)}):", *body])

    def __repr__(self):
        types = [f"# {name}: {x.dtype} {x.shape}" for name, x in self.inputs.items()]
        return "\n".join(["", *types, self.source()])


class Builder:
    """Grows a program one line at a time, running it on the reference to learn its shapes."""

    def __init__(self, draw):
        self.draw = draw
        self.generator = np.random.default_rng(draw(st.integers(0, 1000)))
        self.program = Program()
        self.values = {}

    def choose(self, options):
        return self.draw(st.sampled_from(list(options)))

    def shape(self, most_axes=4):
        return tuple(self.draw(st.lists(SIZES, max_size=most_axes).filter(_is_small)))

    def given(self, array):
        name = f"x{len(self.program.inputs)}"
        self.program.inputs[name], self.values[name] = array, pb.asarray(array)
        return name

    def floats(self, shape, finite=False):
        array = np.array(self.generator.integers(-4, 5, shape), self.choose(["f4", "f4", "f8"]))
        if array.size and not finite and self.choose([False, False, True]):
            array.flat[self.generator.integers(0, array.size, 3)] = [np.nan, np.inf, -np.inf]
        return self.given(array)

    def partner(self, x):
        """An earlier value or a new input that broadcasts with `x`."""
        shape = self.values[x].shape
        if self.draw(st.booleans()):
            return self.choose(name for name in self.made() if self.broadcasts(name, shape))
        sizes = [self.choose([size, 1]) if size != 1 else self.draw(SIZES) for size in shape]
        return self.floats(tuple(sizes[self.draw(st.integers(0, len(shape))) :]))

    def made(self):
        return [name for name, x in reversed(self.values.items()) if x.dtype.kind == "f"]

    def broadcasts(self, name, shape):
        pairs = zip(self.values[name].shape[::-1], shape[::-1], strict=False)
        return all(first == second or 1 in (first, second) for first, second in pairs)

    def grow(self):
        names = self.made()
        x = names[0] if self.choose([True, True, False]) else self.choose(names)
        shape = self.values[x].shape
        kinds = [self.unary] * 4 + [self.binary] * 3 + [self.reshape, self.broadcast]
        if shape:
            kinds += [self.transpose, self.slice, self.slice, self.reduce, self.reduce]
            kinds += [self.matmul, self.matmul, self.concat, self.overwrite]
        if shape and all(shape):
            kinds += [self.gather, self.scatter, self.extreme]
        if len(shape) >= 3 and all(shape):
            kinds += [self.convolve, self.convolve, self.pool]
        expression = self.choose(kinds)(x, shape)
        value = np.asarray(eval(expression, NAMES | self.values))
        if value.size <= MOST_ELEMENTS:
            name = f"v{len(self.program.lines)}"
            self.assign(name, expression)
            if (abs(value[np.isfinite(value)]) > GREATEST_VALUE).any():
                self.assign(name, f"pb.clip({name}, -{GREATEST_VALUE}, {GREATEST_VALUE})")

    def assign(self, name, expression):
        self.program.lines.append(f"{name} = {expression}")
        self.values[name] = eval(expression, NAMES | self.values)

    def axis(self, shape):
        return self.choose(range(len(shape)))

    def axes(self, shape):
        return tuple(self.draw(st.sets(st.sampled_from(range(len(shape))), min_size=1)))

    def ranges(self, shape):
        def positions(size):
            start, stop = self.choose([0, 0, 1, size // 2]), self.choose([size, size, size - 1])
            return range(size)[start:stop][:: self.choose([1, 1, -1, 2, -3])]

        return tuple(map(positions, shape))

    def windows(self, shape):
        def window(length):
            before, after = self.choose([0, 1]), self.choose([0, 1])
            size = self.choose(range(1, 1 + min(3, before + length + after)))
            return Window(size, self.choose([1, 2]), 1, before, after)

        return tuple(map(window, shape[1:-1]))

    def unary(self, x, shape):
        return self.choose(UNARY).format(x)

    def binary(self, x, shape):
        return self.choose(BINARY).format(*self.draw(st.permutations([x, self.partner(x)])))

    def reshape(self, x, shape):
        sizes, rest = [], math.prod(shape)
        for _ in range(self.choose(range(4))):
            sizes.append(self.choose(size for size in range(34, 0, -1) if rest % size == 0))
            rest //= sizes[-1]
        return f"{x}.reshape({tuple(self.draw(st.permutations([*sizes, rest])))})"

    def broadcast(self, x, shape):
        sizes = [self.draw(SIZES) if size == 1 else size for size in shape]
        return f"pb.broadcast_to({x}, {(*self.shape(most_axes=len(shape) < 5), *sizes)})"

    def transpose(self, x, shape):
        return f"pb.permute_dims({x}, {self.draw(st.permutations(range(len(shape))))})"

    def slice(self, x, shape):
        return f"apply(ops.slice, {x}, ranges={self.ranges(shape)})"

    def overwrite(self, x, shape):
        ranges = self.ranges(shape)
        part, fill = f"apply(ops.slice, -{x}, ranges={ranges})", f"pb.ones((), dtype={x}.dtype)"
        return f"apply(ops.pad, {part}, {fill}, ranges={ranges}, shape={shape})"

    def concat(self, x, shape):
        axis = self.axis(shape)
        other = self.floats((*shape[:axis], self.draw(SIZES), *shape[axis + 1 :]))
        parts = self.draw(st.lists(st.sampled_from([x, other, f"-{x}"]), max_size=2))
        return f"pb.concat([{', '.join([*parts, x])}], axis={axis})"

    def reduce(self, x, shape):
        return f"{x}.sum({self.axes(shape)}, keepdims={self.draw(st.booleans())})"

    def extreme(self, x, shape):
        name = self.choose(["max", "min", "argmax", "argmin", "any"])
        axes = self.axis(shape) if name.startswith("arg") else self.axes(shape)
        return f"{x}.{name}({axes}, keepdims={self.draw(st.booleans())}).astype({x}.dtype)"

    def matmul(self, x, shape):
        batch, size = self.choose([(), shape[:-2]]), self.draw(SIZES)
        options = [
            lambda: f"{x} @ {self.floats((*batch, shape[-1], size))}",
            lambda: f"{x} @ {self.floats((*batch, size, shape[-1]))}.mT",
            lambda: f"{self.floats((*batch, size, shape[-2:][0]))} @ {x}",
        ]
        if len(shape) > 1:
            options += [lambda: f"{x} @ {x}.mT", lambda: f"{x}.mT @ {x}"]
        return self.choose(options)()

    def gather(self, x, shape):
        axis = self.axis(shape)
        indices = self.generator.integers(-shape[axis], shape[axis], self.shape(most_axes=2))
        return f"pb.take({x}, {self.given(np.asarray(indices))}, axis={axis})"

    def scatter(self, x, shape):
        indices = self.generator.integers(0, shape[0], self.draw(SIZES))
        updates = f"{self.floats(indices.shape + shape[1:])}.astype({x}.dtype)"
        name = self.choose(["scatter", "scatter_add"])
        return f"apply(ops.{name}, {x}, {self.given(indices)}, {updates})"

    def convolve(self, x, shape):
        windows = self.windows(shape)
        kernel = (*(window.size for window in windows), shape[-1], self.draw(SIZES))
        weight = f"{self.floats(kernel, finite=True)}.astype({x}.dtype)"
        return f"apply(ops.convolution, {x}, {weight}, geometry={Geometry(windows)})"

    def pool(self, x, shape):
        return f"apply(ops.max_pool, {x}, windows={self.windows(shape)})"


def _is_small(shape):
    return math.prod(shape) <= MOST_ELEMENTS


@st.composite
def programs(draw):
    builder = Builder(draw)
    with pb.eager():
        builder.floats(tuple(draw(SIZES) for _ in range(builder.choose([2, 3, 1, 3, 0]))))
        for _ in range(builder.choose([6, 3, 10, 1, 14])):
            builder.grow()
    names = builder.made()
    source = builder.program.source()
    # Keep what nothing reads, or most of the graph would be dead code.
    unread = [name for name in names if source.count(name) == 1]
    others = draw(st.lists(st.sampled_from(names), max_size=2))
    builder.program.outputs = [names[0], *unread, *others]
    return builder.program


@pytest.mark.filterwarnings("ignore:This line has compiled")
@settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs())
def test_random_graphs_agree_with_the_reference(target, program):
    function, inputs = program.function(), [pb.asarray(x) for x in program.inputs.values()]
    with pb.eager():
        expected = [np.asarray(y) for y in function(*inputs)]
    for actual, wanted in zip(pb.compile(function)(*inputs), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(actual), wanted, strict=True)
