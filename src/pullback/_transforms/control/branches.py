"""`cond` and `checkpoint`."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar

from pullback._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    DtypeError,
    ShapeError,
    TracingError,
)
from pullback._base.source import Source
from pullback._base.tracebacks import with_short_tracebacks
from pullback._base.trees import Struct
from pullback._capture.bodies import as_one_op
from pullback._capture.stand_ins import arrays_in, for_arrays
from pullback._capture.tracer import Tracer
from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.types import boolean
from pullback._runtime.context import context
from pullback._tensor.creation import asarray, astype
from pullback._tensor.tensor import Tensor
from pullback._transforms.control import flat
from pullback._transforms.control.effects import Body, settled
from pullback._transforms.control.state import State, can_hold, is_number

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SUBJECT = "A branch of cond"


@with_short_tracebacks
def cond(
    predicate: Any, if_true: Callable[..., Result], if_false: Callable[..., Result], *operands: Any
) -> Result:
    """Return `if_true(*operands)` or `if_false(*operands)`, without reading the predicate.

    Both are traced, and only the chosen one runs. They must return the same shapes and dtypes.
    """
    require_functions("cond", if_true, if_false)
    if not isinstance(predicate, bool):
        predicate = truth(predicate, "The predicate of cond")
    if context.eager or isinstance(predicate, bool):
        chosen: Result = State((if_true if predicate else if_false)(*operands)).holding()
        return chosen
    arrays = [(x, x.copy()) for x in arrays_in(operands)]
    try:
        chosen = _traced_cond(predicate, if_true, if_false, operands)
    except TracingError:
        for array, before in arrays:
            if array.flags.writeable:
                array[...] = before
        if (stand_ins := for_arrays(operands)) is None:
            raise
    else:
        return chosen
    # A branch changes an array, which only a tensor in its place can do when that branch runs.
    chosen = _traced_cond(predicate, if_true, if_false, stand_ins.tree)
    stand_ins.write_back()
    return chosen


def _traced_cond(
    predicate: Tensor, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any
) -> Any:
    body = Body(_SUBJECT, if_true=if_true, if_false=if_false, operands=operands)

    def trace() -> tuple[Tracer, _Branch, _Branch]:
        tracer = Tracer(_SUBJECT)
        true, false = (_Branch(tracer, body, each, operands) for each in (if_true, if_false))
        return tracer, true, false

    tracer, true, false = settled(trace, _SUBJECT)
    true.agree_with(false)
    return true.result.holding(flat.cond(predicate, tracer, true.traced(true), false.traced(true)))


class _Branch:
    def __init__(
        self,
        tracer: Tracer,
        body: Body,
        function: Callable[..., Any],
        operands: Any,
    ) -> None:
        def run() -> list[Tensor]:
            self.result = State(body.call(function, *operands))
            return list(self.result.tensors.values())

        outputs, self._changes = flat.traced(tracer, run)
        self._function = function
        self._nodes = dict(zip(self.result.tensors, outputs, strict=True))

    def traced(self, order: "_Branch") -> flat.Traced:
        return flat.Traced([self._nodes[path] for path in order.result.tensors], self._changes)

    def agree_with(self, other: "_Branch") -> None:
        ours, theirs = self.result.leaves, other.result.leaves
        if ours.keys() != theirs.keys():
            raise ArgumentError(
                f"The branches of cond disagree: one returns {self.result.parts} at "
                f"{self._line()}, and the other {other.result.parts} at {other._line()}."
            )
        for path in ours:
            self._take_dtype(path, other)
            other._take_dtype(path, self)
            first, second = (x._nodes.get(path) for x in (self, other))
            values = [
                leaves[path] if x is None else x.type
                for leaves, x in ((ours, first), (theirs, second))
            ]
            if (first is None) != (second is None) or values[0] != values[1]:
                only_dtype = first and second and first.shape == second.shape
                raise (DtypeError if only_dtype else ShapeError)(
                    f"The branches of cond disagree{f' in part {path!r}' if path else ''}: "
                    f"one returns {values[0]} at {self._line(first)}, "
                    f"and the other {values[1]} at {other._line(second)}."
                )

    def _take_dtype(self, path: str, other: "_Branch") -> None:
        """A Python number goes with the other branch's dtype, if that can hold it."""
        number, like, floats = self.result.leaves[path], other._nodes.get(path), self.result.floats
        if like is None or not is_number(number) or not can_hold(like.dtype, number):
            return
        if path in other.result.floats:
            floats.setdefault(path, other.result.floats[path])
        else:
            floats.pop(path, None)
        if isinstance(number, Tensor):
            if self._nodes[path].dtype != like.dtype:
                self._nodes[path] = ops.convert(self._nodes[path], dtype=like.dtype)
        else:
            self.result.tensors[path] = asarray(number, dtype=like.dtype)
            self._nodes[path] = self.result.tensors[path]._node

    def _line(self, node: Node | None = None) -> Source | str:
        if node and (node.op is not ops.parameter or node.value is not None):
            return node.source
        code = getattr(self._function, "__code__", None)
        return Source(code, 0) if code else repr(self._function)


def checkpoint(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return a function whose values are computed again in the backward pass, instead of kept.

    It draws the same random numbers both times, and changes state only once.
    """
    require_functions("checkpoint", function)
    return _Checkpointed(function)


class _Checkpointed(Struct):
    """As a struct, it keeps the parameters of a wrapped layer in any tree that holds it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self.function, *args, **kwargs)
        return as_one_op(ops.checkpoint, call, "A function under checkpoint")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"checkpoint({self.function!r})"


def truth(value: Any, subject: str) -> Tensor:
    tensor = asarray(value)
    if tensor.size != 1:
        raise ShapeError(
            f"{subject} must be one value, but has shape {tensor.shape}.",
            hint="Use pb.any or pb.all, or pb.where to choose for each element.",
        )
    return astype(tensor.reshape(()) if tensor.shape else tensor, boolean, copy=False)


def require_functions(name: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise ArgumentTypeError(
                f"{name} takes a function here, not a {type(function).__name__}."
            )
