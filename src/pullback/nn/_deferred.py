"""Parameters whose shapes may not be known until a layer's first input arrives."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from pullback import _cluster, random
from pullback._backends.lazy_buffer import LazyBuffer
from pullback._backends.sharded import Partition
from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._base.source import here, scope
from pullback._base.thread_state import ThreadState
from pullback._graph.graph import Graph, subgraph, uncomputed
from pullback._graph.places import Place, place_of
from pullback._graph.sizes import decided
from pullback._graph.types import Array, Dtype, Shape, TensorType
from pullback._runtime import origins, pending
from pullback._runtime.context import context
from pullback._tensor import generator
from pullback._tensor.applying import holding, lazy_zeros, wrap
from pullback._tensor.conversions import is_symbolic
from pullback._tensor.creation import asarray
from pullback._tensor.devices import moved
from pullback._tensor.tensor import Tensor
from pullback.nn._buffer import Buffer
from pullback.nn._initialisers import Initialiser

Pattern: TypeAlias = tuple[int | None, ...]


class _Uninitialised(ThreadState):
    dtype: Dtype | None = None


_blanks = _Uninitialised()


class Deferred(trees.Unsized):
    """A parameter to be. Its key is drawn now, so its values do not depend on when it is sized.

    `shape` is what is known already, with None for each size to come. Loading checks against it.
    """

    # The device is outside of `vars`, so that a snapshot resumes on the script's device.
    __slots__ = ("_device",)
    # Defaults, for those that an older snapshot restores.
    shape: Pattern | None = None
    initialiser: Initialiser | None = None
    is_buffer = is_claimed = False

    def __init__(
        self,
        shape: Pattern | None = None,
        initialiser: Initialiser | None = None,
        *,
        is_buffer: bool = False,
    ) -> None:
        if initialiser is not None and not callable(initialiser):
            raise ArgumentTypeError(
                f"An initialiser is a function such as nn.he_normal, not {initialiser!r}."
            )
        key = generator.current.generator.next_key()
        self.key = key if is_symbolic() else int(key)  # Under `vmap`, each member has its own.
        self.shape, self.initialiser, self.is_buffer = shape, initialiser, is_buffer
        self.frozen, self._device = False, scope.device

    def claim(self, name: str) -> None:
        """Refuse a second owner: each would make a tensor of its own, and the tie would be lost."""
        if self.is_claimed:
            raise ArgumentError(
                f"Cannot tie {name} to a parameter that has no size yet.",
                hint="Give its input size, call the model once, or share the whole layer.",
            )
        self.is_claimed = True

    def initialised(self, draw: Callable[[], Tensor]) -> Tensor:
        """Return `draw()`, computed at once and outside of every trace and derivative."""
        # Its program is no sign of a line that keeps compiling.
        is_traced = isinstance(self.key, Tensor)
        apart: Any = {} if is_traced else {"trace": None, "tapes": (), "compilations": {}}
        with context.changed(**apart), generator.keyed(self.key):
            value, device = draw(), getattr(self, "_device", None)
            if not is_traced and may_be_sharded(value):
                value = _put_off(value, device)
            elif device:
                value = moved(value, device)
            tensor = Buffer(value) if self.is_buffer else Tensor(value)
            if not is_traced:
                pending.read(tensor)
        tensor._frozen = self.frozen
        if origins.call.start is not None:
            origins.call.parameters.add(tensor._node.serial)
        return tensor

    def __repr__(self) -> str:
        return "<a parameter that is sized at first use>"


def may_be_sharded(tensor: Tensor) -> bool:
    """If so it is best left lazy: a learner may come that keeps only this rank's part."""
    return _cluster.size > 1 and Partition.of(tensor._node.type, _cluster.size) is not None


def _put_off(tensor: Tensor, device: Place) -> Tensor:
    """Return a tensor whose pending work waits, through any barrier, until its value is needed."""
    node = tensor._node
    value, place = node.value, device or place_of(node)
    if value is None:
        work = subgraph(uncomputed([node]), [node])
        graph, inputs = Graph(work), work.inputs
        # It rounds as it would have now, and is no part of whatever work is under way by then.
        modes = {"eager": context.eager, "always_compile": context.always_compile}

        def fill(target: Array) -> None:
            apart: Any = {"trace": None, "tapes": (), "compilations": {}, "called": set()}
            with context.changed(**modes, **apart, pending=[], journal=[], waiting=0):
                (copy,) = graph.evaluate(inputs, lambda node, xs: node.with_inputs(tuple(xs)))
                target[...] = pending.read(wrap(copy)).view()

        value = LazyBuffer(node.type, fill)
    return holding(value, node.source, place)


def lazily_filled(shape: Shape, dtype: Dtype, fill: Callable[[Array], None]) -> Tensor:
    """Return a tensor that takes no memory until it is used. Then `fill` writes its elements."""
    return holding(LazyBuffer(TensorType(shape, dtype), fill), here(), scope.device)


def left_blank(dtype: Dtype) -> contextlib.AbstractContextManager[None]:
    """Inside this block, new layers draw nothing, and hold zeros that take no memory.

    It is for a model whose weights are about to be loaded.
    """
    return _blanks.changed(dtype=dtype)


def sized(parameter: Tensor | Deferred, shape: Shape, fan_in: int = 0) -> Tensor:
    """Return a parameter, first drawing it if it is deferred: by default, as PyTorch does."""
    if isinstance(parameter, Tensor):
        return parameter
    shape = tuple(map(decided, shape))
    if (dtype := _blanks.dtype) is not None:
        return parameter.initialised(lambda: lazy_zeros(shape, dtype))
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    draw = parameter.initialiser or (lambda shape: random.uniform(shape, -bound, bound))
    tensor = parameter.initialised(lambda: asarray(draw(shape), dtype=float))
    if tensor.shape != shape:
        raise ShapeError(f"The initialiser was asked for {shape}, but gave {tensor.shape}.")
    return tensor
