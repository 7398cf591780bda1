"""One recording for all sizes of a function's arguments.

A call that has just been proved is traced again, with expressions for the sizes that have varied.
The second trace takes the first's path, so it has no effects either.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from pullback._capture.guards import Guarded
from pullback._capture.proof import Proof, Unprovable
from pullback._capture.recording import Recording
from pullback._capture.tracer import Tracer, symbol
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import hint_of, vary
from pullback._graph.skeletons import Guesses, Samples
from pullback._graph.traced_sizes import TracedSizes
from pullback._runtime.context import context
from pullback._tensor.tensor import Tensor

_DEPTH, _MOST_ITEMS = 5, 16


def _is_opened(x: Any, depth: int) -> bool:
    is_plain = type(x) in (list, dict) or (isinstance(x, tuple) and not hasattr(x, "__dict__"))
    return is_plain and depth > 0 and len(x) <= _MOST_ITEMS


def measured(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], list[int]]:
    """Return the structure of a call's nearest tensors and integers, and its numbers.

    The tensors' sizes come first among those, and the structure starts with their count.
    """
    structure, sizes, integers = list[Any](), list[int](), list[int]()

    def visit(x: Any, depth: int) -> None:
        structure.append(kind := type(x))
        if kind is Tensor:
            shape, dtype = x._node.type
            structure.append((dtype, *[size if size < 2 else None for size in shape]))
            sizes.extend(shape)
        elif kind is int:
            integers.append(x)
        elif _is_opened(x, depth):
            structure.append(len(x))
            for item in x.values() if kind is dict else x:
                visit(item, depth - 1)

    visit(args, _DEPTH)
    visit(kwargs, _DEPTH)
    return (len(sizes), *structure), sizes + integers


def _with_sizes(x: Any, depth: int, sizes: dict[type, Iterator[Any]], made: dict[int, Any]) -> Any:
    """Return what `measured` walks, with stand-ins for the parts whose sizes vary."""
    if (kind := type(x)) is int:
        return next(sizes[int])
    if kind is Tensor:
        if not vary(*(shape := tuple([next(sizes[Tensor]) for _ in x.shape]))):
            return x
        twin = made.setdefault(id(x), symbol(x._node.type._replace(shape=shape)))
        twin._frozen = x._frozen
        return twin
    if not _is_opened(x, depth):
        return x
    old = list(x.values() if kind is dict else x)
    new = [_with_sizes(item, depth - 1, sizes, made) for item in old]
    if all(one is other or type(other) is int for one, other in zip(old, new, strict=True)):
        return x
    if kind is dict:
        return made.setdefault(id(x), dict(zip(x, new, strict=True)))
    return made.setdefault(id(x), new if kind is list else tuple.__new__(kind, new))


class _Repeating(Tracer):
    """It takes the results of `from_host` from the first trace, so that none runs twice."""

    def __init__(self, first: Tracer) -> None:
        super().__init__(is_concrete=True)
        self._left = deque(first.hosts)

    def from_host(self, function: Callable[[], Tensor], reads_state: bool) -> Tensor:
        if not self._left or (host := self._left.popleft())[0] != function:
            raise Unprovable("a function that the host runs, and that may hold a size")
        self.hosts.append(host)
        self._enter(host[1])
        return host[1]


class AnySize:
    """The recording of a call, which gives one for any other sizes that meet its conditions.

    `first` has just traced the call as `known`, and its changes are undone.
    """

    def __init__(
        self,
        call: tuple[Any, Any, Any],
        samples: Samples,
        proof: Proof,
        first: Tracer,
        known: Recording,
    ) -> None:
        function, args, kwargs = call
        self._structure, _ = measured(args, kwargs)
        self._guesses = guesses = Guesses(TracedSizes(), samples)
        lengths = [guesses.size() for _ in range(self._structure[0])]
        count = len(guesses.sizes.variables)
        integers = [guesses.size() for _ in samples[-1][len(lengths) :]]
        if len(guesses.sizes.variables) > count:  # Following takes it as an input, at no cost.
            raise Unprovable("an integer that varies, and is no size")
        sizes, made = {Tensor: iter(lengths), int: iter(integers)}, dict[int, Any]()
        args, kwargs = (_with_sizes(x, _DEPTH, sizes, made) for x in (args, kwargs))
        guarded = Guarded(proof, args, kwargs, function)
        if guarded.reaches(type):
            raise Unprovable("`type`, which would tell a size from an integer")
        tracer = _Repeating(first)
        try:
            with context.changed(trace=tracer, pending=[], journal=[]):
                result = function(*args, **kwargs)
            self._recording = recording = Recording(tracer, guarded, result)
        except Exception as error:
            raise Unprovable(f"what it does with a size: {error!r}") from error
        finally:
            tracer.undo()
        guarded.require_unchanged(recording.guards(args, kwargs, function))
        if any(type(answer) is not bool for answer in guesses.sizes.conditions.values()):
            raise Unprovable("a size that it needs as a plain integer, as `len` does")
        if _outline(recording.graph) != _outline(known.graph):
            raise Unprovable("other ops for a size than for an integer")

    def at(self, structure: Hashable, numbers: list[int]) -> Recording | None:
        values = self._guesses.values_for(numbers) if structure == self._structure else None
        if values is None or not values.meet_the_conditions():
            return None
        recording = copy.copy(self._recording)
        recording.take(values)
        recording.guards = functools.partial(_guards, recording.guards, (structure, numbers))
        return recording


def _guards(others: Any, sizes: Any, args: Any, kwargs: Any, function: Any) -> Any:
    return others(args, kwargs, function) if measured(args, kwargs) == sizes else None


def _outline(graph: Graph) -> list[Any]:
    """What a graph does to arrays at its hints. How it gets single numbers may differ."""
    resized = Resizing(hint_of)
    return [
        (node.op, shape, node.dtype)
        for node in graph.nodes
        if (shape := resized(node.shape)) and node.op not in (ops.constant, ops.size)
    ]
