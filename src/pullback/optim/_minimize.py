"""`minimize`: L-BFGS, on the parameters of a tree as one vector."""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from pullback._base.errors import ArgumentError, NotFiniteError
from pullback._base.tracebacks import with_short_tracebacks
from pullback._graph.pairs import packed_type
from pullback._graph.types import float32, float64
from pullback._runtime.context import context
from pullback._tensor import dtypes, generator
from pullback._tensor.arguments import as_integer
from pullback._tensor.conversions import LostGradientError, is_symbolic, must_stay_tensors
from pullback._tensor.creation import asarray, astype, zeros, zeros_like
from pullback._tensor.elementwise import where
from pullback._tensor.inspection import finfo
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.packing import packed, unpacked
from pullback._tensor.shape import concat, stack
from pullback._tensor.sparse import dense
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.derivatives import require_call, value_with_gradient
from pullback._transforms.autodiff.mirror import Mirror
from pullback._transforms.autodiff.moves import by_path, from_paths, move
from pullback._transforms.compiled import compile
from pullback._transforms.control.loops import scan
from pullback.optim._line_search import Point, search

_PROGRAMS = 12
_PATIENCE = 5  # Steps in a row that lower neither the objective nor its gradient.


@with_short_tracebacks
def minimize(
    function: Callable[[Any], Any],
    tree: Any,
    steps: int = 100,
    *,
    tolerance: float = 0.0,
    history: int = 20,
) -> Tensor:
    """Move `tree` in place to a minimum of the scalar `function(tree)`, and return its value there.

    This is L-BFGS with a strong Wolfe line search, which remembers the last `history` steps. It
    stops after `steps`, or once no element of the gradient is above `tolerance`, or when rounding
    allows no more progress. Every evaluation draws the same random numbers, and only the first
    changes the tree's buffers.

    The history takes two copies of the parameters for each step. The line search backs away from
    NaN and infinities, and if the function raises, the tree stays at the last accepted step. Each
    evaluation is compiled, but the search reads their values, so it cannot run inside `vmap` or a
    loop's body. The result cannot be differentiated. To differentiate a minimum, apply
    `pb.fixed_point` to a step of gradient descent.
    """
    require_call(function, (tree,))
    steps, history = as_integer(steps, "steps", least=0), as_integer(history, "history", least=1)
    if not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise ArgumentError(f"tolerance must be a number that is not negative, not {tolerance!r}.")
    # The programs of the method itself are no sign of a line that keeps compiling.
    with context.changed(compilations={}, too_many_programs=context.too_many_programs + _PROGRAMS):
        return _descend(_Objective(function, tree), steps, tolerance, history)


def _descend(objective: "_Objective", steps: int, tolerance: float, history: int) -> Tensor:
    point = objective.at(objective.zero, 0.0)
    if not math.isfinite(point.value + point.slope):
        raise NotFiniteError("The objective or its gradient is NaN or infinite at the start.")
    memory, lowest, idle = _History(objective.zero, history), (math.inf, math.inf), 0
    for _ in range(steps):
        direction, numbers = _downhill(memory.moves, memory.changes, memory.scale, point.gradient)
        slope, steepest = numbers.tolist()
        idle = 0 if point.value < lowest[0] or steepest < lowest[1] else idle + 1
        lowest = min(lowest[0], point.value), min(lowest[1], steepest)
        if steepest <= tolerance or idle >= _PATIENCE:
            break
        start = point._replace(distance=0.0, slope=slope)
        probe, noise = (
            functools.partial(objective.at, direction),
            objective.rounding * abs(point.value),
        )
        if (found := search(probe, start, 1.0, noise) if slope < 0 else None) is not None:
            objective.move(direction, found.distance)
            memory.add(start, found, direction)
            point = found
        elif memory.is_empty:
            break
        else:  # What it remembers of the curvature misleads it.
            memory = _History(objective.zero, history)
    return asarray(point.value, dtype=objective.dtype)


