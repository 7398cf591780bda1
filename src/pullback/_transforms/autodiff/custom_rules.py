"""Running the user's derivative rules, and checking what they return."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError, PullbackError, ShapeError
from pullback._base.source import Source, attributed_to
from pullback._base.thread_state import ThreadState
from pullback._graph import ops
from pullback._graph.node import Node, next_serial
from pullback._runtime.context import context, node_of
from pullback._runtime.transaction import undo_since
from pullback._tensor import generator
from pullback._tensor.applying import apply
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.mirror import Mirror
from pullback._transforms.autodiff.structs import parameters_of
from pullback._transforms.autodiff.tangent import cotangents_in, tangent_of
from pullback._transforms.autodiff.tape import Tape

# From a seed for each float tensor of the value, to cotangents by the number of their input.
_Pullback = Callable[[Sequence[Tensor]], dict[int, Tensor]]
_Backward = Callable[[Sequence[Tensor]], dict[Node, Tensor]]


class Rule:
    def __init__(self, function: Callable[..., Any], source: Source) -> None:
        self.function, self.source = function, source

    def _guarded(self) -> dict[str, Any]:
        return {"function": self.function}


class Rules(dict[tuple[int, ...] | None, Rule]):
    """One function's rules, by the positions of their arguments. A later one wins."""


class _Known(NamedTuple):
    rules: Rules
    arguments: list[Any]
    value: Any


class _Running(ThreadState):
    call: _Known | None = None


_running = _Running()


def known_value(rules: Rules, arguments: tuple[Any, ...]) -> list[Any]:
    """Return the value, in a list, if a rule is calling its own function with its own arguments.

    That saves the work, and makes the rule its own derivative's rule to any order.
    """
    call = _running.call
    if call and call.rules is rules and [*map(id, _parts(arguments))] == [*map(id, call.arguments)]:
        return [map_leaves(copy.copy, call.value)]
    return []


def _parts(arguments: tuple[Any, ...]) -> list[Any]:
    flat = trees.flatten(arguments)
    parts = (flat.values[n] for n in flat.leaves())
    return [node_of(x) if isinstance(x, Tensor) else x for x in parts]


def _private(arguments: tuple[Any, ...]) -> Mirror:
    return Mirror(arguments, keep_numbers=True, with_state=True)


