"""One recording for all sizes of a function's arguments.

A call that has just been proved is traced again, with expressions for the sizes that have varied.
The second trace takes the first's path, so it has no effects either.
"""

import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pullback._base import trees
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

_LEVELS, _MOST_ITEMS = 6, 16


def _reader_of(kind: type) -> trees.Reader | None:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    if kind in (tuple, list, dict) or (is_named_tuple and not kind.__dictoffset__):
        return lambda x: trees.children(x) if len(x) <= _MOST_ITEMS else None
    return None


_small_containers = trees.Readers(_reader_of)


class Measured:
    """A call's nearest tensors and integers.

    Its `numbers` are the `count` sizes of those tensors, and then the integers. The rest is its
    `structure`.
    """

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self._flat = flat = trees.flatten((args, kwargs), _small_containers, levels=_LEVELS)
        self._tensors = [n for n in flat.positions.values() if type(flat.values[n]) is Tensor]
        self._integers = [n for n, x in enumerate(flat.values) if type(x) is int]
        types = [flat.values[n]._node.type for n in self._tensors]
        self.numbers = [size for each in types for size in each.shape]
        self.count = len(self.numbers)
        self.structure: Hashable = (
            *map(type, flat.values),
            *flat.owners,
            *flat.repeats.items(),
            *[(each.dtype, len(each.shape)) for each in types],
            *[size if size < 2 else None for size in self.numbers],
        )
        self.numbers += [flat.values[n] for n in self._integers]

    def with_sizes(self, sizes: Sequence[Any]) -> tuple[Any, Any]:
        """Return the arguments and keywords, with stand-ins for the parts whose sizes vary."""
        flat, left, new = self._flat, iter(sizes), dict[int, Any]()
        for n in self._tensors:
            tensor = flat.values[n]
            if vary(*(shape := tuple(itertools.islice(left, tensor.ndim)))):
                new[n] = symbol(tensor._node.type._replace(shape=shape))
                new[n]._frozen = tensor._frozen
        new |= {n: size for n, size in zip(self._integers, left, strict=True) if vary(size)}
        call: tuple[Any, Any] = flat.copies(new, flat.holders(new)).get(0, flat.values[0])
        return call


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
        function: Any,
        call: Measured,
        samples: Samples,
        proof: Proof,
        first: Tracer,
        known: Recording,
    ) -> None:
        self._guesses = guesses = Guesses(TracedSizes(), samples)
        lengths = [guesses.size() for _ in range(call.count)]
        count = len(guesses.sizes.variables)
        integers = [guesses.size() for _ in samples[-1][len(lengths) :]]
        if len(guesses.sizes.variables) > count:  # Following takes it as an input, at no cost.
            raise Unprovable("an integer that varies, and is no size")
        args, kwargs = call.with_sizes(lengths + integers)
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
        if _structure(recording.graph) != _structure(known.graph):
            raise Unprovable("other ops for a size than for an integer")

    def at(self, call: Measured) -> Recording | None:
        """The call must have the structure of the first."""
        values = self._guesses.values_for(call.numbers)
        if values is None or not values.meet_the_conditions():
            return None
        recording = copy.copy(self._recording)
        recording.take(values)
        recording.guards = functools.partial(
            _guards, recording.guards, call.structure, call.numbers
        )
        return recording


def _guards(
    others: Any, structure: Any, numbers: Any, args: Any, kwargs: Any, function: Any
) -> Any:
    call = Measured(args, kwargs)
    is_same = call.numbers == numbers and call.structure == structure
    return others(args, kwargs, function) if is_same else None


def _structure(graph: Graph) -> list[Any]:
    """What a graph does to arrays at its hints. How it gets single numbers may differ."""
    resized = Resizing(hint_of)
    return [
        (node.op, shape, node.dtype)
        for node in graph.nodes
        if (shape := resized(node.shape)) and node.op not in (ops.constant, ops.size)
    ]