class _Objective:
    """Evaluates a function on moved copies of a tree, which itself takes only accepted steps."""

    def __init__(self, function: Callable[[Any], Any], tree: Any) -> None:
        self._function, self._tree = function, tree
        self._generator = map_leaves(copy.copy, generator.current.generator)
        # A plain call sizes lazy layers, and a move by zero makes tensors of floats.
        value, gradient = value_with_gradient(function, tree)
        if must_stay_tensors([value]) and not is_symbolic():
            raise LostGradientError(
                "minimize has no derivative, but its objective is being differentiated.",
                hint="For the gradient of a minimum, use pb.fixed_point on a step of descent. "
                "For a constant, pass what the objective reads through pb.without_derivative.",
            )
        if not leaves(gradient):
            raise ArgumentError("minimize needs a tree with a float parameter that is not frozen.")
        move(tree, map_leaves(zeros_like, gradient))
        parts = _parts(tree, gradient)
        self._zeros = {path: zeros_like(x) for path, x in parts.items()}
        reals = list(map(packed, parts.values()))
        widest = dtypes.common([float32, *(x.dtype for x in reals)], [])
        self.zero = zeros(sum(x.size for x in reals), dtype=widest)
        self.dtype, self.rounding = value.dtype, float(finfo(value.dtype).eps)
        self._evaluate, self._move = compile(_evaluated), compile(_moved)

    def at(self, direction: Tensor, distance: float) -> Point:
        length = asarray(distance, dtype=direction.dtype)
        with generator.current.changed(generator=map_leaves(copy.copy, self._generator)):
            value, slope, gradient = self._evaluate(
                self._function, self._tree, self._zeros, direction, length
            )
        return Point(distance, value.item(), slope.item(), gradient)

    def move(self, direction: Tensor, distance: float) -> None:
        self._move(self._tree, self._zeros, direction, asarray(distance, dtype=direction.dtype))


def _parts(tree: Any, gradient: Any) -> dict[str, Tensor]:
    return {path: dense(x) for path, x in by_path(tree, gradient).items()}


def _moved(tree: Any, like: dict[str, Tensor], direction: Tensor, distance: Tensor) -> None:
    step, types = direction * distance, [packed_type(x._node.type) for x in like.values()]
    starts = itertools.accumulate([0, *(type.size for type in types)])
    parts = {
        path: astype(unpacked(step[n : n + type.size].reshape(type.shape), x.dtype), x.dtype)
        for (path, x), type, n in zip(like.items(), types, starts, strict=False)
    }
    move(tree, from_paths(tree, parts))


def _evaluated(
    function: Any, tree: Any, like: dict[str, Tensor], direction: Tensor, distance: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (trial,) = Mirror((tree,), keep_numbers=True, with_state=True).arguments
    _moved(trial, like, direction, distance)
    value, gradient = value_with_gradient(function, trial)
    parts = _parts(trial, gradient)
    vector = concat([astype(packed(parts[path]), direction.dtype).reshape(-1) for path in like])
    return value, (vector * direction).sum(), vector


class _History:
    """The last steps and the changes of the gradient over them, newest first. Unused rows are zero.

    Each pair is divided by the root of its product, which then drops out of the recursion. `scale`
    estimates the inverse curvature, and is zero before the first step.
    """

    def __init__(self, zero: Tensor, length: int) -> None:
        self.moves, self.changes = (zeros((length, zero.size), dtype=zero.dtype) for _ in range(2))
        self.scale, self.is_empty = zeros((), dtype=zero.dtype), True

    def add(self, start: Point, end: Point, direction: Tensor) -> None:
        if (product := end.distance * (end.slope - start.slope)) > 0:
            factors = asarray([end.distance, 1], dtype=float64) / math.sqrt(product)
            gradients = start.gradient, end.gradient
            self.moves, self.changes, self.scale = _remembered(
                self.moves, self.changes, astype(factors, direction.dtype), direction, *gradients
            )
            self.is_empty = False


@compile
def _remembered(
    moves: Tensor, changes: Tensor, factors: Tensor, direction: Tensor, old: Tensor, new: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    step, change = factors[0] * direction, factors[1] * (new - old)
    moves, changes = concat([step[None], moves[:-1]]), concat([change[None], changes[:-1]])
    return moves, changes, 1 / (change * change).sum()


@compile
def _downhill(
    moves: Tensor, changes: Tensor, scale: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the direction by the two-loop recursion, with its slope and the steepest element."""

    def remove(vector: Tensor, pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        share = (pair[0] * vector).sum()
        return vector - share * pair[1], share

    def restore(vector: Tensor, row: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, None]:
        step, change, share = row
        return vector + (share - (change * vector).sum()) * step, None

    steepest = abs(gradient).max()
    vector, shares = scan(remove, -gradient, (moves, changes))
    # With nothing known of the curvature, the first trial moves the parameters by 1 in all.
    vector = where(scale > 0, scale * vector, vector / abs(gradient).sum())
    direction, _ = scan(restore, vector, (moves, changes, shares), reverse=True)
    return direction, stack([(direction * gradient).sum(), steepest])
