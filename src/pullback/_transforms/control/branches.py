"""`cond`, `switch` and `checkpoint`."""

import functools
from collections.abc import Callable, Sequence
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
from pullback._tensor import printing
from pullback._tensor.applying import apply
from pullback._tensor.creation import asarray, astype
from pullback._tensor.tensor import Tensor
from pullback._transforms.control import flat
from pullback._transforms.control.effects import Body, settled
from pullback._transforms.control.state import State, can_hold, is_number

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_Functions = dict[str, Callable[..., Any]]


@with_short_tracebacks
def cond(
    predicate: Any, if_true: Callable[..., Result], if_false: Callable[..., Result], *operands: Any
) -> Result:
    """Return `if_true(*operands)` or `if_false(*operands)`, without reading the predicate.

    Both are traced, and only the chosen one runs. They must return the same shapes and dtypes.

    The branches follow the rules for the body of a `scan`. The derivative runs the chosen branch
    again. An index out of range has no effect in a branch that is not taken. If the chosen branch
    changes a NumPy operand in place, the caller's array changes. A function that calls itself
    through `cond` raises a `RecursionError`, so use `while_loop` or Python's `if`.
    """
    require_functions("cond", if_true, if_false)
    if not isinstance(predicate, bool):
        predicate = truth(predicate, "The predicate of cond")
    if context.eager or isinstance(predicate, bool):
        chosen: Result = State((if_true if predicate else if_false)(*operands)).holding()
        return chosen
    chosen = _one_of("cond", predicate, {"if_true": if_true, "if_false": if_false}, operands)
    return chosen


@with_short_tracebacks
def switch(index: Any, branches: Sequence[Callable[..., Result]], *operands: Any) -> Result:
    """Return `branches[index](*operands)`, without reading the index.

    All are traced, and only the chosen one runs. They must return the same shapes and dtypes. As
    in a list, a negative index counts from the end, and one out of range is an `IndexError`.
    """
    if not isinstance(branches, Sequence) or not branches:
        raise ArgumentTypeError(f"switch takes a list of functions, not {branches!r}.")
    require_functions("switch", *branches)
    tensor = asarray(index)
    if tensor.size != 1:
        raise ShapeError(
            f"The index of switch must be one value, but has shape {tensor.shape}.",
            hint="To choose for each element, put the switch under pb.vmap.",
        )
    position = apply(ops.checked_index, tensor.reshape(()), size=len(branches), noun="index")
    if isinstance(index, int) and -len(branches) <= index < len(branches):
        chosen: Result = State(branches[index](*operands)).holding()
    elif context.eager:
        chosen = State(branches[int(position)](*operands)).holding()
    else:
        functions = {f"branches.{n}": x for n, x in enumerate(branches)}
        chosen = _one_of("switch", position, functions, operands)
    return chosen


def _one_of(name: str, selector: Tensor, functions: _Functions, operands: Any) -> Any:
    arrays = [(x, x.copy()) for x in arrays_in(operands)]
    try:
        return _traced(name, selector, functions, operands)
    except TracingError:
        for array, before in arrays:
            if array.flags.writeable:
                array[...] = before
        if (stand_ins := for_arrays(operands)) is None:
            raise
    # A branch changes an array, which only a tensor in its place can do when that branch runs.
    chosen = _traced(name, selector, functions, stand_ins.tree)
    stand_ins.write_back()
    return chosen


def _traced(name: str, selector: Tensor, functions: _Functions, operands: Any) -> Any:
    subject = f"A branch of {name}"
    body = Body(subject, **functions, operands=operands)

    def trace() -> tuple[Tracer, list[_Branch]]:
        tracer = Tracer(subject)
        return tracer, [_Branch(tracer, body, each, operands) for each in functions.values()]

    tracer, branches = settled(trace, subject)
    first = branches[0]
    first.agree_with(branches[1:], name)
    return first.result.holding(flat.cond(selector, tracer, *(x.traced(first) for x in branches)))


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

    def agree_with(self, others: Sequence["_Branch"], name: str) -> None:
        for other in others:
            if self.result.leaves.keys() != other.result.leaves.keys():
                raise ArgumentError(
                    f"The branches of {name} disagree: one returns {self.result.parts} at "
                    f"{self._line()}, and the other {other.result.parts} at {other._line()}."
                )
        for path in self.result.leaves:
            leader = max([self, *others], key=lambda branch: branch._rank(path))
            for branch in (self, *others):
                branch._take_dtype(path, leader)
            for other in others:
                self._require_same(path, other, name)

    def _rank(self, path: str) -> tuple[bool, ...]:
        """A tensor decides the dtype, or else the number of the widest kind."""
        leaf = self.result.leaves[path]
        kinds = isinstance(leaf, complex), path in self.result.floats, not isinstance(leaf, bool)
        return not is_number(leaf), *kinds

    def _require_same(self, path: str, other: "_Branch", name: str) -> None:
        first, second = (x._nodes.get(path) for x in (self, other))
        values = [
            branch.result.leaves[path] if x is None else x.type
            for branch, x in ((self, first), (other, second))
        ]
        if (first is None) != (second is None) or values[0] != values[1]:
            only_dtype = first and second and first.shape == second.shape
            raise (DtypeError if only_dtype else ShapeError)(
                f"The branches of {name} disagree{f' in part {path!r}' if path else ''}: "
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
    """Apply activation checkpointing to a function, a method or a layer.

    Its intermediate values are not stored, and are computed again in the backward pass. It draws
    the same random numbers both times, and changes state only once.
    """
    require_functions("checkpoint", function)
    return _Checkpointed(function)


class _Checkpointed(Struct):
    """As a struct, it keeps the parameters of a wrapped layer in any tree that holds it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self.function, *args, **kwargs)
        result = as_one_op(ops.checkpoint, call, "A function under checkpoint")
        printing.flush()
        return result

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
