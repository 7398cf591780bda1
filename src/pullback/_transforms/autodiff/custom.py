"""Functions with hand-written derivatives: declaring them, and calling them.

A call computes its value from constant arguments, and then attaches the rule. On a tape that is the
rule's own pullback. Where a graph is being traced it is an op that holds the pullback's graph.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, TracingError
from pullback._base.source import here
from pullback._base.thread_state import ThreadState
from pullback._capture.tracer import Tracer, capture
from pullback._graph import ops
from pullback._graph.graph import Graph, subgraph, uncomputed
from pullback._graph.node import Node, next_serial
from pullback._graph.ops.custom import with_derivative
from pullback._graph.types import is_inexact
from pullback._runtime.context import context, node_of
from pullback._tensor import printing
from pullback._tensor.applying import apply, apply_several, wrap
from pullback._tensor.conversions import LostGradientError, free_reads
from pullback._tensor.creation import asarray, zeros_like
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.custom_rules import Derivative, Rule, Rules, known_value
from pullback._transforms.autodiff.mirror import Mirror
from pullback._transforms.autodiff.rules.custom import TRACED_ORDERS
from pullback._transforms.autodiff.structs import INEXACT, parameters_of
from pullback._transforms.autodiff.table import with_zeros
from pullback._transforms.autodiff.tape import Tape

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])


def custom_derivative(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let a function or method be given rules for its derivative, with `derivative_of`."""
    if not callable(function) or isinstance(function, type):
        raise ArgumentTypeError(f"custom_derivative decorates a function, not {function!r}.")
    signature, rules = inspect.signature(function), Rules()

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not rules:
            return function(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return cast(Result, _call(function, rules, (*bound.args, bound.kwargs)))

    vars(wrapper)["_rules"] = rules
    return wrapper


def derivative_of(
    function: Callable[..., Any], wrt: int | str | Sequence[int | str] | None = None
) -> Callable[[Function], Function]:
    """Register a rule, which takes the function's arguments and returns `(value, pullback)`.

    The pullback takes the gradient of the result. It returns a gradient for each positional
    argument, or for those that `wrt` gives by name or position. None means zero, trailing settings
    may be omitted, and a method's first argument is `self`. A gradient of the wrong shape is an
    error. A function may have several rules. Arguments that have no rule, and captured tensors, are
    differentiated through the function's own code.

    - If the rule calls the function with the same arguments, it gets the value that was already
      computed. The caller always gets the function's value, not the rule's.
    - Higher derivatives differentiate the rule. In a graph, rules that call each other reach the
      third order.
    - The rule draws the same random numbers as the function.
    - If the function changes a float argument in place, the caller does not see it. Buffers change
      as usual.
    - NumPy or SciPy in the function or the rule works, but it splits a compiled program, and cannot
      be used in the body of a loop.
    - Under `compile`, in loops and in saved graphs, the rule is traced with the function even if no
      derivative is taken. A rule that calls `pb.print` or changes a tensor prevents a compiled
      function from being replayed. In a loop, under `vmap` and in a saved graph, it prints but
      changes nothing.
    """
    rules = getattr(function, "_rules", None)
    if not isinstance(rules, Rules):
        raise ArgumentTypeError(
            f"{getattr(function, '__name__', function)} cannot be given a rule.",
            hint="Decorate it with @pb.custom_derivative first.",
        )
    positions = None if wrt is None else _positions(function, wrt)

    def register(rule: Function) -> Function:
        if not callable(rule):
            raise ArgumentTypeError(f"A rule is a function, not {rule!r}.")
        rules.pop(positions, None)
        rules[positions] = Rule(rule, here())
        return rule

    return register


def _positions(function: Callable[..., Any], wrt: Any) -> tuple[int, ...]:
    parameters = inspect.signature(getattr(function, "__func__", function)).parameters
    names = [name for name, x in parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    known = {key: position for position, name in enumerate(names) for key in (position, name)}
    keys = list(wrt) if isinstance(wrt, list | tuple) else [wrt]
    positions = tuple(known[key] for key in keys if isinstance(key, int | str) and key in known)
    if not keys or len(set(positions)) != len(keys):
        raise ArgumentError(f"wrt must name or number some of {names}, once each, but is {wrt!r}.")
    return positions


def _call(function: Callable[..., Any], rules: Rules, arguments: tuple[Any, ...]) -> Any:
    """The last of `arguments` is the dict of those that are passed by name."""
    if known := known_value(rules, arguments):
        return known[0]
    is_followed = context.tapes or context.trace is not None
    derivative = Derivative(function, rules, arguments) if is_followed else None
    start = next_serial()
    value, constants = _constant_value(function, arguments)
    if derivative is None or not derivative.inputs:
        return value
    values = [x for x in leaves(value).values() if is_inexact(x.dtype)]
    results = None
    if values and context.trace is not None:
        try:
            if not getattr(context.trace, "refusal", None):  # Or no graph is being kept.
                results = _in_a_graph(derivative, value, values, _code_of(values, constants, start))
        except TracingError:
            context.trace.refuse(f"needs a tensor's value in the rule for {derivative.name}")
    return _replaced(value, values, results or _on_the_tapes(derivative, value, values))


def _constant_value(
    function: Callable[..., Any], arguments: tuple[Any, ...]
) -> tuple[Any, list[Node]]:
    """Return the value, and the nodes that stood for the inputs."""
    mirror = Mirror(arguments, keep_numbers=True)
    private = dict.fromkeys(parameters_of(mirror.arguments).values())
    try:
        for tensor in private:
            tensor._node = apply(ops.without_derivative, tensor)._node
        constants = [tensor._node for tensor in private]
        for tape in _tapes_of_seeds():
            tape.tracked.difference_update(constants)
        *positional, named = mirror.entered()
        value = function(*positional, **named)
        return trees.transform(value, _own_tensor), constants
    finally:
        mirror.write_back(but=private)  # No rule could account for a change in place.


def _own_tensor(leaf: Any) -> Any:
    return asarray(leaf, copy=True) if isinstance(leaf, (Tensor, *INEXACT)) else leaf


def _replaced(value: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    return trees.replaced(value, {id(x): y for x, y in zip(old, new, strict=True)})


def _on_the_tapes(derivative: Derivative, value: Any, values: list[Tensor]) -> list[Tensor]:
    every = [x for x in context.tapes if isinstance(x, Tape)]
    captured, through_code = list[Node](), None
    # The values were computed from constant arguments, so only a capture can make them vary.
    if any(node_of(x) in tape.tracked for tape in every for x in values):
        captured, through_code = derivative.of_captures(every, value, values)
    inputs = [*map(node_of, derivative.inputs), *captured]
    tapes = [x for x in every if not x.tracked.isdisjoint(inputs)]
    if not tapes or not values:
        return values
    with context.changed(tapes=()):
        results = [apply(ops.identity, x) for x in values]
    for recorder in context.tapes:
        if not isinstance(recorder, Tape):  # It learns what these depend on, but not how.
            recorder.record(ops.opaque(*map(node_of, values), *inputs), [x._node for x in results])
    kept, count = [+x for x in results], len(derivative.inputs)

    def backward(seeds: list[Tensor | None], wanted: list[int]) -> dict[int, Tensor]:
        found = pullback(with_zeros(seeds, kept))
        _require_linear(derivative.name, seeds, found)
        if through_code and wanted[-1] >= count:
            by_node = through_code(with_zeros(seeds, kept))
            found |= {n: by_node[x] for n, x in enumerate(captured, count) if x in by_node}
        return {n: found[n] for n in wanted if n in found}

    for tape in tapes:
        tape.record_rule(inputs, [x._node for x in results], backward)
    varying = [n for n, x in enumerate(inputs[:count]) if any(x in tape.tracked for tape in tapes)]
    # Only an outer tape can differentiate the rule. This also ends rules that call each other.
    with context.changed(tapes=context.tapes[:-1]):
        pullback = derivative.pullback(_replaced(value, values, kept), kept, varying)
    return results


def _tapes_of_seeds() -> list[Tape]:
    return [x for x in context.tapes if isinstance(x, Tape) and x.is_of_seeds]


def _require_linear(name: str, seeds: list[Tensor | None], found: dict[int, Tensor]) -> None:
    """Forward mode would take a gradient that was made from the seed's bare values for zero."""
    nodes = [x._node for x in seeds if x is not None]
    tapes = [x for x in _tapes_of_seeds() if x.tracked.intersection(nodes)]
    if any(x._node not in tape.tracked and x.any() for tape in tapes for x in found.values()):
        raise LostGradientError(
            f"Forward mode cannot follow the seed through the rule for {name}.",
            hint="Compute with the seed as a tensor, or use pb.jacobian.",
        )


class _Tracing(ThreadState):
    order = 0


_tracing = _Tracing()


class _Code(NamedTuple):
    """What a function has just computed, as a graph of its inputs and of what it `captured`."""

    graph: Graph
    captured: list[Tensor]


def _code_of(values: list[Tensor], constants: list[Node], start: int) -> _Code | None:
    """Return None unless the function, which began at `start`, has captured a float tensor."""
    assert isinstance(context.trace, Tracer)
    outputs = list(map(node_of, values))
    seen = {outer.placeholder: outer.tensor for outer in context.trace.outer.values()}
    edge = _Edge({*constants, *seen}, start)
    work = subgraph(uncomputed(outputs, edge), outputs, constants)
    others = work.inputs[len(constants) :]
    if not any(is_inexact(x.dtype) and (x in seen or x.serial < start) for x in others):
        return None
    return _Code(Graph(work), [seen[x] if x in seen else wrap(x) for x in others])


@dataclasses.dataclass
class _Edge:
    """Some nodes, and all that were made before `start`."""

    nodes: set[Node]
    start: int

    def __contains__(self, node: Any) -> bool:
        return node in self.nodes or node.serial < self.start


def _in_a_graph(
    derivative: Derivative, value: Any, values: list[Tensor], code: _Code | None
) -> list[Tensor] | None:
    inputs, count = derivative.inputs, len(values)

    def cotangents(*tensors: Tensor) -> dict[int, Tensor]:
        results, seeds = tensors[:count], tensors[count:]
        everything, token = range(len(inputs)), printing.token._node
        with free_reads():  # NumPy gives a rule arrays, here as on a tape.
            pullback = derivative.pullback(_replaced(value, values, results), results, everything)
            found = pullback(seeds)
        if printing.token._node is not token:
            found = {n: printing.after_prints(x) for n, x in found.items()}
        if code:  # Its graph takes every input, so the rule must answer for each.
            return {n: +found[n] if n in found else zeros_like(inputs[n]) for n in everything}
        return {n: +x for n, x in found.items()}

    backward: tuple[Graph, ...] = ()
    operands, captured = [*values, *inputs], code.captured if code else []
    unread = [ops.parameter(type=x._node.type) for x in captured]
    if _tracing.order < TRACED_ORDERS:
        with _tracing.changed(order=_tracing.order + 1):
            body = capture(cotangents, values * 2, f"The rule for {derivative.name}")
        assert isinstance(context.trace, Tracer)
        if body.writes and not context.trace.subject:  # On a tape the rule keeps its effects.
            context.trace.refuse(f"has effects in the rule for {derivative.name}")
            return None
        rule = Graph.between(body.graph.parameters + unread, body.graph.outputs[: len(body.result)])
        backward, operands = (rule,), [*values, *(inputs[n] for n in body.result), *body.inputs]
    parameters = [ops.parameter(type=x._node.type) for x in operands]
    outputs = parameters[:count]
    if code:
        parameters[count : count + len(inputs)] = code.graph.parameters[: len(inputs)]
        parameters, outputs = parameters + code.graph.parameters[len(inputs) :], code.graph.outputs
    graph = Graph.between(parameters, outputs)
    return apply_several(
        with_derivative, *operands, *captured, graph=graph, backward=backward, name=derivative.name
    )
