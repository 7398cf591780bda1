"""The VJPs of branches and loops, which are branches and loops themselves."""

from collections.abc import Sequence
from typing import Any

from pullback._capture.bodies import replay
from pullback._capture.tracer import Tracer
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.types import int64, is_inexact
from pullback._tensor.applying import apply, apply_several
from pullback._tensor.creation import constant, zeros
from pullback._tensor.elementwise import where
from pullback._tensor.reduction import sum
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import (
    Cotangents,
    Seeds,
    at_positions,
    joint_vjp_of,
    vjp_of,
)
from pullback._transforms.autodiff.tape import by_position, pulled_back
from pullback._transforms.control import flat


@vjp_of(ops.checked)
def _checked(seed: Tensor, y: Tensor, x: Tensor, holds: Tensor, *, message: str) -> Tensor:
    return apply(ops.checked, seed, holds, message=message)  # Or a gradient alone would not fail.


@joint_vjp_of(ops.opaque)
def _opaque(seeds: Seeds, *values: Any) -> Cotangents:
    return by_position(seeds)


@joint_vjp_of(ops.checkpoint)
def _checkpoint(
    seeds: Seeds, results: Any, inputs: list[Tensor], wanted: list[int], *, graph: Graph
) -> Cotangents:
    # With the seeds among the opaque values, the work cannot start before they are there.
    given = by_position(seeds)
    again = apply_several(ops.opaque, *inputs, *given.values())
    given = dict(zip(given, again[len(inputs) :], strict=True))
    return pulled_back(graph, again[: len(inputs)], list(map(given.get, range(len(seeds)))), wanted)


@joint_vjp_of(ops.cond)
def _cond(
    seeds: Seeds,
    results: Any,
    inputs: list[Tensor],
    wanted: list[int],
    *,
    if_true: Graph,
    if_false: Graph,
) -> Cotangents:
    (predicate, *operands), tracer = inputs, Tracer("A derivative rule")
    positions = [position - 1 for position in wanted]

    def backward(branch: Graph) -> flat.Traced:
        return flat.traced(
            tracer,
            lambda: at_positions(
                pulled_back(branch, operands, seeds, positions), operands, positions
            ),
        )

    cotangents = flat.cond(predicate, tracer, backward(if_true), backward(if_false))
    return dict(zip(wanted, cotangents, strict=True))


# A `while_loop` cannot keep every state, since it does not know how many there will be. It keeps
# that of step p in the slot that is the sum of p's octal digits. A later step with the same higher
# digits has a greater sum, so on the way back each state is there, or is recomputed from one that
# is. Reversing n steps takes log(n) / log(8) more passes, and room for 78 states.
_DIGITS = 11
_ONES = int("1" * _DIGITS, 8)


def _slot(step: Tensor) -> Tensor:
    return sum((step >> 3 * apply(ops.iota, shape=(_DIGITS,))) & 7)


def _restart(step: Tensor) -> Tensor:
    """Return the last step before this one whose state is still kept."""
    bit = step & -step
    return step - where(bit & _ONES != 0, bit, where(bit & 2 * _ONES != 0, bit >> 1, bit >> 2))


@joint_vjp_of(ops.while_loop)
def _while_loop(
    seeds: Seeds, results: Any, inputs: list[Tensor], wanted: list[int], *, body: Graph
) -> Cotangents:
    count = len(body.outputs)
    first, constants = inputs[:count], inputs[count:]
    moving = [n for n in range(count) if is_inexact(first[n].dtype)] + [
        n for n in wanted if n >= count
    ]

    def kept(stacks: Sequence[Tensor], step: Tensor) -> list[Tensor]:
        return [apply(ops.gather, stack, _slot(step)) for stack in stacks]

    def keep(stacks: Sequence[Tensor], step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [
            apply(ops.scatter, stack, _slot(step), x)
            for stack, x in zip(stacks, state, strict=True)
        ]

    def advance(
        stacks: list[Tensor], start: Tensor, stop: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Go from step `start` up to `stop`, or to the end, and keep the states on the way."""

        def goes_on(step: Tensor, state: list[Tensor]) -> Tensor:
            return state[0] if stop is None else step < stop

        def iteration(carries: list[Tensor], _: Any) -> list[Tensor]:
            step, state = carries[1] + 1, replay(body, carries[2 : 2 + count] + constants)
            return [goes_on(step, state), step, *state, *keep(carries[2 + count :], step, state)]

        state = kept(stacks, start)
        _, step, *rest = flat.TracedLoop(
            iteration, [goes_on(start, state), start, *state, *stacks]
        ).while_true()
        return step, rest[count:]

    def back(carries: list[Tensor], _: Any) -> list[Tensor]:
        step, stacks = carries[1], carries[2 : 2 + count]
        totals = dict(zip(moving, carries[2 + count :], strict=True))
        stacks = advance(stacks, _restart(step), step - 1)[1]
        state = kept(stacks, step - 1)
        found = pulled_back(body, state + constants, list(map(totals.get, range(count))), moving)
        following = zip(moving, at_positions(found, inputs, moving), strict=True)
        return [
            step > 1,
            step - 1,
            *stacks,
            *(x if n < count else totals[n] + x for n, x in following),
        ]

    zero = constant(0, int64)
    stacks = [zeros((7 * _DIGITS + 1, *x.shape), dtype=x.dtype) for x in first]
    steps, stacks = advance(keep(stacks, zero, first), zero, None)
    carries = [steps > 0, steps, *stacks, *at_positions(by_position(seeds), inputs, moving)]
    return dict(zip(moving, flat.TracedLoop(back, carries).while_true()[2 + count :], strict=True))
