"""`fixed_point`, whose derivative comes from the implicit function theorem.

At `z = f(z, p)`, a seed `s` for `z` pulls back to `p` as `u` does through one call of `f`, where
`u = s + u @ df/dz`. That is a fixed point too, so the same rule gives the higher orders.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback._base.errors import ArgumentError, DtypeError
from pullback._base.tracebacks import with_short_tracebacks
from pullback._base.trees import Tree
from pullback._capture.tracer import capture
from pullback._graph import checks, ops
from pullback._graph.graph import Graph
from pullback._graph.types import boolean, float32, int64, is_inexact
from pullback._runtime.context import node_of, rebind
from pullback._tensor import printing
from pullback._tensor.applying import apply, call
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import constant, widened
from pullback._tensor.elementwise import maximum, where
from pullback._tensor.inspection import finfo
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.custom import custom_derivative, derivative_of
from pullback._transforms.autodiff.derivatives import without_derivative
from pullback._transforms.autodiff.table import at_positions
from pullback._transforms.autodiff.tape import pulled_back
from pullback._transforms.control import flat
from pullback._transforms.control.branches import require_functions
from pullback._transforms.control.effects import Body, settled
from pullback._transforms.control.state import State

_SUBJECT = "The function of fixed_point"
_ROUNDINGS = 4  # An iteration may go round and round within so many.


class _Problem(NamedTuple):
    """`graph` takes the state and then the parameters, and gives the next state.

    It `is_adjoint` if the state is a seed, which has no natural size and may have overflowed.
    """

    graph: Graph
    tolerance: float
    max_steps: int
    is_adjoint: bool = False


@with_short_tracebacks
def fixed_point(
    function: Callable[[Tree], Tree], start: Tree, tolerance: float = 1e-6, max_steps: int = 1000
) -> Tree:
    """Repeat `z = function(z)` from `start`, until no element changes by more than `tolerance`.

    In a tensor with elements above 1, that is relative to its largest. It raises if `max_steps` are
    not enough. What the function captures gets the gradient of the exact solution, in constant
    memory. Every step draws the same random numbers, and changes in place are made once.

    The state is any tree of floats. The tolerance is at least four rounding errors of the dtype.
    The gradient comes from a second iteration of the same kind, which can also fail to converge.
    `start` gets a gradient of zero, and a seed that is not finite gives NaN. In a graph,
    derivatives reach the third order. `pb.print` prints once, at the solution. Reading a value is
    an error even under `pb.eager()`, because the gradient needs the function's graph.
    """
    require_functions("fixed_point", function)
    max_steps = as_integer(max_steps, "max_steps", least=1)
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise ArgumentError(f"tolerance must be a number that is not negative, not {tolerance!r}.")
    first, checked = State(start), Body(_SUBJECT, function=function)

    def step(*state: Tensor) -> list[Tensor]:
        following = checked.call(function, first.holding(state))
        return [+x for x in first.advanced(following, _SUBJECT)]

    body = settled(lambda: capture(step, list(first.tensors.values()), _SUBJECT), _SUBJECT)
    state, count = list(first.tensors.values()), len(first.tensors)
    if not state or not all(is_inexact(x.dtype) for x in state):
        raise DtypeError(f"fixed_point needs a state of floats, but has {first.parts}.")
    graph = Graph.between(body.graph.parameters, body.graph.outputs[:count])
    problem = _Problem(graph, float(tolerance), max_steps)
    solution = _fixed_point([+x for x in body.inputs], without_derivative(state), problem)
    if body.writes:
        values = _applied(body.graph, [*solution, *body.inputs])
        for tensor, value in zip(body.writes, values[count:], strict=True):
            rebind(tensor, node_of(value))
        printing.flush()
    found: Tree = first.holding(solution, first.is_wide)
    return found


@custom_derivative
def _fixed_point(parameters: list[Tensor], start: list[Tensor], problem: _Problem) -> list[Tensor]:
    def iteration(carries: list[Tensor], _: Any) -> list[Tensor]:
        steps = apply(ops.checked_index, carries[1], size=problem.max_steps, noun=checks.ITERATION)
        following = _applied(problem.graph, [*carries[2:], *parameters])
        goes_on = ~_has_converged(carries[2:], following, problem)
        return [goes_on, steps + constant(1, int64), *following]

    def solved(begins: Tensor) -> list[Tensor]:
        return flat.TracedLoop(iteration, [begins, constant(0, int64), *start]).while_true()[2:]

    if not problem.is_adjoint:
        return solved(constant(True, boolean))
    # A seed that is not finite gives NaN and no error, so that a loss scaler can skip the step.
    is_finite = _largest(start, 0.0) < math.inf
    return [where(is_finite, x, math.nan) for x in solved(is_finite)]


@derivative_of(_fixed_point)
def _(parameters: list[Tensor], start: list[Tensor], problem: _Problem) -> tuple[Any, Any]:
    solution, count = _fixed_point(parameters, start, problem), len(start)
    inputs = [*solution, *parameters]

    def pullback(seeds: list[Tensor]) -> tuple[list[Tensor | None], None]:
        def step(*adjoint: Tensor) -> list[Tensor]:
            found = pulled_back(problem.graph, inputs, adjoint, range(count))
            return [
                x + y for x, y in zip(seeds, at_positions(found, inputs, range(count)), strict=True)
            ]

        body = capture(step, seeds, "A derivative rule")
        linear = problem._replace(graph=body.graph, is_adjoint=True)
        adjoint = _fixed_point([+x for x in body.inputs], without_derivative(seeds), linear)
        wanted = [n for n, x in enumerate(inputs) if n >= count and is_inexact(x.dtype)]
        found = pulled_back(problem.graph, inputs, adjoint, wanted)
        return [found.get(n) for n in range(count, len(inputs))], None

    return solution, pullback


def _applied(graph: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
    return call(graph, list(map(node_of, operands)))


def _has_converged(old: list[Tensor], new: list[Tensor], problem: _Problem) -> Tensor:
    """Each tensor is judged at its own scale. An infinity or a NaN has not converged."""
    rounding = _ROUNDINGS * max(float(finfo(x.dtype).eps) for x in new)
    tolerance, verdicts = max(problem.tolerance, rounding), []
    # A part of an adjoint that tends to zero is done once it is lost in the rounding of the rest.
    least = rounding * _largest(new, 0.0) if problem.is_adjoint else tolerance
    for x, y in zip(old, new, strict=True):
        allowed = maximum(tolerance * _largest([y], 0.0), least)
        verdicts.append((_largest([y - x], 0.0) <= allowed) & (allowed < math.inf))
    return functools.reduce(operator.and_, verdicts)


def _largest(tensors: list[Tensor], least: float) -> Tensor:
    sizes = [widened(abs(x)).max() for x in tensors if x.size]
    return functools.reduce(maximum, sizes, constant(least, float32))