class Derivative:
    """The derivative of one call. Make it before the call, which may change what it is given."""

    def __init__(
        self, function: Callable[..., Any], rules: Rules, arguments: tuple[Any, ...]
    ) -> None:
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._function, self._rules = function, rules
        # In the first, a weak float is the float64 tensor that gets its gradient.
        self._arguments = self._given = (mirror := _private(arguments)).arguments
        if mirror.floats:
            self._given = _private(arguments).entered()
        self._generator = map_leaves(copy.copy, generator.current.generator)
        self.inputs = list(parameters_of(self._arguments).values())

    def pullback(self, value: Any, results: Sequence[Tensor], wanted: Sequence[int]) -> _Pullback:
        """Run the rules for some inputs. `results` are the float tensors of `value`."""
        numbers = {id(x): number for number, x in enumerate(self.inputs) if number in wanted}
        remaining = {
            position
            for position, argument in enumerate(self._arguments)
            if any(id(x) in numbers for x in parameters_of(argument).values())
        }
        pullbacks = []
        for given, rule in reversed(self._rules.items()):
            positions = range(len(self._arguments) - 1) if given is None else given
            if taken := remaining.intersection(positions):
                pullbacks.append(self._by_rule(rule, positions, taken, value, results))
                remaining -= taken
        if remaining:
            pullbacks.append(self._by_code(remaining, value, results))

        def pullback(seeds: Sequence[Tensor]) -> dict[int, Tensor]:
            total: dict[int, Tensor] = {}
            for each in pullbacks:
                for tensor, part in each(seeds):
                    if (number := numbers.get(id(tensor))) is not None:
                        total[number] = total[number] + part if number in total else part
            return total

        return pullback

    def _by_rule(
        self,
        rule: Rule,
        positions: Sequence[int],
        taken: set[int],
        value: Any,
        results: Sequence[Tensor],
    ) -> Callable[[Sequence[Tensor]], list[tuple[Tensor, Tensor]]]:
        arguments = _private(self._given).entered()
        known = _Known(self._rules, _parts(arguments), value)
        with self._as_in_the_call(known):
            returned = rule.function(*arguments[:-1], **arguments[-1])
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise self._error(ArgumentTypeError, rule, "must return a pair: (value, pullback).")
        ours, theirs = ([x.shape for x in leaves(each).values()] for each in (value, returned[0]))
        if theirs and set(ours) != set(theirs):
            raise self._error(ShapeError, rule, f"gives values of shapes {theirs}, not {ours}.")

        def pullback(seeds: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
            seed = tangent_of(value, {id(y): +x for y, x in zip(results, seeds, strict=True)})
            with self._as_in_the_call(known):
                returned_tangents = returned[1](seed)
            tangents, pairs = self._one_each(rule, returned_tangents, positions), []
            for position in sorted(taken):
                try:
                    pairs += cotangents_in(
                        self._arguments[position], tangents[position], "gradient"
                    )
                except PullbackError as error:
                    problem = f"does not fit argument {position}. {error.args[0]}"
                    raise self._error(type(error), rule, problem) from None
            return pairs

        return pullback

    def _one_each(self, rule: Rule, returned: Any, positions: Sequence[int]) -> dict[int, Any]:
        """Settings at the end of the arguments, such as a threshold, need not be given a None."""
        holders = [n for n, each in enumerate(positions) if parameters_of(self._arguments[each])]
        is_lone_sequence = len(positions) == 1 and isinstance(
            self._arguments[positions[0]], tuple | list
        )
        is_several = type(returned) in (tuple, list) and not is_lone_sequence
        tangents = returned if is_several else [returned]
        if not holders[-1] < len(tangents) <= len(positions):
            problem = f"must give {len(positions)} gradient(s), but gives {len(tangents)}."
            raise self._error(ShapeError, rule, problem)
        return dict(zip(positions, tangents, strict=False))

    def _by_code(
        self, positions: set[int], value: Any, results: Sequence[Tensor]
    ) -> Callable[[Sequence[Tensor]], list[tuple[Tensor, Tensor]]]:
        mirror, tape, watched = _private(self._given), Tape(), {}
        arguments = mirror.arguments
        for position in sorted(positions):
            originals, copies = (parameters_of(x[position]) for x in (self._arguments, arguments))
            for path, tensor in copies.items():
                if originals[path] not in watched:
                    tensor._node = watched[originals[path]] = tape.watch(tensor)
        backward = self._again(mirror, tape, value, results)

        def pullback(seeds: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
            found = backward(seeds)
            return [(x, found[node]) for x, node in watched.items() if node in found]

        return pullback

    def of_captures(
        self, tapes: Sequence[Tape], value: Any, results: Sequence[Tensor]
    ) -> tuple[list[Node], _Backward]:
        """Return the nodes on `tapes` that the function captures, and the pullback of its code.

        To those tapes the arguments vary too, which mixed second derivatives need.
        """
        mirror, tape = _private(self._given), Tape()
        for tensor in parameters_of(mirror.arguments).values():
            tensor._node = apply(ops.identity, tensor)._node
        own = {x._node for x in parameters_of(mirror.arguments).values()}
        outer = {node for each in tapes for node in each.tracked} - own
        tape.tracked |= outer
        backward = self._again(mirror, tape, value, results)
        return tape.used(outer), backward

    def _again(
        self, mirror: Mirror, tape: Tape, value: Any, results: Sequence[Tensor]
    ) -> _Backward:
        """Run the function on a tape. What it changes has been changed by the call itself."""
        start = next_serial()
        with (
            tape.recording(),
            self._as_in_the_call(None),
            context.changed(journal=[], in_step=True),
        ):
            try:
                found = self._function(*mirror.entered()[:-1], **mirror.arguments[-1])
                outputs = {path: node_of(+x) for path, x in leaves(found).items()}
            finally:
                undo_since(start)
        paths = {id(x): path for path, x in leaves(value).items()}
        nodes = [outputs.get(paths[id(y)]) for y in results]
        return lambda seeds: tape.backward([(y, x) for y, x in zip(nodes, seeds, strict=True) if y])

    @contextlib.contextmanager
    def _as_in_the_call(self, known: _Known | None) -> Iterator[None]:
        """Draw the call's random numbers again, and treat the block as the user's own code."""
        with (
            _running.changed(call=known),
            generator.current.changed(generator=map_leaves(copy.copy, self._generator)),
            context.changed(numbers_are_constants=False),
            attributed_to(None),
        ):
            yield

    def _error(self, kind: type[PullbackError], rule: Rule, problem: str) -> PullbackError:
        name = getattr(rule.function, "__name__", "_")
        subject = "The rule" if name in ("_", "<lambda>") else f"The rule {name}"
        return kind(f"{subject} for {self.name} {problem}", source=rule.source)
