"""`train.report`, which hands a value from anywhere in a step to the run."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentTypeError
from pullback._base.thread_state import ThreadState
from pullback._capture.tracer import from_host
from pullback._graph import ops
from pullback._graph.types import float64
from pullback._runtime.context import context
from pullback._tensor.applying import apply, from_array
from pullback._tensor.creation import asarray, astype, ones_like
from pullback._tensor.shape import stack
from pullback._tensor.tensor import Tensor


class _Listener(ThreadState):
    receive: Callable[[str, Tensor | float], None] | None = None


listener = _Listener()


def report(**values: Any) -> None:
    """Add values to this epoch's row of the history, as means over samples.

    You can call it from anywhere, including a compiled model, and outside a run it does nothing. A
    tensor or an array counts as its mean. Tensors are summed inside the step's program, and read
    only at the end of the epoch.

    Within a pass, `report(kl=x)` writes the column `train/kl` or `valid/kl`. A report from a batch
    is weighted by the batch's size, and any other report by one. In `before_epoch` and
    `after_epoch` the column is `kl`. A name that contains a slash is used as it is. A report with
    the name of a learner's loss or of one of its metrics is dropped with a warning.
    """
    for name, value in values.items():
        if not isinstance(value, Tensor | numbers.Real | np.bool_ | np.ndarray):
            raise ArgumentTypeError(f"{name} must be a number or a tensor, not {value!r}.")
        if context.trace is not None:
            # Python does not run in a replay, so the program fills a box that the host hands it.
            # In a branch or a loop it is filled any number of times.
            box = from_host(functools.partial(_new_box, name))
            box += _counted(value)
        elif listener.receive:
            is_tensor = isinstance(value, Tensor)
            listener.receive(
                name, _counted(value) if is_tensor else float(np.asarray(value).mean())
            )


def _new_box(name: str) -> Tensor:
    box = from_array(np.zeros(2))
    if listener.receive:
        listener.receive(name, box)
    return box


def _counted(value: Any) -> Tensor:
    """Return `[the mean of the value, 1]`."""
    tensor = astype(asarray(value, dtype=None if isinstance(value, Tensor) else float64), float64)
    mean = apply(ops.without_derivative, tensor.mean() if tensor.shape else tensor)
    return stack([mean, ones_like(mean)])
