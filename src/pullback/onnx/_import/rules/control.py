"""Branches and loops.

Each becomes one op of the graph if it can. Where its shapes change from iteration to iteration or
between the branches, or follow values that it computes, it runs as plain Python instead.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from pullback._base.errors import ShapeError
from pullback._capture.tracer import Tracer
from pullback._graph.types import int64
from pullback._importing.values import Value, tensor_of
from pullback._runtime.context import context
from pullback._tensor.creation import constant, zeros
from pullback._tensor.shape import flip, moveaxis, stack
from pullback._tensor.tensor import Tensor
from pullback._transforms.control import flat
from pullback.onnx._import.interpreter import Frame, NotKnownError
from pullback.onnx._import.program import Program
from pullback.onnx._import.table import Ints, imports

Values = Sequence[Value]


def _first_that_fits(*ways: Callable[[], Values], plainly: Callable[[], Values]) -> list[Value]:
    for way in () if context.eager else ways:
        with contextlib.suppress(NotKnownError, ShapeError):
            return list(way())
    return list(plainly())


def _traced(frame: Frame, body: Program, arguments: Values) -> list[Tensor]:
    return list(map(tensor_of, frame.run(body, arguments, symbolic=True)))


@imports("If")
def _if(
    condition: Value, *, then_branch: Program, else_branch: Program, frame: Frame
) -> list[Value]:
    def in_graph() -> Values:
        tracer = Tracer("If")
        if_true = flat.traced(tracer, lambda: _traced(frame, then_branch, []))
        if_false = flat.traced(tracer, lambda: _traced(frame, else_branch, []))
        return flat.cond(tensor_of(condition).reshape(()), tracer, if_true, if_false)

    def plainly() -> Values:
        return frame.run(then_branch if frame.read(condition) else else_branch, [])

    if isinstance(condition, np.ndarray):
        return list(plainly())
    return _first_that_fits(in_graph, plainly=plainly)


@imports("Scan", since=9)
def _scan(
    *operands: Tensor,
    body: Program,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    frame: Frame,
) -> list[Value]:
    count = len(operands) - num_scan_inputs
    first, forward = operands[:count], itertools.repeat(0)
    inputs = [
        flip(moveaxis(x, axis, 0), axis=0) if is_reversed else moveaxis(x, axis, 0)
        for x, axis, is_reversed in zip(
            operands[count:],
            scan_input_axes or forward,
            scan_input_directions or forward,
            strict=False,
        )
    ]
    [length] = {len(x) for x in inputs}

    def in_graph() -> Values:
        loop = flat.TracedLoop(
            lambda state, rows: _traced(frame, body, state + rows), first, inputs
        )
        return loop.scan(length)

    def plainly() -> Values:
        state: Values = first
        rows = []
        for iteration in range(length):
            results = frame.run(body, [*state, *[x[iteration] for x in inputs]])
            state = results[:count]
            rows.append(results[count:])
        sample = [*first, *[zeros(x.shape[1:], dtype=x.dtype) for x in inputs]]
        return [*state, *_stacked(rows, lambda: frame.run(body, sample)[count:])]

    results = _first_that_fits(in_graph, plainly=plainly)
    stacked = zip(
        map(tensor_of, results[count:]),
        scan_output_axes or forward,
        scan_output_directions or forward,
        strict=False,
    )
    return results[:count] + [
        moveaxis(flip(y, axis=0) if is_reversed else y, 0, axis) for y, axis, is_reversed in stacked
    ]


@imports("Loop")
def _loop(
    most: Value | None = None,
    goes_on: Value | None = None,
    *first: Value,
    body: Program,
    frame: Frame,
) -> list[Value]:
    """The body maps a number, the condition and the state to the last two, and rows."""
    count, yes = len(first), np.array(True)
    starts = yes if goes_on is None else goes_on

    def counted() -> Values:
        unknown = Frame(frame.values, frame.training, symbolic=True)

        def iteration(carries: list[Tensor], _: list[Tensor]) -> list[Tensor]:
            number, *state = carries
            again, *results = unknown.run(body, [number, yes, *state])
            if goes_on is not None and not unknown.read(again):
                raise NotKnownError
            return [number + 1, *map(tensor_of, results)]

        if most is None or not unknown.read(starts):
            raise NotKnownError
        length = unknown.read(most).item()
        return flat.TracedLoop(iteration, [constant(0, int64), *map(tensor_of, first)]).scan(
            length
        )[1:]

    def conditional() -> Values:
        def within(again: Value, number: Tensor) -> Tensor:
            truth = tensor_of(yes if goes_on is None else again).reshape(())
            return truth if most is None else truth & (number < tensor_of(most).reshape(()))

        def iteration(carries: list[Tensor], _: list[Tensor]) -> list[Tensor]:
            number, *state = carries[1:]
            again, *state = _traced(frame, body, [number, yes, *state])
            return [within(again, number + 1), number + 1, *state]

        if len(body.outputs) > 1 + count:  # How many rows there are depends on the data.
            raise NotKnownError
        zero = constant(0, int64)
        return flat.TracedLoop(
            iteration, [within(starts, zero), zero, *map(tensor_of, first)]
        ).while_true()[2:]

    def plainly() -> Values:
        again, state, rows = starts, list(first), []
        for number in itertools.count() if most is None else range(frame.read(most).item()):
            if goes_on is not None and not frame.read(again):
                break
            again, *results = frame.run(body, [np.array(number, int64), yes, *state])
            state = results[:count]
            rows.append(results[count:])
        sample = [np.array(0, int64), yes, *first]
        if len(body.outputs) == 1 + count:
            return state
        return [*state, *_stacked(rows, lambda: frame.run(body, sample)[1 + count :])]

    return _first_that_fits(counted, conditional, plainly=plainly)


def _stacked(rows: list[list[Value]], sample: Callable[[], Values]) -> Values:
    if not rows:
        return [zeros((0, *y.shape), dtype=y.dtype) for y in sample()]
    return [stack(list(map(tensor_of, column))) for column in zip(*rows, strict=True)]
