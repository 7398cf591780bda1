"""Reported values, and their means over an epoch."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._base.errors import ArgumentTypeError
from pullback._base.thread_state import ThreadState
from pullback._capture.tracer import from_host
from pullback._graph import ops
from pullback._graph.types import Array, float64
from pullback._runtime.context import context
from pullback._tensor.applying import apply, from_array, lazy_zeros
from pullback._tensor.creation import asarray, astype, ones_like
from pullback._tensor.shape import stack
from pullback._tensor.tensor import Tensor
from pullback._transforms.compiled import Compiled
from pullback.train._step import kept
from pullback.train._step.terms import SAMPLES, joined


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


@Compiled
def _all_weighted(pairs: list[Tensor], weight: int) -> list[Tensor]:
    return [apply(ops.chain, asarray(weight, dtype=float64), pair) for pair in pairs]


class Sums(NamedTuple):
    """An epoch's sums so far. Adding gives new sums, so a failed step can keep the old ones."""

    # A report's `[total, weight]`, the sums of each term of a loss or a metric, or its own sums.
    tensors: Mapping[str, Any] = {}
    # Python numbers are added up on the host, so that reporting one changes no program.
    numbers: Mapping[str, tuple[float, float]] = {}
    rows: Mapping[str, kept.Chunks] = {}  # What the metrics of a whole pass have kept.

    def replacing(self, tensors: Mapping[str, Any]) -> "Sums":
        return tuple.__new__(Sums, ({**self.tensors, **tensors}, self.numbers, self.rows))

    def keeping(self, name: str, new: Mapping[str, Tensor], batch: int) -> "Sums":
        chunks = kept.plus(self.rows.get(name, ()), new, batch)
        return Sums(self.tensors, self.numbers, {**self.rows, name: chunks})

    def plus(self, other: "Sums") -> "Sums":
        """Add up on the host. The result holds NumPy arrays, and is not for a step to add to."""
        tensors, numbers, rows = dict(self.tensors), dict(self.numbers), dict(self.rows)
        for name, x in other.tensors.items():
            if isinstance(x, dict):
                old = tensors[name] if isinstance(tensors.get(name), dict) else {}
                tensors[name] = old | {key: _added(old.get(key), y) for key, y in x.items()}
            else:
                tensors[name] = _added(tensors.get(name), x)
        for name, (total, weight) in other.numbers.items():
            so_far = numbers.get(name, (0.0, 0))
            numbers[name] = so_far[0] + total, so_far[1] + weight
        rows |= {name: (*rows.get(name, ()), *chunks) for name, chunks in other.rows.items()}
        return Sums(tensors, numbers, rows)

    def renamed(self, rename: Callable[[str], str | None]) -> "Sums":
        """Leave out the columns whose new name is None, and the kept rows."""
        return Sums(
            {new: x for name, x in self.tensors.items() if (new := rename(name))},
            {new: x for name, x in self.numbers.items() if (new := rename(name))},
        )

    def plus_reports(self, reports: Sequence[tuple[str, Tensor | float]], weight: int) -> "Sums":
        numbers, names, tensors = dict(self.numbers), [], []
        for name, value in reports:
            if isinstance(value, Tensor):
                names.append(name)
                tensors.append(value)
            else:
                total, count = numbers.get(name, (0.0, 0))
                numbers[name] = total + (value * weight if weight else 0.0), count + weight
        sums = Sums(self.tensors, numbers, self.rows)
        for name, pair in zip(names, _all_weighted(tensors, weight) if names else (), strict=True):
            old = sums.tensors[name] if name in sums.tensors else zeros_as_data(pair)
            sums = sums.replacing({name: old + pair})
        return sums

    def means(self, metrics: Sequence[Any] = ()) -> dict[str, Any]:
        """Read the sums. `metrics` are those that may turn their own sums into a result."""
        results = {metric.name: metric.result for metric in metrics if has_result(metric)}
        means: dict[str, Any] = {}
        for name in {**self.tensors, **self.numbers}:
            sums = self.tensors.get(name, (0.0, 0.0))
            if not isinstance(sums, dict):
                total, weight = np.asarray(sums) + self.numbers.get(name, 0.0)
                means[name] = float(total / weight) if weight else 0.0
            elif result := results.get(name.partition("/")[2]):
                means[name] = _as_result(name, result({k: np.asarray(x) for k, x in sums.items()}))
            elif SAMPLES in sums:
                terms = (joined(np.asarray(sums[key])) for key in sorted(sums))
                means[name] = _as_result(name, sum(terms))
        for name, chunks in self.rows.items():
            if result := results.get(name.partition("/")[2]):
                means[name] = _as_result(name, result(kept.in_order(chunks)))
        if self.rows:  # Each pass's columns stay together.
            passes = list(dict.fromkeys(name.partition("/")[0] for name in means))
            return dict(sorted(means.items(), key=lambda x: passes.index(x[0].partition("/")[0])))
        return means


def has_result(metric: Any) -> bool:
    """Whether a metric is an object that makes its own result, from sums or from kept rows."""
    return hasattr(metric, "sums") or hasattr(metric, "_kept_rows")


def _added(old: Any, new: Any) -> Array:
    return np.array(new) if old is None else np.asarray(np.asarray(old) + np.asarray(new))


def _as_result(name: str, value: Any) -> float | Array:
    """Return a Python number, or an array such as a confusion matrix."""
    if (array := np.array(value)).dtype.kind not in "biuf":
        raise ArgumentTypeError(
            f"The result of {name} must be a number or an array, not {value!r}."
        )
    return array if array.ndim else float(array)


def zeros_as_data(like: Tensor) -> Tensor:
    """Zeros that are an input of the program, so that a first step is like any other."""
    return lazy_zeros(like.shape, like.dtype)
