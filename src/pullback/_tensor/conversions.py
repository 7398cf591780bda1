"""Refusing to turn a value that is being differentiated into a constant, unless asked to."""

import contextlib
from collections.abc import Iterable
from types import FrameType

from pullback._base.bytecode import listing
from pullback._base.errors import PullbackError
from pullback._base.thread_state import ThreadState
from pullback._runtime.context import ActiveTape, Handle, context, node_of

# These functions of `math` have no derivative to lose.
_STEPWISE = {"isnan", "isinf", "isfinite", "isclose", "floor", "ceil"}


class LostGradientError(PullbackError, TypeError):
    """A value that is being differentiated, given to code that has no derivative."""


class _GuardedTapes(ThreadState):
    tapes: tuple[ActiveTape, ...] = ()


_watching = _GuardedTapes()
_UNCHANGED = contextlib.nullcontext()


def free_reads() -> contextlib.AbstractContextManager[None]:
    """Inside this block, values of the derivatives that are now in progress may be converted."""
    return _watching.changed(tapes=context.tapes) if context.tapes else _UNCHANGED


def is_differentiated(tensor: Handle) -> bool:
    return bool(_tapes_of(tensor))


def must_stay_tensors(tensors: Iterable[Handle]) -> bool:
    """Whether reading one of these would lose a gradient, or fail for lack of a value."""
    return context.tapes != _watching.tapes if is_symbolic() else any(map(_tapes_of, tensors))


def is_symbolic() -> bool:
    """Whether this is a traced body, whose tensors have no values. Its tracer poses as a tape."""
    return not all(hasattr(tape, "tracked") for tape in context.tapes)


def require_constant(tensor: Handle, consumer: str) -> None:
    if not is_symbolic() and any(tape not in _watching.tapes for tape in _tapes_of(tensor)):
        raise LostGradientError(
            f"This value is being differentiated, and its gradient would be lost in {consumer}.",
            hint="Use Pullback's own function, such as pb.sin, or pb.custom_derivative. For the "
            "value alone, use x.item() or pb.without_derivative(x).",
        )


def require_constant_number(tensor: Handle, caller: FrameType) -> None:
    """`"%f" % x` and `math.isnan(x)` convert as `math.sin(x)` does, but lose nothing."""
    code, offset = listing(caller.f_code), caller.f_lasti
    if code.operator(offset) != "%" and code.callee(offset) not in _STEPWISE:
        require_constant(tensor, "a Python number")


def _tapes_of(tensor: Handle) -> list[ActiveTape]:
    return [tape for tape in context.tapes if node_of(tensor) in getattr(tape, "tracked", ())]
