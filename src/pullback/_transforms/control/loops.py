"""`scan` and `while_loop`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._base.tracebacks import with_short_tracebacks
from pullback._base.trees import Tree
from pullback._graph import checks, ops
from pullback._graph.traced_sizes import is_free
from pullback._graph.types import int64
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import constant, zeros
from pullback._tensor.leaves import map_leaves
from pullback._tensor.shape import concat, stack
from pullback._tensor.tensor import Tensor
from pullback._transforms.control import flat
from pullback._transforms.control.branches import require_functions, truth
from pullback._transforms.control.effects import Body, settled
from pullback._transforms.control.state import State

_STEP, _BODY = "The step of scan", "The body of while_loop"


@with_short_tracebacks
def scan(
    step: Callable[[Tree, Any], tuple[Tree, Any]],
    state: Tree,
    inputs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    unroll: bool | int = False,
) -> tuple[Tree, Any]:
    """Run `state, y = step(state, x)` for each row `x` of `inputs`, as one loop in the graph.

    Returns the last state, and the `y`s stacked along a new first axis. All three may be trees.
    With no inputs, `length` says how often. `unroll=True` repeats the step's ops instead of
    looping, and `unroll=4` takes four steps in each iteration of the loop.

    `reverse=True` starts at the last row. The tensors and arrays that start the loop are left
    unchanged. A Python number in the state becomes a tensor of the type that the body gives it. A
    float that meets only other numbers keeps Python's precision, and is float64 in the result if
    the state has float64 tensors. The numbers in a struct or a module stay Python numbers unless
    the body changes them.

    **The body** is traced once, or again if it sizes a lazy layer or fills a cache with a tensor.
    It may use tensors from outside, which get gradients. It may change them, or assign other
    tensors to their variables and attributes, and they are then carried between iterations.
    `buffer[i] = v` on part of the state is done in place if the old value is not read afterwards.
    Python's `print` and logging happen only during tracing. It is an error to read a value, to keep
    a tensor in a new place as in `rows.append(x)`, to change other Python state, or to draw NumPy's
    random numbers.

    **The derivative** stores, for each iteration, the values that it needs and that are expensive
    to compute. A weight's gradient is one matrix product after the loop. If the step is wrapped in
    `pb.checkpoint`, only the state is stored, and each step runs again. An iteration that touches a
    few rows of a buffer costs only those rows in the derivative too.
    """
    require_functions("scan", step)
    first, sequences = State(state), State(inputs)
    length = _length(sequences, length)
    if not isinstance(unroll, bool):
        unroll = as_integer(unroll, "unroll", least=1)
        unroll = 1 if is_free(length) else unroll  # It is only a matter of speed.
    if length and (unroll is True or context.eager or (unroll > 1 and 1 < length <= unroll)):
        iterations = range(length)[:: -1 if reverse else 1]
        return _unrolled(step, first, sequences, iterations)
    if 1 < unroll < length:
        return _partly_unrolled(step, state, sequences, length, unroll, reverse)
    body, outputs = Body(_STEP, step=step), State(None)

    def iteration(carries: list[Tensor], rows: list[Tensor]) -> list[Tensor]:
        nonlocal outputs
        following, y = _pair(body.call(step, first.holding(carries), sequences.holding(rows)))
        outputs = State(y).as_rows(first.is_wide or sequences.is_wide)
        return [*first.advanced(following, _STEP), *outputs.tensors.values()]

    sliced = list(sequences.tensors.values())
    loop = settled(
        lambda: flat.TracedLoop(iteration, list(first.tensors.values()), sliced, _STEP), _STEP
    )
    count = len(loop.carries)
    if length:
        results = loop.scan(length, bool(reverse))
    else:
        results = [
            *loop.carries,
            *(zeros((0, *y.shape), dtype=y.dtype) for y in loop.outputs[count:]),
        ]
    return first.holding(results[:count], first.is_wide or sequences.is_wide), outputs.holding(
        results[count:]
    )


def _unrolled(
    step: Callable[..., Any], first: State, sequences: State, iterations: range
) -> tuple[Any, Any]:
    state, outputs = first.holding(), {}
    for iteration in iterations:
        state, y = _pair(
            step(state, sequences.holding([x[iteration] for x in sequences.tensors.values()]))
        )
        is_wide = sequences.is_wide or State(state).is_wide
        outputs[iteration] = State(y).as_rows(is_wide)
    stacked = [
        stack([outputs[iteration].tensors[path] for iteration in sorted(iterations)])
        for path in outputs[0].tensors
    ]
    return State(state).holding(is_wide=is_wide), outputs[0].holding(stacked)


def _partly_unrolled(
    step: Callable[..., Any], state: Any, sequences: State, length: int, size: int, reverse: bool
) -> tuple[Any, Any]:
    """Loop over groups of `size` rows, and then take the rows that are left over."""
    groups, left = divmod(length, size)
    looped = length - left
    grouped, rest = (
        (slice(left, None), slice(left)) if reverse else (slice(looped), slice(looped, None))
    )
    inputs = sequences.tensors.values()
    several = functools.partial(scan, step, length=size, reverse=reverse, unroll=True)
    rows = sequences.holding([x[grouped].reshape(groups, size, *x.shape[1:]) for x in inputs])
    state, outputs = scan(several, state, rows, length=groups, reverse=reverse)
    parts = [map_leaves(lambda y: y.reshape(looped, *y.shape[2:]), outputs)]
    if left:
        state, outputs = several(state, sequences.holding([x[rest] for x in inputs]), length=left)
        parts.insert(0 if reverse else 1, outputs)
    return state, map_leaves(lambda *ys: concat(ys), *parts)


def _pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentTypeError(f"{_STEP} must return a pair: (state, y).", hint="y may be None.")
    return result[0], result[1]


def _length(sequences: State, length: int | None) -> int:
    shapes = [x.shape for x in sequences.tensors.values()]
    if () in shapes:
        raise ShapeError(
            "scan takes the rows of its inputs, but one of them is a single number.",
            hint="Pass an array, or length= to say how often.",
        )
    lengths = [shape[0] for shape in shapes]
    if length is not None:
        lengths.append(as_integer(length, "length", least=0))
    if not lengths:
        raise ArgumentError("scan needs tensors as its inputs, or length= to say how often.")
    if lengths.count(lengths[0]) < len(lengths):
        found = sorted(set(lengths))
        raise ShapeError(f"The inputs of scan must have one length, but have {found}.")
    return lengths[0]


@with_short_tracebacks
def while_loop(
    condition: Callable[[Tree], Any],
    body: Callable[[Tree], Tree],
    state: Tree,
    max_steps: int | None = None,
) -> Tree:
    """Run `state = body(state)` while `condition(state)` holds, as one loop in the graph.

    It raises if the condition still holds after `max_steps` steps. It is differentiable with or
    without that bound.

    The body follows the rules given under `scan`. An index out of range ends the loop with an
    `IndexError`, and on `cpu` Ctrl-C stops an endless loop.

    The derivative stores 78 states, for any number of steps `n` up to `8**11`, and costs about
    `1 + log(n) / log(8)` more forward passes. If it needs values that the body read from a buffer,
    it copies the buffer at each step.
    """
    require_functions("while_loop", condition, body)
    max_steps = None if max_steps is None else as_integer(max_steps, "max_steps", least=1)
    first = State(state)

    def goes_on(state: Tree) -> Tensor:
        return truth(condition(state), "The condition of while_loop")

    def counted(steps: Tensor) -> Tensor:
        return apply(ops.checked_index, steps, size=max_steps, noun=checks.STEP)

    state = first.holding()
    if context.eager:
        for steps in itertools.count():
            if not goes_on(state):
                return State(state).holding(is_wide=State(state).is_wide)  # type: ignore[no-any-return]
            if steps == max_steps:
                pending.read(counted(constant(steps, int64)))
            state = State(body(state)).holding()
    traced = Body(_BODY, condition=condition, body=body)
    counters = [goes_on(state), *([constant(0, int64)] if max_steps else [])]

    def iteration(carries: list[Tensor], _: list[Tensor]) -> list[Tensor]:
        following = traced.call(body, first.holding(carries[len(counters) :]))
        tensors = first.advanced(following, _BODY)
        steps = [counted(carries[1]) + constant(1, int64)] if max_steps else []
        return [traced.call(goes_on, first.holding(tensors)), *steps, *tensors]

    loop = settled(
        lambda: flat.TracedLoop(iteration, [*counters, *first.tensors.values()], (), _BODY), _BODY
    )
    last: Tree = first.holding(loop.while_true()[len(counters) :], first.is_wide)
    return last
