"""Refusing a write that nothing could ever read.

A slice is a value of its own, so `x[0][1] = 5` would change only a temporary. The count of
references says who holds the tensor, and the bytecode whether its one variable is used again.
"""

import enum
import sys
from types import FrameType
from typing import Any

from pullback._base.bytecode import listing
from pullback._base.errors import PullbackError

REPAIR = "Write to the tensor itself, with one index: x[i, j] = 5, x[i] *= 2 or x[...] = new."


class LostWriteError(PullbackError, TypeError):
    """A write into a copy of a tensor, where NumPy would have written into the tensor."""


class ViewKind(enum.Enum):
    """How a tensor was taken from another, if in NumPy it would be a view."""

    VIEW = enum.auto()
    CURRENT_ROW = enum.auto()  # The iterator still holds it.


class _Probe:
    references = 0

    def __setitem__(self, key: int, value: int) -> None:
        _Probe.references = sys.getrefcount(self)


_Probe()[0] = 0  # What a temporary counts differs between versions of Python.


def require_reader(tensor: Any, references: int) -> None:
    """Call this from the operator that writes, with its `sys.getrefcount(self)`."""
    holders, origin = references - _Probe.references, getattr(tensor, "_origin", None)
    if holders > 0 and origin is None:
        return
    frame = sys._getframe(2)
    if (target := listing(frame.f_code).target(frame.f_lasti)) is None:
        return
    if target.name is None:
        if holders == 0:
            raise _lost("a temporary tensor")
    elif origin is not None and not target.is_used_later:
        others = holders + target.is_borrowed - 1
        # `zip` and `enumerate` keep their last tuple.
        if others <= (1 + target.is_unpacked if origin is ViewKind.CURRENT_ROW else 0):
            raise _lost(f"`{target.name}`, which is not used again")


def require_array_is_kept(caller: FrameType) -> None:
    """Refuse `np.asarray(x)[0] = 1`."""
    if listing(caller.f_code).is_written_into(caller.f_lasti):
        raise LostWriteError(
            "This write would be lost: NumPy is given a copy of a tensor.", hint=REPAIR
        )


def _lost(subject: str) -> LostWriteError:
    return LostWriteError(
        f"This write would be lost: it changes only {subject}. "
        "A slice, a row, a transpose or a reshape is a copy, not a view.",
        hint=REPAIR,
    )
