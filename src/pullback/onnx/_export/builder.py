"""The vocabulary in which rules write ONNX nodes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._base.source import here
from pullback._graph.bounds import lower_bound
from pullback._graph.node import Op
from pullback._graph.sizes import decided, hint_of, is_size, same, vary
from pullback._graph.types import Array, Dtype, Shape, int64
from pullback.onnx._export.sizes import computed
from pullback.onnx._types import CODES


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A value of ours. The ONNX tensor `name` holds its axes in the order `layout`.

    A transpose only changes the layout, so that those around convolutions cancel. `op`, `inputs`
    and `attributes` say how it was made, and it `is_shared` if several ops read it.
    """

    name: str
    shape: Shape
    dtype: Dtype
    layout: Shape
    op: Op | None = None
    inputs: Sequence[Value] = ()
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_shared: bool = False
    number: Any = None  # Of a constant that has one number everywhere.

    __match_args__ = ("op", "inputs")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def weight(self) -> int:
        """About how many elements it has."""
        return math.prod(map(hint_of, self.shape))

    def held(self, items: Sequence[Any]) -> list[Any]:
        """Put one item for each axis in the order of the ONNX tensor's axes."""
        return [items[axis] for axis in self.layout]


def value_of(name: str, shape: Sequence[int], dtype: Dtype) -> Value:
    return Value(name, tuple(shape), dtype, tuple(range(len(shape))))


class Permuted(NamedTuple):
    """A rule's result that is not in the usual order of axes."""

    name: str
    layout: Sequence[int]


class OnnxNode(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    metadata: dict[str, str]


class OnnxBody(NamedTuple):
    inputs: list[Value]
    steps: list[OnnxNode]
    outputs: list[Value]


class Builder:
    """Collects the steps of one model. Equal steps are written once."""

    def __init__(self) -> None:
        self.steps: list[OnnxNode] = []
        self.arrays: dict[str, Array] = {}
        self.trained: dict[str, bool] = {}  # For each weight, whether it is a parameter.
        self.axes: dict[Any, tuple[str, int]] = {}  # An input and an axis for each free size.
        self._counts = collections.Counter[str]()
        self._written = collections.ChainMap[Hashable, list[str]]()
        self._constants: dict[Hashable, str] = {}

    def unique(self, name: str) -> str:
        candidate = name
        while candidate in self._counts:
            self._counts[name] += 1
            candidate = f"{name}_{self._counts[name]}"
        self._counts[candidate] = 0
        return candidate

    def __call__(self, op: str, *inputs: str | Value, **attributes: Any) -> str:
        """Add a node, and return its output. A value arrives with its axes in the usual order."""
        return self.several(op, 1, *inputs, **attributes)[0]

    def several(self, op: str, count: int, *inputs: str | Value, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.laid(x, range(x.rank)) for x in inputs]
        # An attribute is a plain number, so a free size cannot stay free there.
        attributes = {
            key: list(map(decided, x)) if isinstance(x, list) else decided(x)
            for key, x in attributes.items()
        }
        settings = [id(x) if isinstance(x, OnnxBody) else repr(x) for x in attributes.values()]
        key = op, count, *names, *attributes, *settings
        if key not in self._written:
            source = here()
            path = source.module_path
            line = f"{os.path.basename(source.code.co_filename)}:{source.line}"
            metadata = {"source": line} if source.line else {}
            outputs = [self.unique(f"{path}/{op}" if path else op) for _ in range(count)]
            metadata |= {"module": path} if path else {}
            self.steps.append(OnnxNode(op, names, outputs, attributes, metadata))
            self._written[key] = outputs
        return self._written[key]

    def copied(self, x: Value) -> str:
        """Return a new tensor for a value, even if an equal one has been written."""
        return self.named("result", "Identity", self.laid(x, range(x.rank)))

    def named(self, name: str, op: str, *inputs: str) -> str:
        self.steps.append(OnnxNode(op, list(inputs), [name := self.unique(name)], {}, {}))
        return name

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[OnnxNode]]:
        """Write the block's steps into a body, which sees what is written around it."""
        outer = self.steps, self._written
        self.steps, self._written = [], self._written.new_child()
        yield self.steps
        self.steps, self._written = outer

    def laid(self, x: Value, layout: Sequence[int]) -> str:
        """Return a tensor that holds the axes of `x` in an order, which may add leading ones."""
        if x.rank == 0 or (x.layout == tuple(range(x.rank)) and list(layout) == sorted(layout)):
            return x.name
        extra = len(layout) - x.rank
        name = self("Unsqueeze", x.name, self.integers(range(extra))) if extra else x.name
        held = [*range(extra), *[axis + extra for axis in x.layout]]
        if held == list(layout):
            return name
        return self("Transpose", name, perm=[held.index(axis) for axis in layout])

    def constant(self, value: Any, dtype: Dtype) -> str:
        array = np.asarray(value, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.unique("constant")
            self.arrays[self._constants[key]] = array
        return self._constants[key]

    def cast(self, x: str, dtype: Dtype) -> str:
        return self("Cast", x, to=CODES[dtype])

    def size(self, size: Any) -> str:
        """Return a vector of one size."""
        if (key := ("size", id(size) if is_size(size) else repr(size))) not in self._written:
            self._written[key] = [computed(self, size)]
        return self._written[key][0]

    def integers(self, lengths: Sequence[int]) -> str:
        """Return a vector of sizes."""
        if not vary(*lengths):
            return self.constant(list(lengths), int64)
        parts: list[str] = []
        for is_free, group in itertools.groupby(lengths, is_size):
            sizes = list(group)
            parts += map(self.size, sizes) if is_free else [self.constant(sizes, int64)]
        return self("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def integer(self, length: int) -> str:
        return (
            self("Squeeze", self.size(length)) if is_size(length) else self.constant(length, int64)
        )

    def count(self, length: int) -> str:
        """Return 0, 1, 2 and so on."""
        return self("Range", self.integer(0), self.integer(length), self.integer(1))

    def reshaped(self, x: str | Value, shape: Sequence[int]) -> str:
        if sum(map(is_size, shape)) == 1 and not is_empty(shape):
            shape = [-1 if is_size(each) else each for each in shape]
        elif any(lower_bound(each) < 1 for each in shape):
            return self("Reshape", x, self.integers(shape), allowzero=1)
        return self("Reshape", x, self.integers(shape))


def is_empty(shape: Sequence[int]) -> bool:
    """Whether it is at every size."""
    return any(same(size, 0) for size in shape)
